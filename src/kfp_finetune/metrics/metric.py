"""A metric as the settings name it: built in, or a function that the user has written."""

import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest, sha256_of
from kfp_finetune.core.watchdog import stall_limit
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import LaunchSettings
from kfp_finetune.settings.metrics import TEACHER_KL, metric_name
from kfp_finetune.storage import Store

_GRADER_ARGUMENTS = dict.fromkeys(("prompt", "answer", "reference", "row"))


@dataclass(frozen=True)
class MetricSpec:
    """The name of a built-in metric, or ``[min:]module:function``."""

    spec: str

    @property
    def name(self) -> str:
        """The name under which results list the metric."""
        return metric_name(self.spec)

    @property
    def sign(self) -> int:
        """1 if lower is better and -1 if higher is, so that ``sign * value`` is to be minimised."""
        return 1 if self.spec in ("loss", TEACHER_KL) or self.spec.startswith("min:") else -1

    @property
    def is_custom(self) -> bool:
        """Whether the metric is the user's own function, and not a built-in one."""
        return ":" in self.spec


@dataclass(frozen=True)
class Metric(MetricSpec):
    """A metric that can load the user's function."""

    store: Store

    def source_hash(self) -> str:
        """Return the SHA-256 of the file that holds the function, or a built-in metric's name."""
        return sha256_of(self._function_and_file[1]) if self.is_custom else self.spec

    def fingerprint(self) -> str:
        """Identify the metric by its file's content, its function and its direction."""
        return digest([self.source_hash(), self.name, self.sign]) if self.is_custom else self.spec

    @property
    def function(self) -> Callable[..., Any]:
        """The user's function."""
        return self._function_and_file[0]

    @cached_property
    def takes_lists(self) -> bool:
        """Whether it is ``function(prompts, answers, references)``, and no grader of one row."""
        if not self.is_custom:
            return False
        try:
            signature = inspect.signature(self.function)
            signature.bind(**_GRADER_ARGUMENTS)
        except (TypeError, ValueError):
            return True
        return any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())

    def require_grader(self) -> None:
        """Refuse a function that cannot be called as a grader."""
        if self.takes_lists:
            raise SettingsError(
                f"grader is {self.spec}, which must take the arguments prompt, answer, reference "
                "and row, or **others for those it ignores. Give a function of whole lists as "
                "extra_metrics."
            )

    @cached_property
    def _function_and_file(self) -> tuple[Callable[..., Any], Path]:
        module = re.sub("^(min|max):(?=.*:)", "", self.spec).rpartition(":")[0]
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # Last, so that a user's file shadows no library.
        try:
            if module.endswith(".py"):
                scope = runpy.run_path(str(self.store.folder(module, "metric")))
            else:
                scope = vars(importlib.import_module(module))
            return scope[self.name], Path(scope["__file__"])
        except Exception as error:
            raise SettingsError(
                f"Cannot load the metric {self.spec} ({type(error).__name__}: {error}). On a "
                "cluster, put its module in the image, or write pvc://claim/file.py:function."
            ) from None


def load_metrics(specs: Iterable[str], grader: str, launch: LaunchSettings, store: Store) -> None:
    """Load the user's functions, so that a mistake in one costs no training."""
    with stall_limit(launch.stall_minutes, "Loading the metrics"):
        for spec in specs:
            Metric(spec, store).source_hash()
        if grader:
            Metric(grader, store).require_grader()
