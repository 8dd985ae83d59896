"""From a dataset's files to training and held-out token shards."""

import collections
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data.blocks import Block, BlockMaker, merged_blocks, written
from kfp_finetune.data.files import guessed_encoding
from kfp_finetune.data.identity import named_as_earliest_twin
from kfp_finetune.data.inputs import Input, mixed_inputs
from kfp_finetune.data.shards import PreparedData
from kfp_finetune.data.split import REJECTS_FILE, Counts, Split
from kfp_finetune.data.tokenizer import DEFAULT_TEMPLATE, Tokenizer, load_tokenizer, model_stop_ids
from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.config import context_length, read_model_config
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.keys import data_key
from kfp_finetune.settings.objectives import PAIRED
from kfp_finetune.storage import Store, download_model, fetch_dataset, open_store
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.sources.models import is_tokenizer_file
from kfp_finetune.storage.sources.source import readers_of_rows, require_unchanged

RECIPE = 4
"""Part of the store key: raise it when the same inputs would give other tokens. That retrains only
the data whose tokens do change; see ``identity.py``."""

_ALWAYS_IN_KEY = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja",
)  # fmt: skip
"""The key names these even if a model lacks them, and any other tokenizer file only if present."""


def prepare_dataset(
    dataset: str | Path,
    model: str | Path,
    settings: DataSettings | None = None,
    *,
    eval_dataset: str | Path = "",
    shard_count: int = 1,
    store: Store | None = None,
) -> PreparedData:
    """Tokenise a dataset for a model, once per store.

    Args:
        dataset: Any dataset location.
        model: Any model location; its tokenizer and chat template are used.
        settings: How to read the rows.
        eval_dataset: Rows to evaluate on. Without it, some rows are held out.
        shard_count: Join so many results of :func:`prepare_shard`, making any that are missing.
        store: The store; by default that of this machine or pod.
    """
    _require_shard(0, shard_count)
    preparation = _Preparation(dataset, model, settings, eval_dataset, store or open_store())
    data = PreparedData(preparation.whole(shard_count))
    _log_report(data, preparation.limit)
    return named_as_earliest_twin(data, preparation.store)


def prepare_shard(
    dataset: str | Path,
    model: str | Path,
    settings: DataSettings | None = None,
    *,
    eval_dataset: str | Path = "",
    shard_index: int,
    shard_count: int,
    store: Store | None = None,
) -> None:
    """Tokenise one share of a dataset, for :func:`prepare_dataset` to join with the others."""
    _require_shard(shard_index, shard_count)
    preparation = _Preparation(dataset, model, settings, eval_dataset, store or open_store())
    if shard_count == 1:
        preparation.whole(1)
    elif not preparation.store.has("prepared", preparation.key):
        preparation.part(shard_index, shard_count)


def prepare_held_out(dataset: str, model: Path, settings: DataSettings, store: Store) -> Path:
    """Tokenise a dataset all of whose rows are for evaluation."""
    alone = settings.model_copy(update={"mix": []})
    return _Preparation(dataset, model, alone, dataset, store, is_for_training=False).whole(1)


def settings_of(data: Path) -> DataSettings:
    """Give the settings that data was prepared with, as they were before ``auto`` was resolved."""
    if (data / Manifest.file_name).is_file():
        return DataSettings.from_values(Manifest.read(data).key["settings"])
    return DataSettings.from_values(PreparedData(data).report.settings | {"max_length": None})


