"""The store: a content-addressed cache of results, shared by all steps and runs.

A result is an *entry*: the folder ``<kind>/<digest of its key>``, where the key holds everything
that determines the content. The process that holds the entry's lock builds it in
``<entry>.partial``, and then commits it with a manifest of its files' hashes. An entry without a
manifest does not exist, and one whose files differ from the manifest is built again.

This module has what does not depend on where the entries are kept. ``folder_store`` and
``bucket_store`` have the rest.
"""

import hashlib
import os
import shutil
import tempfile
import time
import uuid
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
from kfp_finetune.errors import DamagedRecordError, SourceError, StoreError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.locks import holding
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.permissions import EVERYONE, Readers, may_hold_rows
from kfp_finetune.storage.places import Place
from kfp_finetune.storage.usage import USED, EntryKind, Use, entry_names
from kfp_finetune.storage.volumes import local_lock_cause, probe_volume

RESCUED = "rescued"
_WITH_EXPORTS = ("trainings", "exports")
"""A server may read a model in these entries, so only their files with rows are restricted."""
_WORK: dict[EntryKind, str] = {
    "prepared": "the prepared data", "searches": "the search", "trainings": "the training",
    "exports": "the export", "recipes": "the recipe's result", "ggufs": "the GGUF file",
}  # fmt: skip
"""The kinds whose reuse is worth a line in the log. A run asks for the others several times."""


def _log_reuse(kind: EntryKind, key: dict[str, Any], address: str) -> None:
    log.debug("Reusing %s.", address)
    if kind in _WORK:
        log.info("Reusing %s from the store.", _WORK[kind])
    elif kind in ("models", "datasets") and "uri" in key:
        log.info("Using the store's copy of %s.", key["uri"])


