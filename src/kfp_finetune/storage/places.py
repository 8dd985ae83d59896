"""The little that a folder and a bucket's prefix can both do."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar

from kfp_finetune.core.hashing import list_files, sha256_of
from kfp_finetune.records import Record, replace_file

R = TypeVar("R", bound=Record)


class Place(ABC):
    """Files by their relative POSIX paths. ``str`` gives its location."""

    options: Mapping[str, Any] = MappingProxyType({})
    """With which fsspec opens that location."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self:
        """The place of that name within this one."""

    @abstractmethod
    def names(self) -> list[str]:
        """Every file, at any depth."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if there is none."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Replace a small file in one move."""

    @abstractmethod
    def sha256(self, name: str) -> str:
        """Of a file as it is now; empty if there is none."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file, or everything in here."""

    def top_names(self) -> set[str]:
        """The files, and the folders with files, that lie directly in here."""
        return {name.partition("/")[0] for name in self.names()}

    def load(self, kind: type[R]) -> R | None:
        """The record of a kind, if there is one."""
        content = self.read(kind.file_name)
        return None if content is None else kind.parse(content, f"{self}/{kind.file_name}")

    def save(self, record: Record) -> None:
        """Write a record."""
        self.write(record.file_name, record.as_bytes())


class Folder(Place):
    """A folder, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def names(self) -> list[str]:
        return list_files(self.path)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, content: bytes) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)

    def sha256(self, name: str) -> str:
        return sha256_of(self.path / name) if (self.path / name).is_file() else ""

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)
