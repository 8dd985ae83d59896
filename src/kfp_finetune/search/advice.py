"""What a finished search tells its user to do next."""

import math
import shlex

from kfp_finetune.core.logs import log
from kfp_finetune.settings import SearchSettings
from kfp_finetune.settings.search import Dimension
from kfp_finetune.tasks.trials import Values

EDGE_SHARE = 0.1
"""A value in this outer part of a range counts as lying at its edge."""


def log_advice(search: SearchSettings, best: Values) -> None:
    """Name the ranges that may be too narrow, and give the flags that train the winner."""
    for name, dimension in search.space.items():
        if name != "seed" and (edge := edge_of(dimension, best[name])):
            log.warning(
                "The best %s, %s, lies at the %s edge of %s. A better one may lie beyond it: "
                "widen the search.",
                name,
                best[name],
                edge,
                search.search[name],
            )
    # Without retrain, the exported model is the trial's own, and has the trial's length.
    values = {**best, **({} if search.retrain else search.shortened)}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in values.items())
    log.info("To train with the best settings, give run or schedule: %s", shlex.join(flags))


def edge_of(dimension: Dimension, value: str) -> str:
    """Say ``lower`` or ``upper`` if a value lies at an edge beyond which there is more to try."""
    if dimension.kind == "choice":
        try:
            numbers = sorted(map(float, dimension.choices))
        except ValueError:
            return ""
        if len(numbers) < 3:  # Of two values, the better one is always at an edge.
            return ""
        low, share = numbers[0], numbers.index(float(value)) / (len(numbers) - 1)
        margin = 0.0
    else:
        scale = math.log if dimension.kind == "log" else float
        low, margin = dimension.low, EDGE_SHARE
        share = (scale(float(value)) - scale(low)) / (scale(dimension.high) - scale(low))
    if share >= 1 - margin:
        return "upper"
    is_floor = low == 0 or (low == 1 and dimension.kind in ("int", "choice"))
    return "lower" if share <= margin and not is_floor else ""
