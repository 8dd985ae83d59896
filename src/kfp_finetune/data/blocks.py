"""A dataset as numbered blocks of token rows, made on all cores of one machine or of several.

Every machine reads all the records, which is cheap, and tokenises only its own blocks. Merged by
their numbers, the blocks are the same however they were shared out.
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
_MOST_PROCESSES = 16
"""One process reads for all the others, and cannot feed more."""
_SCHEMA = SCHEMA.append(pa.field("draw", pa.float64())).append(pa.field("is_first", pa.bool_()))


class LeftOut(BaseModel):
    """A row that gave no tokens."""

    where: str
    cause: str
    is_bad: bool = True
    """False for a row that is only too long."""
    has_wrong_columns: bool = False

    @property
    def error(self) -> BadRow:
        """What was raised."""
        return (WrongColumns if self.has_wrong_columns else BadRow)(self.cause)


class Tally(BaseModel):
    """What happened to a block's records."""

    number: int
    rows_read: int = 0
    cut_rows: int = 0
    control_token_rows: int = 0
    rewritten_rows: int = 0
    end_of_turn_ids: set[int] = set()
    left_out: list[LeftOut] = []


@dataclass(frozen=True)
class Block:
    """The token rows of some consecutive records."""

    tally: Tally
    rows: pa.RecordBatch
    """With each row's ``draw``, and ``is_first``, which is false for a long text's later pieces."""


class BlockMaker:
    """Turns records into blocks."""

    def __init__(self, tokenizer: Tokenizer, settings: DataSettings, limit: int | None) -> None:
        self._reader, self._limit = RowReader(settings), limit
        self._renderer, self._encoder = Renderer(tokenizer), Encoder(tokenizer)

    def blocks(self, source: Source, index: int = 0, count: int = 1) -> Iterator[Block]:
        """The blocks of one of ``count`` shares of a dataset."""
        batches = self._batches(source, index, count)
        return forked_map(self._make, batches, min(cores(), _MOST_PROCESSES))

    def _batches(self, source: Source, index: int, count: int) -> Iterator[tuple[int, list[bytes]]]:
        """Records, pickled to know their size. Large ones make several blocks of one number."""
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
                    raise DataError(f"{record.where} is nested too deeply. Mend it.") from None
                if (size := size + len(batch[-1])) > _BLOCK_BYTES:
                    yield number, batch
                    batch, size = [], 0
            if batch:
                yield number, batch

    def _make(self, batch: tuple[int, list[bytes]]) -> Block:
        tally = Tally(number=batch[0])
        left_out: list[tuple[int, LeftOut]] = []

        def refuse(place: int, where: str, cause: BadRow) -> None:
            wrong = isinstance(cause, WrongColumns)
            left_out.append(
                (place, LeftOut(where=where, cause=str(cause), has_wrong_columns=wrong))
            )

        rows: list[tuple[int, Row]] = []
        for place, record in enumerate(map(pickle.loads, batch[1])):
            try:
                rows += [(place, row) for row in self._reader.understand(record)]
            except BadRow as cause:
                refuse(place, record.where, cause)
        tally.rows_read = len(rows) + len(left_out)

        kept, rendered = [], []
        texts = self._renderer.apply_to_all([row.content for _, row in rows])
        for (place, row), text in zip(rows, texts, strict=True):
            try:
                rendered.append(self._renderer.render(row.content, text))
                kept.append((place, row))
            except BadRow as cause:
                refuse(place, row.where, cause)
        tally.control_token_rows = sum(each.spells_control_token for each in rendered)
        tally.rewritten_rows = sum(each.is_rewritten for each in rendered)

        pieces: list[TokenRow] = []
        draws: list[float] = []
        firsts: list[bool] = []
        for (place, row), tokens in zip(kept, self._encoder.encode(rendered), strict=True):
            fitted = self._fit(tokens, tally, is_plain=isinstance(row.content, str))
            if fitted is None:
                cause_ = f"no answer starts within the first {self._limit} tokens"
                left_out.append((place, LeftOut(where=row.where, cause=cause_, is_bad=False)))
            for number, piece in enumerate(fitted or ()):
                pieces.append(piece)
                draws.append(row.draw)
                firsts.append(not number)
        tally.end_of_turn_ids = set(self._encoder.end_of_turn_ids)
        tally.left_out = [each for _, each in sorted(left_out, key=lambda pair: pair[0])]
        return Block(tally, pa.record_batch([*to_batch(pieces).columns, draws, firsts], _SCHEMA))

    def _fit(self, row: TokenRow, tally: Tally, *, is_plain: bool) -> list[TokenRow] | None:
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
        cut = bool(row.learned[limit:].any())
        tally.cut_rows += cut
        return [TokenRow(row.ids[:limit], row.learned[:limit], None if cut else row.answer)]


def write_blocks(blocks: Iterable[Block], path: Path) -> None:
    """Keep one share's blocks for :func:`merged_blocks`."""
    with pa.ipc.new_stream(str(path), _SCHEMA) as stream:
        for block in blocks:
            stream.write_batch(block.rows, {"tally": block.tally.model_dump_json()})


def merged_blocks(paths: Iterable[Path]) -> Iterator[Block]:
    """The blocks of all shares, in the dataset's order."""

    def read(path: Path) -> Iterator[Block]:
        with pa.OSFile(str(path)) as file:
            for rows, notes in pa.ipc.open_stream(file).iter_batches_with_custom_metadata():
                yield Block(Tally.model_validate_json(notes["tally"]), rows)

    return heapq.merge(*map(read, paths), key=lambda block: block.tally.number)
