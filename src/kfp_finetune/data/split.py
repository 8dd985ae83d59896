"""Writing blocks of token rows to the training and held-out shards, with the report."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from kfp_finetune.core.logs import silenced
from kfp_finetune.data import profile
from kfp_finetune.data.blocks import Block, BlockStats, shard_columns
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.held_out_format import RowsWriter, trained_prompts_file
from kfp_finetune.data.inputs import Input
from kfp_finetune.data.prompts import RowHashes
from kfp_finetune.data.rows import Row, RowCounter, RowReader
from kfp_finetune.data.shards import ShardWriter, TokenRows, mixed_held_out, schema_for
from kfp_finetune.data.sides import SAME_PROMPT, SAME_ROW, TOO_COMMON, Sides, Splitter
from kfp_finetune.data.tokenizer import Tokenizer, tokenizer_fingerprint
from kfp_finetune.errors import DataError, SourceError
from kfp_finetune.records import DataFile, DataReport, DatasetShare
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.keys import data_key

REJECTS_FILE = "rejects.jsonl"
_SUMMED = (
    "cut_rows",
    "control_token_rows",
    "rewritten_rows",
    "reasoning_rows",
    "unrolled_rows",
    "unanswered_rows",
)


class Counts(RowCounter):
    """The statistics of all blocks, added up."""

    def __init__(self, settings: DataSettings, rejects: TextIO | None = None) -> None:
        def reject(where: str, cause: str) -> None:
            print(json.dumps({"row": where, "cause": cause}), file=rejects)

        super().__init__(settings, reject if rejects else None)
        self.totals = dict.fromkeys(_SUMMED, 0)
        self.too_long_rows = self.pairs = self.single_answers = 0
        self.file_rows: Counter[str] = Counter()
        self.end_of_turn_ids: set[int] = set()

    def counting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Count the blocks while yielding them. Stop at a bad row unless it may be skipped."""
        for block in blocks:
            self.add(block.stats)
            yield block

    def add(self, stats: BlockStats) -> None:
        """Count one block."""
        self.file_rows.update(stats.file_rows)
        self.rows_read += stats.rows_read - len(stats.left_out)
        for row in stats.left_out:
            self.rows_read += 1
            if row.kind == "too_long":
                self.too_long_rows += 1
                self.drop(row.where, row.cause)
            else:
                self.refuse(row.where, row.error)
        for name in _SUMMED:
            self.totals[name] += getattr(stats, name)
        self.pairs += stats.pairs
        self.single_answers += stats.single_answers
        self.end_of_turn_ids |= stats.end_of_turn_ids

    def objective(self) -> str:
        """Return ``training_objective``, with ``auto`` resolved by what the rows are."""
        if self.pairs and self.single_answers:
            raise DataError(
                f"{self.pairs:,} rows are pairs of a chosen and a rejected answer, and "
                f"{self.single_answers:,} are not. Train on one kind at a time, or set "
                "training_objective=sft to imitate the chosen answers."
            )
        if self._settings.training_objective != "auto":
            return self._settings.training_objective
        return "dpo" if self.pairs else "sft"

    def for_report(self) -> dict[str, Any]:
        """Return the fields of a ``DataReport`` that these counts decide."""
        return self.totals | {
            "rows_read": self.rows_read,
            "bad_rows": self.bad_rows,
            "too_long_rows": self.too_long_rows,
            "dropped": dict(self.dropped.most_common()),
            "end_of_turn_ids": sorted(self.end_of_turn_ids),
        }


class _HeldOutText:
    """Writes the text of a dataset's held-out rows.

    It reads the files a second time. That costs less than to carry the text of every row through
    the tokenising processes and the disk, when one row in twenty is held out.
    """

    def __init__(self, given: Input, writer: RowsWriter) -> None:
        self._given, self._writer = given, writer
        self._reader = RowReader(given.settings.model_copy(update={"system_prompt": ""}))
        self._records = self._reader.records(given.source)
        self._number = -1
        self._columns: dict[str, Any] = {}
        self._rows: dict[float, Row] = {}

    def add(
        self, record: int, draw: float, prompt_id: int, answers: list[list[tuple[int, int]]]
    ) -> None:
        """Write the row with this hash, of a record that is no earlier than the last one."""
        if record > self._number:
            self._rows = {}
            with silenced(), contextlib.suppress(BadRow):  # The first reading has logged it all.
                found = next(itertools.islice(self._records, record - self._number - 1, None), None)
                if found and isinstance(found.cells, dict):
                    self._columns = found.partition | found.cells
                    self._rows = {row.split_hash: row for row in self._reader.parse(found)}
            self._number = record
        if draw not in self._rows:
            raise SourceError(
                f"{self._given.source.path} changed while it was being used, so the result is not "
                "kept. Run again when nothing is writing to it."
            )
        self._writer.add(self._rows[draw].content, self._columns, prompt_id, answers)


