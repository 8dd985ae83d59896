"""Tokenising the held-out rows of prepared data for another model, or under other settings."""

import itertools
import shutil
from pathlib import Path

from kfp_finetune.data.blocks import BLOCK_RECORDS, BlockMaker, BlockStats, shard_columns
from kfp_finetune.data.held_out_format import (
    PROMPTS_FILE,
    ROWS_FILE,
    RowsWriter,
    StoredRow,
    read_rows,
)
from kfp_finetune.data.prepare import RECIPE, TokenizerFiles
from kfp_finetune.data.rows import Row
from kfp_finetune.data.shards import ShardWriter, schema_for
from kfp_finetune.data.split import Counts
from kfp_finetune.data.tokenizer import load_tokenizer, tokenizer_fingerprint
from kfp_finetune.errors import DataError
from kfp_finetune.records import DataReport
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.keys import data_key
from kfp_finetune.storage import Store

_RENDERING = {
    "system_prompt", "row_system_prompt", "chat_template", "template_args", "special_tokens",
    "max_length", "train_on_input",
}  # fmt: skip


def render_again(folder: Path, model: Path, settings: DataSettings, store: Store) -> Path:
    """Find or make prepared data with a folder's held-out rows, as another model would get them.

    The rows keep their ids and columns. Those that do not fit, or that the template refuses, are
    left out. Of the settings, only those count that say how a row becomes tokens.

    Raises:
        DataError: if the folder lacks the text of its rows, or no row is left.
    """
    if not (folder / ROWS_FILE).is_file():
        raise DataError(
            f"{folder} has its held-out rows only as tokens, so they cannot be given to a model "
            "with another tokenizer, chat template or system prompt. Prepare the data again."
        )
    settings = DataSettings(**settings.model_dump(include=_RENDERING), on_bad_row="skip")
    files = TokenizerFiles(model, store)
    limit = min(filter(None, (settings.max_length, files.context)), default=None)
    original = DataReport.read(folder)
    names = [name for name in (ROWS_FILE, PROMPTS_FILE) if (folder / name).is_file()]

    def build(entry: Path) -> None:
        tokenizer = load_tokenizer(files.path, settings.chat_template)
        maker = BlockMaker(tokenizer, files.stop_ids, settings, limit)
        counts = Counts(settings)
        remaining = read_rows(folder / ROWS_FILE)
        schema = schema_for(original.objective, is_held_out=True)
        with ShardWriter(entry / "eval", schema) as shards, RowsWriter(entry) as texts:
            while stored := list(itertools.islice(remaining, BLOCK_RECORDS)):
                rows = [(index, _row(each, settings)) for index, each in enumerate(stored)]
                block = maker.tokenise(rows, BlockStats(number=0, rows_read=len(rows)), [])
                counts.add(block.stats)
                shards.extend(shard_columns(block.rows, settings))
                for index, _, answers in block.answers(range(len(block.rows))):
                    texts.add_again(stored[index], answers)
        if not shards.rows:
            cause = next(iter(counts.dropped), "there are none")
            raise DataError(f"No held-out row of {folder} can be given to {model}: {cause}.")
        if PROMPTS_FILE in names:
            shutil.copyfile(folder / PROMPTS_FILE, entry / PROMPTS_FILE)
        longest = max(shards.lengths)
        DataReport(
            **counts.for_report(),
            train_rows=0,
            eval_rows=shards.rows,
            objective=original.objective,
            shared_rows=0,
            train_tokens=0,
            learned_tokens=0,
            longest_row=longest,
            highest_token_id=shards.highest_id,
            tokenizer_fingerprint=tokenizer_fingerprint(tokenizer),
            chat_template=settings.chat_template,
            dataset=original.dataset,
            eval_dataset=original.eval_dataset,
            files=original.files,
            settings=data_key(settings) | {"max_length": settings.max_length or longest},
        ).write(entry)

    key = {
        "recipe": RECIPE,
        "rows": store.hashes(folder, names),
        "report": original.fingerprint(),
        **files.key(settings, limit),
    }
    return store.entry("prepared", key, build, needs=[folder])


def _row(stored: StoredRow, settings: DataSettings) -> Row:
    content = stored.parsed()
    if not isinstance(content, str):
        if settings.row_system_prompt == "drop":
            content = content.without_system()
        content = content.with_system(settings.system_prompt)
    return Row(f"row {stored.row_id}", content, 0.0, {})
