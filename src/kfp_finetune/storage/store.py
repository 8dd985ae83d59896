"""The store: the one place, shared by all steps and runs, where results are kept by content.

An entry is built under a temporary name by whoever holds its lock, gets a manifest of its files,
and is then renamed into place. The locks are the kernel's, so they end with their process.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kfp_finetune.errors import FinetuneError, SourceError, StoreError
from kfp_finetune.hashing import FileHasher, digest, list_files
from kfp_finetune.locations import (
    OTHER_CLAIMS,
    STORE_MOUNT,
    STORE_VARIABLE,
    Location,
    VolumeLocation,
    in_step_pod,
    parse_location,
)
from kfp_finetune.logs import log
from kfp_finetune.records import Record
from kfp_finetune.settings import StorageSettings


class Manifest(Record):
    """What an entry was made from, and the SHA-256 of each of its files."""

    file_name = ".manifest.json"

    key: dict[str, Any]
    files: dict[str, str]


def default_root() -> Path:
    """``KFP_FINETUNE_STORE``, else the mounted claim, else a folder in the user's cache."""
    if chosen := os.environ.get(STORE_VARIABLE):
        root = parse_location(chosen, STORE_VARIABLE)
        if not isinstance(root, Path):
            raise SourceError(f"{STORE_VARIABLE} is {root}, but it must be a folder.")
        return root
    if STORE_MOUNT.is_dir():
        return STORE_MOUNT
    if in_step_pod():
        raise StoreError(
            f"No volume is mounted at {STORE_MOUNT}, so the next step could not see this one's "
            "work. Call kfp_finetune.components.use_store(task) on every task."
        )
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kfp-finetune", "store")


class Store:
    """A folder of entries, and the way to the other places that a location can name."""

    def __init__(self, settings: StorageSettings | None = None, root: Path | None = None) -> None:
        self.settings = settings or StorageSettings()
        self.root = (root or default_root()).absolute()
        self.hasher = FileHasher(self.root / "hashes")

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

    def folder(self, text: str, setting: str) -> Path:
        """The folder that an earlier step's output names."""
        return self.local_path(parse_location(text, setting))

    def find(self, kind: str, key: dict[str, Any]) -> Path | None:
        """The entry for a key, if it is there with every file as it was written."""
        entry = self._path(kind, key)
        try:
            files = Manifest.read(entry).files
            present = set(list_files(entry)) - {Manifest.file_name}
            intact = present == set(files) and self.hasher.hashes(entry, files) == files
        except (SourceError, FileNotFoundError, ValueError, KeyError):
            return None
        return entry if intact else None

    def entry(
        self,
        kind: str,
        key: dict[str, Any],
        build: Callable[[Path], None],
        *,
        resume: bool = False,
    ) -> Path:
        """The entry for a key, built at most once however many processes ask.

        Args:
            kind: The store's subfolder.
            key: All that shapes the content, as JSON values.
            build: Fills the folder that it is given.
            resume: Hand ``build`` what an interrupted attempt left, not an empty folder.
        """
        entry = self._path(kind, key)
        with self._unless_built(kind, key) as needed:
            if not needed:
                log.info("Reusing %s from an earlier run.", entry)
                return entry
            if entry.exists():
                log.warning("%s was changed after it was stored; making it again.", entry)
                shutil.rmtree(entry)
            partial = entry.with_suffix(".partial")
            if partial.exists() and not resume:
                shutil.rmtree(partial)
            partial.mkdir(exist_ok=True)
            (partial / Manifest.file_name).unlink(missing_ok=True)
            build(partial)
            Manifest(key=key, files=self.hasher.hashes(partial, list_files(partial))).write(partial)
            partial.rename(entry)
        return entry

    def keys(self, kind: str) -> list[dict[str, Any]]:
        """The keys of one kind of entry, newest first."""
        manifests = (self.root / kind).glob(f"*[0-9a-f]/{Manifest.file_name}")
        newest_first = sorted(manifests, key=lambda path: path.stat().st_mtime, reverse=True)
        found = []
        for path in newest_first:
            with suppress(
                FinetuneError, ValueError, KeyError
            ):  # One damaged entry blocks no other.
                found.append(Manifest.read(path.parent).key)
        return found

    def _path(self, kind: str, key: dict[str, Any]) -> Path:
        return self.root / kind / digest(key)[:24]

    @contextmanager
    def _unless_built(self, kind: str, key: dict[str, Any]) -> Iterator[bool]:
        """Yield whether the entry has to be built, holding its lock if so."""
        if self.find(kind, key):
            yield False
            return
        entry = self._path(kind, key)
        self.require_writable()
        entry.parent.mkdir(exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another run that is making %s", entry)
            lock.acquire()
        try:
            yield not self.find(kind, key)
        finally:
            lock.release()
