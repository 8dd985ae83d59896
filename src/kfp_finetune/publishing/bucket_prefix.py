"""Copying a version to a prefix in a bucket, as ``v<N>/`` beside the file ``current``."""

import re
from functools import cached_property
from pathlib import Path

from kfp_finetune.core.locations import S3Location
from kfp_finetune.errors import TransferError
from kfp_finetune.publishing.card import CARD_FILE, subject_of
from kfp_finetune.publishing.destination import Copy, Destination
from kfp_finetune.publishing.shared_files import shared_files
from kfp_finetune.storage.bucket import Bucket
from kfp_finetune.storage.export_files import is_export_file
from kfp_finetune.storage.versions import Version

_CURRENT = "current"
_EXPORTED = re.compile(r"(v\d+)/(?:model|adapter)/(.+)")


class BucketDestination(Destination):
    """A prefix. Other objects may lie under it, as long as they are in no version's way."""

    @cached_property
    def _bucket(self) -> Bucket:
        assert isinstance(self.location, S3Location)
        return Bucket(self.location, self.history.store.settings)

    def uri_of(self, version: Version) -> str:
        return f"{self.location}/v{version.number}/{version.export}"

    def check(self) -> None:
        self._inspect(f"v{self.history.next_number()}", set(), self._bucket.read(Copy.file_name))

    def write(self, version: Version) -> None:
        bucket, tag = self._bucket, f"v{version.number}"
        shared = shared_files(self.history, version)
        files = {f"{tag}/{name}": content for name, content in shared.items()}
        record, etag = bucket.read_version(Copy.file_name)
        own = self._inspect(tag, set(files), record)
        # The record comes first, so that the files of an interrupted copy are known to be ours.
        noted = self._record({*own, *files, _CURRENT})
        if not bucket.write_if(Copy.file_name, noted.as_bytes(), etag):
            raise TransferError(f"Another run has begun to copy its model to {self.location}.")
        store = self.history.store
        bucket.receive({n: store.copy_source(f) for n, f in files.items() if isinstance(f, Path)})
        for name, content in files.items():
            if isinstance(content, bytes):
                bucket.write(name, content)
        bucket.delete(name for name in own - files.keys() if name.startswith(f"{tag}/"))
        bucket.write(_CURRENT, tag.encode())

    def _inspect(self, tag: str, wanted: set[str], record: bytes | None) -> set[str]:
        """Return our files under the prefix, if a version with some files may be written there."""
        present = set(self._bucket.names())
        if record is None:
            found = self._unrecorded(present)
        else:
            found = Copy.parse(record, f"{self.location}/{Copy.file_name}")
        own = present.intersection(found.files if found else ())
        in_folder = {name for name in present if name.startswith(f"{tag}/")}
        # What someone has added to a version of ours stays beside it.
        in_the_way = wanted if in_folder & own else in_folder
        self._refuse_files((present - own) & {_CURRENT, *in_the_way})
        self._require_ours(found)
        return own

    def _unrecorded(self, present: set[str]) -> Copy | None:
        """Recognise the copies of release 0.1.0 by their cards and their files' names."""
        tags = {name.partition("/")[0] for name in present if name.endswith(f"/{CARD_FILE}")}
        cards = {t: self._bucket.read(f"{t}/{CARD_FILE}") for t in tags if re.fullmatch(r"v\d+", t)}
        cards = {tag: card for tag, card in cards.items() if subject_of(card or b"")}
        exported = (
            found[0]
            for found in map(_EXPORTED.fullmatch, present)
            if found and found[1] in cards and is_export_file(found[2])
        )
        # There is no current if the first copy was interrupted.
        current = (self._bucket.read(_CURRENT) or b"v1").decode(errors="replace").strip()
        files = [_CURRENT, *(f"{tag}/{CARD_FILE}" for tag in cards), *exported]
        return self._record_from_card(cards.get(current), files)
