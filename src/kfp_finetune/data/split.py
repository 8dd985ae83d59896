"""Splitting blocks of token rows into training and held-out shards, and writing the report."""

import array
import json
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from kfp_finetune.data import profile
from kfp_finetune.data.blocks import Block, BlockStats
from kfp_finetune.data.rows import RowCounter
from kfp_finetune.data.shards import SCHEMA, ShardWriter, TokenRows
from kfp_finetune.data.tokenizer import Tokenizer, tokenizer_fingerprint
from kfp_finetune.errors import DataError
from kfp_finetune.records import DataReport
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.keys import data_key
from kfp_finetune.storage import Source

REJECTS_FILE = "rejects.jsonl"
_SUMMED = ("cut_rows", "control_token_rows", "rewritten_rows")


class Counts(RowCounter):
    """The statistics of all blocks, added up."""

    def __init__(self, settings: DataSettings, rejects: TextIO | None = None) -> None:
        def reject(where: str, cause: str) -> None:
            print(json.dumps({"row": where, "cause": cause}), file=rejects)

        super().__init__(settings, reject if rejects else None)
        self.totals = dict.fromkeys(_SUMMED, 0)
        self.too_long_rows = 0
        self.end_of_turn_ids: set[int] = set()
        self.hashes = array.array("d")
        """The ``split_hash`` of each row of the dataset, but not of a separate evaluation set."""

    def counting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Count the blocks while yielding them. Stop at a bad row unless it may be skipped."""
        for block in blocks:
            self._add(block.stats)
            yield block

    def _add(self, stats: BlockStats) -> None:
        self.rows_read += stats.rows_read - len(stats.left_out)
        for row in stats.left_out:
            self.rows_read += 1
            if row.is_bad:
                self.refuse(row.where, row.error)
            else:
                self.too_long_rows += 1
                self.drop(row.where, row.cause)
        for name in _SUMMED:
            self.totals[name] += getattr(stats, name)
        self.end_of_turn_ids |= stats.end_of_turn_ids


@dataclass(frozen=True)
class Split:
    """Writes the training and held-out shards and the report that ``prepare_dataset`` stores."""

    tokenizer: Tokenizer
    settings: DataSettings
    limit: int | None
    dataset: Source
    eval_dataset: Source | None
    blocks: Callable[[Source], Iterable[Block]]

    def write(self, folder: Path) -> None:
        """Write the shards and the report."""
        report, counts = self._write_shards(
            folder, 0 if self.eval_dataset else self.settings.eval_fraction
        )
        low, high = min(counts.hashes, default=0), max(counts.hashes, default=0)
        if not self.eval_dataset and low < high and not (report.train_rows and report.eval_rows):
            # With very few rows one side can be empty by chance. Move the threshold just far enough
            # for the nearest row to change sides.
            shutil.rmtree(folder / "train")
            shutil.rmtree(folder / "eval")
            report, _ = self._write_shards(
                folder, math.nextafter(low, 1) if report.train_rows else high
            )
        if not (report.train_rows and report.eval_rows):
            raise DataError(self._nothing_to_learn(report, counts.first_cause))
        rows = TokenRows(folder / "train")
        profiled = {
            "prefix_share": profile.prefix_share(rows),
            "examples": profile.examples(rows, self.tokenizer),
        }
        report.model_copy(update=profiled).write(folder)

    def _write_shards(self, folder: Path, threshold: float) -> tuple[DataReport, Counts]:
        """Go through the data once, holding out the rows whose hash is below the threshold."""
        with (
            ShardWriter(folder / "train") as train,
            ShardWriter(folder / "eval") as held_out,
            (folder / REJECTS_FILE).open("w", encoding="utf-8") as rejects,
        ):
            counts = Counts(self.settings, rejects)

            def blocks(source: Source) -> Iterator[Block]:
                with counts.requiring_rows(source):
                    yield from counts.counting(self.blocks(source))

            eval_hashes: Counter[float] = Counter()
            for block in blocks(self.eval_dataset) if self.eval_dataset else ():
                eval_hashes.update(block.rows["draw"].to_pylist())
                held_out.extend(block.rows.select(SCHEMA.names))
            for block in blocks(self.dataset):
                counts.hashes.extend(block.rows["draw"].filter(block.rows["is_first"]).to_pylist())
                is_held_out = block.rows["draw"].to_numpy() < threshold
                held_out.extend(block.rows.select(SCHEMA.names).filter(is_held_out))
                train.extend(block.rows.select(SCHEMA.names).filter(~is_held_out))
        longest = max(train.lengths + held_out.lengths, default=0)
        hashes = np.frombuffer(counts.hashes)
        hashes.sort()
        report = DataReport(
            rows_read=counts.rows_read,
            train_rows=train.rows,
            eval_rows=held_out.rows,
            bad_rows=counts.bad_rows,
            too_long_rows=counts.too_long_rows,
            shared_rows=sum(eval_hashes[each] for each in eval_hashes.keys() & counts.hashes),
            dropped=dict(counts.dropped.most_common()),
            duplicate_rows=int((hashes[1:] == hashes[:-1]).sum()),
            length_histogram=profile.length_histogram(train.lengths) if train.rows else {},
            chat_template=self.settings.chat_template,
            train_tokens=train.tokens,
            learned_tokens=train.learned_tokens,
            longest_row=longest,
            highest_token_id=max(train.highest_id, held_out.highest_id),
            end_of_turn_ids=sorted(counts.end_of_turn_ids),
            tokenizer_fingerprint=tokenizer_fingerprint(self.tokenizer),
            dataset=self.dataset.origin,
            eval_dataset=self.eval_dataset.origin if self.eval_dataset else None,
            settings=data_key(self.settings) | {"max_length": self.settings.max_length or longest},
            **counts.totals,  # type: ignore[arg-type]
        )
        return report, counts

    def _nothing_to_learn(self, report: DataReport, first_cause: str) -> str:
        side = "to evaluate on" if report.train_rows else "to learn from"
        if report.too_long_rows:
            fix = (
                "Raise max_length" if self.settings.max_length else "Use a model with more context"
            )
            return (
                f"There is nothing {side}: in {report.too_long_rows} rows no answer starts "
                f"within the first {self.limit} tokens. {fix}, or shorten the prompts."
            )
        if report.bad_rows:
            return f"There is nothing {side} after the bad rows. {first_cause}."
        return (
            f"{self.dataset.origin.uri} has only one distinct row, so there is nothing {side} "
            "once the rows are split. Add rows, or give an eval_dataset."
        )
