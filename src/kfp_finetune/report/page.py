"""Drawing a result as an HTML page."""

from functools import cache
from typing import Any

import jinja2

from kfp_finetune.core.logs import duration
from kfp_finetune.records import Evaluation, Result, Search, Training
from kfp_finetune.report import chart

SHOWN_SAMPLES = 20


def render(
    result: Result,
    training: Training,
    evaluation: Evaluation,
    metrics: list[dict[str, Any]],
    search: Search | None = None,
) -> str:
    """Return the page. Every value is escaped, and its policy forbids scripts and requests."""
    trial_chart = None
    if search:
        trial_chart = chart.trial_chart([t.metrics.get(search.objective) for t in search.trials])
    return _template().render(
        result=result,
        training=training,
        samples=evaluation.samples[:SHOWN_SAMPLES],
        chart=chart.loss_chart(metrics, result.best_step),
        search=search,
        trials=trial_chart,
        frame=chart,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kfp_finetune.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    return environment.get_template("page.html.jinja")
