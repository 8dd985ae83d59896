"""A limit on how long this process may go without progress. A job has its step to watch it.

An alarm interrupts the main thread, which ends a loop, a sleep, a read or a wait for a lock.
Native code that never returns to Python cannot be interrupted, so a KFP step that is stuck there
exits. Any other process is the user's own, and is not ended.
"""

import contextlib
import faulthandler
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from kfp_finetune.core.logs import duration, log
from kfp_finetune.core.processes import exit_now, in_background, is_kfp_step
from kfp_finetune.errors import StalledError

GRACE_SECONDS = 30.0
"""The time that interrupted code gets to clean up, and native code to return."""


class _Alarm(BaseException):
    """Not an ``Exception``, so that a retry loop in a user's function cannot swallow it."""


@dataclass(eq=False)
class _Limit:
    seconds: float
    has_alarm: bool
    deadline: float = 0.0

    def renew(self) -> None:
        self.deadline = time.monotonic() + self.seconds
        if self.has_alarm:
            signal.setitimer(signal.ITIMER_REAL, self.seconds, GRACE_SECONDS)


_limits: list[_Limit] = []
"""The limits that are in force, with the innermost last."""
_lock = threading.Lock()
"""This keeps another thread from setting the alarm of a limit that has just ended."""


def note_progress() -> None:
    """Start the time of every :func:`stall_limit` anew. Any thread may call this."""
    with _lock:
        for limit in _limits:
            limit.renew()


@contextlib.contextmanager
def stall_limit(minutes: float, what: str, setting: str = "stall_minutes") -> Iterator[None]:
    """End the ``with`` block if it goes ``minutes`` without a call of :func:`note_progress`.

    Args:
        minutes: The limit.
        what: The subject of the error's sentence, such as "The metric judge.py:score".
        setting: The setting that the limit comes from.

    Raises:
        StalledError: with the line at which the block was stuck.
    """
    limit = _Limit(minutes * 60, threading.current_thread() is threading.main_thread())
    thread = threading.get_ident()
    stalls: list[str] = []

    def explain(frame: FrameType | None) -> str:
        stack = "".join(traceback.format_stack(frame, limit=3)).rstrip()
        return (
            f"{what} made no progress for {duration(limit.seconds)} ({setting}). Run again to "
            f"continue, or raise {setting} if it is only slow. It was at:\n{stack}"
        )

    def interrupt(number: int, frame: FrameType | None) -> None:
        stalls.append(explain(frame))
        raise _Alarm(stalls[0])

    def end() -> None:
        with _lock:
            _limits.remove(limit)

    def set_last_resort() -> None:
        """This timer needs no GIL, and so fires even if native code keeps all threads out."""
        faulthandler.dump_traceback_later(limit.seconds + 3 * GRACE_SECONDS, exit=True, file=2)

    def exit_if_stuck(done: threading.Event) -> None:
        while not done.wait(GRACE_SECONDS / 10):
            set_last_resort()
            if time.monotonic() > limit.deadline + 2 * GRACE_SECONDS:
                log.error("%s", explain(sys._current_frames().get(thread)))
                exit_now(StalledError.exit_status)
        faulthandler.cancel_dump_traceback_later()

    with contextlib.ExitStack() as undo:
        undo.callback(note_progress)  # This sets the alarm of any outer limit again.
        if limit.has_alarm:
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
            undo.callback(
                signal.setitimer, signal.ITIMER_REAL, *signal.getitimer(signal.ITIMER_REAL)
            )
        _limits.append(limit)
        undo.callback(end)
        limit.renew()
        if is_kfp_step():
            set_last_resort()
            undo.enter_context(in_background(exit_if_stuck))
        try:
            yield
        except BaseException:  # A library may have wrapped the alarm in an error of its own.
            if not stalls:
                raise
            raise StalledError(stalls[0]) from None
