"""Deciding what to train, and whether the store has it already. This needs no torch."""

import math
import shutil
from pathlib import Path

from kfp_finetune.data import PreparedData
from kfp_finetune.data.tokenizer import matching_tokenizer
from kfp_finetune.models.architecture import read_architecture
from kfp_finetune.records import DataReport, Training
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.storage import Store, download_model
from kfp_finetune.storage.hashing import list_files
from kfp_finetune.storage.output import METRICS_FILE, claim, named_output
from kfp_finetune.training.schedule import steps_per_epoch

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other weights."""


class TrainedModel:
    """The folder that ``train`` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = Training.read(folder)
        self.model = folder / "model" if (folder / "model").is_dir() else None
        self.adapter = folder / "adapter" if (folder / "adapter").is_dir() else None

    @property
    def tuned(self) -> Path | None:
        """The merged model, or else the adapter. None if no checkpoint beat the base model."""
        return self.model or self.adapter


def train(
    model: str | Path,
    data: str | Path,
    settings: TrainingSettings | None = None,
    *,
    output: str | Path = "",
    store: Store | None = None,
) -> TrainedModel:
    """Fine-tune a model and export its best checkpoint into the store.

    Args:
        model: Any model location.
        data: The folder that ``prepare_dataset`` wrote.
        settings: How to train.
        output: A run's output folder, to append ``metrics.jsonl`` to while training.
        store: The store; by default that of this machine or pod.
    """
    store = store or Store()
    live = [named_output(str(output), store) / METRICS_FILE] if output else []
    for path in live:
        claim(path.parent)
    prepared = PreparedData(store.folder(str(data), "data"))
    base = download_model(model, store)
    read_architecture(base.path)
    resolved = resolve(TrainingSettings.taken_from(settings or TrainingSettings()), prepared.report)

    def build(folder: Path) -> None:
        tokenizer = matching_tokenizer(base.path, prepared.report)
        from kfp_finetune.training.recipe import fine_tune  # Takes seconds to import.

        fine_tune(folder, base, tokenizer, prepared, resolved, live)

    key = {
        "recipe": RECIPE,
        "model": base.origin.model_dump(),
        "data": store.hasher.hashes(prepared.folder, list_files(prepared.folder)),
        "settings": resolved.model_dump(exclude={"micro_batch_tokens"}),
    }
    trained = TrainedModel(store.entry("trainings", key, build))
    for path in live:
        shutil.copyfile(trained.folder / METRICS_FILE, path)
    return trained


def resolve(settings: TrainingSettings, data: DataReport) -> TrainingSettings:
    """Work out the settings that follow from the method and the amount of data."""
    steps = settings.max_steps or settings.epochs * steps_per_epoch(
        data.train_rows, settings.batch_size
    )
    # Where it can, evaluate no more rows in all than are trained on.
    rows_trained = steps * min(settings.batch_size, data.train_rows)
    evaluations = min(20, max(4, rows_trained // data.eval_rows))
    is_lora = settings.method == "lora"
    worked_out = {
        "max_steps": steps,
        "eval_steps": math.ceil(steps / evaluations),
        "learning_rate": 2e-4 if is_lora else 2e-5,
        "lora_alpha": 2.0 * settings.lora_rank if is_lora else None,
    }
    given = settings.model_dump()
    return settings.model_copy(update={k: v for k, v in worked_out.items() if given[k] is None})
