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


class ModelCache:
    """Read-only access to the models in another store's folder. It is not itself a ``Store``.

    Entries are verified as in any store. The hashes that make this quick the next time are cached
    in ``reader``, the store of the run that uses the cache.
    """

    def __init__(self, reader: Store, root: Path) -> None:
        self._reader = reader
        self._store = FolderStore(reader.settings, root=root)
        self.root = self._store.root
        # With the store in a bucket, each pod has a new disk and would read all the weights again.
        notes = reader.root / "hashes"
        self._store.hasher = FileHasher(notes, None if reader.is_folder else reader.place(notes))

    def find(self, kind: EntryKind, key: dict[str, Any]) -> Path | None:
        """Return the entry for a key if it is intact. Unlike a store, this records no use."""
        entry = self._store.entry_path(kind, key)
        return entry if os.path.isdir(entry) and self._is_intact(entry) else None

    def keys(self, kind: EntryKind) -> list[dict[str, Any]]:
        """Return the keys of one kind of entry, or none if the cache cannot be read."""
        try:
            return self._store.keys(kind)
        except OSError as error:
            log.warning("The model cache %s cannot be read (%s).", self.root, error.strerror)
            return []

    def _is_intact(self, entry: Path) -> bool:
        try:
            if self._store.is_intact(entry):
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
        """Return where to download a damaged entry from, or None if the folder is usable."""
        if not (folder / Manifest.file_name).is_file() or self._is_intact(folder):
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
        """Describe a model in the cache, with the origin that it would have without a cache.

        The origin is part of a training's key, so using a cache must not change it.
        """
        reader = self._reader
        source = describe(folder, names, self._store)
        is_entry = (folder / Manifest.file_name).is_file()
        if is_entry or not in_step_pod() or folder.is_relative_to(reader.root):
            return source
        # Without a cache, a step would copy this folder into its store, under the given location.
        # Later steps get only the path, so a pvc:// location is recorded for them.
        notes = reader.place(reader.root / "locations")
        note = digest(str(folder))[:24]
        if isinstance(given, VolumeLocation):
            notes.write(note, str(given).encode())
        uri = (notes.read(note) or b"").decode() or source.origin.uri
        return dataclasses.replace(source, origin=source.origin.model_copy(update={"uri": uri}))


def open_model_cache(store: Store) -> ModelCache | None:
    """Open the cache that the environment names, unless it is missing or is the store itself."""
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
