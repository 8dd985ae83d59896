"""This machine's, or this pod's, cores, memory and GPUs."""

import contextlib
import ctypes
import gc
import itertools
import math
import os
import runpy
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    """The cores that this process may use. A pod sees all of its node's, whatever its limit."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def main_memory() -> int:
    """Bytes that this machine, or this pod, has."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def gpus() -> int:
    """The NVIDIA GPUs that torch would find, without the seconds that importing it takes."""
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
    """Whether the installed torch was built for no GPU. Only some such builds end in +cpu."""
    found = PathFinder.find_spec("torch")
    if not found or not found.origin:
        return False
    try:
        build = runpy.run_path(str(Path(found.origin).with_name("version.py")))
    except OSError:
        return False
    return not any(build.get(platform) for platform in ("cuda", "hip", "xpu"))


def loopback_variables() -> dict[str, str]:
    """The variables with which gloo and NCCL listen on this machine's loopback interface only."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def keep_freed_memory(*, small_only: bool = False) -> None:
    """Have glibc reuse what one pass frees for the next, where it would return it to the system
    and take a page fault for every 4 KB again. With ``small_only``, pieces from 1 MB go back."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        if not mallopt(_M_MMAP_THRESHOLD, 1 << 20 if small_only else 1 << 27):
            mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # The most that an older glibc takes.
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def return_freed_memory() -> None:
    """Give the system back all that is not in use."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
