"""From a dataset's files to training and held-out token shards."""

import array
import itertools
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kfp_finetune.data import profile
from kfp_finetune.data.encoding import Encoder
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.rows import Row, RowReader
from kfp_finetune.data.shards import PreparedData, ShardWriter, TokenRow, TokenRows
from kfp_finetune.data.templating import Rendered, Renderer
from kfp_finetune.data.tokenizer import (
    DEFAULT_TEMPLATE,
    Tokenizer,
    context_length,
    load_tokenizer,
    read_model_config,
    tokenizer_fingerprint,
)
from kfp_finetune.errors import DataError, SettingsError
from kfp_finetune.logs import log
from kfp_finetune.records import DataReport
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source, Store, download_model, fetch_dataset
from kfp_finetune.storage.models import TOKENIZER_FILES
from kfp_finetune.storage.sources import require_unchanged

RECIPE = 2
"""Part of the store key: raise it when the same inputs would give other tokens."""
REJECTS_FILE = "rejects.jsonl"
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 1 << 20


def prepare_dataset(
    dataset: str | Path,
    model: str | Path,
    settings: DataSettings | None = None,
    *,
    eval_dataset: str | Path = "",
    store: Store | None = None,
) -> PreparedData:
    """Tokenise a dataset for a model, once per store.

    Args:
        dataset: Any dataset location.
        model: Any model location; its tokenizer and chat template are used.
        settings: How to read the rows.
        eval_dataset: Rows to evaluate on. Without it, some rows are held out.
        store: The store; by default that of this machine or pod.
    """
    settings = DataSettings.taken_from(settings or DataSettings())
    store = store or Store()
    if not eval_dataset:
        settings.require_held_out_rows()
    learned = fetch_dataset(dataset, store)
    held_out = fetch_dataset(eval_dataset, store, split=None) if eval_dataset else None
    if held_out and settings.eval_fraction and not settings.is_default("eval_fraction"):
        log.warning("eval_fraction is not used, because there is a separate evaluation set.")
    base = download_model(model, store)
    context = context_length(read_model_config(base.path))
    if settings.max_length and context and settings.max_length > context:
        raise SettingsError(
            f"max_length is {settings.max_length}, but the model's context is {context} tokens. "
            "Lower it, or leave it at auto."
        )
    limit = settings.max_length or context

    def build(folder: Path) -> None:
        tokenizer = load_tokenizer(base.path, settings.chat_template)
        if tokenizer.chat_template == DEFAULT_TEMPLATE:
            log.info("Conversations get the default chat template, which the export will have too.")
        _Preparation(tokenizer, settings, limit, learned, held_out).write(folder)
        require_unchanged([learned, held_out], store, discard=folder)

    key = {
        "recipe": RECIPE,
        "dataset": learned.origin.model_dump(),
        "eval_dataset": held_out and held_out.origin.model_dump(),
        "tokenizer": {name: base.files.get(name) for name in TOKENIZER_FILES},
        "limit": limit,
        "settings": settings.model_dump(),
    }
    data = PreparedData(store.entry("prepared", key, build))
    _log_report(data, limit)
    return data


