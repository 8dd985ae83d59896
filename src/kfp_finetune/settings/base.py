"""The base class of every group of settings: parsing values, and explaining wrong ones."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings.other_tools import translation

AUTO = "auto"
"""Flags and KFP parameters spell ``None`` this way. It means that the library chooses the value."""

_PAIR = r"\s*[\w./-]+="


def is_automatic(field: FieldInfo) -> bool:
    """Whether a setting may be left for the library to work out."""
    return type(None) in get_args(field.annotation)


def is_switch(field: FieldInfo) -> bool:
    """Whether a setting is true or false."""
    return bool in (field.annotation, *get_args(field.annotation))


def is_structured(field: FieldInfo) -> bool:
    """Whether a setting is a list or a mapping, which a flag or a form gives as text."""
    return get_origin(field.annotation) in (list, dict)


def read_pairs(text: str) -> dict[str, str]:
    """Read ``a=b,c=d``. Text of any other form gives an empty mapping."""
    if not re.match(_PAIR, text):
        return {}
    # A comma starts a new pair only before a name, so NCCL_IB_HCA=mlx5_0,mlx5_1 is one.
    return dict(pair.strip().split("=", 1) for pair in re.split(f",(?={_PAIR})", text))


def read_structure(field: FieldInfo, value: object) -> object:
    """Read JSON or YAML, ``a=b,c=d`` for a mapping, or ``a,b`` for a list of names."""
    holds_text = get_args(field.annotation)[-1] is str
    if value is None or value == "":
        return field.default
    if isinstance(value, dict) and holds_text:
        return {k: str(v) if type(v) in (int, float) else v for k, v in value.items()}
    if not isinstance(value, str):
        return value
    pairs = read_pairs(value)
    if pairs and holds_text:
        return pairs
    if pairs and get_origin(field.annotation) is dict:
        return {name: _read_value(text) for name, text in pairs.items()}
    try:
        # BaseLoader keeps 010 and no as the text that they are.
        parsed = yaml.load(value, yaml.BaseLoader if holds_text else yaml.SafeLoader)
    except yaml.YAMLError:
        raise ValueError("it is not valid JSON or YAML") from None
    is_names = holds_text and isinstance(parsed, str) and get_origin(field.annotation) is list
    return parsed.replace(",", " ").split() if is_names else parsed


def _read_value(text: str) -> object:
    """Read a switch as YAML spells it, or JSON. Anything else stays text, such as a date."""
    if (switch := yaml.SafeLoader.bool_values.get(text.lower())) is not None:
        return switch
    try:
        return json.loads(text)
    except ValueError:
        return text


def choices(field: FieldInfo) -> tuple[str, ...]:
    """Give the words that a setting accepts, or none if it is not a choice."""
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def check_url(name: str, value: str, variables: str) -> None:
    """Refuse a malformed URL, or one with credentials, which belong in the named variables."""
    if value and not re.fullmatch(r"https?://[^\s@?]+", value):
        raise SettingsError(
            f"{name} must look like https://host:port, with no credentials in it. "
            f"Those go in {variables}."
        )


def unknown_setting(name: str, known: Iterable[str]) -> str:
    """Give the error message for a name that is not a setting."""
    advice = translation(name) or suggestion(name, known) or " See kfp-finetune run --help-all."
    return f"There is no setting {name}.{advice}"


class SettingsGroup(BaseModel):
    """Frozen settings that are checked on construction. Numbers may be given as text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingsError("\n".join(map(self._explain, error.errors()))) from None

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """Read this group from flags, KFP parameters or a record, and ignore the other names."""
        return cls(**{name: value for name, value in values.items() if name in cls.model_fields})

    def values_of(self, group: type["SettingsGroup"]) -> dict[str, Any]:
        """Give one group's values, for a record. A run's ``Settings`` are all groups at once."""
        values = self.model_dump()
        return {name: values[name] for name in group.model_fields}

    def is_default(self, name: str) -> bool:
        """Whether a setting has its default. KFP passes every value, set or not."""
        return bool(getattr(self, name) == type(self).model_fields[name].default)

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and not is_switch(field):
            raise ValueError("it is not a switch")
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise ValueError("it must be UTF-8 text")
        if is_structured(field):
            return read_structure(field, value)
        if is_automatic(field) and value == AUTO:
            return None
        if value is None and field.default in ("", AUTO):
            return field.default
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown_setting(name, cls.model_fields)
        field = cls.model_fields[name]
        if problem["type"] == "missing":
            return f"{name} is required (--{name.replace('_', '-')}). {field.description}"
        value = problem["input"]
        cause = problem["msg"].removeprefix("Value error, ").partition(", unable to parse")[0]
        cause = cause.replace("Input should", "it must")
        if is_structured(field):  # The value is left out, since it may hold a credential.
            return f"{name} cannot be read: {cause}. {field.description}"
        if is_automatic(field):
            cause += f", or {AUTO}"
        return f"{name} is {value!r}, but {cause}.{suggestion(str(value), choices(field))}"
