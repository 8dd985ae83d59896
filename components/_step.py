"""Turns a typed function into a KFP component.

A parameter annotated with a group of settings becomes one KFP input for each setting, with its
type, default and help. The compiled YAML holds only that signature and a call to
``run_step``; the function itself is in the image.
"""

import inspect
import linecache
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from kfp import dsl

from kfp_finetune import __version__
from kfp_finetune.components._running import BODIES, Body, is_group
from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.settings import Settings, parameters

Component = Any
"""A KFP component or pipeline. KFP hides their classes in a step, where this module loads too."""

IMAGE = os.environ.get("KFP_FINETUNE_IMAGE") or f"kfp-finetune:{__version__}"

_SOURCE = """def {name}({inputs}) -> NamedTuple("Outputs", [{outputs}]):
    arguments = dict(locals())
    from kfp_finetune.components import run_step

    return run_step({name!r}, arguments)
"""


def step(body: Body) -> Component:
    """Make a component of a function that returns a ``NamedTuple`` of locations or text."""
    BODIES[body.__name__] = body
    if not hasattr(dsl, "component"):  # Inside a step, KFP leaves its compiler out.
        return body
    signature = inspect.signature(body)
    inputs = sorted(_inputs(signature), key=lambda p: p.default is not inspect.Parameter.empty)
    outputs = signature.return_annotation.__annotations__
    source = _SOURCE.format(
        name=body.__name__,
        inputs="".join(f"\n    {_declaration(parameter)}," for parameter in inputs) + "\n",
        outputs=", ".join(
            f"({name!r}, {'list[int]' if kind == list[int] else 'str'})"
            for name, kind in outputs.items()
        ),
    )
    # KFP reads the function's source back through inspect, which looks in linecache.
    file_name = f"<component {body.__name__}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(True), file_name)
    scope: dict[str, Any] = {"__name__": __name__, "dsl": dsl, "NamedTuple": NamedTuple}
    exec(compile(source, file_name, "exec"), scope)
    function = scope[body.__name__]
    function.__doc__ = documented(body, [parameter.name for parameter in inputs])
    component = dsl.component(
        function, base_image=IMAGE, install_kfp_package=False, artifact_previews=False
    )
    return taking_python_values(component)


def documented(function: Callable[..., object], names: list[str]) -> str:
    """A docstring whose ``Args`` also has the help of every setting that it does not describe."""
    text, _, returns = (inspect.getdoc(function) or "").partition("\n\nReturns:")
    if "\nArgs:" not in text:
        text += "\n\nArgs:"
    for name in names:
        if name in Settings.model_fields and f"\n    {name}:" not in text:
            text += f"\n    {name}: {parameters.parameter_help(name)}"
    if "run_id" in names:
        text += "\n    run_id: What labels this run's jobs. A call from Python fills it in."
    return f"{text}\n\nReturns:{returns}" if returns else text


def taking_python_values(component: Component) -> Component:
    """Let a component be called with ``max_steps=300`` or ``None``, though it takes text."""

    class TakingPythonValues(type(component)):  # type: ignore[misc]
        def __call__(self, *positional: object, **arguments: object) -> Any:
            known = self.component_spec.inputs
            for name in arguments.keys() - known.keys():
                raise SettingsError(f"{self.name} has no input {name}.{suggestion(name, known)}")
            encoded = {name: _argument(name, value) for name, value in arguments.items()}
            if "run_id" in known:
                encoded.setdefault("run_id", dsl.PIPELINE_JOB_ID_PLACEHOLDER)
            return super().__call__(*positional, **encoded)

    component.__class__ = TakingPythonValues
    return component


def _inputs(signature: inspect.Signature) -> Iterator[inspect.Parameter]:
    for parameter in signature.parameters.values():
        yield from (
            parameters.signature_of(parameter.annotation) if is_group(parameter) else [parameter]
        )


def _declaration(parameter: inspect.Parameter) -> str:
    artifact = get_origin(parameter.annotation) is Annotated and get_args(parameter.annotation)
    kind = f"dsl.Output[dsl.{artifact[0].__name__}]" if artifact else parameter.annotation.__name__
    default = "" if parameter.default is inspect.Parameter.empty else f" = {parameter.default!r}"
    return f"{parameter.name}: {kind}{default}"


def _argument(name: str, value: object) -> object:
    if isinstance(value, list) and name not in Settings.model_fields:
        return [_argument(name, item) for item in value]
    text = str(value)
    if "{{channel:" in text or "{{$." in text:  # Another task's output, or a KFP placeholder.
        is_text_setting = name in Settings.model_fields and parameters.parameter_type(name) is str
        is_number = getattr(value, "channel_type", None) in ("Integer", "Float")
        return text if is_text_setting and is_number else value
    if name in Settings.model_fields:
        return parameters.encode(name, value)
    return parameters.protect(text) if isinstance(value, str | Path) else value
