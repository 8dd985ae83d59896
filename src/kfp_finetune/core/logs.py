"""What a step or command says: our own lines without secrets, and no library's noise."""

import errno
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import TextIO

from kfp_finetune.core.credentials import (
    redact,
)
from kfp_finetune.errors import FinetuneError

TAGGED_LINE = re.compile(r" *\[kfp-finetune (?P<level>\w+)\] (?P<text>.*)")
"""A step's own line among KFP's. ``kfp-finetune run`` shows these and logs the rest."""

log = logging.getLogger("kfp_finetune")


def tag(level: str, text: str) -> str:
    """Mark every line of a text as a step's own."""
    return "\n".join(f"[kfp-finetune {level}] {line}" for line in text.split("\n"))


def tagged(text: str, level: str) -> list[str]:
    """The lines of one level in a step's log."""
    lines = map(TAGGED_LINE.search, text.split("\n"))
    return [line["text"] for line in lines if line and line["level"] == level]


def failure_in(text: str) -> tuple[str, int] | None:
    """The message and exit status with which a step's log ends, if it explains a failure."""
    errors = tagged(text, "error")
    return ("\n".join(errors), int(next(iter(tagged(text, "exit")), 1))) if errors else None


def label(level: str, text: str) -> str:
    """A message as a terminal shows it."""
    return text if level == "info" else f"{level}: {text}"


class _Formatter(logging.Formatter):
    def __init__(self, decorate: Callable[[str, str], str]) -> None:
        super().__init__()
        self._decorate = decorate

    def format(self, record: logging.LogRecord) -> str:
        return self._decorate(record.levelname.lower(), redact(super().format(record)))


def configure(stream: TextIO, decorate: Callable[[str, str], str]) -> None:
    """Send our lines to a stream. Call it before importing the libraries that it quietens."""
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


def explain(error: Exception) -> tuple[str, int] | None:
    """The message and exit status for a failure whose cause is known."""
    if isinstance(error, FinetuneError):
        return str(error), error.exit_status
    if isinstance(error, ModuleNotFoundError):
        return (
            f"The package {error.name} is not installed for {sys.executable}. In a clone of "
            'kfp-finetune, run pip install ".[train]", or ".[data]" if you only prepare data.'
        ), 1
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Free some space or enlarge the volume.", 1
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return f"{error}. Give this user access to it, or choose another place.", 1
    return None


def describe(error: Exception) -> tuple[str, int]:
    """The message and exit status for any failure, without credentials."""
    message, status = explain(error) or (f"Unexpected failure: {error!r}", 1)
    return redact(message), status


def report_failure(error: Exception) -> int:
    """Log a failure, as one explanation if there is one, and give the exit status."""
    if known := explain(error):
        log.error("%s", known[0])
        return known[1]
    log.error("Unexpected failure", exc_info=error)
    return 1


def duration(seconds: float) -> str:
    """A length of time, as precisely as a person wants it."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def gigabytes(size: float) -> str:
    """A number of bytes."""
    return f"{size / 1e9:.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
