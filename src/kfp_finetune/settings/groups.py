"""All groups together, as the settings of a run, and the rules that span several."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import model_validator

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import (
    OWN_VERSION,
    PUBLISHED_SCHEME,
    parse_location,
    parse_model_location,
)
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.base import SettingsGroup
from kfp_finetune.settings.data import (
    DatasetSettings,
    FileSettings,
    RowSettings,
    ShardSettings,
    placed_columns,
)
from kfp_finetune.settings.jobs import (
    LauncherSettings,
    LaunchSettings,
    PodSettings,
    ScaleSettings,
    SupervisionSettings,
)
from kfp_finetune.settings.metrics import REWARD, WITHOUT_ANSWERS, metric_name
from kfp_finetune.settings.objectives import (
    SHAPE_THE_LOSS,
    GraderSettings,
    LossSettings,
    ObjectiveSettings,
    TeacherSettings,
)
from kfp_finetune.settings.places import (
    ModelSettings,
    OutputSettings,
    SecretSettings,
    StorageSettings,
)
from kfp_finetune.settings.preparation import DataSettings, MixSettings
from kfp_finetune.settings.publishing import (
    GateRuleSettings,
    GateSettings,
    GgufSettings,
    NameSettings,
    PublishSettings,
    ReportedSettings,
    ServeSettings,
    TrackingSettings,
    VerdictSettings,
)
from kfp_finetune.settings.search import SearchSettings
from kfp_finetune.settings.site import NotifySettings, StepSettings
from kfp_finetune.settings.training import (
    OUTSIDE_TRAINERS,
    ComputeSettings,
    EvaluationSettings,
    GenerationSettings,
    MethodSettings,
    OptimizerSettings,
    ScheduleSettings,
    StoppingSettings,
    TrainerSettings,
    TrainingSettings,
)


class Settings(
    NotifySettings,
    StepSettings,
    LaunchSettings,
    SecretSettings,
    StorageSettings,
    TrackingSettings,
    ServeSettings,
    PublishSettings,
    GgufSettings,
    OutputSettings,
    ShardSettings,
    GateSettings,
    VerdictSettings,
    NameSettings,
    SearchSettings,
    TrainingSettings,
    EvaluationSettings,
    DataSettings,
    DatasetSettings,
    ModelSettings,
):
    """All the settings of a run. Pass it to any function that takes one of its groups."""

    @model_validator(mode="before")
    @classmethod
    def _follow_grader(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A search and a training know no grader, so give them its function in place of reward."""
        following = (name for name in ("objective", "stop_metric") if values.get(name) == REWARD)
        return values | dict.fromkeys(following, values.get("grader") or REWARD)

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if not self.has_eval_set:
            self.require_held_out_rows()
        if self.guard_dataset:
            parse_location(self.guard_dataset, "guard_dataset")
        is_auto = self.training_objective == "auto"
        self.require_fit(*(("sft", "dpo") if is_auto else (self.training_objective,)))
        if self.generate_samples == 0 and (generated := set(self.metrics) - set(WITHOUT_ANSWERS)):
            raise SettingsError(
                f"The metric {min(generated)} needs answers, and generate_samples is 0."
            )
        named = {self.objective, self.stop_metric, self.gate_metric, *self.extra_metrics}
        named |= {"loss", "exact_match"}
        names = list(map(metric_name, {*named, *[REWARD] * bool(self.grader)}))
        if twice := [name for name in names if names.count(name) > 1]:
            raise SettingsError(
                f"Two different metrics are called {twice[0]}. Rename one function."
            )
        GateSettings.from_values(self.model_dump())  # A floor cannot rest on stop_metric alone.
        if self.serve_as and (self.export == "adapter" or not self.publish):
            raise SettingsError(
                "serve_as needs a merged model that is published. Remove export or publish."
            )
        if self.gguf != "none" and self.export == "adapter":
            raise SettingsError("gguf needs a merged model. Remove export, or set it to both.")
        for name in SearchSettings.model_fields if not self.search else ():
            if not self.is_default(name) and name != "retrain":  # Its default once was false.
                raise SettingsError(f"{name} is set, but search is empty. Name what to vary.")
        check_space(self, self.model_dump())
        return self

    @property
    def input_locations(self) -> dict[str, str]:
        """The location of every input, by setting, but for published versions."""
        datasets = ("dataset", "eval_dataset", "guard_dataset")
        names = ("model", "init_adapter", "teacher", *datasets, "trainer_script")
        mixed = {f"mix[{n}].dataset": each["dataset"] for n, each in enumerate(self.mix)}
        given = {name: getattr(self, name) for name in names} | mixed
        if self.init_adapter == OWN_VERSION:
            del given["init_adapter"]
        return {
            name: uri
            for name, uri in given.items()
            if uri and not uri.strip().startswith(PUBLISHED_SCHEME)
        }

    @property
    def named_metrics(self) -> dict[str, str]:
        named = super().named_metrics
        if self.stop_metric in named.values() or self.stop_metric == "loss":
            return named
        return named | {metric_name(self.stop_metric): self.stop_metric}

    @property
    def metrics(self) -> list[str]:
        return [self.objective, *self.named_metrics.values()]

    @property
    def is_release(self) -> bool:
        """Whether the run is for a name's current version, and not only for its output folder."""
        is_shipped = self.serve_as or self.publish_to or self.registry
        return bool(self.name or is_shipped or self.init_adapter == OWN_VERSION or not self.output)


