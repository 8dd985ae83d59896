"""Mapping a function over items in forked processes."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, TypeVar

from kfp_finetune.core.logs import duration
from kfp_finetune.core.processes import end_with_parent
from kfp_finetune.errors import FinetuneError, KilledError, StalledError

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEM_SECONDS = 1800.0
"""The longest that :func:`forked_map` waits for one result."""


def forked_map(
    function: Callable[[Item], Result], items: Iterable[Item], processes: int
) -> Iterator[Result]:
    """Map a function over items in forked processes, in order and with few items in flight.

    The function need not be picklable. The parent handles the first item itself, so the children
    inherit warm caches and a single item starts no child. Forking is safe only on Linux; elsewhere
    the parent handles every item.

    Raises:
        KilledError: if a child dies.
        StalledError: if a child takes over :data:`ITEM_SECONDS` for one item.
    """
    rest = iter(items)
    if processes < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, rest)
        return
    yield from map(function, itertools.islice(rest, 1))
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def call(item: Item) -> Any:
        worker = idle.get()
        try:
            return worker.call(item)
        finally:
            idle.put(worker)

    running: deque[Future[Result]] = deque()
    # The workers are killed first, which frees any thread that waits for one.
    with ThreadPoolExecutor(processes) as threads, contextlib.ExitStack() as workers:
        for number, item in enumerate(rest):
            if number == 0:
                for _ in range(processes):
                    idle.put(workers.enter_context(contextlib.closing(_Worker(function))))
            running.append(threads.submit(call, item))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class _Worker:
    """A forked process with a pipe of its own, which therefore closes when the process dies.

    The workers of ``ProcessPoolExecutor`` share one pipe. If one of them is killed while it writes
    there, the parent waits for the rest of the message for ever.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        arguments = function, theirs, os.getpid()
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def call(self, item: object) -> Any:
        try:
            self._pipe.send(item)
            if not self._pipe.poll(ITEM_SECONDS):
                raise StalledError(
                    f"A worker process gave no result for {duration(ITEM_SECONDS)}. Run again."
                )
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            raise KilledError(
                "A worker process was killed, most likely for want of memory. Run again with more "
                "memory (on a cluster, step_memory) or on fewer cores."
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's threads are not forked.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # Otherwise a full collection writes to the parent's pages, which copies them.
    end_with_parent(parent)
    while True:
        item = pipe.recv()
        try:
            pipe.send((function(item), None))
        except Exception as error:
            if not isinstance(error, FinetuneError):  # Pickling loses the traceback.
                error.add_note(traceback.format_exc())
            pipe.send((None, error))
