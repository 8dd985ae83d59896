"""Choosing the lines of ``predictions.jsonl`` that the page shows."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kfp_finetune.metrics.metric import MetricSpec
from kfp_finetune.metrics.task import right_fields
from kfp_finetune.records import Answer, Result
from kfp_finetune.settings.metrics import REWARD

LIMITS = {"worse": 40, "wrong": 40, "better": 20}
WEAK_CLASSES, ROWS_OF_A_CLASS = 20, 3
"""The weakest classes each get a few of their wrong rows, beyond the limits."""

_RIGHT_OR_WRONG = ("accuracy", "json_valid", "json_fields", "tool_call", "tool_name", "number")
"""An answer is wrong if one of these is below 1. Each is absent where it has nothing to fault."""
_TIE = 1e-4
"""A smaller change in a row's figure may be rounding."""

Line = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """One held-out turn, and how the model did on it."""

    line: Line
    kinds: tuple[str, ...]
    """Those of ``worse``, ``wrong`` and ``better`` that apply."""
    score: float
    gain: float
    """The score minus the other model's. For both, higher is better."""

    @property
    def label(self) -> str:
        """The class of its reference."""
        return str(self.line.get("reference_label", self.line["reference"]))

    @property
    def wrong_fields(self) -> list[str]:
        """The fields of a JSON reference that a valid answer lacks, or has another value for."""
        if not self.line["scores"].get("json_valid") or self.line["reference"] is None:
            return []
        texts = {name: self.line[name] for name in ("row", "turn", "prompt", "reference", "answer")}
        fields = right_fields(Answer(**texts, prompt_id=0, tokens=0))
        return [name for name, is_right in fields.items() if not is_right]


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The rows to show, the worst first, and what they were chosen from."""

    shown: list[Row]
    total: int
    counts: Counter[str]
    """How many of all the rows are of each kind."""
    classes: dict[str, int]
    """A number for each class that has rows in ``shown``, the weakest class first."""
    metrics: list[str]
    """The metrics whose mean is a row's score."""
    wrong_name: str
    """What a row of the kind ``wrong`` is called. Free text is not wrong for differing."""
    other: str
    """The prefix of the other model's fields in a line. Empty if there is no other model."""


def choose_rows(result: Result, predictions: bytes) -> Rows:
    """Compare each turn with the previous model's, or else the base's, and keep the extremes."""
    measured = {name for scores in result.models().values() for name in scores.figures()}
    strict = [name for name in _RIGHT_OR_WRONG if name in measured]
    metrics, sign = _row_metrics(result, predictions, strict)
    other = "previous_" if result.previous else "base_" if result.comparisons else ""

    def score(line: Line, prefix: str) -> float | None:
        value = _mean(line, prefix, metrics)
        return None if value is None else -sign * value

    rows, total = [], 0
    for line in _lines(predictions):
        if (own := score(line, "")) is None:
            continue
        total += 1
        before = score(line, other) if other else None
        gain = 0.0 if before is None else own - before
        applies = {"worse": gain < -_TIE, "wrong": _is_wrong(line, strict), "better": gain > _TIE}
        if kinds := tuple(kind for kind in LIMITS if applies[kind]):
            rows.append(Row(line, kinds, own, gain))

    labels = [each.label for each in result.breakdown.classes]
    shown = _extremes(rows, labels[:WEAK_CLASSES])
    present = {row.label for row in shown}
    return Rows(
        shown=shown,
        total=total,
        counts=Counter(kind for row in rows for kind in row.kinds),
        classes={label: number for number, label in enumerate(labels) if label in present},
        metrics=metrics,
        wrong_name="wrong" if strict else "inexact" if "exact_match" in measured else "unanswered",
        other=other,
    )


def _lines(predictions: bytes) -> Iterator[Line]:
    return map(json.loads, io.BytesIO(predictions))


def _row_metrics(result: Result, predictions: bytes, strict: list[str]) -> tuple[list[str], int]:
    """Return the metrics that rank the rows, and their ``MetricSpec.sign``."""
    scored = {name for line in _lines(predictions) for name in line["scores"]}
    for chosen in map(MetricSpec, (result.settings.get("gate_metric", "loss"), REWARD)):
        if chosen.name in scored:
            return [chosen.name], chosen.sign
    if metrics := strict or [name for name in ("chrf", "exact_match") if name in scored][:1]:
        return metrics, -1
    return ["loss"], 1


def _mean(line: Line, prefix: str, metrics: list[str]) -> float | None:
    if metrics == ["loss"]:
        return line.get(f"{prefix}loss")
    if line.get(f"{prefix}answer") is None:
        return None
    scores = dict.fromkeys(_RIGHT_OR_WRONG, 1.0) | line[f"{prefix}scores"]
    return fmean(scores[name] for name in metrics) if scores.keys() >= set(metrics) else None


def _is_wrong(line: Line, strict: list[str]) -> bool:
    if strict:
        return any(line["scores"].get(name, 1) < 1 for name in strict)
    return line["reference"] is not None and not line["scores"].get("exact_match")


def _extremes(rows: list[Row], weak_classes: Iterable[str]) -> list[Row]:
    """Return the rows that got worse, then the wrong ones, and then those that gained the most."""

    def rank(row: Row) -> tuple[float, ...]:
        kind = row.kinds[0]
        extent = row.score if kind == "wrong" else -abs(row.gain)
        return list(LIMITS).index(kind), extent, -(row.line["loss"] or 0)

    ranked = sorted(rows, key=rank)
    chosen: set[int] = set()
    for kind, limit in LIMITS.items():
        chosen.update([n for n, row in enumerate(ranked) if row.kinds[0] == kind][:limit])
    wrong = [(n, row.label) for n, row in enumerate(ranked) if "wrong" in row.kinds]
    for label in weak_classes:
        chosen.update([n for n, own in wrong if own == label][:ROWS_OF_A_CLASS])
    return [ranked[n] for n in sorted(chosen)]