@dataclass(frozen=True, kw_only=True)
class Split:
    """Writes the shards, the held-out rows' text and the report that ``prepare_dataset`` stores."""

    tokenizer: Tokenizer
    settings: DataSettings
    limit: int | None
    datasets: Sequence[Input]
    """``dataset`` and then the entries of ``mix``. There are none if all rows are held out."""
    eval_dataset: Input | None
    blocks: Callable[[Input], Iterable[Block]]
    """It is called twice for each input: to decide on the sides, and to write them."""

    def write(self, folder: Path) -> None:
        """Write all the files."""
        with (folder / REJECTS_FILE).open("w", encoding="utf-8") as rejects:
            counts = Counts(self.settings, rejects)
            sides, facts = self._assign(folder, counts)
        objective = counts.objective()
        for_eval = schema_for(objective, is_held_out=True)
        with (
            ShardWriter(folder / "train", schema_for(objective)) as train,
            ShardWriter(folder / "eval", for_eval) as held_out,
        ):
            with RowsWriter(folder) as texts:
                for given in filter(None, [self.eval_dataset, *self.datasets[:1]]):
                    text = _HeldOutText(given, texts)
                    self._route(given, sides[given.name], train, held_out, text)
            shares = [_share(given, train, held_out, []) for given in self.datasets[:1]]
            writers = [train, held_out]
            for number, mixed in enumerate(self.datasets[1:], 1):
                with ShardWriter(mixed_held_out(folder, number), for_eval) as own:
                    self._route(mixed, sides[mixed.name], train, own, None)
                shares.append(_share(mixed, train, own, shares))
                writers.append(own)
        self._require_rows(shares, held_out.rows, counts)
        if objective == "kto":
            _require_both_labels(train, held_out)
        longest = max(length for each in writers for length in [0, *each.lengths])
        rows = TokenRows(folder / "train")
        origins = [each.source.origin for each in filter(None, [*self.datasets, self.eval_dataset])]
        DataReport(
            **counts.for_report(),
            **facts,
            train_rows=train.rows,
            eval_rows=held_out.rows,
            objective=objective,
            good_rows=train.good_rows,
            shared_rows=0,
            length_histogram=profile.length_histogram(train.lengths) if rows else {},
            prefix_share=profile.prefix_share(rows) if rows else 0.0,
            examples=profile.examples(rows, self.tokenizer) if rows else [],
            chat_template=self.settings.chat_template,
            train_tokens=train.tokens,
            learned_tokens=train.learned_tokens,
            longest_row=longest,
            highest_token_id=max(each.highest_id for each in writers),
            tokenizer_fingerprint=tokenizer_fingerprint(self.tokenizer),
            dataset=origins[0],
            eval_dataset=origins[-1] if self.eval_dataset else None,
            settings=data_key(self.settings) | {"max_length": self.settings.max_length or longest},
            mix=shares if len(shares) > 1 else [],
        ).write(folder)

    def _assign(self, folder: Path, counts: Counts) -> tuple[dict[str, Sides], dict[str, Any]]:
        """Decide where each row goes, and write the trained prompts. Also give facts to report."""
        files: list[DataFile] = []

        def read(given: Input) -> RowHashes:
            counts.file_rows.clear()
            with counts.requiring_rows(given.source):
                hashes = RowHashes.collect(b.rows for b in counts.counting(self.blocks(given)))
            files.extend(_files(given, counts.file_rows))
            return hashes

        evaluation = read(self.eval_dataset) if self.eval_dataset else None
        datasets = [read(given) for given in self.datasets]
        splitter, sides = Splitter(datasets, evaluation), {}
        if self.eval_dataset and evaluation:
            own = next(iter(datasets), None)
            sides[self.eval_dataset.name] = splitter.evaluation_set(evaluation, own)
        for number, (given, hashes) in enumerate(zip(self.datasets, datasets, strict=True)):
            fraction = self.settings.eval_fraction if number or not self.eval_dataset else 0
            sides[given.name] = splitter.training_set(hashes, fraction, given.weight)
        counts.dropped += splitter.dropped
        for name, content in trained_prompts_file(splitter.trained_prompts()).items():
            (folder / name).write_bytes(content)
        draws = np.sort(datasets[0].draws) if datasets else np.empty(0)
        return sides, {
            "files": sorted(files, key=lambda file: file.dataset != "dataset"),
            "duplicate_rows": int((draws[1:] == draws[:-1]).sum()),
            "moved_rows": splitter.moved_rows,
            "is_split_by_answer": splitter.splits_by_answer and bool(datasets),
        }

    def _route(
        self,
        given: Input,
        sides: Sides,
        train: ShardWriter,
        held_out: ShardWriter,
        text: _HeldOutText | None,
    ) -> None:
        """Write the sequences of one dataset to the sides of their rows."""
        done = 0
        for block in self.blocks(given):
            is_first = block.rows["is_first"].to_numpy(zero_copy_only=False)
            own = done + np.cumsum(is_first) - 1  # The row of each sequence.
            done += int(is_first.sum())
            rows, is_held = shard_columns(block.rows, given.settings), sides.is_held_out[own]
            train.extend(rows.take(np.repeat(np.arange(len(rows)), sides.copies[own])))
            held_out.extend(rows.filter(is_held))
            if text:
                for record, first, answers in block.answers(np.flatnonzero(is_held).tolist()):
                    draw = block.rows["draw"][first].as_py()
                    text.add(record, draw, int(sides.prompts[own[first]]), answers)

    def _require_rows(self, shares: list[DatasetShare], eval_rows: int, counts: Counts) -> None:
        if shares and not shares[0].train_rows:
            raise DataError(self._why_nothing("to learn from", counts))
        if not eval_rows:
            raise DataError(self._why_nothing("to evaluate on", counts))
        for share in shares:
            if not share.train_rows:
                raise DataError(
                    f"{share.dataset.uri} adds no row to the training at weight {share.weight:g}. "
                    "Raise its weight, or give it rows that are not held out for evaluation."
                )

    def _why_nothing(self, side: str, counts: Counts) -> str:
        if counts.too_long_rows:
            return (
                f"There is nothing {side}: in {counts.too_long_rows} rows no answer starts "
                f"within the first {self.limit} tokens. Raise max_length, or shorten the prompts."
            )
        if self.eval_dataset and counts.dropped.keys() & {SAME_ROW, SAME_PROMPT, TOO_COMMON}:
            return (
                f"There is nothing {side}, because dataset and eval_dataset have the same prompts, "
                "and no held-out prompt is trained on. Give rows with other prompts as "
                "eval_dataset, or remove it to have some rows held out."
            )
        if counts.bad_rows or not self.datasets:
            return f"There is nothing {side} after the bad rows. {counts.first_cause}."
        return (
            f"{self.datasets[0].source.origin.uri} has only one distinct row, so there is nothing "
            f"{side} once the rows are split. Add rows, or give an eval_dataset."
        )


