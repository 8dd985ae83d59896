"""Tokenising a dataset in numbered blocks, on all the cores of one machine or of several.

Every machine reads all the records, which is cheap, and tokenises only its own blocks. Merging the
blocks by number gives the same result however they were distributed.
"""

import functools
import heapq
import itertools
import pickle
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from kfp_finetune.core.forking import forked_map
from kfp_finetune.core.machine import cores
from kfp_finetune.data.chat_template import ChatTemplate
from kfp_finetune.data.conversations import Conversation
from kfp_finetune.data.files.source import BadRow, LeftOut, TemplateDrops, WrongColumns
from kfp_finetune.data.held_out_format import whole_answers
from kfp_finetune.data.rows import Row, RowReader
from kfp_finetune.data.shards import EXTRAS, SCHEMA, TokenRow, row_of, to_batch
from kfp_finetune.data.templating import Rendered, Renderer
from kfp_finetune.data.tokenization import Encoder
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source

BLOCK_RECORDS = 512
_BLOCK_BYTES = 1 << 20
_MAX_PROCESSES = 16
"""One process reads the files for all the others, and cannot keep more of them busy."""
_SCHEMA = pa.schema(
    [
        *SCHEMA,
        *EXTRAS,
        ("is_first", pa.bool_()),
        ("record", pa.int64()),
        ("draw", pa.float64()),
        ("prompts", pa.list_(pa.int64())),
        ("is_learned", pa.list_(pa.bool_())),
    ]
)
_ERRORS = {
    "wrong_columns": WrongColumns,
    "template": TemplateDrops,
    "left_out": LeftOut,
    "bad": BadRow,
}


class DroppedRow(BaseModel):
    """A row that was left out, and why."""

    where: str
    cause: str
    kind: Literal["bad", "wrong_columns", "template", "left_out", "too_long"] = "bad"

    @classmethod
    def refused(cls, where: str, cause: BadRow) -> "DroppedRow":
        """Describe a row from the exception that refused it."""
        kind = next(name for name, error in _ERRORS.items() if isinstance(cause, error))
        return cls.model_validate({"where": where, "cause": str(cause), "kind": kind})

    @property
    def error(self) -> BadRow:
        """The exception that refused the row."""
        return _ERRORS[self.kind](self.cause)


class BlockStats(BaseModel):
    """The counts of one block, which the data report adds up."""

    number: int
    rows_read: int = 0
    file_rows: dict[str, int] = {}
    cut_rows: int = 0
    control_token_rows: int = 0
    rewritten_rows: int = 0
    reasoning_rows: int = 0
    unrolled_rows: int = 0
    unanswered_rows: int = 0
    pairs: int = 0
    single_answers: int = 0
    end_of_turn_ids: set[int] = set()
    left_out: list[DroppedRow] = []


@dataclass(frozen=True)
class Block:
    """The token rows of some consecutive records."""

    stats: BlockStats
    rows: pa.RecordBatch
    """The shards' columns, with a loss mask that has only the answers. ``is_first`` is false for
    the later sequences of a row that gave several. The other columns describe the row: the number
    of its ``record``, its ``split_hash`` as ``draw``, and the two halves of its ``prompts``."""

    def answers(
        self, indices: Iterable[int]
    ) -> Iterator[tuple[int, int, list[list[tuple[int, int]]]]]:
        """Group sequences into rows: its record, its first index, and each sequence's answers."""
        is_first = self.rows["is_first"].to_numpy(zero_copy_only=False)
        for _, own in itertools.groupby(indices, np.cumsum(is_first).item):
            places = list(own)
            ranges = [whole_answers(row_of(self.rows, place)) for place in places]
            yield self.rows["record"][places[0]].as_py(), places[0], ranges


def shard_columns(rows: pa.RecordBatch, settings: DataSettings) -> pa.RecordBatch:
    """Return the rows of a block with the loss mask that is trained."""
    if not (settings.train_on_input and len(rows)):
        return rows
    offsets = rows["learned"].offsets.to_numpy()
    learned = np.ones(offsets[-1], bool)
    learned[offsets[:-1]] = False
    return rows.set_column(1, SCHEMA.field(1), pa.ListArray.from_arrays(offsets, learned))


