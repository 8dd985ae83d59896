"""What a reference model or a teacher has made of each row of prepared data, as Arrow files."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Values = NDArray[np.float32]

_SCHEMA = pa.schema([("values", pa.large_list(pa.float32()))], metadata={"format_version": "1"})


def write_scores(folder: Path, side: str, batches: Iterable[list[Values]]) -> None:
    """Write an array for each row of one side, ``train`` or ``eval``. Its shape is not kept."""
    with pa.ipc.new_file(str(folder / f"{side}.arrow"), _SCHEMA) as file:
        for batch in batches:
            file.write_batch(pa.record_batch([[each.ravel() for each in batch]], _SCHEMA))


class RowScores:
    """The flat arrays of one side, memory-mapped."""

    def __init__(self, folder: Path, side: str) -> None:
        file = pa.ipc.open_file(pa.memory_map(str(folder / f"{side}.arrow")))
        self._values = file.read_all()["values"]

    def __getitem__(self, index: int) -> Values:
        values: Values = self._values[index].values.to_numpy()
        return values