class Store(ABC):
    """The interface of a store. Get one from ``open_store``.

    ``root`` is the folder on this machine where entries are built and read.
    """

    is_folder: ClassVar[bool]
    """Whether every machine sees the files under ``root``, so that nothing has to be uploaded."""

    def __init__(self, settings: StorageSettings | None = None, *, root: Path) -> None:
        self.settings = settings or StorageSettings()
        self.root = root.absolute()
        self.hasher = FileHasher(self.root / "hashes")
        self._is_probed = False

    @abstractmethod
    def __str__(self) -> str:
        """Return the location of the store."""

    @property
    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The variables that tell a job's nodes where the store is. They hold no credentials."""

    # Building and finding entries.

    def entry(
        self,
        kind: EntryKind,
        key: dict[str, Any],
        build: Callable[[Path], None],
        *,
        resume: bool = False,
        needs: Iterable[Path | None] = (),
        readers: Readers = EVERYONE,
    ) -> Path:
        """Return the entry for a key. It is built at most once, however many processes ask.

        Args:
            kind: The store's subfolder.
            key: Everything that determines the content, as JSON values.
            build: Fills the folder that it is given.
            resume: Give ``build`` what an interrupted attempt left, not an empty folder.
            needs: The entry's inputs. Pruning keeps them for as long as it keeps the entry.
            readers: Who may read the rows that it is made from, if those are not in ``needs``.
        """
        entry = self.entry_path(kind, key)
        needs = list(needs)
        if kind != "recipes":  # A recipe's folder holds only models.
            readers = Readers.common([readers, *map(self.readers_of, filter(None, needs))])
        self.note_use(entry, needs)
        with ExitStack() as stack:
            if not (found := self.is_intact(entry)):
                stack.enter_context(self.locked(entry))
            # Another process may have built the entry while this one waited for the lock.
            if found or self.is_intact(entry):
                _log_reuse(kind, key, self.address(entry))
                self._restrict(entry, readers)
                return entry
            self.rescue(entry)
            self._remove_damaged(entry)
            partial = entry.with_suffix(".partial")
            if not resume:
                self.remove(partial)
            partial.mkdir(exist_ok=True)
            self._restrict(partial, readers)
            (partial / Manifest.file_name).unlink(missing_ok=True)
            build(partial)
            self._commit(partial, entry, key)
            self._restrict(entry, readers)
            self.note_use(entry, needs)
        return entry

    def readers_of(self, path: Path) -> Readers:
        """Return who may read the rows of an entry, or of prepared data that lies elsewhere."""
        if name := self.entry_name(path):
            manifest = self.root / name / Manifest.file_name
            return Readers.by_mode(manifest) if manifest.exists() else EVERYONE
        readers = Readers.by_mode if path.is_relative_to(self.root) else Readers.of
        return Readers.common(map(readers, path.glob("eval/*.arrow")))

    def _restrict(self, entry: Path, readers: Readers) -> None:
        """Restrict an entry's rows, and its manifest, whose mode later entries go by."""
        if readers == EVERYONE:
            return
        if entry.parent.name not in _WITH_EXPORTS:
            readers.restrict(entry)
        for name in filter(may_hold_rows, list_files(entry)):
            readers.restrict(entry / name)

    def entry_path(self, kind: EntryKind, key: dict[str, Any]) -> Path:
        """Return the folder that a key's entry has, or would have."""
        return self.root / kind / digest(key)[:24]

    def trials_path(self, search: Path) -> Path:
        """Return the folder that holds a search's trials while its entry is being built."""
        return self.root / "trials" / search.stem

    def find(self, kind: EntryKind, key: dict[str, Any]) -> Path | None:
        """Return the entry for a key if it exists and is intact."""
        if not self.has(kind, key):
            return None
        entry = self.entry_path(kind, key)
        last = self.last_use(entry)
        self.note_use(entry, (self.root / name for name in last.needs) if last else ())
        return entry if self.is_intact(entry) else None

    @abstractmethod
    def has(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        """Return whether an entry has been committed, without verifying its files."""

    def is_started(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        """Return whether an unfinished attempt to build an entry has left files."""
        partial = self.entry_path(kind, key).with_suffix(".partial")
        return bool(list_files(partial) or self.place(partial).names())

    @abstractmethod
    def is_intact(self, entry: Path) -> bool:
        """Return whether a folder has a manifest, and exactly the files that it lists."""

    @abstractmethod
    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        """Return the keys of all committed entries of one kind."""

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        """Hold a lock on a path under :attr:`root` that excludes all processes on all machines."""
        self.require_writable()
        path.parent.mkdir(parents=True, exist_ok=True)
        with holding(path.with_suffix(".lock"), path):
            yield

    def require_writable(self) -> None:
        """Raise if this process cannot write to the store, or its file system cannot hold one."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
            if not self._is_probed:
                self._probe()
        except OSError as error:
            fix = f"choose another with {STORE_VARIABLE}"
            if in_step_pod():
                fix = "run kubectl create -f manifests/own-volume.yaml once"
            raise StoreError(
                f"Cannot write to the store {self.root}: {error.strerror}. Make it a folder that "
                f"user {os.getuid()} can write to: {fix}."
            ) from None

    def _probe(self) -> None:
        probe_volume(self.root)
        self._is_probed = True
        if self.is_folder and in_step_pod() and (cause := local_lock_cause(self.root)):
            log.warning(
                "%s is mounted with %s, so other nodes may not see its locks: start one run at a "
                "time on it, or use a volume with shared locks or a store in a bucket.",
                self,
                cause,
            )

    def _remove_damaged(self, entry: Path) -> None:
        if entry.exists():
            log.warning("%s was changed after it was stored; making it again.", self.address(entry))
            shutil.rmtree(entry)

    @abstractmethod
    def _commit(self, partial: Path, entry: Path, key: dict[str, Any]) -> None:
        """Write the manifest of a finished entry, and move the entry into its place."""

    # Translating between the locations that steps exchange and paths on this machine.

    @abstractmethod
    def address(self, path: Path) -> str:
        """Return the location by which a step on another machine can :meth:`locate` a path."""

    def locate(self, text: str, setting: str) -> Location:
        """Parse a location. An :meth:`address` in this store becomes a path on this machine."""
        return parse_location(text, setting)

    def local_path(self, location: Location) -> Path:
        """Return where a path or a ``pvc://`` location is in this process's file system."""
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

    def folder(self, text: str, setting: str) -> Path:
        """Return the local folder that an earlier step's output names."""
        return self.local_path(self.locate(text, setting))

    @abstractmethod
    def place(self, path: Path) -> Place:
        """Return the shared folder or bucket prefix that a path under :attr:`root` stands for."""

    # Reading and copying files. Those of a bucket may not be on this machine yet.

    def names(self, folder: Path) -> list[str]:
        """List the files under a folder, including those that have not been fetched."""
        return list_files(folder)

    def hashes(self, folder: Path, names: Iterable[str]) -> dict[str, str]:
        """Return the SHA-256 of files under a folder, including ones that have not been fetched."""
        return self.hasher.hashes(folder, names)

    @abstractmethod
    def ensure_local(self, path: Path) -> None:
        """Fetch the files of a folder that are not on this machine yet, such as its weights."""

    def upload(self, partial: Path) -> dict[str, str]:
        """Share this node's files of an unfinished entry, and return their hashes."""
        return self.hasher.hashes(partial)

    @abstractmethod
    def copy_source(self, path: Path) -> Any:
        """Return the path or object from which ``Bucket.receive`` can copy a file of the store."""

    @abstractmethod
    def link(self, folder: Path, files: Mapping[str, Path]) -> None:
        """Put files of the store into one of its folders, by hard link or server-side copy."""

    def assemble(
        self, folder: Path, files: Mapping[str, Path], written: Mapping[str, bytes]
    ) -> None:
        """Fill a folder with linked ``files`` and newly ``written`` ones, and then a manifest."""
        hashes = {
            name: self.hashes(path.parent, [path.name])[path.name] for name, path in files.items()
        }
        self.rescue(folder)
        self.remove(folder)
        self.link(folder, files)
        for name, content in written.items():
            self.place(folder).create(name, content)
            hashes[name] = hashlib.sha256(content).hexdigest()
        self.place(folder).create(Manifest.file_name, Manifest(key={}, files=hashes).as_bytes())

    # What pruning needs.

    def note_use(self, entry: Path, needs: Iterable[Path | None] = ()) -> Use:
        """Record that an entry is in use now, and which entries it is made from."""
        names = sorted({self.entry_name(path) for path in needs if path} - {""})
        use = Use(time=time.time(), needs=names)
        with suppress(OSError):  # A read-only store cannot be pruned either.
            self.place(self.root / USED / self.entry_name(entry)).save(use)
        return use

    def last_use(self, entry: Path) -> Use | None:
        """Return the note of an entry's last use, unless it is missing or damaged."""
        try:
            return self.place(self.root / USED / self.entry_name(entry)).load(Use)
        except DamagedRecordError:
            return None

    def entry_name(self, path: Path) -> str:
        """Return the name of the entry that contains a path, or "" if none does."""
        if not path.is_relative_to(self.root):
            return ""
        return max(entry_names([path.relative_to(self.root).as_posix()]), default="")

    @abstractmethod
    def listing(self) -> list[str]:
        """Return at least one relative path for each entry, unfinished entry and lock."""

    @abstractmethod
    def unfinished(self) -> set[str]:
        """Return the names of the entries that are being built, or whose build was interrupted."""

    @abstractmethod
    def busy(self, names: Iterable[str]) -> set[str]:
        """Return those of some entries' names whose lock a live process holds.

        Locks that dead processes have left are removed.
        """

    def rescue(self, entry: Path) -> None:
        """Save the files that someone has added to an entry or a version that is to be deleted."""
        try:
            manifest = self.place(entry).load(Manifest)
        except DamagedRecordError:
            return
        if not manifest:
            return
        added = {
            name: entry / name
            for name in set(self.place(entry).names()) - {*manifest.files, Manifest.file_name}
            # What a link points at is not deleted with it.
            if "__pycache__" not in name and (entry / name).resolve() == entry.resolve() / name
        }
        if added:
            folder = self.root / RESCUED / entry.relative_to(self.root) / uuid.uuid4().hex[:8]
            self.link(folder, added)
            log.warning(
                "%s is being deleted. The files that were added to it, such as %s, are now in %s.",
                self.address(entry),
                min(added),
                self.place(folder),
            )

    def remove(self, entry: Path) -> None:
        """Delete an entry, finished or not. The manifest goes first, which uncommits it."""
        (entry / Manifest.file_name).unlink(missing_ok=True)
        shutil.rmtree(entry, ignore_errors=True)
