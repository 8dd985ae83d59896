"""Turns a function over the settings into a KFP pipeline, and a pipeline into YAML."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from kfp_finetune.components import use_bucket, use_secrets, use_store
from kfp_finetune.components._cluster import Task
from kfp_finetune.components._step import IMAGE, Component, documented, taking_python_values
from kfp_finetune.settings import Settings, parameters


class Run:
    """A pipeline's parameters, while its graph is being drawn."""

    def __init__(self, values: dict[str, Any], store: str = "") -> None:
        self.parameters, self._store = values, store

    def call(self, component: Component, **inputs: object) -> Task:
        """Call a component or a pipeline with the settings that it takes, unless given here."""
        takes = component.component_spec.inputs
        return component(
            **{n: value for n, value in self.parameters.items() if n in takes} | inputs
        )

    def task(
        self, component: Component, *, hub: bool = False, s3: bool = False, **inputs: object
    ) -> Task:
        """Call a component, with the store.

        ``hub`` and ``s3`` say which credentials it needs for itself.
        """
        given = self.parameters
        # Without requests, a pod is the first that its node evicts.
        task = self.call(component, **inputs).set_cpu_request("250m").set_memory_request("1Gi")
        s3_secret = given["s3_secret"] if s3 and not self._store else None
        use_secrets(task, given["hf_secret"] if hub else None, s3_secret)
        if self._store:
            return use_bucket(task, self._store, given["s3_secret"])
        return use_store(task, given["pvc_name"])


def pipeline(
    draw: Callable[[Run], None], store: str = "", only: Collection[str] | None = None
) -> Component:
    """Make a pipeline with a parameter for each setting, or ``only`` some, on a claim or bucket."""
    inputs = [p for p in parameters.signature_of(Settings) if only is None or p.name in only]
    names = [parameter.name for parameter in inputs]

    def function(*values: object) -> None:
        draw(Run(dict(zip(names, values, strict=True)), store))

    function.__signature__ = inspect.Signature(inputs)  # type: ignore[attr-defined]
    function.__doc__ = documented(draw, names)
    return taking_python_values(dsl.pipeline(function, name=draw.__name__.lstrip("_")))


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
