"""How a group of settings reads its values and words its refusals."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from kfp_finetune.errors import SettingsError, suggestion

AUTO = "auto"
"""How ``None``, "work it out", is spelled where only text can go."""


def is_automatic(field: FieldInfo) -> bool:
    """Whether a setting may be left for the library to work out."""
    return type(None) in get_args(field.annotation)


def choices(field: FieldInfo) -> tuple[str, ...]:
    """The words that a setting accepts; empty if it is not a choice."""
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def unknown_setting(name: str, known: Iterable[str]) -> str:
    """The refusal of a name that is no setting."""
    advice = suggestion(name, known) or " See kfp-finetune run --help for the list."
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
    def taken_from(cls, settings: "SettingsGroup") -> Self:
        """This group alone, out of settings that hold more."""
        return cls.picked_from(settings.model_dump())

    @classmethod
    def picked_from(cls, values: Mapping[str, object]) -> Self:
        """This group, out of values that are meant for other groups too."""
        return cls(**{name: value for name, value in values.items() if name in cls.model_fields})

    def is_default(self, name: str) -> bool:
        """Whether a setting has its default. KFP passes every value, so "given" is unknowable."""
        return bool(getattr(self, name) == type(self).model_fields[name].default)

    @field_validator("*", mode="before")
    @classmethod
    def _read(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("it is not a switch")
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
        if is_automatic(field):
            cause += f", or {AUTO}"
        return f"{name} is {value!r}, but {cause}.{suggestion(str(value), choices(field))}"
