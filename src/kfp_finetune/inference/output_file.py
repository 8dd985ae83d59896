"""The file that ``predict`` writes, which survives a kill and never replaces another file.

Rows are appended to ``FILE.partial``, which is renamed once it is whole. After each batch, a hidden
record beside it notes the inputs, and the length and hash of what is safely written.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from kfp_finetune.core.locations import parse_location
from kfp_finetune.errors import DamagedRecordError, OutputError
from kfp_finetune.inference.formats import SUFFIXES
from kfp_finetune.records import Record
from kfp_finetune.storage import Source
from kfp_finetune.storage.permissions import Readers

_BLOCK_BYTES = 1 << 20
_FIX = "Delete it, or choose another output."


class _Progress(Record):
    file_name = "predict.json"

    key: str
    """The digest of the model, the dataset and the settings."""
    rows: int = 0
    cut_off_rows: int = 0
    size: int = 0
    sha256: str = hashlib.sha256().hexdigest()


def output_path(output: str | Path) -> Path:
    """Parse the location of the file, and refuse one that cannot be written as asked."""
    path = parse_location(str(output), "output")
    if not isinstance(path, Path) or path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise OutputError(
            f"output is {path}, but it must be a file on this machine that ends in .jsonl or .csv."
        )
    return path


class OutputFile:
    """The answers to one dataset under one key, as far as they are written."""

    def __init__(self, path: Path, key: str, dataset: Source, readers: Readers) -> None:
        self._path = path
        self._partial = path.with_name(f"{path.name}.partial")
        self._record = path.with_name(f".{path.name}.{_Progress.file_name}")
        self._dataset = dataset
        self._readers = readers
        self._progress = _Progress(key=key)
        self._hash = hashlib.sha256()
        self.is_complete = False

    @property
    def rows(self) -> int:
        """The number of rows that are written."""
        return self._progress.rows

    @property
    def cut_off_rows(self) -> int:
        """How many of their answers are cut off."""
        return self._progress.cut_off_rows

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Keep other processes away, and take over what an earlier call with this key wrote."""
        rows = self._dataset.path.resolve()
        if rows.is_dir() and self._path.resolve().is_relative_to(rows):
            raise OutputError(
                f"{self._path} lies in the dataset's folder, so it would be read as data. "
                "Choose another output."
            )
        lock = FileLock(self._path.with_name(f".{self._path.name}.lock"), fallback_to_soft=False)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise OutputError(
                f"Another process is writing {self._path}. Wait for it, or choose another output."
            ) from None
        except OSError as error:
            raise OutputError(f"Cannot write {self._path}: {error.strerror}.") from None
        try:
            self._take_over()
            yield self
        finally:
            lock.release()

    def append(self, content: bytes, rows: int, cut_off_rows: int) -> None:
        """Write some rows durably, in place of whatever followed the last ones."""
        progress = self._progress
        if not progress.rows:
            self._save()
        with open(self._partial, "ab", opener=self._open) as file:
            file.truncate(progress.size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._hash.update(content)
        self._progress = _Progress(
            key=progress.key,
            rows=progress.rows + rows,
            cut_off_rows=progress.cut_off_rows + cut_off_rows,
            size=progress.size + len(content),
            sha256=self._hash.hexdigest(),
        )
        self._save()

    def complete(self) -> None:
        """Give the whole file its name."""
        if os.path.lexists(self._path):
            raise OutputError(f"Something else has written {self._path}. Move it, and run again.")
        os.truncate(self._partial, self._progress.size)
        self._partial.rename(self._path)

    def discard(self) -> None:
        """Delete what has been written."""
        self._partial.unlink()
        self._record.unlink()

    def _take_over(self) -> None:
        if not (found := next(filter(os.path.lexists, (self._path, self._partial)), None)):
            return
        try:
            earlier = _Progress.parse(self._record.read_bytes(), str(self._record))
        except (FileNotFoundError, DamagedRecordError):
            raise OutputError(f"{found} exists, and predict did not write it. {_FIX}") from None
        self.is_complete = found == self._path
        is_longer = self.is_complete and found.is_file() and found.stat().st_size > earlier.size
        if not found.is_file() or is_longer or self._hash_of(found, earlier.size) != earlier.sha256:
            raise OutputError(f"{found} is not as predict left it. {_FIX}")
        if earlier.key != self._progress.key:
            raise OutputError(
                f"{found} holds the answers for another model, dataset or settings. {_FIX}"
            )
        self._progress = earlier

    def _hash_of(self, path: Path, size: int) -> str:
        with path.open("rb") as file:
            while block := file.read(min(_BLOCK_BYTES, size - file.tell())):
                self._hash.update(block)
        return self._hash.hexdigest()

    def _open(self, path: str, flags: int) -> int:
        mode = 0o666 if self._readers.everyone else 0o600 if self._readers.group is None else 0o660
        descriptor = os.open(path, flags, mode)
        self._readers.restrict(Path(path))
        return descriptor

    def _save(self) -> None:
        temporary = self._record.with_suffix(".new")
        with open(temporary, "wb", opener=self._open) as file:
            file.write(self._progress.as_bytes())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self._record)