class BlockMaker:
    """Turns records into blocks."""

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: list[int], settings: DataSettings, limit: int | None
    ) -> None:
        template = ChatTemplate(tokenizer, settings.template_args, stop_ids)
        self._reader = RowReader(settings)
        self._renderer = Renderer(tokenizer, template, as_text=settings.special_tokens == "text")
        self._encoder = Encoder(tokenizer, template.prompt_end, limit)
        self._limit = limit
        self._may_cut = bool(settings.max_length)

    def blocks(self, source: Source, index: int = 0, count: int = 1) -> Iterator[Block]:
        """Yield the blocks of shard ``index`` of ``count``, in order."""
        batches = self._batches(source, index, count)
        make = functools.partial(self._make, source.files)
        return forked_map(make, batches, min(cores(), _MAX_PROCESSES))

    def _batches(self, source: Source, index: int, count: int) -> Iterator[tuple[int, list[bytes]]]:
        """Yield each block's first record's number, and its records, pickled to measure their size.

        To bound memory, large records are split over several blocks with the same number.
        """
        records = self._reader.records(source)
        for number, first in enumerate(records):
            batch: list[bytes] = []
            start, size = number * BLOCK_RECORDS, 0
            for record in itertools.chain([first], itertools.islice(records, BLOCK_RECORDS - 1)):
                if number % count != index:
                    continue
                try:
                    batch.append(pickle.dumps(record))
                except RecursionError:
                    raise DataError(f"{record.where} is nested too deeply. Correct it.") from None
                if (size := size + len(batch[-1])) > _BLOCK_BYTES:
                    yield start, batch
                    batch, start, size = [], start + len(batch), 0
            if batch:
                yield start, batch

    def _make(self, names: Container[str], batch: tuple[int, list[bytes]]) -> Block:
        """Parse, render and tokenise the records of one block. This runs in a child process."""
        start, records = batch
        left_out: list[tuple[int, DroppedRow]] = []
        rows: list[tuple[int, Row]] = []
        file_rows: Counter[str] = Counter()
        for index, record in enumerate(map(pickle.loads, records), start):
            before = len(rows) + len(left_out)
            try:
                rows += [(index, row) for row in self._reader.parse(record)]
            except BadRow as cause:
                left_out.append((index, DroppedRow.refused(record.where, cause)))
            file_rows[_file_of(record.where, names)] += len(rows) + len(left_out) - before
        number = start // BLOCK_RECORDS
        stats = BlockStats(number=number, rows_read=file_rows.total(), file_rows=file_rows)
        return self.tokenise(rows, stats, left_out)

    def tokenise(
        self, rows: list[tuple[int, Row]], stats: BlockStats, left_out: list[tuple[int, DroppedRow]]
    ) -> Block:
        """Render and tokenise rows, and complete ``stats``. Each row has its record's number."""
        rendered: list[tuple[int, Row, list[Rendered]]] = []
        for index, row in rows:
            try:
                rendered.append((index, row, self._render(row.content)))
            except BadRow as cause:
                left_out.append((index, DroppedRow.refused(row.where, cause)))
        heads = [sequences[0] for _, _, sequences in rendered]
        stats.control_token_rows = sum(each.spells_control_token for each in heads)
        stats.rewritten_rows = sum(each.is_rewritten for each in heads)
        stats.reasoning_rows = sum(each.has_reasoning for each in heads)

        encoded = iter(self._encoder.encode([each for _, _, own in rendered for each in own]))
        pieces: list[TokenRow] = []
        described: list[tuple[bool, int, float, list[int], list[bool]]] = []
        for index, row, sequences in rendered:
            tokens = [each for _ in sequences for each in next(encoded)]
            fitted = self._fit_to_limit(row, tokens, stats)
            if not isinstance(fitted, DroppedRow):
                fitted = _with_extras(row, fitted, stats)
            if isinstance(fitted, DroppedRow):
                left_out.append((index, fitted))
                continue
            pieces += fitted
            own = (index, row.split_hash, [*row.prompts], [*row.prompts.values()])
            described += [(place == 0, *own) for place in range(len(fitted))]
        stats.end_of_turn_ids = set(self._encoder.end_of_turn_ids)
        stats.left_out = [each for _, each in sorted(left_out, key=lambda pair: pair[0])]
        columns = to_batch(pieces).columns
        others = [[each[i] for each in described] for i in range(len(_SCHEMA) - len(columns))]
        return Block(stats, pa.record_batch([*columns, *others], _SCHEMA))

    def _render(self, content: Conversation | str) -> list[Rendered]:
        """Render a row. The rejected answer of a pair comes after the chosen one."""
        sequences = self._renderer.render(content)
        if isinstance(content, Conversation) and content.rejected:
            other = Conversation([*content.prompt, *content.rejected], content.tools)
            sequences = [*sequences, *self._renderer.render(other)]
        return sequences

    def _fit_to_limit(
        self, row: Row, tokens: list[TokenRow], stats: BlockStats
    ) -> list[TokenRow] | DroppedRow:
        """Split long plain text. Cut a long conversation only if the user has set max_length."""
        limit = self._limit or max(2, *(len(each.ids) for each in tokens))
        if isinstance(row.content, str):
            (text,) = tokens
            # Pieces overlap by one token, so that every token is a target exactly once.
            parts = (text.ids[at : at + limit] for at in range(0, len(text.ids) - 1, limit - 1))
            return [TokenRow(ids, text.learned[: len(ids)]) for ids in parts]
        if len(tokens) == 1 and len(tokens[0].ids) <= limit:
            return tokens
        is_cut = [each.learned[limit:].any() for each in tokens]
        if any(is_cut) and not self._may_cut:
            cause = f"the row is longer than the model's context of {limit} tokens"
            return DroppedRow(where=row.where, cause=f"{cause} (max_length={limit} would cut it)")
        if any(is_cut) and (row.columns is not None or row.content.is_unanswered):
            cause = f"the prompt leaves a grader's reference no room within {limit} tokens"
            return DroppedRow(where=row.where, cause=cause, kind="too_long")
        fitted = [
            TokenRow(each.ids[:limit], each.learned[:limit], None if cut else each.answer)
            for each, cut in zip(tokens, is_cut, strict=True)
            if each.learned[:limit].any()
        ]
        if not fitted:
            cause = f"no answer starts within the first {limit} tokens"
            return DroppedRow(where=row.where, cause=cause, kind="too_long")
        stats.cut_rows += any(is_cut)
        stats.unrolled_rows += len(tokens) > 1 and not row.content.rejected
        return fitted


