"""The store key of a training, and finding a training of the same weights under another key.

A key names everything that the entry records: where the model and the data came from, and the
form of the export. Less than that shapes the weights. So before anything is trained, the store is
searched for an entry whose key differs only in what does not.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import held_out_rows
from kfp_finetune.data.identity import token_shards
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.settings.base import choices
from kfp_finetune.settings.keys import training_key
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.settings.training import GenerationSettings
from kfp_finetune.storage import Store
from kfp_finetune.training.scores import download_teacher

Key = dict[str, Any]

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other weights."""

EXPORT_SETTINGS = ("export",)
"""These settings choose what is exported, and shape no weight. Each must be a choice of words."""


def stop_metric_key(
    spec: str, answering: GenerationSettings, data: PreparedData, store: Store
) -> Key:
    """Give what stands for ``stop_metric`` among a key's settings: all that its figure follows."""
    if spec in WITHOUT_ANSWERS:
        return {}
    metric = Metric(spec, store)
    given = answering.values_of(GenerationSettings)
    identity = {"metric": metric.fingerprint()}
    identity |= {name: value for name, value in given.items() if not answering.is_default(name)}
    if metric.is_custom:  # It may read columns that shape no token.
        identity["rows"] = digest([[row.row_id, row.columns] for row in held_out_rows(data)])
    return {"stop_metric": identity}


def objective_key(
    settings: TrainingSettings, answering: GenerationSettings, data: PreparedData, store: Store
) -> Key:
    """Give what stands for the objective among a key's settings. That of ``sft`` is nothing."""
    objective = data.report.objective
    key: Key = {} if objective == "sft" else {"training_objective": objective}
    if objective == "distill":
        key["teacher"] = download_teacher(settings, store).origin.fingerprint
    if objective == "grpo":
        key["grader"] = stop_metric_key(settings.grader, answering, data, store)
    return key


def with_each_export(key: Key) -> Iterator[Key]:
    """Yield a key, and then every key that differs from it only in ``EXPORT_SETTINGS``."""
    yield key
    options = [choices(TrainingSettings.model_fields[name]) for name in EXPORT_SETTINGS]
    for values in itertools.product(*options):
        settings = TrainingSettings.from_values(dict(zip(EXPORT_SETTINGS, values, strict=True)))
        counted = training_key(settings, LaunchSettings())
        exports = {name: counted[name] for name in EXPORT_SETTINGS if name in counted}
        other = key | {"settings": without_export(key["settings"]) | exports}
        if other != key:
            yield other


def without_export(settings: Key) -> Key:
    """Drop the settings that only choose what is exported."""
    return {name: value for name, value in settings.items() if name not in EXPORT_SETTINGS}


def with_init_adapter(key: Key, fingerprint: str) -> Key:
    """Make a key that of a training from another adapter, or with "" from the base model."""
    settings = key["settings"] | {"init_adapter": fingerprint}
    if not fingerprint:
        del settings["init_adapter"]  # A setting at its default is in no key.
    return key | {"settings": settings}


def weights_identity(key: Key) -> str:
    """Digest the part of a training's key that shapes the weights."""
    settings = without_export(key["settings"]) | {"epochs": None}  # It is folded into max_steps.
    corrected = ("untrained_tokens", "no_out_proj", "nf4_experts", "router_loss", "nf4_in_bytes")
    corrections = [key.get(name) for name in corrected]
    model, data = key["model"]["fingerprint"], token_shards(key["data"])
    return digest([key["recipe"], model, data, settings, corrections])
