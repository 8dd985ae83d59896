"""Content hashes of values and files."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from kfp_finetune.errors import SourceError

_HASH = re.compile(rb"[0-9a-f]{64}")
_MIN_CACHED_BYTES = 1 << 20
# A file written this recently could change again without its timestamps moving.
_SETTLE_SECONDS = 2
# Timestamps with fractions of a second move at every tick of the clock, which is 16 ms at most.
_FINE_SETTLE_SECONDS = 0.1


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file, without using any cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Notes(Protocol):
    """Small named files that other machines can read too, such as those in a bucket."""

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it does not exist."""

    def write(self, name: str, content: bytes) -> None:
        """Create or replace a file."""


class FileHasher:
    """Hashes files, and caches the hash of a large file until its size or timestamps change."""

    def __init__(self, cache_folder: Path, shared: Notes | None = None) -> None:
        """Cache hashes in a folder, and in ``shared`` for other machines that mount the files."""
        self._cache_folder = cache_folder
        self._shared = shared

    def hashes(self, folder: Path, names: Iterable[str] | None = None) -> dict[str, str]:
        """Return the SHA-256 of each named file, or by default of every file in the folder."""
        ordered = list_files(folder) if names is None else sorted(names)
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(self._hash, (folder / name for name in ordered))
            return dict(zip(ordered, found, strict=True))

    def _hash(self, path: Path) -> str:
        if not path.is_file():
            raise SourceError(
                f"{path} is gone, or is a link to nothing. Restore the file, or delete the link."
            )
        stat = path.stat()
        if stat.st_size < _MIN_CACHED_BYTES:
            return sha256_of(path)
        # ctime changes on every write, even if the writer then restores mtime.
        cached = self._cache_folder / digest(
            [path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        )
        with contextlib.suppress(OSError):
            if _HASH.fullmatch(known := cached.read_bytes()):  # A crash may have left zeros.
                return known.decode()
        age = time.time() - stat.st_ctime
        is_fine = stat.st_ctime_ns % 10**9 != 0
        settled = age > _SETTLE_SECONDS or (is_fine and age > _FINE_SETTLE_SECONDS)
        shared = (self._shared.read(cached.name) or b"") if self._shared else b""
        found = shared.decode() if _HASH.fullmatch(shared) else sha256_of(path)
        if settled:
            if self._shared and shared != found.encode():
                self._shared.write(cached.name, found.encode())
            with contextlib.suppress(OSError):
                self._cache_folder.mkdir(parents=True, exist_ok=True)
                cached.write_text(found)
        return found


def list_files(folder: Path) -> list[str]:
    """List every file under a folder, as sorted relative POSIX paths."""
    return sorted(
        (Path(parent) / name).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
