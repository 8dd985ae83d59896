"""Tokenising a dataset in numbered blocks, on all the cores of one machine or of several.

Every machine reads all the records, which is cheap, and tokenises only its own blocks. Merging the
blocks by number gives the same result however they were distributed.
"""

import heapq
import itertools
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pydantic import BaseModel

from kfp_finetune.core.machine import cores
from kfp_finetune.core.processes import forked_map
from kfp_finetune.data.files.source import BadRow, WrongColumns
from kfp_finetune.data.rows import Row, RowReader
from kfp_finetune.data.shards import SCHEMA, TokenRow, to_batch
from kfp_finetune.data.templating import Renderer
from kfp_finetune.data.tokenization import Encoder
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source

BLOCK_RECORDS = 512
_BLOCK_BYTES = 1 << 20
_MAX_PROCESSES = 16
"""One process reads the files for all the others, and cannot keep more of them busy."""
_SCHEMA = SCHEMA.append(pa.field("draw", pa.float64())).append(pa.field("is_first", pa.bool_()))


class DroppedRow(BaseModel):
    """A row that was left out, and why."""

    where: str
    cause: str
    is_bad: bool = True
    """False for a row that is only too long."""
    has_wrong_columns: bool = False

    @property
    def error(self) -> BadRow:
        """The exception that refused the row."""
        return (WrongColumns if self.has_wrong_columns else BadRow)(self.cause)


class BlockStats(BaseModel):
    """The counts of one block, which the data report adds up."""

    number: int
    rows_read: int = 0
    cut_rows: int = 0
    control_token_rows: int = 0
    rewritten_rows: int = 0
    end_of_turn_ids: set[int] = set()
    left_out: list[DroppedRow] = []


@dataclass(frozen=True)
class Block:
    """The token rows of some consecutive records."""

    stats: BlockStats
    rows: pa.RecordBatch
    """The shards' columns and two more: ``draw`` is the row's ``split_hash``, and ``is_first`` is
    false for the later pieces of a long text that was split."""


class BlockMaker:
    """Turns records into blocks."""

    def __init__(self, tokenizer: Tokenizer, settings: DataSettings, limit: int | None) -> None:
        self._reader = RowReader(settings)
        self._renderer = Renderer(tokenizer)
        self._encoder = Encoder(tokenizer)
        self._limit = limit

    def blocks(self, source: Source, index: int = 0, count: int = 1) -> Iterator[Block]:
        """Yield the blocks of shard ``index`` of ``count``, in order."""
        batches = self._batches(source, index, count)
        return forked_map(self._make, batches, min(cores(), _MAX_PROCESSES))

    def _batches(self, source: Source, index: int, count: int) -> Iterator[tuple[int, list[bytes]]]:
        """Yield each block's number and its records, which are pickled to measure their size.

        To bound memory, large records are split over several blocks with the same number.
        """
        records = self._reader.records(source)
        for number, first in enumerate(records):
            batch: list[bytes] = []
            size = 0
            for record in itertools.chain([first], itertools.islice(records, BLOCK_RECORDS - 1)):
                if number % count != index:
                    continue
                try:
                    batch.append(pickle.dumps(record))
                except RecursionError:
                    raise DataError(f"{record.where} is nested too deeply. Correct it.") from None
                if (size := size + len(batch[-1])) > _BLOCK_BYTES:
                    yield number, batch
                    batch = []
                    size = 0
            if batch:
                yield number, batch

    def _make(self, batch: tuple[int, list[bytes]]) -> Block:
        """Parse, render and tokenise the records of one block. This runs in a child process."""
        number, records = batch
        stats = BlockStats(number=number)
        left_out: list[tuple[int, DroppedRow]] = []  # With record indices, to report in file order.

        def refuse(index: int, where: str, cause: BadRow) -> None:
            wrong = isinstance(cause, WrongColumns)
            left_out.append(
                (index, DroppedRow(where=where, cause=str(cause), has_wrong_columns=wrong))
            )

        rows: list[tuple[int, Row]] = []
        for index, record in enumerate(map(pickle.loads, records)):
            try:
                rows += [(index, row) for row in self._reader.parse(record)]
            except BadRow as cause:
                refuse(index, record.where, cause)
        stats.rows_read = len(rows) + len(left_out)

        kept, rendered = [], []
        for index, row in rows:
            try:
                rendered.append(self._renderer.render(row.content))
                kept.append((index, row))
            except BadRow as cause:
                refuse(index, row.where, cause)
        stats.control_token_rows = sum(each.spells_control_token for each in rendered)
        stats.rewritten_rows = sum(each.is_rewritten for each in rendered)

        pieces: list[TokenRow] = []
        hashes: list[float] = []
        firsts: list[bool] = []
        for (index, row), tokens in zip(kept, self._encoder.encode(rendered), strict=True):
            fitted = self._fit_to_limit(tokens, stats, is_plain=isinstance(row.content, str))
            if fitted is None:
                too_long = f"no answer starts within the first {self._limit} tokens"
                left_out.append((index, DroppedRow(where=row.where, cause=too_long, is_bad=False)))
            for piece_index, piece in enumerate(fitted or ()):
                pieces.append(piece)
                hashes.append(row.split_hash)
                firsts.append(piece_index == 0)
        stats.end_of_turn_ids = set(self._encoder.end_of_turn_ids)
        stats.left_out = [each for _, each in sorted(left_out, key=lambda pair: pair[0])]
        return Block(stats, pa.record_batch([*to_batch(pieces).columns, hashes, firsts], _SCHEMA))

    def _fit_to_limit(
        self, row: TokenRow, stats: BlockStats, *, is_plain: bool
    ) -> list[TokenRow] | None:
        """Split long plain text; cut a long conversation, or drop it if no answer is left."""
        limit = self._limit or max(len(row.ids), 2)
        if is_plain:
            # Pieces overlap by one token, so that every token is a target exactly once.
            parts = (row.ids[at : at + limit] for at in range(0, len(row.ids) - 1, limit - 1))
            return [TokenRow(ids, row.learned[: len(ids)]) for ids in parts]
        if len(row.ids) <= limit and row.answer:
            return [row]
        if not row.learned[:limit].any():
            return None
        answer = row.answer
        if row.learned[limit:].any():
            stats.cut_rows += 1
            answer = None
        return [TokenRow(row.ids[:limit], row.learned[:limit], answer)]


def write_blocks(blocks: Iterable[Block], path: Path) -> None:
    """Write one shard's blocks to a file, for :func:`merged_blocks`."""
    with pa.ipc.new_stream(str(path), _SCHEMA) as stream:
        for block in blocks:
            stream.write_batch(block.rows, {"tally": block.stats.model_dump_json()})


def merged_blocks(paths: Iterable[Path]) -> Iterator[Block]:
    """Read the blocks of all shards, in the dataset's order."""

    def read(path: Path) -> Iterator[Block]:
        with pa.OSFile(str(path)) as file:
            for rows, metadata in pa.ipc.open_stream(file).iter_batches_with_custom_metadata():
                yield Block(BlockStats.model_validate_json(metadata["tally"]), rows)

    return heapq.merge(*map(read, paths), key=lambda block: block.stats.number)