def _require_both_labels(train: ShardWriter, held_out: ShardWriter) -> None:
    sides = (
        (train, "training", "Check the labels and good_label; only good answers need no kto"),
        (held_out, "held-out", "Raise eval_fraction, or give an eval_dataset with both"),
    )
    for side, name, advice in sides:
        if side.rows and side.good_rows in (0, side.rows):
            label = "up" if side.good_rows else "down"
            raise DataError(
                f"All {side.rows:,} {name} rows have a thumbs-{label}, "
                f"and kto needs both kinds. {advice}."
            )


def _files(given: Input, rows: Counter[str]) -> Iterator[DataFile]:
    for name, hashed in given.source.files.items():
        yield DataFile(
            dataset=given.name.replace("-", " "),
            name=name,
            size=(given.source.folder / name).stat().st_size,
            sha256=hashed,
            rows=rows[name],
        )


def _share(
    given: Input, train: ShardWriter, held_out: ShardWriter, earlier: list[DatasetShare]
) -> DatasetShare:
    """Describe the dataset that was written last."""
    return DatasetShare(
        dataset=given.source.origin,
        weight=given.weight,
        train_rows=train.rows - sum(each.train_rows for each in earlier),
        train_tokens=train.tokens - sum(each.train_tokens for each in earlier),
        eval_rows=held_out.rows,
    )
