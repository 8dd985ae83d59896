"""Running a component's function inside its step."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import inspect
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kfp_finetune.components._artifacts import location_of
from kfp_finetune.components._component import ARTIFACT_SUFFIX
from kfp_finetune.core import logs
from kfp_finetune.core.credentials import HF_SECRETS, S3_SECRETS, hide_variables
from kfp_finetune.core.locations import in_step_pod
from kfp_finetune.core.processes import hide_torch, leaving_nothing_behind
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import Settings, SettingsGroup, StorageSettings, parameters
from kfp_finetune.settings.training import ComputeSettings

_WITHOUT_TORCH = ("prepare_dataset", "export_gguf", "deliver")


@contextlib.contextmanager
def step_process(*, torch: bool = True) -> Iterator[None]:
    """Set this process up as a step. A failure ends it with one message and an exit status.

    ``torch=False`` hides torch, so that libraries do not spend seconds importing it needlessly.
    """
    logs.configure(sys.stdout, logs.tag)
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)
    for variable in (*HF_SECRETS, *S3_SECRETS):
        # A Secret made from a file usually ends in a line break, which no HTTP header may hold.
        if variable in os.environ:
            os.environ[variable] = os.environ[variable].strip()
    if not torch:
        hide_torch()
    # Garbage collection over torch's modules takes seconds, both while they load and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    with leaving_nothing_behind():
        try:
            yield
        except Exception as error:
            status = logs.report_failure(error)
            # KFP's launcher does not pass a step's exit status on, so the log carries it too.
            print(logs.tag("exit", str(status)), flush=True)
            raise SystemExit(status) from None


def run_step(name: str, arguments: dict[str, Any]) -> Any:
    """Run the body of a public component on its KFP arguments, and return its outputs."""
    with step_process(torch=name not in _WITHOUT_TORCH):
        body = body_of(name)
        arguments = _complete_arguments(arguments)
        values = {
            parameter.name: parameters.from_parameters(parameter.annotation, arguments)
            if is_group(parameter)
            else parameters.restore(arguments.get(parameter.name, parameter.default))
            for parameter in inspect.signature(body).parameters.values()
        }
        groups = (each for each in values.values() if isinstance(each, SettingsGroup))
        hide_variables({type(group).__name__: group.model_dump() for group in groups})
        return tuple(map(output_text, body(**values)))


def body_of(name: str) -> Any:
    """Return the function that a public component runs."""
    return getattr(importlib.import_module(f"kfp_finetune.components.bodies.{name}"), name)


def output_text(value: object) -> Any:
    """Turn a value into a step's output. A path becomes an address that other machines can use."""
    if isinstance(value, Path):
        from kfp_finetune.storage import open_store

        value = open_store().address(value)
    if isinstance(value, list):
        return value
    return "" if value is None else parameters.protect(str(value))


def is_group(parameter: inspect.Parameter) -> bool:
    """Return whether a parameter takes a group of settings."""
    kind = parameter.annotation
    return isinstance(kind, type) and issubclass(kind, SettingsGroup)


def compute_settings(run_settings: str) -> ComputeSettings | None:
    """Return the compute settings in ``run_settings``, for a component that has no such inputs."""
    values = _read_run_settings(run_settings)
    return ComputeSettings.from_values(values) if values else None


def _complete_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Fill in arguments from ``run_settings``, from artifacts and from the step's own pod."""
    arguments = dict(given)
    if given.get("data") and given["data"] == given.get("model"):
        raise SettingsError(
            f"model and data are both {given['data']}. In a dsl.ParallelFor, KFP's local runner "
            "puts the loop's item in place of every output of an earlier task. Move the loop into "
            "a pipeline of its own, and pass those outputs as its parameters."
        )
    for name, value in _read_run_settings(given.get("run_settings", "")).items():
        if name in Settings.model_fields and given.get(name) in ("", parameters.default_of(name)):
            arguments[name] = parameters.encode(name, value)
    for name in (name for name in given if given.get(name + ARTIFACT_SUFFIX)):
        artifact = name + ARTIFACT_SUFFIX
        if given[name]:
            raise SettingsError(f"Both {name} and {artifact} are given. Remove one.")
        storage = parameters.from_parameters(StorageSettings, arguments)
        arguments[name] = parameters.protect(location_of(given[artifact], name, storage))
    if given.get("run_id") == "" and in_step_pod():  # A component that was loaded from YAML.
        from kfp_finetune.launch.workflow import Workflow  # Slow to import.

        arguments["run_id"] = Workflow().run_id
    return arguments


def _read_run_settings(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(str(parameters.restore(text or "{}"))))
    except (ValueError, TypeError):
        raise SettingsError(
            "run_settings must be a JSON object, such as the output of check_settings."
        ) from None
