"""The tokenizer and the dataset that torchtune's own recipes are given.

The rows are already tokenised, so they have the model's own chat template and loss masks.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset
from torchtune.data import CROSS_ENTROPY_IGNORE_IDX
from torchtune.datasets import PackedDataset

from kfp_finetune.data import PreparedData


@dataclass
class Padding:
    """This stands in for the tokenizer, of which a recipe needs only these two values."""

    max_seq_len: int
    pad_id: int = 0


class _Rows(Dataset[dict[str, list[int]]]):
    def __init__(self, folder: Path) -> None:
        self._rows = PreparedData(folder).train

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        row = self._rows[index]
        labels = np.where(row.learned, row.ids, CROSS_ENTROPY_IGNORE_IDX)
        return {"tokens": row.ids.tolist(), "labels": labels.tolist()}


def prepared_rows(tokenizer: Padding, path: str, packed: bool = False) -> Any:
    """Open the training rows that ``prepare_dataset`` wrote."""
    rows = _Rows(Path(path))
    return PackedDataset(rows, max_seq_len=tokenizer.max_seq_len) if packed else rows
