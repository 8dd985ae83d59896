"""Which settings count in the keys of the store.

A key must stay the same from release to release, or every nightly model would be trained again.
The settings that the first release put into its keys therefore always count, and are frozen in the
lists below. Any other setting counts only when it is not at its default, so adding one moves no
key. For the same reason, the default of such a setting must never change.
"""

from collections.abc import Collection
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.jobs import LaunchSettings
from kfp_finetune.settings.preparation import DataSettings
from kfp_finetune.settings.search import SearchSettings
from kfp_finetune.settings.training import (
    OUTSIDE_TRAINERS,
    ComputeSettings,
    EvaluationSettings,
    TrainingSettings,
)

ALWAYS_IN_KEYS = frozenset({
    # Data
    "prompt_column", "response_column", "prompt_template", "response_template", "text_column",
    "system_prompt", "chat_template", "on_bad_row", "max_length", "eval_fraction", "encoding",
    "header", "sheet", "text_unit",
    # Training
    "method", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "export", "learning_rate",
    "epochs", "max_steps", "batch_size", "seed", "eval_steps", "patience", "min_delta", "dtype",
    # Evaluation
    "generate_samples", "max_new_tokens",
    # Search
    "search", "algorithm", "objective", "max_trials", "stop_trials", "trial_steps",
})  # fmt: skip
"""Never add a name to these, and never remove one."""

NEVER_IN_KEYS = frozenset({
    "backend", "micro_batch_tokens", "device_memory", "compile", "parallelism",
    "activation_checkpointing", "cpu_offload", "checkpoint_steps",
    "parallel_trials", "max_failed_trials", "search_engine", "retrain",
    "trainer_script", "trainer_image", "trainer_python",
    "teacher", "grader", "grader_seconds",
})  # fmt: skip
"""These decide how a result is computed, not what it is. They may change when a run resumes.

An outside trainer gives other weights, so ``training_key`` counts those values of ``backend``.
A script, a teacher and GRPO's grader count by their content, which the steps add.
"""


def data_key(settings: DataSettings) -> dict[str, Any]:
    """Give the settings that shape prepared data."""
    return _counted(settings, DataSettings.model_fields)


def training_key(settings: TrainingSettings, launch: LaunchSettings) -> dict[str, Any]:
    """Give the settings that name a training."""
    rows = {"batch_size": settings.rows_per_step(launch.gpus)}
    key = _counted(settings, TrainingSettings.model_fields) | _dtype(settings, launch) | rows
    key.pop("training_objective", None)  # The data decides it, so ``train`` adds it.
    if settings.backend in OUTSIDE_TRAINERS:
        # Only our own loop is known to give the same weights on any number of ranks.
        key |= {"backend": settings.backend, "ranks": launch.num_nodes * launch.processes}
        if settings.trainer_args:  # Keys are published, and arguments may hold credentials.
            key["trainer_args"] = digest(settings.trainer_args)
    return key


def evaluation_key(settings: EvaluationSettings, launch: LaunchSettings) -> dict[str, Any]:
    """Give the settings that shape an evaluation."""
    return _counted(settings, EvaluationSettings.model_fields) | _dtype(settings, launch)


def answering_key(settings: EvaluationSettings, launch: LaunchSettings) -> dict[str, Any]:
    """Give the same for a search's key, in which the default number of answers is spelled 32."""
    key = evaluation_key(settings, launch)
    spelled = {None: 32, 32: "exactly 32"}.get(settings.generate_samples, settings.generate_samples)
    return key | {"generate_samples": spelled}


def scoring_key(settings: ComputeSettings, launch: LaunchSettings) -> dict[str, Any]:
    """Give the settings that shape the probabilities which a model gives to some rows."""
    return _counted(settings, ComputeSettings.model_fields) | _dtype(settings, launch)


def search_key(settings: SearchSettings) -> dict[str, Any]:
    """Give the settings that shape a search."""
    return _counted(settings, SearchSettings.model_fields)


def _counted(settings: SettingsGroup, names: Collection[str]) -> dict[str, Any]:
    values = settings.model_dump()
    return {
        name: values[name]
        for name in names
        if name in ALWAYS_IN_KEYS or not (name in NEVER_IN_KEYS or settings.is_default(name))
    }


def _dtype(settings: ComputeSettings, launch: LaunchSettings) -> dict[str, str]:
    """``auto`` means bf16 on most GPUs and fp32 on a CPU, so the two must not share a key."""
    is_auto_on_gpus = settings.dtype == "auto" and launch.gpus_per_node
    return {"dtype": "auto on GPUs" if is_auto_on_gpus else settings.dtype}