def _require_shard(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise SettingsError(
            f"shard_index is {index} and shard_count is {count}, but the index counts from 0 and "
            "must stay below the count."
        )


class TokenizerFiles:
    """What decides the tokens that a model gets, found without loading its tokenizer."""

    def __init__(self, model: str | Path, store: Store) -> None:
        self._source = download_model(model, store, weights=False)
        self.path = self._source.path
        self.stop_ids = model_stop_ids(self.path)
        self._config = read_model_config(self.path)
        self.context = context_length(self._config)

    def key(self, settings: DataSettings, limit: int | None) -> dict[str, object]:
        """Give the part of a store key that says how rows become tokens."""
        files = self._source.files
        return {
            "tokenizer": dict.fromkeys(_ALWAYS_IN_KEY)
            | {name: hashed for name, hashed in files.items() if is_tokenizer_file(name)},
            "limit": limit,
            "settings": data_key(settings),
            # The model's type can choose the tokenizer's class, and its stop ids end the answers.
            "model": {"type": self._config.get("model_type"), "stop_ids": self.stop_ids},
        }


class _Preparation:
    def __init__(
        self,
        dataset: str | Path,
        model: str | Path,
        settings: DataSettings | None,
        eval_dataset: str | Path,
        store: Store,
        *,
        is_for_training: bool = True,
    ) -> None:
        self.store = store
        self._settings = settings = settings or DataSettings()
        if not eval_dataset:
            settings.require_held_out_rows()
        self._datasets: list[Input] = []
        self._eval_dataset = None
        if is_for_training:
            self._datasets.append(Input("dataset", fetch_dataset(dataset, store), settings))
        if eval_dataset:
            source = fetch_dataset(eval_dataset, store, split=None)
            self._eval_dataset = Input("eval_dataset", source, settings)
        mix = mixed_inputs(settings, store)
        self._inputs = [*self._datasets, *filter(None, [self._eval_dataset]), *mix]
        self._datasets += mix
        self._base = TokenizerFiles(model, store)
        context = self._base.context
        self._readers = readers_of_rows((each.source for each in self._inputs), store)
        if settings.max_length and context and settings.max_length > context:
            raise SettingsError(
                f"max_length is {settings.max_length}, but the model's context is {context} "
                "tokens. Lower it, or leave it at auto."
            )
        self.limit = settings.max_length or context
        self.key: dict[str, object] = {
            "recipe": RECIPE,
            "dataset": self._inputs[0].source.origin.identity(),
            "eval_dataset": self._eval_dataset and self._eval_dataset.source.origin.identity(),
            **self._base.key(settings, self.limit),
        }
        encodings = [
            guessed_encoding(each.source.folder / name, each.settings)
            for each in self._inputs
            for name in each.source.files
        ]
        if any(encodings):
            self.key["encodings"] = encodings
        if mix:
            self.key["mix"] = [each.source.origin.identity() for each in mix]
        if not is_for_training:
            self.key["held_out_only"] = True
        self._makers: dict[str, BlockMaker] = {}

    def whole(self, count: int) -> Path:
        """Find or make the entry with the token shards and the report."""
        settings = self._settings
        parts: list[Path] = []

        def build(folder: Path) -> None:
            if (
                self._eval_dataset
                and settings.eval_fraction
                and not settings.is_default("eval_fraction")
            ):
                log.warning("eval_fraction is not used, because there is an evaluation set.")
            if self._tokenizer.chat_template == DEFAULT_TEMPLATE:
                log.info("Conversations get the default chat template, which the export keeps.")
            if count > 1:
                parts.extend(self.part(index, count) for index in range(count))

            with tempfile.TemporaryDirectory(dir=folder) as scratch:

                def blocks(given: Input) -> Iterator[Block]:
                    paths = [each / f"{given.name}.arrows" for each in parts or [Path(scratch)]]
                    if parts or paths[0].exists():
                        return merged_blocks(paths)
                    return written(self._maker(given).blocks(given.source), paths[0])

                Split(
                    tokenizer=self._tokenizer,
                    settings=settings,
                    limit=self.limit,
                    datasets=self._datasets,
                    eval_dataset=self._eval_dataset,
                    blocks=blocks,
                ).write(folder)
            require_unchanged([each.source for each in self._inputs], self.store, discard=folder)

        needs = [each.source.path for each in self._inputs]
        entry = self.store.entry("prepared", self.key, build, needs=needs, readers=self._readers)
        for part in parts:
            self.store.remove(part)
        return entry

    def part(self, index: int, count: int) -> Path:
        """Find or make the entry with the tokenised blocks of one share of the rows."""

        def build(folder: Path) -> None:
            log.info("Tokenising shard %d of %d.", index + 1, count)
            for given in self._inputs:
                blocks = self._maker(given).blocks(given.source, index, count)
                counted = Counts(self._settings).counting(blocks)
                collections.deque(written(counted, folder / f"{given.name}.arrows"), maxlen=0)
            require_unchanged([each.source for each in self._inputs], self.store, discard=folder)

        key = self.key | {"shard": [index, count]}
        return self.store.find("parts", key) or self.store.entry(
            "parts", key, build, readers=self._readers
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._base.path, self._settings.chat_template)

    def _maker(self, given: Input) -> BlockMaker:
        """The evaluation set is read as the training set is, so the two share a maker."""
        name = given.name.removeprefix("eval_")
        if name not in self._makers:
            maker = BlockMaker(self._tokenizer, self._base.stop_ids, given.settings, self.limit)
            self._makers[name] = maker
        return self._makers[name]


def _log_report(data: PreparedData, limit: int | None) -> None:
    report = data.report
    log.info(
        f"Read {report.rows_read:,} rows: {report.train_rows:,} to train on, {report.eval_rows:,} "
        f"held out. The longest has {report.longest_row:,} tokens, and "
        f"{report.learned_tokens / report.train_tokens:.0%} of all tokens are learned."
    )
    if report.objective in PAIRED:
        log.info("Each row is a pair of a chosen and a rejected answer, for %s.", report.objective)
    if report.good_rows:
        log.info("%d of the training rows have a thumbs-up.", report.good_rows)
    for share in report.mix:
        log.info(
            f"{share.dataset.uri} at weight {share.weight:g}: {share.train_rows:,} rows and "
            f"{share.train_tokens / report.train_tokens:.0%} of the tokens of an epoch."
        )
    if report.bad_rows:
        log.warning("Skipped %d bad rows; see %s.", report.bad_rows, data.folder / REJECTS_FILE)
    for cause, count in report.dropped.items():
        log.warning("Left out %d rows: %s.", count, cause)
    if report.moved_rows:
        log.info("%d rows changed sides, so that no prompt is on both.", report.moved_rows)
    if report.is_split_by_answer:
        log.warning(
            "Nearly all rows share a few prompts, so the held-out rows have prompts that are "
            "trained on, with other answers. Check prompt_column if that is not meant."
        )
    if report.unrolled_rows:
        log.info(
            "%d conversations became a row for each answer, so that every answer has the prompt "
            "that the model's chat template gives it at inference.",
            report.unrolled_rows,
        )
    if report.rewritten_rows:
        log.warning(
            "In %d rows the chat template changes the whitespace in an answer.",
            report.rewritten_rows,
        )
    if report.control_token_rows and "special_tokens" not in report.settings:
        log.warning(
            "%d rows spell out one of the model's special tokens, which is learned as ordinary "
            "text. If the rows are written in the model's own format, set special_tokens=control.",
            report.control_token_rows,
        )
    if report.cut_rows:
        log.warning(
            "%d rows were cut short at the max_length of %s tokens.", report.cut_rows, limit
        )
