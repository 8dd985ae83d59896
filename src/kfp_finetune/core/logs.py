"""Logging for steps and commands, with credentials redacted and other libraries silenced."""

import contextlib
import errno
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

from kfp_finetune.core.credentials import redact
from kfp_finetune.errors import FinetuneError

TAGGED_LINE = re.compile(r" *\[kfp-finetune (?P<level>\w+)\] (?P<text>.*)")
"""Matches our lines among KFP's in a step's log. ``kfp-finetune run`` shows only these."""

log = logging.getLogger("kfp_finetune")


def tag(level: str, text: str) -> str:
    """Prefix every line of a text so that :data:`TAGGED_LINE` matches it."""
    return "\n".join(f"[kfp-finetune {level}] {line}" for line in text.split("\n"))


def tagged(text: str, level: str) -> list[str]:
    """Return our lines of one level from a step's log, without their tags."""
    lines = map(TAGGED_LINE.search, text.split("\n"))
    return [line["text"] for line in lines if line and line["level"] == level]


def failure_in(text: str) -> tuple[str, int] | None:
    """Return the error message and the exit status in a step's log, if it has an error."""
    errors = tagged(text, "error")
    return ("\n".join(errors), int(next(iter(tagged(text, "exit")), 1))) if errors else None


def label(level: str, text: str) -> str:
    """Format a message for a terminal, with its level in front unless that is info."""
    return text if level == "info" else f"{level}: {text}"


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop this thread's messages during the ``with`` block."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


class _Formatter(logging.Formatter):
    def __init__(self, decorate: Callable[[str, str], str]) -> None:
        super().__init__()
        self._decorate = decorate

    def format(self, record: logging.LogRecord) -> str:
        return self._decorate(record.levelname.lower(), redact(super().format(record)))


def configure(stream: TextIO, decorate: Callable[[str, str], str]) -> None:
    """Send our lines to a stream. Call it before importing the libraries that it silences."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # KFP's executor logs everything at INFO, where HTTP clients print signed URLs.
    logging.getLogger().setLevel(logging.ERROR)
    logging.getLogger("torchao").setLevel(logging.ERROR)
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(decorate))
    log.handlers = [handler]
    log.setLevel(logging.DEBUG if decorate is tag else logging.INFO)
    log.propagate = False


def is_disk_full(error: BaseException) -> bool:
    """Return whether an error says that a disk or a quota is full."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def explain(error: Exception) -> tuple[str, int] | None:
    """Return the message and exit status for a failure with a known cause, or else None."""
    if isinstance(error, FinetuneError):
        return str(error), error.exit_status
    if isinstance(error, ModuleNotFoundError):
        return (
            f"The package {error.name} is not installed for {sys.executable}. In a clone of "
            'kfp-finetune, run pip install ".[train]", or ".[data]" if you only prepare data.'
        ), 1
    if is_disk_full(error):
        return f"The disk is full ({error}). Free some space or enlarge the volume.", 1
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return f"{error}. Give this user access to it, or choose another place.", 1
    return None


def describe(error: Exception) -> tuple[str, int]:
    """Return the message and exit status for any failure, without credentials."""
    message, status = explain(error) or (f"Unexpected failure: {error!r}", 1)
    return redact(message), status


def report_failure(error: Exception) -> int:
    """Log a failure, with a traceback only if its cause is unknown. Return the exit status."""
    if known := explain(error):
        log.error("%s", known[0])
        return known[1]
    log.error("Unexpected failure", exc_info=error)
    return 1


def duration(seconds: float) -> str:
    """Format a duration, such as "45s", "3m 05s" or "2h 10m"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def figure(value: float, sign: str = "") -> str:
    """Format a metric with four decimals, unless that hides it. ``sign`` is "+" for a change."""
    is_plain = not value or 1e-4 <= abs(value) < 1e5
    return f"{value:{sign}.4f}" if is_plain else f"{value:{sign}.1e}"


def gigabytes(size: float) -> str:
    """Format a number of bytes, such as "1.25 GB"."""
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
