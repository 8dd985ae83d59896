"""Content hashes of values and files."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from kfp_finetune.errors import SourceError

_REMEMBER_FROM_BYTES = 1 << 20
# A file written this recently could change again without its timestamps moving.
_SETTLE_SECONDS = 2


def digest(value: object) -> str:
    """SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    """SHA-256 of a file, read now."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Notes(Protocol):
    """Small files that other machines see too."""

    def read(self, name: str) -> bytes | None:
        """A note, or None if there is none."""

    def write(self, name: str, content: bytes) -> None:
        """Replace a note."""


class FileHasher:
    """Hashes files, and reads a large one again only when the file system says it changed."""

    def __init__(self, memory: Path, shared: Notes | None = None) -> None:
        """``shared`` gets the notes too, for files that several machines have on one volume."""
        self._memory, self._shared = memory, shared

    def hashes(self, folder: Path, names: Iterable[str] | None = None) -> dict[str, str]:
        """The SHA-256 of each named file, or else of all in the folder."""
        ordered = list_files(folder) if names is None else sorted(names)
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(self._hash, (folder / name for name in ordered))
            return dict(zip(ordered, found, strict=True))

    def _hash(self, path: Path) -> str:
        if not path.is_file():
            raise SourceError(f"{path} is gone, or is a link to nothing. Mend or remove it.")
        stat = path.stat()
        if stat.st_size < _REMEMBER_FROM_BYTES:
            return sha256_of(path)
        # The change time moves on every write, also one that puts the modification time back.
        note = self._memory / digest(
            [path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        )
        with contextlib.suppress(OSError):
            if len(known := note.read_text()) == 64:
                return known
        settled = time.time() - stat.st_ctime > _SETTLE_SECONDS
        shared = (self._shared.read(note.name) or b"") if self._shared else b""
        found = shared.decode() if len(shared) == 64 else sha256_of(path)
        if settled:
            if self._shared and shared != found.encode():
                self._shared.write(note.name, found.encode())
            with contextlib.suppress(OSError):
                self._memory.mkdir(parents=True, exist_ok=True)
                note.write_text(found)
        return found


def list_files(folder: Path) -> list[str]:
    """Every file under a folder, as sorted relative POSIX paths."""
    return sorted(
        (Path(parent) / name).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
