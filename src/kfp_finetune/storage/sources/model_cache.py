"""A model cache: the folder of another store, which several teams read and none of them writes."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import FileHasher, digest
from kfp_finetune.core.locations import (
    MODEL_CACHE_VARIABLE,
    HubLocation,
    Location,
    S3Location,
    VolumeLocation,
    in_step_pod,
    parse_location,
)
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, StoreError
from kfp_finetune.storage.folder_store import FolderStore
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.sources.source import Source, describe
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.usage import EntryKind


class ModelCache(FolderStore):
    """It is verified like any store, but the hashes are noted in the store of whoever reads it."""

    def __init__(self, reader: Store, root: Path) -> None:
        super().__init__(reader.settings, root)
        self._reader = reader
        # With the store in a bucket, each pod has a new disk and would read all the weights again.
        notes = reader.root / "hashes"
        self.hasher = FileHasher(notes, None if reader.is_folder else reader.place(notes))

    def find(self, kind: EntryKind, key: dict[str, Any]) -> Path | None:
        """The entry for a key, if it is whole. Its use is not noted."""
        entry = self._path(kind, key)
        return entry if os.path.isdir(entry) and self.is_intact(entry) else None

    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        try:
            return super().keys(kind)
        except OSError as error:
            log.warning("The model cache %s cannot be read (%s).", self, error.strerror)
            return []

    def is_intact(self, entry: Path) -> bool:
        try:
            if super().is_intact(entry):
                return True
            fault = "is damaged"
        except (OSError, StoreError) as error:
            fault = f"cannot be read ({error})"
        log.warning(
            "%s in the model cache %s, so it is not used. Whoever keeps the cache can download "
            "that model into it again.",
            entry,
            fault,
        )
        return False

    def source_if_damaged(self, folder: Path) -> HubLocation | S3Location | None:
        """Where to download a damaged entry from. None if the folder can be used as it is."""
        if not (folder / Manifest.file_name).is_file() or self.is_intact(folder):
            return None
        with contextlib.suppress(OSError, ValueError, KeyError):
            key = Manifest.read(folder).key
            source = parse_location(key["uri"], "model")
            if isinstance(source, HubLocation):
                return HubLocation(source.repo, key["revision"])
            if isinstance(source, S3Location):
                return source
        raise SourceError(
            f"{folder} in the model cache is damaged, and names no source to download it from. "
            "Give the model as hf:// or s3://, or have it put into the cache again."
        )

    def describe(self, folder: Path, names: list[str], given: Location) -> Source:
        """A model in the cache, with the origin that it would have without a cache."""
        source, reader = describe(folder, names, self), self._reader
        is_plain = not (folder / Manifest.file_name).is_file()
        if not (is_plain and in_step_pod()) or folder.is_relative_to(reader.root):
            return source
        # A step would have copied this folder into its store, under the location that was given.
        # The later steps are handed only the path, so a pvc:// location is noted for them.
        notes, note = reader.place(reader.root / "locations"), digest(str(folder))[:24]
        if isinstance(given, VolumeLocation):
            notes.write(note, str(given).encode())
        uri = (notes.read(note) or b"").decode() or source.origin.uri
        return dataclasses.replace(source, origin=source.origin.model_copy(update={"uri": uri}))


def open_model_cache(store: Store) -> ModelCache | None:
    """The cache that the environment names, unless it is missing or is the store itself."""
    if not (named := os.environ.get(MODEL_CACHE_VARIABLE)):
        return None
    root = parse_location(named, MODEL_CACHE_VARIABLE)
    if not isinstance(root, Path):
        raise SourceError(f"{MODEL_CACHE_VARIABLE} is {root}, but it must be a folder.")
    if os.path.realpath(root) == os.path.realpath(store.root):  # The cache is being filled.
        return None
    if not os.path.isdir(root) or not os.access(root, os.R_OK | os.X_OK):
        log.warning(
            "The model cache %s is missing or closed to this user, so models are downloaded. "
            "Check %s, and that the cache is mounted there.",
            root,
            MODEL_CACHE_VARIABLE,
        )
        return None
    return ModelCache(store, root)
