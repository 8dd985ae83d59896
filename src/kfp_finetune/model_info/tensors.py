"""Reading the names, and a few rows, of a model's tensors without torch or the whole file.

With the store in a bucket, a step's pod does not fetch weights. Only the bytes asked for are read.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfp_finetune.errors import ModelError
from kfp_finetune.storage import Store
from kfp_finetune.storage.sources.models import WEIGHT_INDEX, WEIGHTS

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.


@dataclass(frozen=True)
class StoredMatrix:
    """A floating-point matrix in a safetensors file."""

    path: Path
    store: Store
    offset: int
    dtype: str
    shape: tuple[int, int]

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """Read those of the rows from ``start`` to ``stop`` that exist."""
        start, stop = max(0, start), min(stop, self.shape[0])
        dtype = np.dtype(_FLOATS[self.dtype])
        row_bytes = self.shape[1] * dtype.itemsize
        offset = self.offset + start * row_bytes
        values = np.frombuffer(
            _read(self.path, offset, (stop - start) * row_bytes, self.store), dtype
        )
        if self.dtype == "BF16":  # These are the upper halves of fp32 values.
            values = (values.astype("<u4") << 16).view("<f4")
        return values.astype(np.float32).reshape(-1, self.shape[1])


def tensor_files(folder: Path, store: Store) -> dict[str, Path]:
    """Return the file of each of a model's tensors."""
    if WEIGHTS in store.names(folder):
        return dict.fromkeys(_header(folder / WEIGHTS, store)[0], folder / WEIGHTS)
    places = json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"]
    return {key: folder / name for key, name in places.items()}


def open_matrix(path: Path, key: str, store: Store) -> StoredMatrix | None:
    """Find a tensor in a file, if it is an unquantised matrix."""
    tensors, start = _header(path, store)
    found = tensors.get(key)
    return _matrix(path, store, start, found) if found and len(found["shape"]) == 2 else None


def stored_tensors(folder: Path, store: Store) -> dict[str, StoredMatrix | None]:
    """Return a model's matrices, its vectors as columns, and None for any other tensor."""
    found: dict[str, StoredMatrix | None] = {}
    for path in set(tensor_files(folder, store).values()):
        tensors, start = _header(path, store)
        found |= {key: _matrix(path, store, start, each) for key, each in tensors.items()}
    return found


def _matrix(path: Path, store: Store, start: int, tensor: dict[str, Any]) -> StoredMatrix | None:
    if tensor["dtype"] not in _FLOATS or len(tensor["shape"]) not in (1, 2):
        return None
    rows, columns = [*tensor["shape"], 1][:2]
    offset = start + tensor["data_offsets"][0]
    return StoredMatrix(path, store, offset, tensor["dtype"], (rows, columns))


def _header(path: Path, store: Store) -> tuple[dict[str, Any], int]:
    """Return a file's tensors, and the offset of their values."""
    size = int.from_bytes(_read(path, 0, 8, store), "little")
    try:
        tensors = dict(json.loads(_read(path, 8, min(size, _MAX_HEADER_BYTES), store)))
    except (ValueError, TypeError):
        raise _damaged(path) from None
    tensors.pop("__metadata__", None)
    return tensors, 8 + size


def _read(path: Path, offset: int, size: int, store: Store) -> bytes:
    is_here = store.is_folder or path.exists()
    bucket: Any = None if is_here else store.place(path.parent)
    with path.open("rb") if is_here else bucket.open(path.name) as file:
        file.seek(offset)
        content: bytes = file.read(size)
    if len(content) < size:
        raise _damaged(path)
    return content


def _damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is damaged, cut off or a Git LFS pointer. Copy it again.")