@dataclass
class _Preparation:
    tokenizer: Tokenizer
    settings: DataSettings
    limit: int | None
    dataset: Source
    eval_dataset: Source | None

    def write(self, folder: Path) -> None:
        """Write the shards and the report."""
        report = self._pass(folder, 0 if self.eval_dataset else self.settings.eval_fraction)
        low, high = min(self._draws, default=0), max(self._draws, default=0)
        if not self.eval_dataset and low < high and not (report.train_rows and report.eval_rows):
            # So few rows that chance left a side empty: move the line just past the nearest row.
            shutil.rmtree(folder / "train")
            shutil.rmtree(folder / "eval")
            report = self._pass(folder, math.nextafter(low, 1) if report.train_rows else high)
        if not (report.train_rows and report.eval_rows):
            raise DataError(self._nothing_to_learn(report))
        rows = TokenRows(folder / "train")
        looks = {
            "prefix_share": profile.prefix_share(rows),
            "examples": profile.examples(rows, self.tokenizer),
        }
        report.model_copy(update=looks).write(folder)

    def _pass(self, folder: Path, held_out_below: float) -> DataReport:
        self._cut = self._too_long = self._spelled = self._rewritten = 0
        self._draws = array.array("d")
        encoder = Encoder(self.tokenizer)
        with (
            ShardWriter(folder / "train") as train,
            ShardWriter(folder / "eval") as held_out,
            (folder / REJECTS_FILE).open("w", encoding="utf-8") as rejects,
        ):

            def reject(where: str, cause: str) -> None:
                print(json.dumps({"row": where, "cause": cause}), file=rejects)

            self._reader = RowReader(self.settings, reject)
            only_held_out: Counter[float] = Counter()
            for row, tokens in (
                self._token_rows(self.eval_dataset, encoder) if self.eval_dataset else ()
            ):
                only_held_out[row.draw] += 1
                held_out.add(tokens)
            shared, previous = 0, None
            for row, tokens in self._token_rows(self.dataset, encoder):
                if row is not previous:  # Long plain text comes in several pieces.
                    self._draws.append(row.draw)
                previous = row
                shared += only_held_out.pop(row.draw, 0)
                (held_out if row.draw < held_out_below else train).add(tokens)
        longest = max(train.lengths + held_out.lengths, default=0)
        return DataReport(
            rows_read=self._reader.rows_read,
            train_rows=train.rows,
            eval_rows=held_out.rows,
            bad_rows=self._reader.bad_rows,
            cut_rows=self._cut,
            too_long_rows=self._too_long,
            shared_rows=shared,
            control_token_rows=self._spelled,
            dropped=dict(self._reader.dropped.most_common()),
            duplicate_rows=len(self._draws) - len(np.unique(self._draws)),
            rewritten_rows=self._rewritten,
            length_histogram=profile.length_histogram(train.lengths) if train.rows else {},
            chat_template=self.settings.chat_template,
            train_tokens=train.tokens,
            learned_tokens=train.learned_tokens,
            longest_row=longest,
            highest_token_id=max(train.highest_id, held_out.highest_id),
            end_of_turn_ids=sorted(encoder.end_of_turn_ids),
            tokenizer_fingerprint=tokenizer_fingerprint(self.tokenizer),
            dataset=self.dataset.origin,
            eval_dataset=self.eval_dataset.origin if self.eval_dataset else None,
            settings=self.settings.model_dump()
            | {"max_length": self.settings.max_length or longest},
        )

    def _token_rows(self, source: Source, encoder: Encoder) -> Iterator[tuple[Row, TokenRow]]:
        """The tokenizer works on one batch, on all cores, while this thread renders the next."""
        with ThreadPoolExecutor(1) as pool:
            jobs = (
                (rows, pool.submit(encoder.encode, texts)) for rows, texts in self._batches(source)
            )
            for (rows, encoded), _ in itertools.pairwise(itertools.chain(jobs, [None])):  # type: ignore[misc]
                for row, tokens in zip(rows, encoded.result(), strict=True):
                    for piece in self._fit(tokens, row):
                        yield row, piece

    def _batches(self, source: Source) -> Iterator[tuple[list[Row], list[Rendered]]]:
        renderer, size = Renderer(self.tokenizer), 0
        rows: list[Row] = []
        texts: list[Rendered] = []
        for row in self._reader.rows(source):
            try:
                rendered = renderer.render(row.content)
            except BadRow as cause:
                self._reader.refuse(row.where, cause)
                continue
            self._spelled += rendered.spells_control_token
            self._rewritten += rendered.is_rewritten
            rows.append(row)
            texts.append(rendered)
            if (size := size + len(rendered.text)) > _BATCH_CHARACTERS or len(rows) == _BATCH_ROWS:
                yield rows, texts
                rows, texts, size = [], [], 0
        yield rows, texts

    def _fit(self, row: TokenRow, source: Row) -> Iterator[TokenRow]:
        """Split long plain text; cut a long conversation, or drop it if no answer is left."""
        limit = self.limit or max(len(row.ids), 2)
        if isinstance(source.content, str):
            # Pieces overlap by one token, so that every token is a target exactly once.
            for start in range(0, len(row.ids) - 1, limit - 1):
                ids = row.ids[start : start + limit]
                yield TokenRow(ids, row.learned[: len(ids)])
        elif not row.learned[:limit].any():
            self._too_long += 1
            self._reader.drop(source.where, f"no answer starts within the first {limit} tokens")
        else:
            cut = bool(row.learned[limit:].any())
            self._cut += cut
            yield TokenRow(row.ids[:limit], row.learned[:limit], None if cut else row.answer)

    def _nothing_to_learn(self, report: DataReport) -> str:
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
            return f"There is nothing {side} after the bad rows. {self._reader.first_cause}."
        return (
            f"{self.dataset.origin.uri} has only one distinct row, so there is nothing {side} "
            "once the rows are split. Add rows, or give an eval_dataset."
        )


def _log_report(data: PreparedData, limit: int | None) -> None:
    report = data.report
    log.info(
        f"Read {report.rows_read:,} rows: {report.train_rows:,} to train on, {report.eval_rows:,} "
        f"held out. The longest has {report.longest_row:,} tokens, and "
        f"{report.learned_tokens / report.train_tokens:.0%} of all tokens are learned."
    )
    if report.bad_rows:
        log.warning("Skipped %d bad rows; see %s.", report.bad_rows, data.folder / REJECTS_FILE)
    if report.shared_rows:
        log.warning(
            "%d evaluation rows are in the training set too, which flatters the tuned model.",
            report.shared_rows,
        )
    if report.rewritten_rows:
        log.warning(
            "In %d rows the chat template changes an answer; it is learned as the template has it.",
            report.rewritten_rows,
        )
    if report.control_token_rows:
        log.warning(
            "%d rows spell out one of the model's special tokens, and the model sees it as one.",
            report.control_token_rows,
        )
    if report.cut_rows or report.too_long_rows:
        log.warning(
            "At %s tokens, %d rows were cut short and %d dropped. See max_length.",
            limit,
            report.cut_rows,
            report.too_long_rows,
        )
