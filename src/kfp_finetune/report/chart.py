"""The geometry of the charts. The template draws them as SVG, so the page needs no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kfp_finetune.settings.metrics import PREFERENCE_ACCURACY, REWARD

Point = tuple[float, float]

WIDTH, HEIGHT = 880, 300
LEFT, RIGHT, TOP, BOTTOM = 48, WIDTH - 24, 16, HEIGHT - 40
_MAX_POINTS = 300
_CURVES = ("loss", PREFERENCE_ACCURACY, REWARD, "answer_tokens")


@dataclass(frozen=True)
class Chart:
    """Pixel positions of the curves and of the axes' labels."""

    training: list[Point]
    held_out: list[Point]
    best: Point | None
    steps_per_point: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def curves(metrics: Sequence[dict[str, Any]], best_step: int) -> dict[str, Chart]:
    """Lay out each figure of ``metrics.jsonl`` that the page shows, by its name."""
    charts = {name: curve(metrics, best_step, name) for name in _CURVES}
    if charts[REWARD]:  # The loss is then only the reward negated.
        del charts["loss"]
    return {name: each for name, each in charts.items() if each}


def curve(metrics: Sequence[dict[str, Any]], best_step: int, name: str = "loss") -> Chart | None:
    """Lay out one figure. A long run's steps are averaged in groups.

    An outside trainer may have logged the training's loss, the held-out one, or neither.
    """
    steps = [(record["step"], record[name]) for record in metrics if name in record]
    held_out = {each["step"]: each[f"eval_{name}"] for each in metrics if f"eval_{name}" in each}
    size = math.ceil(len(steps) / _MAX_POINTS) or 1
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    training = [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]

    if not (last := max([0, *held_out, *(step for step, _ in steps)])):
        return None
    values = [0, *held_out.values(), *(y for _, y in training)]
    x_unit = max(1, round(_tick_spacing(last / 8)))
    y_unit = _tick_spacing((max(values) - min(values) or 1.0) / 5)
    first = math.floor(min(values) / y_unit)
    lines = max(1, math.ceil(max(values) / y_unit) - first)

    def place(step: float, value: float) -> Point:
        x = LEFT + (RIGHT - LEFT) * step / last
        return round(x, 1), round(BOTTOM - (BOTTOM - TOP) * (value / y_unit - first) / lines, 1)

    return Chart(
        training=[place(*point) for point in training],
        held_out=[place(*point) for point in held_out.items()],
        best=place(best_step, held_out[best_step]) if best_step in held_out else None,
        steps_per_point=size,
        x_ticks=[(place(step, 0)[0], f"{step:,}") for step in range(0, last + 1, x_unit)],
        y_ticks=[
            (place(0, i * y_unit)[1], f"{i * y_unit:g}") for i in range(first, first + lines + 1)
        ],
    )


@dataclass(frozen=True)
class TrialChart:
    """Pixel positions of each trial that has a value, by its number, and of the axes' labels."""

    points: dict[int, Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def trial_chart(values: list[float | None]) -> TrialChart:
    """Lay out the objective of each trial."""
    known = {number: value for number, value in enumerate(values, 1) if value is not None}
    low, high = min(known.values()), max(known.values())
    unit = _tick_spacing((high - low or abs(high) or 1) / 5)
    first = math.floor(low / unit)
    lines = max(1, math.ceil(high / unit) - first)

    def place(number: int, value: float) -> Point:
        x = LEFT + (RIGHT - LEFT) * (number - 0.5) / len(values)
        return round(x, 1), round(BOTTOM - (BOTTOM - TOP) * (value / unit - first) / lines, 1)

    labelled = range(1, len(values) + 1, math.ceil(len(values) / 20))
    levels = [(first + line) * unit for line in range(lines + 1)]
    return TrialChart(
        points={number: place(number, value) for number, value in known.items()},
        x_ticks=[(place(number, low)[0], str(number)) for number in labelled],
        y_ticks=[(place(1, level)[1], f"{level:g}") for level in levels],
    )


def _tick_spacing(least: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least ``least``."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
