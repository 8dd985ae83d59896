"""The interface of a source of files, and resumable copying from it."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from kfp_finetune.core.hashing import list_files, sha256_of
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, TransferError

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5
PARALLEL_FILES = 8
INCOMPLETE = ".incomplete"
"""The subfolder that holds files while they are being downloaded."""


class Remote(ABC):
    """One fixed version of a set of files."""

    names: list[str]
    """Relative POSIX paths."""

    @abstractmethod
    def key(self, names: list[str]) -> dict[str, Any]:
        """Return the store key that identifies some files' content. It includes ``uri``."""

    @abstractmethod
    def append(self, name: str, file: BinaryIO) -> str | None:
        """Append the bytes that ``file`` lacks. Return the file's SHA-256 if the source has it.

        Raises:
            TransferError: if another attempt may succeed.
        """


def with_retries(action: Callable[[], T]) -> T:
    """Call ``action``, and retry with exponential backoff while it raises ``TransferError``."""
    retrying = Retrying(
        retry=retry_if_exception_type(TransferError),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(multiplier=FIRST_PAUSE_SECONDS),
        reraise=True,
    )
    return retrying(action)


def copy_files(remote: Remote, names: Iterable[str], folder: Path) -> None:
    """Copy files into a folder, resuming from the byte where an earlier attempt stopped."""
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(lambda name: with_retries(lambda: _copy(remote, name, folder)), names))
    if not list_files(folder / INCOMPLETE):  # Otherwise a later call resumes those files.
        shutil.rmtree(folder / INCOMPLETE, ignore_errors=True)


def _copy(remote: Remote, name: str, folder: Path) -> None:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise SourceError(f"The file name {name!r} leads out of its folder; rename that file.")
    target = folder / name
    partial = folder / INCOMPLETE / name
    if target.exists():
        return
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as file:
        expected = remote.append(name, file)
    if expected and sha256_of(partial) != expected:
        partial.unlink()
        raise TransferError(f"{name} arrived damaged: its SHA-256 is wrong. Run again.")
    if (size := partial.stat().st_size) >= 50e6:
        log.info("Fetched %s (%.0f MB)", name, size / 1e6)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.rename(target)
