"""Making a KFP component from a typed function that is installed in the image.

The compiled YAML holds only the signature and an import of that function.
"""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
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
ARTIFACT_SUFFIX = "_artifact"
"""An input ``<name>_artifact`` takes a KFP artifact in place of the location ``<name>``."""


def component(function: Callable[..., object]) -> Component:
    """Make a component of a function at the top level of a module of this package."""
    if not hasattr(dsl, "component"):  # Inside a step, KFP leaves its compiler out.
        return function
    built = dsl.component(
        function, base_image=IMAGE, install_kfp_package=False, artifact_previews=False
    )
    # KFP embeds the function's source, which Argo would store again in several nodes of each task.
    source = f"from {function.__module__} import {function.__name__}\n"
    built.component_spec.implementation.container.command[-1] = source
    for each in (built.component_spec.inputs or {}).values():
        each.description = each.description and " ".join(each.description.split())
    return accept_python_values(built)


def accept_python_values(
    component: Component, rebuild: Callable[[Arguments], Component] | None = None
) -> Component:
    """Let a component be called with ``max_steps=300`` or ``None``, though KFP wants text.

    A pipeline passes ``rebuild``, which builds a variant of it with an input for each argument of
    a call. That is how a nested pipeline takes settings that are not on its form.
    """

    call = type(component).__call__

    class AcceptsPythonValues(type(component)):  # type: ignore[misc]
        def __call__(self, *positional: object, **arguments: Any) -> Any:
            known = self.component_spec.inputs
            names = {*known, *(Settings.model_fields if rebuild else ())}
            for name in arguments.keys() - names:
                raise SettingsError(f"{self.name} has no input {name}.{suggestion(name, names)}")
            _require_location_or_artifact(self, arguments)
            arguments = _nested_pipeline_arguments(self, arguments) if rebuild else arguments
            called = self
            if arguments.keys() - known.keys() or numeric_text_inputs(arguments):
                called = rebuild(arguments) if rebuild else _with_numeric_inputs(self, arguments)
            inputs = called.component_spec.inputs
            encoded = {name: _encode(name, x) for name, x in arguments.items() if name in inputs}
            if "run_id" in inputs:
                encoded.setdefault("run_id", dsl.PIPELINE_JOB_ID_PLACEHOLDER)
            return call(called, *positional, **encoded)

    component.__class__ = AcceptsPythonValues
    return component


def numeric_text_inputs(arguments: Arguments) -> dict[str, type]:
    """Find the text inputs that get a number from a task or a loop, and return each number's type.

    The input takes that type for this call. Formatting the number into text would not do: KFP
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


def _with_numeric_inputs(component: Component, arguments: Arguments) -> Component:
    retyped = copy.deepcopy(component)
    for name, kind in numeric_text_inputs(arguments).items():
        spec = retyped.component_spec.inputs[name]
        spec.type, spec.default, spec.optional = "Integer" if kind is int else "Float", None, False
    return retyped


def _nested_pipeline_arguments(pipeline: Component, arguments: Arguments) -> Arguments:
    """Move the run-time values in ``settings`` to inputs of their own.

    KFP fills in no placeholder inside an argument of a nested pipeline.
    """
    others = arguments.get("settings")
    if isinstance(others, dict):
        run_time = {
            name: x for name, x in others.items() if not is_constant(x) and name not in arguments
        }
        constants = {name: x for name, x in others.items() if name not in run_time}
        arguments = arguments | run_time | {"settings": constants}
    for name, value in arguments.items():
        if not hasattr(value, "channel_type") and "{{channel:" in str(value):
            raise SettingsError(
                f"{name} of {pipeline.name} is put together from a task's output or a loop's item, "
                "which KFP cannot do for a nested pipeline. "
                "Have a step of yours give the whole value."
            )
    return arguments


def is_constant(value: object) -> bool:
    """Return whether an argument is known at compile time, unlike an output or a placeholder."""
    return not hasattr(value, "channel_type") and not any(
        mark in str(value) for mark in ("{{channel:", "{{$.")
    )


def _require_location_or_artifact(component: Component, arguments: Arguments) -> None:
    for artifact in component.component_spec.inputs:
        if not artifact.endswith(ARTIFACT_SUFFIX):
            continue
        name = artifact.removesuffix(ARTIFACT_SUFFIX)
        given = {name, artifact} & arguments.keys()
        is_optional = name == "eval_dataset" or (
            name in Settings.model_fields and "run_settings" in arguments
        )
        if len(given) == 2 or not (given or is_optional):
            raise SettingsError(f"{component.name} takes exactly one of {name} and {artifact}.")


def _encode(name: str, value: object) -> object:
    is_setting = name in Settings.model_fields
    if isinstance(value, list) and not is_setting:
        return [_encode(name, item) for item in value]
    if name == "settings" and isinstance(value, dict):
        return {key: _encode(key, item) for key, item in value.items()}
    if not is_constant(value):
        return value
    if is_setting:
        _require_a_choice(name, value)
        return parameters.encode(name, value)
    return parameters.protect(str(value)) if isinstance(value, str | Path) else value


def _require_a_choice(name: str, value: object) -> None:
    """Refuse a mistyped choice at compile time. Other checks need all the settings together."""
    options = choices(Settings.model_fields[name])
    if options and value is not None and value not in options:
        advice = suggestion(str(value), options)
        raise SettingsError(
            f"{name} is {value!r}, but it must be one of {', '.join(options)}.{advice}"
        )


def _declare_fields(
    function: Callable[..., object], names: Iterable[str], site: Mapping[str, object] | None = None
) -> Callable[..., object]:
    """Wrap a function so that its signature, which KFP reads, lists settings for ``**fields``."""

    def wrapper(**arguments: object) -> object:
        return function(**arguments)

    signature = inspect.signature(function)
    replaced = (*Settings.model_fields, "fields")
    own = [each for each in signature.parameters.values() if each.name not in replaced]
    wrapper.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*own, *parameters.signature_of(names, site)]
    )
    wrapper.__module__ = function.__module__
    wrapper.__name__ = function.__name__
    wrapper.__doc__ = function.__doc__
    return wrapper


def form_component(
    function: Callable[..., object], names: Iterable[str], site: Mapping[str, object]
) -> Component:
    """Make a component of ``check`` or ``clean_up``, with an input for each field of one form."""
    return component(_declare_fields(function, names, site))


def accepts_any_field(function: Callable[..., object]) -> Callable[..., object]:
    """Declare every setting, since KFP's executor passes only the inputs in the signature."""
    return _declare_fields(function, Settings.model_fields)
