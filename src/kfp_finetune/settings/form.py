"""The form of a pipeline: a few fields, ``settings`` for the rest, and a site's defaults.

A field that differs from its default wins over the defaults, and so does a key of ``settings``.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import parameters
from kfp_finetune.settings.base import unknown_setting
from kfp_finetune.settings.groups import Settings
from kfp_finetune.settings.search import SearchSettings
from kfp_finetune.settings.site import COMPILED_IN, ONLY_CONSTANTS, SiteSettings
from kfp_finetune.settings.training import unused_prefixes

FORM_FIELDS = (
    "model", "dataset", "prompt_column", "response_column", "name", "output", "method",
    "learning_rate", "epochs", "num_nodes", "gpus_per_node", "image",
)  # fmt: skip
EVALUATION_FIELDS = (
    "model", "dataset", "prompt_column", "response_column", "require", "output", "gpus_per_node",
    "image",
)  # fmt: skip
OBJECTIVE_FIELDS = {
    "dpo": ("training_objective", "beta"),
    "distill": ("teacher",),
    "grpo": ("grader", "max_new_tokens"),
}
SEARCH_FIELDS = ("search", "objective", "max_trials")
ALL = "all"


def chosen_fields(fields: Iterable[str]) -> list[str]:
    """Check the names that ``--fields`` gives, and expand ``all``."""
    names = list(fields)
    if ALL in names:
        return [name for name in Settings.model_fields if name not in ONLY_CONSTANTS]
    for name in names:
        if name not in Settings.model_fields:
            raise SettingsError(unknown_setting(name, Settings.model_fields))
        if name in ONLY_CONSTANTS:
            raise SettingsError(
                f"{name} shapes the steps' pods, so it must be a constant when the pipeline is "
                "compiled. Put it in the file that compile --config reads."
            )
    return names


def site_defaults(values: Mapping[str, Any]) -> dict[str, object]:
    """Check the defaults that are to be compiled in, and keep those that differ from ours."""
    stand_ins = {"model": "hf://any/model", "dataset": "hf://any/dataset", "search": "seed=0,1"}
    needed = {"distill": {"teacher": "hf://any/teacher"}, "grpo": {"grader": "exact_match"}}
    stand_ins |= needed.get(values.get("training_objective", ""), {})
    settings = Settings(**{**stand_ins, **values})
    return {name: getattr(settings, name) for name in values if not settings.is_default(name)}


def compiled_in(settings: Settings) -> dict[str, object]:
    """Give the settings of a run that shape its pods and its graph, and so must be compiled in."""
    return settings.model_dump(include={*COMPILED_IN, "shard_count"}, exclude_defaults=True)


def filled_in(settings: Settings, inputs: Collection[str]) -> dict[str, object]:
    """Turn settings into the arguments of a pipeline that has the given inputs."""
    changed = {
        name: value
        for name, value in parameters.to_parameters(settings).items()
        if not settings.is_default(name)
    }
    others = {n: x for n, x in changed.items() if n not in inputs and n not in COMPILED_IN}
    fields = {name: value for name, value in changed.items() if name in inputs}
    return fields | ({"settings": others} if others and "settings" in inputs else {})


@dataclass(frozen=True)
class Form:
    """A form as someone has filled it in. Values are in the types of KFP's parameters."""

    defaults: Mapping[str, object]
    fields: Mapping[str, object]
    """The fields that were changed from their defaults."""
    others: Mapping[str, Any]
    """The content of the field ``settings``."""

    @classmethod
    def filled(
        cls, defaults: str, fields: Mapping[str, object], settings: Mapping[str, object]
    ) -> "Form":
        """Read a step's arguments. ``defaults`` is the JSON that was compiled in."""
        site = json.loads(defaults)
        changed = {
            name: value
            for name, value in fields.items()
            if value != parameters.default_of(name, site)
        }
        return cls(site, parameters.received(changed), parameters.received(settings))

    @property
    def values(self) -> dict[str, Any]:
        """Every value that is set, unchecked, less the defaults that this run has no use for."""
        values = {**self.defaults, **self.others, **self.fields}
        unused = (
            *unused_prefixes(values),
            *(() if values.get("search") else SearchSettings.model_fields),
        )
        defaults = {name: x for name, x in self.defaults.items() if not name.startswith(unused)}
        return {**defaults, **self.others, **self.fields}

    def settings(self) -> Settings:
        """Check the form, and give the run's settings."""
        chosen = Settings(**self.values)
        otherwise = Settings(**{**self.values, **self.others})
        compiled = SiteSettings.from_values({**self.defaults, **self.fields})
        for name in self.others:
            if getattr(chosen, name) != getattr(otherwise, name):
                raise SettingsError(
                    f"{name} has one value in its own field and another in settings. Remove one."
                )
            if name in COMPILED_IN and getattr(chosen, name) != getattr(compiled, name):
                raise SettingsError(
                    f"settings has {name}, which KFP needs before the first step starts. Compile "
                    f"it in: kfp-finetune compile --{name.replace('_', '-')}=VALUE."
                )
        return chosen
