"""Makes a KFP component of a typed function that is in the image.

The compiled YAML holds only the signature and an import of that function.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import dsl

from kfp_finetune import __version__
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings import Settings, parameters
from kfp_finetune.settings.base import choices

Component = Any
"""A KFP component or pipeline. KFP hides their classes in a step, where this module loads too."""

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
    return taking_python_values(made)


def taking_python_values(
    component: Component, widened: Callable[[dict[str, object]], Component] | None = None
) -> Component:
    """Let a component be called with ``max_steps=300`` or ``None``, though it takes text.

    ``widened`` gives a pipeline that has an input for each of some further settings.
    """

    class TakingPythonValues(type(component)):  # type: ignore[misc]
        def __call__(self, *positional: object, **arguments: object) -> Any:
            known = self.component_spec.inputs
            unknown = {name: arguments[name] for name in arguments if name not in known}
            for name in unknown.keys() - (Settings.model_fields if widened else ()):
                names = [*known, *(Settings.model_fields if widened else ())]
                raise SettingsError(f"{self.name} has no input {name}.{suggestion(name, names)}")
            if widened and unknown:
                wider = widened(unknown)
                takes = wider.component_spec.inputs
                return wider(*positional, **{n: arguments[n] for n in arguments if n in takes})
            _require_one_of_twins(self, arguments)
            encoded = {name: _argument(name, value) for name, value in arguments.items()}
            if "run_id" in known:
                encoded.setdefault("run_id", dsl.PIPELINE_JOB_ID_PLACEHOLDER)
            return super().__call__(*positional, **encoded)

    component.__class__ = TakingPythonValues
    return component


def is_constant(value: object) -> bool:
    """Whether an argument is known now, and is neither a task's output nor a KFP placeholder."""
    return not hasattr(value, "channel_type") and not any(
        mark in str(value) for mark in ("{{channel:", "{{$.")
    )


def _require_one_of_twins(component: Component, arguments: dict[str, object]) -> None:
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
        kind = getattr(value, "channel_type", None)
        is_number = kind in ("Integer", "Float", "NUMBER_INTEGER", "NUMBER_DOUBLE")
        is_text_setting = is_setting and parameters.parameter_type(name) is str
        return str(value) if is_text_setting and is_number else value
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
