"""A file lock, which the kernel releases when its process dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kfp_finetune.core.logs import log

WAITING = "Waiting for another run that is making %s"


@contextmanager
def holding(path: Path, made: Path) -> Iterator[None]:
    """Hold the lock file ``path``, and log that ``made`` is being waited for if it is taken."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info(WAITING, made)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
