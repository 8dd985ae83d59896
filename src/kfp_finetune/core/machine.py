"""The cores, memory and GPUs of this machine or pod."""

import contextlib
import ctypes
import gc
import itertools
import os
import runpy
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import loky

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def cores() -> int:
    """Return how many cores this process may use, given its CPU affinity and its pod's limit."""
    return int(loky.cpu_count())


def main_memory() -> int:
    """Return the bytes of RAM in this machine, or the pod's memory limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def gpus() -> int:
    """Count the NVIDIA GPUs that torch would find, without the slow import of torch."""
    if torch_is_cpu_only():
        return 0
    try:
        listed = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    count = sum(line.startswith("GPU ") for line in listed.stdout.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count

    def exists(name: str) -> bool:
        return int(name) < count if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA ignores all that follows the first entry that names no device, such as -1.
    return len(list(itertools.takewhile(exists, map(str.strip, visible.split(",")))))


def torch_is_cpu_only() -> bool:
    """Whether the installed torch has no GPU support. Not all such versions end in +cpu."""
    found = PathFinder.find_spec("torch")
    if not found or not found.origin:
        return False
    try:
        build = runpy.run_path(str(Path(found.origin).with_name("version.py")))
    except OSError:
        return False
    return not any(build.get(platform) for platform in ("cuda", "hip", "xpu"))


def loopback_variables() -> dict[str, str]:
    """Return the environment variables that make gloo and NCCL listen only on loopback."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def keep_freed_memory(*, small_only: bool = False) -> None:
    """Make glibc keep freed memory for reuse instead of returning it to the operating system.

    Otherwise each training pass takes a page fault for every 4 KB that it allocates again. With
    ``small_only``, allocations of 1 MB or more are still returned.
    """
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        if not mallopt(_M_MMAP_THRESHOLD, 1 << 20 if small_only else 1 << 27):
            mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # Older glibc refuses any higher value.
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def return_freed_memory() -> None:
    """Collect garbage, and return all freed memory to the operating system."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
