"""Turns a function over a form into a KFP pipeline, and a pipeline into YAML."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfp import compiler, dsl
from kfp.dsl.pipeline_context import Pipeline

from kfp_finetune import components
from kfp_finetune.components._cluster import Task
from kfp_finetune.components._component import (
    IMAGE,
    Arguments,
    Component,
    is_constant,
    numbers_for_text,
    taking_python_values,
)
from kfp_finetune.settings import Settings, StepSettings, parameters
from kfp_finetune.settings.form import chosen_boxes, site_defaults
from kfp_finetune.settings.site import NEVER_BOXES

_SETTINGS_HELP = 'Any other setting, by its name: {"lora_rank": 32, "max_steps": 300}.'


@dataclass(frozen=True)
class Site:
    """What is fixed when a pipeline is compiled."""

    store: str = ""
    """An ``s3://`` prefix. Empty: the store is on the claim."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """Settings whose default is the site's own."""
    fields: Sequence[str] = ()
    """Settings that get a box beside the usual ones, or ``all``."""


@dataclass(frozen=True)
class Graph:
    """A pipeline while it is being drawn."""

    site: Site
    inputs: dict[str, Any]
    """Its parameters, by name."""

    def setting(self, name: str) -> Any:
        """The parameter of a setting that has a box, and otherwise the compiled-in value."""
        default = self.site.defaults.get(name, Settings.model_fields[name].default)
        return self.inputs.get(name, default)

    def place(self, task: Task, label: str, *, outside: bool = False, **changes: object) -> Task:
        """Name a task, and give its pod the store and the site's settings, with some ``changes``.

        A task that reaches ``outside`` the store gets the credentials, the proxy's among them.
        """
        if self.site.store:
            components.use_bucket(task, self.site.store, self.setting("s3_secret"))
        else:
            components.use_store(task, self.setting("pvc_name"))
        if outside:
            components.use_secrets(task, self.setting("hf_secret"), self.setting("s3_secret"))
        site = {name: self.setting(name) for name in StepSettings.model_fields}
        components.use_site(task, **site | changes)
        return task.set_display_name(label)


def pipeline(
    draw: Callable[[Graph], object],
    site: Site,
    boxes: Sequence[str],
    *,
    has_settings: bool = True,
    outputs: object = inspect.Signature.empty,
    types: Mapping[str, type] | None = None,
) -> Component:
    """Make a pipeline whose form has some boxes, the site's further ones, and ``settings``.

    ``types`` has the boxes that take a number from another task, and not their usual text.
    """
    checked = dataclasses.replace(site, defaults=site_defaults(site.defaults))
    names = list(dict.fromkeys([*boxes, *chosen_boxes(site.fields)]))
    inputs = [
        p.replace(annotation=types[p.name], default=p.empty) if types and p.name in types else p
        for p in parameters.signature_of(names, checked.defaults)
    ]
    helps = {name: parameters.parameter_help(name) for name in names}
    if has_settings:
        inputs.append(inputs[0].replace(name="settings", annotation=dict, default={}))
        helps["settings"] = _SETTINGS_HELP

    def fitted(arguments: Arguments) -> Component:
        fixed = {n: x for n, x in arguments.items() if n in NEVER_BOXES and is_constant(x)}
        fields = [*site.fields, *(name for name in arguments if name not in (*fixed, "settings"))]
        wider, numbers = (
            Site(site.store, {**site.defaults, **fixed}, fields),
            numbers_for_text(arguments),
        )
        return pipeline(
            draw, wider, boxes, has_settings=has_settings, outputs=outputs, types=numbers
        )

    return taking_python_values(drawn(draw, checked, inputs, helps, outputs), fitted)


def drawn(
    draw: Callable[[Graph], object],
    site: Site,
    inputs: Sequence[inspect.Parameter],
    helps: Mapping[str, str],
    outputs: object = inspect.Signature.empty,
) -> Component:
    """A pipeline with some parameters, named and described as the function that draws it is."""

    def function(*values: object) -> object:
        return draw(Graph(site, {each.name: x for each, x in zip(inputs, values, strict=True)}))

    function.__signature__ = inspect.Signature(inputs, return_annotation=outputs)  # type: ignore[attr-defined]
    described = "".join(f"\n    {name}: {text}" for name, text in helps.items())
    function.__doc__ = f"{inspect.getdoc(draw)}\n\nArgs:{described}" if helps else draw.__doc__
    with _apart_from_any_pipeline():
        return dsl.pipeline(function, name=draw.__name__.lstrip("_"))


@contextlib.contextmanager
def _apart_from_any_pipeline() -> Iterator[None]:
    """KFP refuses to draw one pipeline inside another, as when a user's first names ours."""
    outer, Pipeline._default_pipeline = Pipeline.get_default_pipeline(), None
    try:
        yield
    finally:
        Pipeline._default_pipeline = outer


def compile_pipeline(pipeline: Component, path: Path, image: str | None = None) -> None:
    """Write a pipeline as YAML for the KFP UI, with our steps running in ``image``."""
    executors = pipeline.pipeline_spec.deployment_spec["executors"].values()
    ours = [each["container"] for each in executors if each["container"]["image"] == IMAGE]
    try:
        for container in ours:
            container["image"] = image or IMAGE
        compiler.Compiler().compile(pipeline, str(path))
    finally:
        for container in ours:
            container["image"] = IMAGE
