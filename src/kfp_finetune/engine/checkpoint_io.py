"""torch's distributed-checkpoint reader and writer, for a folder or for a prefix in a bucket."""

import contextlib
from collections.abc import Iterator
from typing import Any

import fsspec
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystemBase

from kfp_finetune.storage.places import Folder, Place

_READ_AHEAD_BYTES = 1 << 18
"""By default, s3fs would read 50 MB beyond every tensor."""


def open_writer(place: Place) -> dcp.FileSystemWriter:
    """Return the writer of one checkpoint."""
    is_folder = isinstance(place, Folder)
    # Copying ahead would make the writing thread open a CUDA context on the first GPU.
    writer = dcp.FileSystemWriter(str(place), sync_files=is_folder, per_thread_copy_ahead=0)
    if not is_folder:
        _redirect(writer, place)
    return writer


def open_reader(place: Place) -> dcp.FileSystemReader:
    """Return the reader of one checkpoint."""
    reader = _Reader(str(place))
    if not isinstance(place, Folder):
        _redirect(reader, place, default_block_size=_READ_AHEAD_BYTES)
    return reader


class _Reader(dcp.FileSystemReader):
    """Reads a checkpoint's index once, where torch would read it again in every ``dcp.load``."""

    _index: dcp.Metadata | None = None

    def read_metadata(self, *arguments: Any, **options: Any) -> dcp.Metadata:
        self._index = self._index or super().read_metadata(*arguments, **options)
        return self._index


def _redirect(storage: Any, place: Place, **options: object) -> None:
    """Make a reader or a writer open its files through fsspec."""
    storage.path = str(place)
    storage.fs = _Fsspec(fsspec.url_to_fs(str(place), **{**place.options, **options})[0])


class _Fsspec(FileSystemBase):
    """Adapts fsspec to torch's interface. torch has such a class too, but in a private module."""

    def __init__(self, files: fsspec.AbstractFileSystem) -> None:
        self._files = files

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._files.open(path, mode) as stream:
            yield stream

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def init_path(self, path: Any) -> str:
        return str(path)

    def rename(self, path: Any, new_path: Any) -> None:
        self._files.rename(path, new_path)

    def mkdir(self, path: Any) -> None:
        """Do nothing, because a bucket has no folders."""

    def exists(self, path: Any) -> bool:
        return bool(self._files.exists(path))

    def rm_file(self, path: Any) -> None:
        self._files.rm(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
