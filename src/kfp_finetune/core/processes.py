"""Signals, and child processes that never outlive their parent."""

import atexit
import contextlib
import ctypes
import os
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NoReturn, Protocol

import psutil

EXIT_SECONDS = 20.0
"""The time that a step which has done its work gets to write its outputs and to exit."""
_PR_SET_CHILD_SUBREAPER = 36
_MAX_PIPE_BYTES = 1 << 20


def hide_torch() -> None:
    """Keep Transformers from importing torch, which takes seconds and gigabytes of addresses."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def end_with_parent(parent: int) -> None:
    """Make this process exit when its parent is gone, even if the parent was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def descendants(pid: int) -> list[psutil.Process]:
    """List the children of a process and all of theirs, whatever their session."""
    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return []


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill those that still live. psutil spares a process that has only been given the same id."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def is_kfp_step() -> bool:
    """Whether this process exists only to run one component, and so is ours to end."""
    return sys.argv[0].endswith(os.path.join("kfp", "dsl", "executor_main.py"))


def exit_now(status: int) -> NoReturn:
    """Kill all that this process has started, and exit without waiting for any thread."""
    try:
        kill(descendants(os.getpid()))
        sys.stdout.flush()
    finally:
        os._exit(status)


@contextlib.contextmanager
def leaving_nothing_behind() -> Iterator[None]:
    """Have a KFP step exit soon after the ``with`` block, and kill the processes that it leaves.

    A user's function may leave a thread or a process. Python would wait for some of those at exit,
    and KFP waits for every process that holds the step's standard output.
    """
    if not is_kfp_step():
        yield
        return
    if sys.platform == "linux":  # A process whose parent has ended becomes our child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    atexit.register(lambda: kill(descendants(os.getpid())))
    status = 1
    try:
        yield
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
        raise
    finally:
        timer = threading.Timer(EXIT_SECONDS, exit_now, [status])
        timer.daemon = True
        timer.start()


class Printing(Protocol):
    """A process whose output goes into a pipe, such as a ``subprocess.Popen``."""

    stdout: IO[bytes] | None

    def poll(self) -> int | None:
        """Return the exit status, or None while it runs."""


def output_lines(process: Printing) -> Iterator[str]:
    """Yield the lines that a process prints until it ends, even if its children keep the pipe."""
    assert process.stdout
    rest = b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            has_ended = process.poll() is not None  # If so, one more read gets all that it wrote.
            if selector.select(0 if has_ended else 0.2):
                if not (chunk := os.read(process.stdout.fileno(), _MAX_PIPE_BYTES)):
                    break
                *lines, rest = (rest + chunk).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
            if has_ended:
                break
    if rest:
        yield rest.decode(errors="replace")


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run ``work`` in a thread during the ``with`` block, then set its event and join it."""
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
    """Call ``action`` on SIGTERM or Ctrl-C instead of exiting, during the ``with`` block.

    Only the main thread can handle signals, so in any other thread this does nothing.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.signal(number, lambda got, _: action(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