def _with_extras(
    row: Row, tokens: list[TokenRow], stats: BlockStats
) -> list[TokenRow] | DroppedRow:
    """Give a row's sequences what its objective needs beside tokens, and join those of a pair."""
    content = row.content
    if isinstance(content, Conversation) and content.rejected:
        if len(tokens) != 2:
            cause = "an answer of the pair has several turns, which the chat template cannot join"
            return DroppedRow(where=row.where, cause=cause)
        chosen, rejected = tokens
        if np.array_equal(chosen.ids, rejected.ids):
            cause = "the chosen and the rejected answer have the same tokens"
            return DroppedRow(where=row.where, cause=cause, kind="left_out")
        stats.pairs += 1
        return [replace(chosen, rejected=rejected)]
    stats.single_answers += 1
    if isinstance(content, str) or (content.is_good is None and row.columns is None):
        return tokens
    stats.unanswered_rows += content.is_unanswered
    return [replace(each, is_good=content.is_good, columns=row.columns) for each in tokens]


def _file_of(where: str, names: Container[str]) -> str:
    """Return the name in a place such as ``a.json, line 1, row 2``. It may have commas itself."""
    while (where := where.rpartition(", ")[0]) and where not in names:
        continue
    return where


def written(blocks: Iterable[Block], path: Path) -> Iterator[Block]:
    """Yield blocks while writing them to a file, for :func:`merged_blocks`."""
    with pa.ipc.new_stream(str(path), _SCHEMA) as stream:
        for block in blocks:
            stream.write_batch(block.rows, {"tally": block.stats.model_dump_json()})
            yield block


def merged_blocks(paths: Iterable[Path]) -> Iterator[Block]:
    """Read the blocks of all shards, in the dataset's order."""

    def read(path: Path) -> Iterator[Block]:
        with pa.OSFile(str(path)) as file:
            for rows, metadata in pa.ipc.open_stream(file).iter_batches_with_custom_metadata():
                yield Block(BlockStats.model_validate_json(metadata["tally"]), rows)

    return heapq.merge(*map(read, paths), key=lambda block: block.stats.number)
