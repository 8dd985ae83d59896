"""Keeping the files that hold rows from those who could not read the rows' source.

Weights, metrics and results keep the usual mode, because a model server runs as another user.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kfp_finetune.core.locations import STORE_MOUNT, in_step_pod

_FOLDERS_WITHOUT_ROWS = {"model", "adapter", "kept_adapter", "gguf", "tensorboard"}
_FILES_WITHOUT_ROWS = {"metrics.jsonl", "result.json", "previous_result.json"}


@dataclass(frozen=True)
class Readers:
    """Who may read a file beside its owner: everyone, one group, or nobody."""

    everyone: bool = False
    group: int | None = None

    @classmethod
    def by_mode(cls, path: Path, right: int = stat.S_IROTH) -> "Readers":
        """Return those to whom a path's own mode gives a right, named by its bit for others."""
        status = path.stat()
        if status.st_mode & right:
            return EVERYONE
        return cls(group=status.st_gid if status.st_mode & (right << 3) else None)

    @classmethod
    def of(cls, file: Path) -> "Readers":
        """Return those who may read a file, and may enter every folder above it."""
        folders = (cls.by_mode(folder, stat.S_IXOTH) for folder in file.resolve().parents)
        return cls.common([cls.by_mode(file), *folders])

    @classmethod
    def common(cls, several: Iterable["Readers"]) -> "Readers":
        """Return those who are among all of several sets of readers."""
        limited = set(several) - {EVERYONE}
        if len(limited) > 1:
            return OWNER
        return limited.pop() if limited else EVERYONE

    def restrict(self, path: Path) -> None:
        """Take all rights to a file or folder from anyone else."""
        if self.everyone:
            return
        # Only its owner may change a file's mode, and some volumes have no modes.
        with contextlib.suppress(OSError):
            if self.group not in (None, path.stat().st_gid):
                os.chown(path, -1, self.group)
        with contextlib.suppress(OSError):
            status = path.stat()
            taken = stat.S_IRWXO if status.st_gid == self.group else stat.S_IRWXO | stat.S_IRWXG
            if status.st_mode & taken:
                path.chmod(stat.S_IMODE(status.st_mode) & ~taken)


EVERYONE, OWNER = Readers(everyone=True), Readers()


def readers_of_downloads() -> Readers:
    """Return who may read rows that were fetched with credentials.

    On a cluster those belong to the namespace, whose pods alone can mount its volume.
    """
    return EVERYONE if in_step_pod() or STORE_MOUNT.is_dir() else OWNER


def may_hold_rows(name: str) -> bool:
    """Return whether a file of an entry or an output, by its relative path, may quote rows."""
    folders = PurePosixPath(name).parts[:-1]
    return name not in _FILES_WITHOUT_ROWS and _FOLDERS_WITHOUT_ROWS.isdisjoint(folders)
