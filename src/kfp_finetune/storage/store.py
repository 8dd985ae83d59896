"""The store: the one place, shared by all steps and runs, where results are kept by content.

An entry is built under a temporary name by whoever holds its lock, gets a manifest of its files,
and is then renamed into place. The locks are the kernel's, so they end with their process.
"""

import hashlib
import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from kfp_finetune.core.hashing import FileHasher, digest, list_files
from kfp_finetune.core.locations import (
    OTHER_CLAIMS,
    STORE_VARIABLE,
    Location,
    VolumeLocation,
    in_step_pod,
    parse_location,
)
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, StoreError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.locks import holding
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.places import Place
from kfp_finetune.storage.usage import USED, EntryKind, Use, entry_names


class Store(ABC):
    """What a store in a folder and one in a bucket have in common. ``open_store`` gives either.

    ``root`` is the folder on this machine where entries are built and read.
    """

    is_folder: ClassVar[bool]
    """Whether every machine sees the files under ``root``, so that nothing has to be uploaded."""

    def __init__(self, settings: StorageSettings | None, root: Path) -> None:
        self.settings = settings or StorageSettings()
        self.root = root.absolute()
        self.hasher = FileHasher(self.root / "hashes")

    @abstractmethod
    def __str__(self) -> str:
        """Give the location of the store."""

    @property
    @abstractmethod
    def environment(self) -> dict[str, str]:
        """What a job's node needs to find the store, apart from its volume and credentials."""

    def require_writable(self) -> None:
        """Refuse a store that this process cannot write to."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            fix = f"choose another with {STORE_VARIABLE}"
            if in_step_pod():
                fix = "run kubectl create -f manifests/own-volume.yaml once"
            raise StoreError(
                f"Cannot write to the store {self.root}: {error.strerror}. Make it a folder that "
                f"user {os.getuid()} can write to: {fix}."
            ) from None

    def local_path(self, location: Location) -> Path:
        """Where a path or a ``pvc://`` location is in this process's file system."""
        if isinstance(location, Path):
            return location
        if not isinstance(location, VolumeLocation):
            raise SourceError(f"{location} must be a folder or pvc://claim/path here.")
        if location.claim == self.settings.pvc_name:
            return self.root / location.path
        if (mount := OTHER_CLAIMS / location.claim).is_dir():
            return mount / location.path
        raise SourceError(
            f"{location} is on the claim {location.claim}, but the store is on "
            f"{self.settings.pvc_name}. Set pvc_name to {location.claim}, or mount that claim "
            f"at {mount} in a pipeline of your own."
        )

    def locate(self, text: str, setting: str) -> Location:
        """Read a location. One that an earlier step made becomes a path on this machine."""
        return parse_location(text, setting)

    @abstractmethod
    def address(self, path: Path) -> str:
        """What a step on another machine can :meth:`locate` a path by."""

    def folder(self, text: str, setting: str) -> Path:
        """The folder that an earlier step's output names."""
        return self.local_path(self.locate(text, setting))

    @abstractmethod
    def place(self, path: Path) -> Place:
        """Where a path under :attr:`root` is kept for all machines."""

    def names(self, folder: Path) -> list[str]:
        """The files under a folder, also those that :meth:`ensure_local` has yet to bring."""
        return list_files(folder)

    def hashes(self, folder: Path, names: Iterable[str]) -> dict[str, str]:
        """The SHA-256 of some of those."""
        return self.hasher.hashes(folder, names)

    @abstractmethod
    def ensure_local(self, path: Path) -> None:
        """Make sure that a folder is on this machine with its weights."""

    def upload(self, partial: Path) -> dict[str, str]:
        """Put this node's files of an entry under construction in their place, and hash them."""
        return self.hasher.hashes(partial)

    def find(self, kind: EntryKind, key: dict[str, Any]) -> Path | None:
        """The entry for a key, if it is there with every file as it was written."""
        entry = self._path(kind, key)
        if not self.has(kind, key):
            return None
        self.note_use(entry)
        return entry if self.is_intact(entry) else None

    @abstractmethod
    def copy_source(self, path: Path) -> Any:
        """A file of the store, as ``Bucket.receive`` takes it."""

    @abstractmethod
    def link(self, folder: Path, files: Mapping[str, Path]) -> None:
        """Give files of the store a second place in it, where possible without copying them."""

    def assemble(
        self, folder: Path, files: Mapping[str, Path], written: Mapping[str, bytes]
    ) -> None:
        """Make a folder of files of the store and some new ones. Its manifest comes last."""
        hashes = {
            name: self.hashes(path.parent, [path.name])[path.name] for name, path in files.items()
        }
        self.remove(folder)
        self.link(folder, files)
        for name, content in written.items():
            self.place(folder).write(name, content)
            hashes[name] = hashlib.sha256(content).hexdigest()
        self.place(folder).save(Manifest(key={}, files=hashes))

    def entry_name(self, path: Path) -> str:
        """The name of the entry that a path lies in; empty if there is none."""
        inside = [path.relative_to(self.root).as_posix()] if path.is_relative_to(self.root) else []
        return max(entry_names(inside), default="")

    @abstractmethod
    def unfinished(self) -> set[str]:
        """The entries that are being built, or whose building was interrupted."""

    @abstractmethod
    def is_busy(self, entry: Path) -> bool:
        """Whether a process is building an entry."""

    @abstractmethod
    def has(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        """Whether an entry has been committed. Its files are not read."""

    def is_started(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        """Return whether an unfinished attempt to build this entry has left files."""
        partial = self._path(kind, key).with_suffix(".partial")
        return bool(list_files(partial) or self.place(partial).names())

    def remove(self, entry: Path) -> None:
        """Delete an entry, or one under construction."""
        (entry / Manifest.file_name).unlink(missing_ok=True)
        shutil.rmtree(entry, ignore_errors=True)

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Be the only one, on any machine, to work on a path under :attr:`root`."""
        self.require_writable()
        path.parent.mkdir(parents=True, exist_ok=True)
        with holding(path.with_suffix(".lock"), path):
            yield

    def entry(
        self,
        kind: EntryKind,
        key: dict[str, Any],
        build: Callable[[Path], None],
        *,
        resume: bool = False,
        needs: Iterable[Path | None] = (),
    ) -> Path:
        """The entry for a key, built at most once however many processes ask.

        Args:
            kind: The store's subfolder.
            key: All that shapes the content, as JSON values.
            build: Fills the folder that it is given.
            resume: Hand ``build`` what an interrupted attempt left, not an empty folder.
            needs: What it is made from. The store keeps those for as long as it keeps this.
        """
        entry = self._path(kind, key)
        needs = list(needs)
        self.note_use(entry, needs)
        with ExitStack() as stack:
            if not (found := self.is_intact(entry)):
                stack.enter_context(self.locked(entry))
            if found or self.is_intact(entry):
                log.info("Reusing %s from an earlier run.", self.address(entry))
                return entry
            self._clear(entry)
            partial = entry.with_suffix(".partial")
            if not resume:
                self.remove(partial)
            partial.mkdir(exist_ok=True)
            (partial / Manifest.file_name).unlink(missing_ok=True)
            build(partial)
            self._commit(partial, entry, key)
            self.note_use(entry, needs)
        return entry

    @abstractmethod
    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        """The keys of one kind of entry, newest first."""

    @abstractmethod
    def listing(self) -> list[str]:
        """A path in each entry, and whatever lies beside the entries."""

    def note_use(self, entry: Path, needs: Iterable[Path | None] = ()) -> Use:
        """Record that an entry is wanted now, and what it is made from."""
        names = sorted({self.entry_name(path) for path in needs if path} - {""})
        use = Use(time=time.time(), needs=names)
        with suppress(OSError):  # A store that is only read needs no notes.
            self.place(self.root / USED / self.entry_name(entry)).save(use)
        return use

    def _path(self, kind: EntryKind, key: dict[str, Any]) -> Path:
        return self.root / kind / digest(key)[:24]

    @abstractmethod
    def is_intact(self, entry: Path) -> bool:
        """Whether a folder with a manifest has every file as it was written."""

    def _clear(self, entry: Path) -> None:
        if entry.exists():
            log.warning("%s was changed after it was stored; making it again.", self.address(entry))
            shutil.rmtree(entry)

    @abstractmethod
    def _commit(self, partial: Path, entry: Path, key: dict[str, Any]) -> None:
        """Write the manifest of a finished entry, and put the entry in its place."""
