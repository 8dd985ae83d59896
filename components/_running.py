"""Running a component's function inside its step."""

import atexit
import faulthandler
import gc
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp_finetune import logs
from kfp_finetune.credentials import HF_SECRETS, S3_SECRETS
from kfp_finetune.settings import SettingsGroup, parameters

Body = Callable[..., tuple[object, ...]]

BODIES: dict[str, Body] = {}
_WITHOUT_TORCH = ("prepare_dataset", "deliver")
"""Their libraries would import it, for nothing, wherever it is installed."""


def run_step(name: str, arguments: dict[str, Any]) -> tuple[object, ...]:
    """Run a component's function. A failure ends the step with one message and its exit status."""
    logs.configure(sys.stdout, logs.tag)
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)
    for variable in (*HF_SECRETS, *S3_SECRETS):
        # A Secret made from a file usually ends in a line break, which no HTTP header may hold.
        if variable in os.environ:
            os.environ[variable] = os.environ[variable].strip()
    body = BODIES[name]
    if name in _WITHOUT_TORCH:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # Looking for cycles among torch's modules takes seconds: while they load, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        values = {
            parameter.name: parameters.from_parameters(parameter.annotation, arguments)
            if is_group(parameter)
            else parameters.restore(arguments.get(parameter.name, parameter.default))
            for parameter in inspect.signature(body).parameters.values()
        }
        return tuple(map(_output, body(**values)))
    except Exception as error:
        status = logs.report_failure(error)
        # KFP's local runner does not pass a step's exit status on, so the log carries it too.
        print(logs.tag("exit", str(status)), flush=True)
        raise SystemExit(status) from None


def _output(value: object) -> object:
    if isinstance(value, Path):
        from kfp_finetune.storage import Store

        value = Store().address(value)
    return value if isinstance(value, list) else parameters.protect(str(value or ""))


def is_group(parameter: inspect.Parameter) -> bool:
    """Whether a parameter takes a group of settings."""
    kind = parameter.annotation
    return isinstance(kind, type) and issubclass(kind, SettingsGroup)
