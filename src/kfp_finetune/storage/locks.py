"""A lock on a file. It is the kernel's, so it ends with its process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from kfp_finetune.core.logs import log

WAITING = "Waiting for another run that is making %s"


@contextmanager
def holding(path: Path, made: Path) -> Iterator[None]:
    """Hold a lock while making something, and say so if that means waiting."""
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
