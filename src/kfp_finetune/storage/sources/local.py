"""Files that are already on this machine's file system."""

import shutil
from pathlib import Path
from typing import Any, BinaryIO

from kfp_finetune.storage.store import Store
from kfp_finetune.storage.transfer.remote import Remote


class LocalFiles(Remote):
    """A file, or the files under a folder."""

    def __init__(self, path: Path, uri: str, store: Store) -> None:
        self.folder = path if path.is_dir() else path.parent
        self.names = store.names(path) if path.is_dir() else [path.name]
        self._uri = uri
        self._store = store

    def key(self, names: list[str]) -> dict[str, Any]:
        return {"uri": self._uri, "files": self._store.hashes(self.folder, names)}

    def append(self, name: str, file: BinaryIO) -> None:
        with (self.folder / name).open("rb") as source:
            source.seek(file.tell())
            shutil.copyfileobj(source, file)
