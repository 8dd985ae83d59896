"""The geometry of the loss chart. The template draws it as SVG, so the page needs no script."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Point = tuple[float, float]

WIDTH, HEIGHT = 880, 300
LEFT, RIGHT, TOP, BOTTOM = 48, WIDTH - 24, 16, HEIGHT - 40
_MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    """Pixel positions of the curves and of the axes' labels."""

    training: list[Point]
    held_out: list[Point]
    best: Point
    steps_per_point: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def loss_chart(metrics: list[dict[str, Any]], best_step: int) -> Chart:
    """Lay out the records of ``metrics.jsonl``. A long run's steps are averaged in groups."""
    steps = [(record["step"], record["loss"]) for record in metrics if "loss" in record]
    held_out = {record["step"]: record["eval_loss"] for record in metrics if "eval_loss" in record}
    size = math.ceil(len(steps) / _MOST_POINTS)
    groups = [steps[start : start + size] for start in range(0, len(steps), size)]
    training = [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]

    last = steps[-1][0]
    highest = max(*held_out.values(), *(y for _, y in training)) or 1.0
    x_unit, y_unit = max(1, round(_round_unit(last / 8))), _round_unit(highest / 5)
    lines = math.ceil(highest / y_unit)

    def place(step: float, loss: float) -> Point:
        x = LEFT + (RIGHT - LEFT) * step / last
        return round(x, 1), round(BOTTOM - (BOTTOM - TOP) * loss / (lines * y_unit), 1)

    return Chart(
        training=[place(*point) for point in training],
        held_out=[place(*point) for point in held_out.items()],
        best=place(best_step, held_out[best_step]),
        steps_per_point=size,
        x_ticks=[(place(step, 0)[0], f"{step:,}") for step in range(0, last + 1, x_unit)],
        y_ticks=[(place(0, i * y_unit)[1], f"{i * y_unit:g}") for i in range(lines + 1)],
    )


def _round_unit(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is at least ``least``."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
