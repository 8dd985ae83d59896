"""The rows of ``guard_dataset``, on which the gate measures what a model has forgotten."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import held_out_rows, seen_prompts, write_some_rows
from kfp_finetune.data.identity import data_hashes
from kfp_finetune.data.prepare import prepare_held_out, settings_of
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Store, download_model

T = TypeVar("T")
_SHARED = {"chat_template", "template_args", "special_tokens", "max_length", "on_bad_row"}


def read_guard(settings: DataSettings, read: Callable[[DataSettings], T]) -> T:
    """Read ``guard_dataset`` by the standard column names, or else by the run's own columns."""
    try:
        return read(DataSettings(**settings.model_dump(include=_SHARED)))
    except DataError:
        names_answers = settings.response_column or settings.response_template
        is_only_prompts = settings.training_objective == "grpo" and not names_answers
        if is_only_prompts or not settings.names_columns:
            raise
    return read(settings.model_copy(update={"system_prompt": ""}))


def prepare_guard(guard_dataset: str, model: str, data: str, store: Store) -> Path:
    """Tokenise the rows of ``guard_dataset`` whose prompts some prepared data does not train on."""
    base, folder = download_model(model, store).path, store.folder(data, "data")
    guard = PreparedData(
        read_guard(
            settings_of(folder), lambda how: prepare_held_out(guard_dataset, base, how, store)
        )
    )
    rows, seen = held_out_rows(guard), seen_prompts(guard, folder, None, base)
    unseen = {row.ids.tobytes() for row in guard.eval}
    unseen.difference_update(row.ids.tobytes() for row in PreparedData(folder).train)
    kept = [
        row.row_id
        for row in rows
        if row.prompt_id not in seen
        and all(guard.eval[index].ids.tobytes() in unseen for index in row.answers)
    ]
    if len(kept) == len(rows):
        return guard.folder
    if not kept:
        raise DataError(
            "Every prompt of guard_dataset is trained on, so it cannot show what the model "
            "forgets. Give it other rows."
        )

    def build(entry: Path) -> None:
        log.warning(
            "%d of the %d rows of guard_dataset have a prompt that is trained on, so only the "
            "others are scored.",
            len(rows) - len(kept),
            len(rows),
        )
        write_some_rows(guard, set(kept), entry)

    key = {"rows": data_hashes(guard, store), "kept": digest(kept)}
    return store.entry("prepared", key, build, needs=[guard.folder])
