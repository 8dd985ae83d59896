"""Delivering to a prefix in a bucket.

A bucket cannot swap a folder atomically. So ``result.json`` is absent while the server copies the
files from ``.incoming`` into place.
"""

import uuid
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from kfp_finetune.core.locations import S3Location
from kfp_finetune.records import Result
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.lease import Lease
from kfp_finetune.storage.output_files import (
    INCOMING,
    Marker,
    NewFile,
    OutputFiles,
    Written,
    top_of,
)
from kfp_finetune.storage.store import Store


class BucketOutput(OutputFiles):
    """An output prefix. Its lock is a lease, which is renewed before each step that changes it."""

    def __init__(self, location: S3Location, store: Store) -> None:
        self._bucket = Bucket(location, store.settings)
        super().__init__(self._bucket, store)
        self._incoming = self._bucket / INCOMING
        self._lease = Lease(self._bucket, ".contents.lock", uuid.uuid4().hex)

    def locked(self) -> AbstractContextManager[None]:
        return self._lease.held()

    def top_names(self) -> set[str]:
        return self._bucket.top_names()

    def names(self, tops: Collection[str]) -> set[str]:
        return {name for name in self._bucket.names() if top_of(name) in tops}

    def _whole(self, files: Mapping[str, NewFile], noted: Mapping[str, Written]) -> set[str]:
        etags = self._bucket.etags()
        return {
            name
            for name, file in files.items()
            if noted[name] == Written(sha256=file.sha256, etag=etags.get(name, ""))
        }

    def _stage(self, changed: Mapping[str, NewFile], beside: Collection[str]) -> None:
        def origin(path: Path) -> Path | Bucket:
            is_stored = self.store.address(path) != str(path)
            return self.store.copy_source(path) if is_stored else path

        self._lease.renew()
        self._incoming.receive({name: origin(file.source) for name, file in changed.items()})

    def _commit(self, marker: Marker) -> None:
        self._lease.renew()
        super()._commit(marker)

    def _move_into_place(self, marker: Marker, pending: dict[str, Written]) -> dict[str, Written]:
        staged = {name: self._incoming / name for name in self._incoming.names() if name in pending}
        last = {name: staged.pop(name) for name in [Result.file_name] if name in staged}
        stale = self.own(marker, self.names(marker.replacing)) - pending.keys()
        self._lease.renew()
        self._bucket.delete([*last, *stale])
        for files in (staged, last):
            self._bucket.receive(files)
            self._lease.renew()
        etags = self._bucket.etags()
        return pending | {
            name: Written(sha256=pending[name].sha256, etag=etags.get(name, ""))
            for name in (*staged, *last)
        }

    def _remove_scratch(self) -> None:
        if names := self._incoming.names():
            self._lease.renew()
            self._incoming.delete(names)
