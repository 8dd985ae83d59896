"""All the settings that shape prepared data, among them the datasets that are mixed in."""

import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.base import SettingsGroup, read_pairs, read_structure
from kfp_finetune.settings.data import DatasetSettings, FileSettings, RowSettings
from kfp_finetune.settings.objectives import PAIRED, PREFERENCES, WRITE_ANSWERS, ObjectiveSettings

_SHARED = frozenset(
    {
        "chat_template",
        "template_args",
        "special_tokens",
        "on_bad_row",
        "max_length",
        "eval_fraction",
        "training_objective",
    }
)
"""These are the same for all the datasets of a run. Each has its own columns and system prompt."""
_LOCATION = ("dataset", "dataset_subset", "dataset_split")


class _ReadingSettings(FileSettings, RowSettings, ObjectiveSettings):
    """How one dataset is read."""

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        objective = self.training_objective
        has_prompt = bool(self.prompt_column or self.prompt_template)
        has_response = bool(self.response_column or self.response_template)
        needs_no_response = objective in (*PAIRED, "grpo")
        if has_prompt != has_response and not (has_prompt and needs_no_response):
            raise SettingsError(
                "prompt_column and response_column, or their templates, go together, and only one "
                "is set. Give both (--prompt-column X --response-column Y) or neither."
                + (f" {WRITE_ANSWERS}." if objective == "distill" else "")
            )
        if self.extra_columns.get("rejected") and objective not in PAIRED:
            raise SettingsError(
                f"extra_columns names a rejected answer, which training_objective={objective} "
                "does not read. Set training_objective=dpo."
            )
        unusable = ["response_template", "good_label"] if objective in PAIRED else []
        unusable += ["text_column", "train_on_input"] if objective in (*PREFERENCES, "grpo") else []
        for name in (name for name in unusable if not self.is_default(name)):
            raise SettingsError(f"training_objective={objective} cannot use {name}. Remove it.")
        return self


class MixedDataset(_ReadingSettings, DatasetSettings):
    """One entry of ``mix``."""

    weight: float = Field(default=1, gt=0, le=100, description="How often an epoch has each row.")


class MixSettings(SettingsGroup):
    """More datasets"""

    mix: list[dict[str, Any]] = Field(
        default=[],
        description="More datasets to train on, each with its own columns and a weight: "
        "dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON or YAML.",
    )

    @field_validator("mix", mode="before")
    @classmethod
    def _read_entries(cls, value: object) -> object:
        return [_read_entry(entry, number) for number, entry in enumerate(_entries(value), 1)]


class DataSettings(MixSettings, _ReadingSettings):
    """All the settings that affect the prepared tokens."""

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.mix and self.training_objective in ("kto", "grpo"):
            raise SettingsError(
                f"training_objective={self.training_objective} cannot use mix. Put all the rows "
                "into one folder, and give that as dataset."
            )
        return self

    @property
    def mixed_datasets(self) -> list[MixedDataset]:
        """The entries of ``mix``, each completed with the settings that all datasets share."""
        return [MixedDataset(**self.model_dump(include=set(_SHARED)), **each) for each in self.mix]


def _entries(value: object) -> Iterator[dict[str, Any]]:
    """Read entries from mappings, locations, ``a=b,c=d``, JSON or YAML, or any list of those."""
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _entries(item)
    elif isinstance(value, str) and re.match(r"\s*([\[{]|- |\w+:\s)", value):
        yield from _entries(read_structure(MixSettings.model_fields["mix"], value))
    elif value:
        text = str(value) if read_pairs(str(value)) else f"dataset={value}"
        is_several = len(re.findall(r"(?:^|,)\s*dataset=", text)) > 1
        yield from map(read_pairs, re.split(r",(?=\s*dataset=)", text) if is_several else [text])


def _read_entry(entry: dict[str, Any], number: int) -> dict[str, Any]:
    """Check an entry of ``mix``, and return its values in one form, without the defaults."""
    known = {*_LOCATION, "weight", *FileSettings.model_fields, *RowSettings.model_fields} - _SHARED
    for name in entry.keys() - known:
        advice = " Set it for the whole run." if name in _SHARED else suggestion(str(name), known)
        raise SettingsError(f"Entry {number} of mix cannot have {name}.{advice}")
    try:
        return MixedDataset(**entry).model_dump(exclude_defaults=True)
    except SettingsError as error:
        raise SettingsError(f"In entry {number} of mix: {error}") from None
