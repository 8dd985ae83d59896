"""From a dataset's files to training and held-out token shards."""

from functools import cached_property
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data.blocks import BlockMaker, merged_blocks, write_blocks
from kfp_finetune.data.files import guessed_encoding
from kfp_finetune.data.shards import PreparedData
from kfp_finetune.data.split import REJECTS_FILE, Counts, Split
from kfp_finetune.data.tokenizer import DEFAULT_TEMPLATE, Tokenizer, load_tokenizer
from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.config import context_length, read_model_config
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.keys import data_key
from kfp_finetune.storage import Source, Store, download_model, fetch_dataset, open_store
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.sources.models import TOKENIZER_FILES
from kfp_finetune.storage.sources.source import require_unchanged

RECIPE = 2
"""Part of the store key: raise it when the same inputs would give other tokens."""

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
    return data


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
    return _Preparation(dataset, model, settings, dataset, store).whole(1)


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


class _Preparation:
    def __init__(
        self,
        dataset: str | Path,
        model: str | Path,
        settings: DataSettings | None,
        eval_dataset: str | Path,
        store: Store,
    ) -> None:
        self.store = store
        self._settings = settings = settings or DataSettings()
        if not eval_dataset:
            settings.require_held_out_rows()
        self._dataset = fetch_dataset(dataset, store)
        self._eval_dataset = (
            fetch_dataset(eval_dataset, store, split=None) if eval_dataset else None
        )
        self._base = download_model(model, store, weights=False)
        context = context_length(read_model_config(self._base.path))
        if settings.max_length and context and settings.max_length > context:
            raise SettingsError(
                f"max_length is {settings.max_length}, but the model's context is {context} "
                "tokens. Lower it, or leave it at auto."
            )
        self.limit = settings.max_length or context
        self.key: dict[str, object] = {
            "recipe": RECIPE,
            "dataset": self._dataset.origin.identity(),
            "eval_dataset": self._eval_dataset and self._eval_dataset.origin.identity(),
            "tokenizer": dict.fromkeys(_ALWAYS_IN_KEY)
            | {
                name: hashed for name, hashed in self._base.files.items() if name in TOKENIZER_FILES
            },
            "limit": self.limit,
            "settings": data_key(settings),
        }
        sources = filter(None, (self._dataset, self._eval_dataset))
        files = (source.folder / name for source in sources for name in source.files)
        if any(encodings := [guessed_encoding(path, settings) for path in files]):
            self.key["encodings"] = encodings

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
            Split(
                self._tokenizer,
                settings,
                self.limit,
                self._dataset,
                self._eval_dataset,
                lambda source: (
                    merged_blocks(part / self._file(source) for part in parts)
                    if parts
                    else self._maker.blocks(source)
                ),
            ).write(folder)
            require_unchanged([self._dataset, self._eval_dataset], self.store, discard=folder)

        needs = [source.path for source in (self._dataset, self._eval_dataset) if source]
        entry = self.store.entry("prepared", self.key, build, needs=needs)
        for part in parts:
            self.store.remove(part)
        return entry

    def part(self, index: int, count: int) -> Path:
        """Find or make the entry with the tokenised blocks of one share of the rows."""

        def build(folder: Path) -> None:
            log.info("Tokenising shard %d of %d.", index + 1, count)
            sources = [source for source in (self._eval_dataset, self._dataset) if source]
            for source in sources:
                blocks = Counts(self._settings).counting(self._maker.blocks(source, index, count))
                write_blocks(blocks, folder / self._file(source))
            require_unchanged(sources, self.store, discard=folder)

        key = self.key | {"shard": [index, count]}
        return self.store.find("parts", key) or self.store.entry("parts", key, build)

    def _file(self, source: Source) -> str:
        return "dataset.arrows" if source is self._dataset else "eval_dataset.arrows"

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._base.path, self._settings.chat_template)

    @cached_property
    def _maker(self) -> BlockMaker:
        return BlockMaker(self._tokenizer, self._settings, self.limit)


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
