"""Turns a function over the settings into a KFP pipeline, and a pipeline into YAML."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from kfp_finetune.components import use_store
from kfp_finetune.components._cluster import Task
from kfp_finetune.components._step import IMAGE, Component, documented, taking_python_values
from kfp_finetune.settings import Settings, parameters


class Run:
    """A pipeline's parameters, while its graph is being drawn."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.parameters = values

    def task(self, component: Component, **inputs: object) -> Task:
        """Add a task on the store. It gets the settings that it takes, unless given here."""
        takes = component.component_spec.inputs
        settings = {name: value for name, value in self.parameters.items() if name in takes}
        # Without requests, a pod is the first that its node evicts.
        task = component(**settings | inputs).set_cpu_request("250m").set_memory_request("1Gi")
        return use_store(task, self.parameters["pvc_name"])


def pipeline(draw: Callable[[Run], None]) -> Component:
    """Make a pipeline that has one parameter for each setting."""
    inputs = parameters.signature_of(Settings)
    names = [parameter.name for parameter in inputs]

    def function(*values: object) -> None:
        draw(Run(dict(zip(names, values, strict=True))))

    function.__signature__ = inspect.Signature(inputs)  # type: ignore[attr-defined]
    function.__doc__ = documented(draw, names)
    return taking_python_values(dsl.pipeline(function, name=draw.__name__))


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
