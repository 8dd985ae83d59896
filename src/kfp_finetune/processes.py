"""Signals, and child processes that use every core and never outlive their parent."""

import contextlib
import ctypes
import gc
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_inherited: Callable[[Any], Any]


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


def keep_freed_memory() -> None:
    """Have glibc reuse what one pass frees for the next, where it would return it to the system
    and take a page fault for every 4 KB again."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 27) or mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def return_freed_memory() -> None:
    """Give the system back all that is not in use."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def end_with_parent() -> None:
    """Have this process exit when the one that started it is gone, however that ended."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def forked_map(
    function: Callable[[Item], Result], items: Iterable[Item], processes: int
) -> Iterator[Result]:
    """Like ``map``, in order and with few items in flight. The function need not be picklable.

    The first item is done here, so that the children inherit warm caches and a small input starts
    none. Only Linux forks safely; elsewhere all of them are.
    """
    rest = iter(items)
    if processes < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, rest)
        return
    yield from map(function, itertools.islice(rest, 1))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _adopt, (function,))
    running: deque[Future[Result]] = deque()
    try:
        for item in rest:
            running.append(pool.submit(_call, item))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(function: Callable[[Any], Any]) -> None:
    global _inherited
    _inherited = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's threads are not forked.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # Or each full collection would copy the parent's pages.
    end_with_parent()


def _call(item: object) -> Any:
    return _inherited(item)


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run a thread beside a block. At the block's end its event is set, and it is waited for."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def on_termination(action: Callable[[int], None]) -> Iterator[None]:
    """Hand SIGTERM and Ctrl-C to ``action``, in place of dying. Only the main thread can."""
    numbers = (signal.SIGTERM, signal.SIGINT)
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # type: ignore[assignment]
    previous = {number: signal.signal(number, lambda got, _: action(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