_PARTS = ("dataset_subset", "dataset_split", "sheet")
_SIDES = ("prompt", "response", "text")
TASK_SETTINGS = (
    *_PARTS, "prompt_column", "prompt_template", "response_column", "response_template",
    "text_column",
)  # fmt: skip
"""These choose one task among those that a dataset holds, and so count in the default name."""


def published_name(settings: Settings) -> str:
    """Give the name that a run publishes under: ``name``, or one made of its model and its task.

    Of a template only the columns count, so that a new wording is compared with the old one.
    """
    inputs = [str(parse_model_location(getattr(settings, n), n)) for n in ("model", "dataset")]
    words = (re.sub(r"[^a-z0-9]+", "-", Path(uri).name.lower())[:40].strip("-") for uri in inputs)
    task = {name: getattr(settings, name) for name in _PARTS if not settings.is_default(name)}
    for side in _SIDES:
        template = getattr(settings, f"{side}_template", "")
        placed = placed_columns(template)
        if columns := list(filter(None, [getattr(settings, f"{side}_column"), *placed])):
            task[side] = sorted({column.strip().casefold() for column in columns})
    suffix = digest([*inputs, task] if task else inputs)[:8]
    return settings.name or "-".join(filter(None, [*words, suffix]))


def check_space(search: SearchSettings, fixed_values: Mapping[str, object]) -> None:
    """Refuse a search over a setting that trials cannot vary, or over values that it cannot take.

    ``fixed_values`` are the run's settings, which the search does not vary.
    """
    shared_by_trials = {"init_adapter", "export", "trust_remote_code", "eval_fraction"}
    shared_by_trials |= {"mix", "template_args", "stop_metric", *TrainerSettings.model_fields}
    for shared in (ObjectiveSettings, TeacherSettings, GraderSettings):
        shared_by_trials.update(shared.model_fields)
    varied = search.space.get("backend")
    backends = (fixed_values.get("backend"), *(varied.choices or () if varied else ()))
    if search.space and (outside := [each for each in backends if each in OUTSIDE_TRAINERS]):
        raise SettingsError(
            f"backend={outside[0]} cannot be searched with, since trials are measured and stopped "
            "by our own loop. Search under backend=auto, and give the best values as settings."
        )
    varying = {*TrainingSettings.model_fields, *DataSettings.model_fields} - shared_by_trials
    for name, dimension in search.space.items():
        if name not in varying:
            raise SettingsError(
                f"search has {name}, which is no setting that shapes the data or the training, "
                "or is one that all trials must share."
                f"{suggestion(name, varying)}"
            )
        if name in SHAPE_THE_LOSS and search.objective == "loss":
            raise SettingsError(
                f"search varies {name}, which is a part of the loss, so the trials' losses cannot "
                "be compared. Choose another objective: preference_accuracy, teacher_kl or reward."
            )
        overruled_by = {
            "max_steps": name == "epochs" and fixed_values.get("max_steps"),
            "method": name.startswith("lora_") and fixed_values.get("method") == "full",
            "init_adapter": name in ("method", "lora_rank", "lora_alpha", "lora_targets")
            and fixed_values.get("init_adapter") == OWN_VERSION,
            "optimizer": name.startswith(
                "adam_" if fixed_values.get("optimizer") == "sgd" else "momentum"
            ),
        }
        for other in (
            other for other in filter(overruled_by.get, overruled_by) if other not in search.search
        ):
            raise SettingsError(
                f"search has {name}, which has no effect under this {other}. Change either."
            )
        field, is_data = Settings.model_fields[name], name in DataSettings.model_fields
        is_whole = int in (field.annotation, *get_args(field.annotation))
        if (is_data and not 0 < dimension.size <= 32) or (is_whole and not dimension.size):
            form = "at most 32 values, since each is prepared once" if is_data else "int(low,high)"
            raise SettingsError(f"search has a range for {name}. Give {form}.")
        for value in dimension.choices or (dimension.low, dimension.high):
            # Check this value alone, since the trial's other values are not known yet.
            base = {"optimizer": "sgd"} if name == "momentum" else {}
            group = DataSettings if is_data else TrainingSettings
            group.from_values({**(fixed_values if is_data else base), name: value})


GROUPS: tuple[type[SettingsGroup], ...] = (
    ModelSettings,
    DatasetSettings,
    OutputSettings,
    RowSettings,
    FileSettings,
    MixSettings,
    ShardSettings,
    ObjectiveSettings,
    LossSettings,
    TeacherSettings,
    GraderSettings,
    MethodSettings,
    ScheduleSettings,
    OptimizerSettings,
    StoppingSettings,
    ComputeSettings,
    TrainerSettings,
    GenerationSettings,
    SearchSettings,
    NameSettings,
    ReportedSettings,
    VerdictSettings,
    GateRuleSettings,
    GgufSettings,
    PublishSettings,
    ServeSettings,
    TrackingSettings,
    NotifySettings,
    ScaleSettings,
    LauncherSettings,
    PodSettings,
    SupervisionSettings,
    StorageSettings,
    SecretSettings,
    StepSettings,
)
"""Every setting is in exactly one of these. A group's docstring is its heading in the help."""
