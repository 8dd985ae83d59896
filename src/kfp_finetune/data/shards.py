"""Token rows on disk: Arrow IPC files, written as a stream and read memory-mapped."""

import bisect
import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfp_finetune.errors import DataError
from kfp_finetune.records import DataReport
from kfp_finetune.settings.objectives import PAIRED

SCHEMA = pa.schema(
    [
        ("input_ids", pa.list_(pa.int32())),
        ("learned", pa.list_(pa.bool_())),
        ("answer_start", pa.int32()),
        ("answer_end", pa.int32()),
    ],
    metadata={"format_version": "1"},
)
EXTRAS = pa.schema(
    [
        ("rejected_ids", pa.list_(pa.int32())),
        ("rejected_learned", pa.list_(pa.bool_())),
        ("is_good", pa.bool_()),
        ("columns", pa.large_string()),
    ]
)
"""Shards of format 2 also have those of these columns that their objective needs."""
BATCH_TOKENS = 1 << 20
SHARD_BATCHES = 64
_SMALLEST_COLUMN = pa.ipc.IpcReadOptions(included_fields=[SCHEMA.get_field_index("answer_start")])


@dataclass(frozen=True)
class TokenRow:
    """One training sequence."""

    ids: NDArray[np.int32]
    """[tokens]: the token ids."""
    learned: NDArray[np.bool_]
    """[tokens]: the loss mask, true where a token is a target. The first token never is."""
    answer: tuple[int, int] | None = None
    """The token range of the last answer and its end-of-turn token, unless it was cut off."""
    rejected: "TokenRow | None" = None
    """In a pair, the same prompt with the rejected answer."""
    is_good: bool | None = None
    """The label of an unpaired answer."""
    columns: str | None = None
    """For GRPO's grader, the columns of the row's record as JSON."""

    @property
    def prompt(self) -> NDArray[np.int32]:
        """The tokens before the first one that is learned."""
        return self.ids[: self.learned.argmax()]


def schema_for(objective: str, *, is_held_out: bool = False) -> pa.Schema:
    """Return the schema of one side's shards. Held-out rows have their columns in another file."""
    names = {"kto": ["is_good"], "grpo": [] if is_held_out else ["columns"]}.get(objective, [])
    if objective in PAIRED:
        names = ["rejected_ids", "rejected_learned"]
    if not names:
        return SCHEMA
    return pa.schema([*SCHEMA, *map(EXTRAS.field, names)], metadata={"format_version": "2"})


def to_batch(rows: Sequence[TokenRow]) -> pa.RecordBatch:
    """Convert rows to an Arrow batch with the columns of :data:`SCHEMA` and :data:`EXTRAS`."""
    schema = pa.schema([*SCHEMA, *EXTRAS])
    if not rows:
        return pa.RecordBatch.from_pylist([], schema)
    offsets = pa.array(np.cumsum([0, *(len(row.ids) for row in rows)]), pa.int32())
    columns = [
        pa.ListArray.from_arrays(offsets, np.concatenate([row.ids for row in rows])),
        pa.ListArray.from_arrays(offsets, np.concatenate([row.learned for row in rows])),
        *(pa.array([row.answer and row.answer[i] for row in rows], pa.int32()) for i in (0, 1)),
        [row.rejected and row.rejected.ids for row in rows],
        [row.rejected and row.rejected.learned for row in rows],
        [row.is_good for row in rows],
        [row.columns for row in rows],
    ]
    return pa.record_batch(columns, schema=schema)


