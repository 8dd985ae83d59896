"""Working out the training settings that were left at ``auto``."""

import math
from pathlib import Path

from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.adapters import read_adapter
from kfp_finetune.model_info.method import Method
from kfp_finetune.planning.schedule import steps_per_epoch
from kfp_finetune.records import DataReport
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.settings.objectives import PREFERENCES

_LEARNING_RATES = {
    **dict.fromkeys(("sft", "distill"), (2e-4, 2e-5)),
    **dict.fromkeys(PREFERENCES, (2e-5, 1e-6)),
    "orpo": (1e-4, 8e-6),
    "grpo": (2e-4, 5e-6),
}
"""For an adapter and for a full fine-tune, by objective."""
_BETAS = dict.fromkeys(PREFERENCES, 0.1) | {"simpo": 2.0}


def resolve(
    settings: TrainingSettings, data: DataReport, adapter: Path | None = None, *, gpus: int = 0
) -> TrainingSettings:
    """Work out the settings that follow from the method, the data, an adapter and the GPUs."""
    settings = _with_objective(settings, data)
    if adapter and settings.method != "full":
        settings = _with_adapter_shape(settings, adapter)
    batch_size = settings.rows_per_step(gpus)
    epoch = steps_per_epoch(data.train_rows, batch_size)
    steps = settings.max_steps or settings.epochs * min(
        epoch, settings.max_steps_per_epoch or epoch
    )
    # It is folded into max_steps, and so has no place in a training's key.
    settings = settings.model_copy(update={"max_steps_per_epoch": None})
    # Where it can, evaluate no more rows in all than are trained on.
    rows_trained = steps * min(batch_size, data.train_rows)
    evaluations = min(20, max(4, rows_trained // data.eval_rows))
    if data.objective == "grpo":  # Its sampled reward is too noisy to show a few steps' progress.
        evaluations = min(20, max(4, steps // 10))
    is_lora = settings.method != "full"
    automatic = {
        "batch_size": batch_size,
        "max_steps": steps,
        "eval_steps": math.ceil(steps / evaluations),
        "learning_rate": _LEARNING_RATES[data.objective][0 if is_lora else 1],
        "beta": _BETAS.get(data.objective),
        "lora_alpha": 2.0 * settings.lora_rank if is_lora else None,
    }
    given = settings.model_dump()
    return settings.model_copy(update={k: v for k, v in automatic.items() if given[k] is None})


def _with_objective(settings: TrainingSettings, data: DataReport) -> TrainingSettings:
    """Take the objective that the data was prepared for, and refuse settings that do not fit it."""
    if (wanted := settings.training_objective) not in ("auto", data.objective):
        raise SettingsError(
            f"training_objective is {wanted}, but the data was prepared for {data.objective}. "
            "Give prepare_dataset the same training_objective."
        )
    settings.require_fit(data.objective)
    return settings.model_copy(update={"training_objective": data.objective})


def _with_adapter_shape(settings: TrainingSettings, adapter: Path) -> TrainingSettings:
    """Take the rank and alpha of the adapter that is continued, and refuse settings that differ."""
    earlier = read_adapter(adapter)
    if earlier.dora and not Method(settings.method).is_dora:
        raise SettingsError("init_adapter is a DoRA adapter. Use method=dora to continue it.")
    stacked = {name.partition(".lora_")[0] for name in earlier.expert_names.values()}
    names = {layer.rpartition(".")[2] for layer in earlier.layers if layer not in stacked}
    if "all" in settings.chosen_layers:
        names = {"all"}
    if stacked:
        names.add("experts")
    own = {"lora_rank": earlier.rank, "lora_alpha": float(earlier.alpha)}
    given = settings.model_dump() | {"lora_targets": set(settings.chosen_layers)}
    for name, value in (own | {"lora_targets": names}).items():
        if not settings.is_default(name) and given[name] != value:
            raise SettingsError(
                f"{name} differs from that of init_adapter, whose shape is kept. Remove {name}."
            )
    return settings.model_copy(update=own)
