"""Makes a KFP component of a typed function that is in the image.

The compiled YAML holds only the signature and an import of that function.
"""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import dsl

from kfp_finetune.core.version import __version__
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings import Settings, parameters
from kfp_finetune.settings.base import choices

Component = Any
"""A KFP component or pipeline. KFP hides their classes in a step, where this module loads too."""

Arguments = dict[str, Any]

IMAGE = os.environ.get("KFP_FINETUNE_IMAGE") or f"kfp-finetune:{__version__}"
TWIN = "_artifact"
"""An input ``<name>_artifact`` takes a KFP artifact in place of the location ``<name>``."""


def component(function: Callable[..., object]) -> Component:
    """Make a component of a function at the top level of a module of this package."""
    if not hasattr(dsl, "component"):  # Inside a step, KFP leaves its compiler out.
        return function
    made = dsl.component(
        function, base_image=IMAGE, install_kfp_package=False, artifact_previews=False
    )
    # KFP embeds the function's source, which Argo would store again in several nodes of each task.
    source = f"from {function.__module__} import {function.__name__}\n"
    made.component_spec.implementation.container.command[-1] = source
    for each in (made.component_spec.inputs or {}).values():
        each.description = each.description and " ".join(each.description.split())
    return taking_python_values(made)


def taking_python_values(
    component: Component, fitted: Callable[[Arguments], Component] | None = None
) -> Component:
    """Let a component be called with ``max_steps=300`` or ``None``, though it takes text.

    ``fitted`` is for a pipeline: it draws that anew, so that it takes any settings as they come.
    """

    call = type(component).__call__

    class TakingPythonValues(type(component)):  # type: ignore[misc]
        def __call__(self, *positional: object, **arguments: Any) -> Any:
            known = self.component_spec.inputs
            names = {*known, *(Settings.model_fields if fitted else ())}
            for name in arguments.keys() - names:
                raise SettingsError(f"{self.name} has no input {name}.{suggestion(name, names)}")
            _require_one_of_twins(self, arguments)
            arguments = _for_a_pipeline(self, arguments) if fitted else arguments
            called = self
            if arguments.keys() - known.keys() or numbers_for_text(arguments):
                called = fitted(arguments) if fitted else _taking_numbers(self, arguments)
            takes = called.component_spec.inputs
            encoded = {name: _argument(name, x) for name, x in arguments.items() if name in takes}
            if "run_id" in takes:
                encoded.setdefault("run_id", dsl.PIPELINE_JOB_ID_PLACEHOLDER)
            return call(called, *positional, **encoded)

    component.__class__ = TakingPythonValues
    return component


def numbers_for_text(arguments: Arguments) -> dict[str, type]:
    """The settings that are text in KFP and get a number from a task or a loop, with its type.

    Such an input takes that type for this call. Formatting the number into text would not do: KFP
    compiles that wrongly inside an exit handler, and never fills it in for a nested pipeline.
    """
    types = {"integer": int, "int": int, "float": float}
    kinds = {n: str(getattr(x, "channel_type", "")).lower() for n, x in arguments.items()}
    return {
        name: types[kind]
        for name, kind in kinds.items()
        if kind in types
        and name in Settings.model_fields
        and parameters.parameter_type(name) is str
    }


def _taking_numbers(component: Component, arguments: Arguments) -> Component:
    retyped = copy.deepcopy(component)
    for name, kind in numbers_for_text(arguments).items():
        spec = retyped.component_spec.inputs[name]
        spec.type, spec.default, spec.optional = "Integer" if kind is int else "Float", None, False
    return retyped


def _for_a_pipeline(pipeline: Component, arguments: Arguments) -> Arguments:
    """KFP fills in no placeholder for a nested pipeline, so each value must be a whole input."""
    others = arguments.get("settings")
    if isinstance(others, dict):
        late = {
            name: x for name, x in others.items() if not is_constant(x) and name not in arguments
        }
        arguments = arguments | late | {"settings": {n: others[n] for n in others if n not in late}}
    for name, value in arguments.items():
        if not hasattr(value, "channel_type") and "{{channel:" in str(value):
            raise SettingsError(
                f"{name} of {pipeline.name} is put together from a task's output or a loop's item, "
                "which KFP cannot do for a nested pipeline. "
                "Have a step of yours give the whole value."
            )
    return arguments


def is_constant(value: object) -> bool:
    """Whether an argument is known now, and is neither a task's output nor a KFP placeholder."""
    return not hasattr(value, "channel_type") and not any(
        mark in str(value) for mark in ("{{channel:", "{{$.")
    )


def _require_one_of_twins(component: Component, arguments: Arguments) -> None:
    for twin in (name for name in component.component_spec.inputs if name.endswith(TWIN)):
        name = twin.removesuffix(TWIN)
        given = {name, twin} & arguments.keys()
        may_lack = name == "eval_dataset" or (
            name in Settings.model_fields and "run_settings" in arguments
        )
        if len(given) == 2 or not (given or may_lack):
            raise SettingsError(f"{component.name} takes exactly one of {name} and {twin}.")


def _argument(name: str, value: object) -> object:
    is_setting = name in Settings.model_fields
    if isinstance(value, list) and not is_setting:
        return [_argument(name, item) for item in value]
    if name == "settings" and isinstance(value, dict):
        return {key: _argument(key, item) for key, item in value.items()}
    if not is_constant(value):
        return value
    if is_setting:
        _require_a_choice(name, value)
        return parameters.encode(name, value)
    return parameters.protect(str(value)) if isinstance(value, str | Path) else value


def _require_a_choice(name: str, value: object) -> None:
    """A mistyped word need not wait for a run. Other values can be judged only together."""
    words = choices(Settings.model_fields[name])
    if words and value is not None and value not in words:
        advice = suggestion(str(value), words)
        raise SettingsError(
            f"{name} is {value!r}, but it must be one of {', '.join(words)}.{advice}"
        )
