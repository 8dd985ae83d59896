"""Signals, and child processes that never outlive their parent."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_inherited: Callable[[Any], Any]


def end_with_parent(parent: int) -> None:
    """Have this process exit when the one that started it is gone, however that ended."""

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
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _adopt, (function, os.getpid()))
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


def _adopt(function: Callable[[Any], Any], parent: int) -> None:
    global _inherited
    _inherited = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's threads are not forked.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # Or each full collection would copy the parent's pages.
    end_with_parent(parent)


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
