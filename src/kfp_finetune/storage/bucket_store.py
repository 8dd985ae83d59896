"""A store in an S3 bucket. Each machine or pod mirrors the entries that it uses on its own disk.

S3 cannot rename a folder. So an entry's files are uploaded to their final prefix, and writing the
manifest, which comes last, commits the entry. A :class:`Lease` serves as its lock. A step's pod
mirrors an entry without its weights, because only the ranks need them.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import list_files
from kfp_finetune.core.locations import (
    STORE_VARIABLE,
    Location,
    S3Location,
    VolumeLocation,
    in_step_pod,
)
from kfp_finetune.core.logs import log
from kfp_finetune.errors import DamagedRecordError, SourceError, StoreError
from kfp_finetune.settings import StorageSettings
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.lease import Lease, remove_expired
from kfp_finetune.storage.locks import holding, if_free
from kfp_finetune.storage.manifests import DAMAGED, Manifest, Uploads
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.transfer.remote import INCOMPLETE, SourceChangedError, copy_files
from kfp_finetune.storage.transfer.s3 import S3Objects
from kfp_finetune.storage.usage import ENTRY, KINDS, EntryKind, entry_names

_IN_ENTRY = re.compile(rf"({ENTRY}|published/[\w.-]+/v\d+)(/.*)?")
"""Matches a path inside a folder that has a manifest: an entry or a published version."""


class BucketStore(Store):
    """``root`` is the local mirror, which may be lost between any two steps."""

    is_folder = False

    def __init__(
        self, settings: StorageSettings | None, *, location: S3Location, root: Path
    ) -> None:
        super().__init__(settings, root=root)
        self.location = location
        self._leases: dict[Path, Lease] = {}

    def __str__(self) -> str:
        return str(self.location)

    @cached_property
    def bucket(self) -> Bucket:
        """The prefix that holds the store."""
        return Bucket(self.location, self.settings)

    @property
    def environment(self) -> dict[str, str]:
        given = {
            # AWS_ENDPOINT_URL would also send the request for a role's credentials there.
            "AWS_ENDPOINT_URL_S3": self.settings.s3_endpoint,
            "AWS_REGION": self.settings.s3_region,
        }
        return {STORE_VARIABLE: str(self)} | {name: text for name, text in given.items() if text}

    def require_writable(self) -> None:
        super().require_writable()
        self._owner  # noqa: B018 (Its first use makes a test write to the bucket.)

    def place(self, path: Path) -> Bucket:
        return self.bucket / path.relative_to(self.root).as_posix()

    def address(self, path: Path) -> str:
        if not self._entry_of(path):
            return str(path)
        return f"{self}/{path.relative_to(self.root).as_posix()}"

    def locate(self, text: str, setting: str) -> Location:
        location = super().locate(text, setting)
        inside = _IN_ENTRY.fullmatch(str(location).removeprefix(f"{self}/"))
        if not (inside and isinstance(location, S3Location)) or ".." in inside[0].split("/"):
            return location
        if not self.is_intact(self.root / inside[1]):
            raise SourceError(
                f"{setting} is {location}, which is missing from the store or damaged. "
                "Rerun the step that makes it."
            )
        return self.root / inside[0]

    def local_path(self, location: Location) -> Path:
        if isinstance(location, VolumeLocation) and location.claim == self.settings.pvc_name:
            raise SourceError(f"The store is {self}, so {location} is not mounted. Use s3://.")
        return super().local_path(location)

    def names(self, folder: Path) -> list[str]:
        return sorted({*super().names(folder), *self._unfetched(folder)})

    def hashes(self, folder: Path, names: Iterable[str]) -> dict[str, str]:
        names = sorted(names)
        unfetched = self._unfetched(folder)
        local = super().hashes(folder, (name for name in names if name not in unfetched))
        return {name: unfetched.get(name) or local[name] for name in names}

    def ensure_local(self, path: Path) -> None:
        if (entry := self._entry_of(path)) and not self._mirror(entry, path):
            raise StoreError(
                f"{self.address(entry)} was changed or removed after it was stored. "
                "Run again to rebuild it."
            )

    def has(self, kind: EntryKind, key: dict[str, Any]) -> bool:
        return self._manifest(self.entry_path(kind, key)) is not None

    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        stored = (Path(kind, name) for name in (self.bucket / kind).names())
        found = (
            self._manifest(self.root / p.parent) for p in stored if p.name == Manifest.file_name
        )
        return [manifest.key for manifest in found if manifest]

    def remove(self, entry: Path) -> None:
        if (place := self.place(entry)).names():
            place.delete([Manifest.file_name])
            place.remove()
        super().remove(entry)

    def copy_source(self, path: Path) -> "Path | Bucket":
        return self.place(path) if path.is_relative_to(self.root) else path

    def link(self, folder: Path, files: Mapping[str, Path]) -> None:
        self.place(folder).receive({name: self.copy_source(path) for name, path in files.items()})

    def unfinished(self) -> set[str]:
        listing = self.listing()
        return entry_names(listing, ".partial") | entry_names(listing, ".lock")

    def busy(self, names: Iterable[str]) -> set[str]:
        leases = {f"{name}.lock" for name in names}
        for name in leases:
            # If a process of this machine left the lease, its file lock shows that it is dead.
            if (self.root / name).exists():
                with if_free(self.root / name) as is_free:
                    if is_free:
                        Lease(self.bucket, name, self._owner).release()
        return {name.removesuffix(".lock") for name in remove_expired(self.bucket, leases)}

    def listing(self) -> list[str]:
        stored = [f"{kind}/{name}" for kind in KINDS for name in (self.bucket / kind).names()]
        # A download that was cut off, or an entry that another machine pruned, is only here.
        mirrored = (path for kind in KINDS for path in (self.root / kind).glob("*/"))
        return stored + [path.relative_to(self.root).as_posix() for path in mirrored]

    def upload(self, partial: Path) -> dict[str, str]:
        files = super().upload(partial)
        entry = partial.with_suffix("")
        if self._manifest(entry):  # A job's nodes hold no lease, and may outlive their step's.
            raise StoreError(
                f"Another run has finished {self.address(entry)}. Run again to use its result."
            )
        self.place(entry).upload(partial, files)
        return files

    @contextlib.contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        with super().locked(path):
            name = path.with_suffix(".lock").relative_to(self.root).as_posix()
            self._leases[path] = Lease(self.bucket, name, self._owner)
            with self._leases[path].held():
                yield

    @cached_property
    def _owner(self) -> str:
        """The id of this mirror in leases. Its first use checks that the bucket is writable."""
        with holding(self.root / ".owner.lock"):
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
        return self._mirror(entry, weights_under=None if in_step_pod() else entry)

    def _remove_damaged(self, entry: Path) -> None:
        self.place(entry).delete([Manifest.file_name])
        super()._remove_damaged(entry)

    def _commit(self, partial: Path, entry: Path, key: dict[str, Any]) -> None:
        self._leases[entry].renew()
        place = self.place(entry)
        # A job's nodes upload their own files, and list them in this record.
        uploads = self.place(partial).load(Uploads)
        files = uploads.files if uploads else self.upload(partial)
        present = set(place.names())
        if missing := files.keys() - present:
            (self.place(partial) / Uploads.file_name).remove()
            raise StoreError(f"{place / min(missing)} vanished after its upload. Run again.")
        place.delete(present - files.keys())
        self._leases[entry].renew()
        place.save(Manifest(key=key, files=files))
        self.place(partial).remove()
        with holding(entry.with_suffix(".mirror")):
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
        if not self.is_intact(entry):
            raise StoreError(f"{place} was changed while it was being stored. Run again.")

    def _entry_of(self, path: Path) -> Path | None:
        if not path.is_relative_to(self.root):
            return None
        found = _IN_ENTRY.fullmatch(path.relative_to(self.root).as_posix())
        return self.root / found[1] if found else None

    def _manifest(self, entry: Path) -> Manifest | None:
        try:
            return self.place(entry).load(Manifest)
        except DamagedRecordError:
            return None

    def _unfetched(self, folder: Path) -> dict[str, str]:
        """Return the hashes, by name, of a folder's files that are only in the bucket."""
        if not (entry := self._entry_of(folder)):
            return {}
        paths = {entry / name: hashed for name, hashed in Manifest.read(entry).files.items()}
        return {
            path.relative_to(folder).as_posix(): hashed
            for path, hashed in paths.items()
            if path.is_relative_to(folder) and not path.exists()
        }

    def _mirror(self, entry: Path, weights_under: Path | None) -> bool:
        """Fetch and verify an entry, and return whether it is intact.

        Weights are fetched only if they lie under ``weights_under``. The processes of one
        machine share the download.
        """
        place = self.place(entry)
        manifest = self._manifest(entry)
        names = set(place.names()) if manifest else set()
        if manifest is None or manifest.files.keys() - names or DAMAGED in names:
            return False
        wanted = {
            name: hashed
            for name, hashed in manifest.files.items()
            if not name.endswith((".safetensors", ".gguf"))
            or (weights_under and (entry / name).is_relative_to(weights_under))
        }
        entry.mkdir(parents=True, exist_ok=True)
        with holding(entry.with_suffix(".mirror")):
            ignored = (INCOMPLETE, Manifest.file_name)
            local = [name for name in list_files(entry) if not name.startswith(ignored)]
            for name, hashed in self.hasher.hashes(entry, local).items():
                if manifest.files.get(name) != hashed:
                    (entry / name).unlink()
            for _ in range(2):  # The first try may resume a download of an older version.
                if missing := [name for name in wanted if not (entry / name).exists()]:
                    log.debug("Fetching %d files of %s", len(missing), place)
                    try:
                        copy_files(S3Objects(place.location, self.settings), missing, entry)
                    except SourceChangedError:  # Another run is deleting or rebuilding the entry.
                        shutil.rmtree(entry / INCOMPLETE, ignore_errors=True)
                        return False
                damaged = [
                    n for n, h in self.hasher.hashes(entry, missing).items() if h != wanted[n]
                ]
                for name in damaged:
                    (entry / name).unlink()
            if damaged:
                if self._manifest(entry) != manifest:  # It has been rebuilt meanwhile.
                    return False
                # Steps that do not fetch weights would go on trusting it. An entry is made again,
                # but a version needs its manifest to be repaired.
                if self.entry_name(entry):
                    place.delete([Manifest.file_name])
                else:
                    place.write(DAMAGED, b"")
                return False
            manifest.write(entry)
        return True
