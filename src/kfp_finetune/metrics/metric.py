"""Loss, exact match, and the metric functions that a user writes."""

import importlib
import math
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from kfp_finetune.core.hashing import digest, sha256_of
from kfp_finetune.errors import SettingsError
from kfp_finetune.records import Evaluation, Scores
from kfp_finetune.storage import Store

Side = Literal["base", "tuned"]


@dataclass(frozen=True)
class MetricSpec:
    """A metric as a setting names it: ``loss``, ``exact_match`` or ``[min:]module:function``."""

    spec: str

    @property
    def name(self) -> str:
        """The name under which results list the metric."""
        return self.spec.rpartition(":")[2]

    @property
    def sign(self) -> int:
        """1 if lower is better and -1 if higher is, so that ``sign * value`` is to be minimised."""
        return 1 if self.spec == "loss" or self.spec.startswith("min:") else -1

    @property
    def is_custom(self) -> bool:
        """Whether the metric is the user's own function, and not a built-in one."""
        return ":" in self.spec

    def value_in(self, scores: Scores) -> float:
        """Return this metric's value among a model's scores."""
        value = scores.metrics.get(self.name) if self.is_custom else getattr(scores, self.name)
        if value is None:
            raise self._no_answers_error()
        return float(value)

    def _no_answers_error(self) -> SettingsError:
        return SettingsError(
            f"The metric {self.name} needs answers, and no held-out row was answered. "
            "Raise generate_samples, and use rows that have a prompt and a response."
        )


@dataclass(frozen=True)
class Metric(MetricSpec):
    """A metric that can load and call the user's ``function(prompts, answers, references)``."""

    store: Store

    def source_hash(self) -> str:
        """Return the SHA-256 of the file that holds the function, or a built-in metric's name."""
        return sha256_of(self._function_and_file[1]) if self.is_custom else self.spec

    def fingerprint(self) -> str:
        """Identify the metric by its file's content, its function and its direction."""
        return digest([self.source_hash(), self.name, self.sign]) if self.is_custom else self.spec

    def compute(self, prompts: list[str], answers: list[str], references: list[str]) -> float:
        """Call the user's function."""
        if not prompts:
            raise self._no_answers_error()
        function, _ = self._function_and_file
        try:
            value = float(function(list(prompts), list(answers), list(references)))
        except Exception as error:
            raise SettingsError(
                f"The metric {self.spec} failed ({type(error).__name__}: {error}). It gets three "
                "lists of text (prompts, answers, references), and must return one number."
            ) from None
        if not math.isfinite(value):
            raise SettingsError(
                f"The metric {self.spec} returned {value}, but it must return a finite number."
            )
        return value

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


def scores_with_metrics(evaluation: Evaluation, side: Side, metrics: Iterable[Metric]) -> Scores:
    """Return the scores of the base or the tuned model, with the user's own metrics added."""
    prompts = [sample.question for sample in evaluation.samples]
    answers = [getattr(sample, side) for sample in evaluation.samples]
    references = [sample.reference for sample in evaluation.samples]
    values = {m.name: m.compute(prompts, answers, references) for m in metrics if m.is_custom}
    scores: Scores = getattr(evaluation, side)
    return scores.model_copy(update={"metrics": values})
