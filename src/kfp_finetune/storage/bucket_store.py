"""A store in a bucket. Each machine or pod mirrors the entries that it uses on its own disk.

An entry's files are uploaded first and its manifest last, which commits it. A step's pod leaves
the weights in the bucket: only the ranks need them.
"""

import contextlib
import os
import re
import shutil
import signal
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from kfp_finetune.core.hashing import digest, list_files
from kfp_finetune.core.locations import (
    STORE_MOUNT,
    STORE_VARIABLE,
    Location,
    S3Location,
    VolumeLocation,
    in_step_pod,
)
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, StoreError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.lease import EXPIRY_SECONDS, Lease
from kfp_finetune.storage.manifests import Manifest, Uploads
from kfp_finetune.storage.roots import cache_folder, named_bucket
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.transfer.remote import copy_files
from kfp_finetune.storage.transfer.s3 import S3Objects
from kfp_finetune.storage.usage import ENTRY, KINDS, EntryKind, entry_names

_IN_ENTRY = re.compile(rf"({ENTRY}|published/[\w.-]+/v\d+)(/.*)?")


class BucketStore(Store):
    """``root`` is the mirror. It may be lost at any time between two steps."""

    is_folder = False

    def __init__(
        self,
        settings: StorageSettings | None = None,
        root: Path | None = None,
        location: S3Location | None = None,
    ) -> None:
        location = location or named_bucket()
        assert location
        self.location = location
        mirror = cache_folder() / "buckets" / digest(str(location))[:12]
        super().__init__(settings, root or (STORE_MOUNT if STORE_MOUNT.is_dir() else mirror))
        self._leases: dict[Path, Lease] = {}

    def __str__(self) -> str:
        return str(self.location)

    @cached_property
    def bucket(self) -> Bucket:
        """The store itself."""
        return Bucket(self.location, self.settings)

    @property
    def environment(self) -> dict[str, str]:
        given = {
            "AWS_ENDPOINT_URL": self.settings.s3_endpoint,
            "AWS_REGION": self.settings.s3_region,
        }
        return {STORE_VARIABLE: str(self)} | {name: text for name, text in given.items() if text}

    def require_writable(self) -> None:
        super().require_writable()
        self._owner  # noqa: B018

    def place(self, path: Path) -> Bucket:
        return self.bucket / path.relative_to(self.root).as_posix()

    def address(self, path: Path) -> str:
        return (
            f"{self}/{path.relative_to(self.root).as_posix()}"
            if self._entry_of(path)
            else str(path)
        )

    def locate(self, text: str, setting: str) -> Location:
        location = super().locate(text, setting)
        inside = _IN_ENTRY.fullmatch(str(location).removeprefix(f"{self}/"))
        if not (inside and isinstance(location, S3Location)) or ".." in inside[0].split("/"):
            return location
        if not self.is_intact(self.root / inside[1]):
            raise SourceError(
                f"{setting} is {location}, which the store does not hold whole. Run the step "
                "that makes it again."
            )
        return self.root / inside[0]

    def local_path(self, location: Location) -> Path:
        if isinstance(location, VolumeLocation) and location.claim == self.settings.pvc_name:
            raise SourceError(f"The store is {self}, so {location} is not mounted. Use s3://.")
        return super().local_path(location)

    def names(self, folder: Path) -> list[str]:
        return sorted({*super().names(folder), *self._left_in_bucket(folder)})

    def hashes(self, folder: Path, names: Iterable[str]) -> dict[str, str]:
        left, ordered = self._left_in_bucket(folder), sorted(names)
        here = super().hashes(folder, (name for name in ordered if name not in left))
        return {name: left.get(name) or here[name] for name in ordered}

    def ensure_local(self, path: Path) -> None:
        if (entry := self._entry_of(path)) and not self._mirror(entry, path):
            raise StoreError(
                f"{self.address(entry)} was changed or removed after it was stored. "
                "Run again, and it is made anew."
            )

    def has(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        return self._manifest(self._path(kind, key)) is not None

    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        """The keys of one kind of entry."""
        stored = (Path(kind, name) for name in (self.bucket / kind).names())
        found = (
            self._manifest(self.root / p.parent) for p in stored if p.name == Manifest.file_name
        )
        return [manifest.key for manifest in found if manifest]

    def remove(self, entry: Path) -> None:
        self.place(entry).delete([Manifest.file_name])
        self.place(entry).remove()
        super().remove(entry)

    def copy_source(self, path: Path) -> "Path | Bucket":
        return self.place(path) if path.is_relative_to(self.root) else path

    def link(self, folder: Path, files: Mapping[str, Path]) -> None:
        self.place(folder).receive({name: self.copy_source(path) for name, path in files.items()})

    def unfinished(self) -> set[str]:
        listing = self.listing()
        return entry_names(listing, ".partial") | entry_names(listing, ".lock")

    def is_busy(self, entry: Path) -> bool:
        name = entry.with_suffix(".lock").relative_to(self.root).as_posix()
        if (first := self.bucket.read(name)) is None:
            return False
        for _ in range(10):  # A lease that is held keeps changing.
            time.sleep(EXPIRY_SECONDS / 10)
            if self.bucket.read(name) != first:
                return True
        return False

    def listing(self) -> list[str]:
        return [f"{kind}/{name}" for kind in KINDS for name in (self.bucket / kind).names()]

    def upload(self, partial: Path) -> dict[str, str]:
        files = super().upload(partial)
        self.place(partial.with_suffix("")).upload(partial, files)
        return files

    @contextlib.contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        with super().locked(path):
            name = path.with_suffix(".lock").relative_to(self.root).as_posix()
            self._leases[path] = Lease(self.bucket, name, self._owner)
            # Going on after losing it would mix two runs' files, so the step stops as on SIGTERM.
            with self._leases[path].held(lambda: os.kill(os.getpid(), signal.SIGTERM)):
                yield

    @cached_property
    def _owner(self) -> str:
        """A name for this disk. Asking for it first also proves that the bucket can be written."""
        with FileLock(self.root / ".owner.lock"):
            if not (path := self.root / ".owner").exists():
                path.write_text(uuid.uuid4().hex)
        owner = path.read_text()
        probe = f".probe-{owner}-{os.getpid()}"
        self.bucket.write(probe, b"")
        ignores_conditions = self.bucket.write_if(probe, b"again")
        self.bucket.delete([probe])
        if ignores_conditions:
            log.warning("%s ignores conditional writes: start one run at a time on it.", self)
        return owner

    def is_intact(self, entry: Path) -> bool:
        return self._mirror(entry, None if in_step_pod() else entry)

    def _clear(self, entry: Path) -> None:
        self.place(entry).delete([Manifest.file_name])
        super()._clear(entry)

    def _commit(self, partial: Path, entry: Path, key: dict[str, Any]) -> None:
        self._leases[entry].renew()
        place, uploads = self.place(entry), self.place(partial).load(Uploads)
        files = uploads.files if uploads else self.upload(partial)
        present = set(place.names())
        if missing := files.keys() - present:
            (self.place(partial) / Uploads.file_name).remove()
            raise StoreError(f"{place / min(missing)} vanished after its upload. Run again.")
        place.delete(present - files.keys())
        self._leases[entry].renew()
        place.save(Manifest(key=key, files=files))
        self.place(partial).remove()
        with FileLock(entry.with_suffix(".mirror")):
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
        if not self.is_intact(entry):
            raise StoreError(f"{place} was changed while it was being stored. Run again.")

    def _entry_of(self, path: Path) -> Path | None:
        inside = path.is_relative_to(self.root) and path.relative_to(self.root).as_posix()
        return self.root / found[1] if inside and (found := _IN_ENTRY.fullmatch(inside)) else None

    def _manifest(self, entry: Path) -> Manifest | None:
        try:
            return self.place(entry).load(Manifest)
        except (ValueError, KeyError, TypeError):
            return None

    def _left_in_bucket(self, folder: Path) -> dict[str, str]:
        """The hashes of the files under a folder of the mirror that have not been fetched."""
        if not (entry := self._entry_of(folder)):
            return {}
        paths = {entry / name: hashed for name, hashed in Manifest.read(entry).files.items()}
        return {
            path.relative_to(folder).as_posix(): hashed
            for path, hashed in paths.items()
            if path.is_relative_to(folder) and not path.exists()
        }

    def _mirror(self, entry: Path, weights_under: Path | None) -> bool:
        """Bring an entry here, once for all processes, and say whether it is whole."""
        manifest, place = self._manifest(entry), self.place(entry)
        if manifest is None or manifest.files.keys() - set(place.names()):
            return False
        wanted = {
            name: hashed
            for name, hashed in manifest.files.items()
            if not name.endswith(".safetensors")
            or (weights_under and (entry / name).is_relative_to(weights_under))
        }
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".mirror")):
            here = [
                n
                for n in list_files(entry)
                if not n.startswith((".incomplete", Manifest.file_name))
            ]
            for name, hashed in self.hasher.hashes(entry, here).items():
                if manifest.files.get(name) != hashed:
                    (entry / name).unlink()
            for _ in range(2):  # The first try may continue a download of an older version.
                if missing := [name for name in wanted if not (entry / name).exists()]:
                    log.debug("Fetching %d files of %s", len(missing), place)
                    copy_files(S3Objects(place.location, self.settings), missing, entry)
                damaged = [
                    n for n, h in self.hasher.hashes(entry, missing).items() if h != wanted[n]
                ]
                for name in damaged:
                    (entry / name).unlink()
            if damaged:
                place.delete([Manifest.file_name])  # Or no step that skips weights would know.
                return False
            manifest.write(entry)
        return True