class ShardWriter:
    """Appends rows to numbered files in a folder, holding one batch in memory."""

    def __init__(self, folder: Path, schema: pa.Schema = SCHEMA) -> None:
        self.rows = self.good_rows = self.tokens = self.learned_tokens = self.highest_id = 0
        self._schema = schema
        self._folder = folder
        self._batches = self._flushed_tokens = 0
        self.lengths: Counter[int] = Counter()
        self._pending: list[pa.RecordBatch] = []
        self._file: pa.ipc.RecordBatchFileWriter | None = None
        folder.mkdir(parents=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._flush()
        if self._file:
            self._file.close()

    def extend(self, rows: pa.RecordBatch) -> None:
        """Append a batch of rows. Both answers of a pair count as tokens."""
        if not len(rows):
            return
        names = self._schema.names
        self._pending.append(rows.select(names))
        self.rows += len(rows)
        self.good_rows += rows["is_good"].true_count if "is_good" in names else 0
        for tokens, mask in (("input_ids", "learned"), ("rejected_ids", "rejected_learned")):
            if tokens in names:
                ids = rows[tokens].flatten().to_numpy()
                self.tokens += len(ids)
                self.learned_tokens += rows[mask].flatten().true_count
                self.highest_id = max(self.highest_id, int(ids.max()))
                self.lengths.update(np.diff(rows[tokens].offsets).tolist())
        if self.tokens - self._flushed_tokens >= BATCH_TOKENS:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        self._flushed_tokens = self.tokens
        if not pending:
            return
        if not self._file or self._batches % SHARD_BATCHES == 0:
            if self._file:
                self._file.close()
            path = self._folder / f"{self._batches // SHARD_BATCHES:05}.arrow"
            self._file = pa.ipc.new_file(str(path), self._schema)
        self._file.write_batch(pa.concat_batches(pending))
        self._batches += 1


class TokenRows(Sequence[TokenRow]):
    """The rows in a folder of shards. They are memory-mapped, and read only when indexed."""

    def __init__(self, folder: Path) -> None:
        self._places: list[tuple[Path, int]] = []
        self._starts = [0]
        self._mapped: dict[Path, pa.ipc.RecordBatchFileReader] = {}
        self._batches: dict[int, pa.RecordBatch] = {}
        for path in sorted(folder.glob("*.arrow")):
            self._mapped[path] = pa.ipc.open_file(pa.memory_map(str(path)))
            # Counting through the map would leave a part of every batch in this process's memory.
            with pa.OSFile(str(path)) as file:
                reader = pa.ipc.open_file(file, options=_SMALLEST_COLUMN)
                for number in range(reader.num_record_batches):
                    self._places.append((path, number))
                    self._starts.append(self._starts[-1] + len(reader.get_batch(number)))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> TokenRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenRow]: ...
    def __getitem__(self, index: int | slice) -> TokenRow | list[TokenRow]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        number = self._batch_number(index)
        if number not in self._batches:
            path, place = self._places[number]
            self._batches[number] = self._mapped[path].get_batch(place)
        return row_of(self._batches[number], index - self._starts[number])

    def copies(self, indices: Iterable[int]) -> dict[int, TokenRow]:
        """Read some rows past the map, so that no more than they stay in memory."""
        rows = {}
        for number, wanted in itertools.groupby(sorted(set(indices)), self._batch_number):
            path, place = self._places[number]
            with pa.OSFile(str(path)) as file:
                batch = pa.ipc.open_file(file).get_batch(place)
            for index in wanted:
                rows[index] = copy.deepcopy(row_of(batch, index - self._starts[number]))
        return rows

    def _batch_number(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1


def row_of(batch: pa.RecordBatch, index: int) -> TokenRow:
    """Read one row of a batch that has the shards' columns."""
    cells = {
        name: column[index] for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }
    cells = {name: cell for name, cell in cells.items() if cell.is_valid}

    def tokens(ids: str, learned: str) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        return cells[ids].values.to_numpy(), cells[learned].values.to_numpy(zero_copy_only=False)

    def value(name: str) -> Any:
        return cells[name].as_py() if name in cells else None

    return TokenRow(
        *tokens("input_ids", "learned"),
        (value("answer_start"), value("answer_end")) if "answer_start" in cells else None,
        TokenRow(*tokens("rejected_ids", "rejected_learned")) if "rejected_ids" in cells else None,
        value("is_good"),
        value("columns"),
    )


def mixed_held_out(folder: Path, number: int) -> Path:
    """Return where prepared data has the held-out rows of an entry of ``mix``, counted from 1."""
    return folder / "mix" / str(number)


class PreparedData:
    """The folder that ``prepare_dataset`` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report = DataReport.read(folder)
        self.train = TokenRows(folder / "train")
        self.eval = TokenRows(folder / "eval")
        self.mixed_eval = [
            TokenRows(mixed_held_out(folder, number)) for number in range(1, len(self.report.mix))
        ]
        if (len(self.train), len(self.eval)) != (self.report.train_rows, self.report.eval_rows):
            raise DataError(f"{folder} lacks rows that its report counts. Prepare the data again.")
