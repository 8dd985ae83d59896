"""Drawing a result as an HTML page."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from kfp_finetune.core.logs import duration, figure
from kfp_finetune.records import DataChanges, DataFile, Result, Search, Training
from kfp_finetune.report import chart, redaction
from kfp_finetune.report.rows import choose_rows
from kfp_finetune.settings import MetricSettings
from kfp_finetune.settings.training import OUTSIDE_TRAINERS


def render(
    result: Result,
    predictions: bytes,
    *,
    training: Training | None = None,
    metrics: Sequence[dict[str, Any]] = (),
    search: Search | None = None,
    shows_rows: bool = True,
) -> str:
    """Return the page. Every value is escaped, and its policy forbids scripts and requests.

    Args:
        result: What the page is about.
        predictions: The content of ``predictions.jsonl``.
        training: How the model was trained. Without it, the page is that of an evaluation.
        metrics: The records of ``metrics.jsonl``, for the curves.
        search: The trials that the training was chosen from.
        shows_rows: If false, the page has the figures, and none of the user's text or locations.
    """
    rows = choose_rows(result, predictions)
    if not shows_rows:
        result, rows = redaction.of_result(result), redaction.of_rows(rows)
        training = training and redaction.of_training(training)
        search = search and redaction.of_search(search)
    trials = None
    if search:
        trials = chart.trial_chart([t.metrics.get(search.objective) for t in search.trials])
    return _template().render(
        result=result,
        verdict=_verdict(result),
        confidence=result.settings.get("confidence", MetricSettings().confidence),
        rows=rows,
        shows_rows=shows_rows,
        training=training,
        files=_files(training.data.files, result.data_changes) if training else [],
        charts=chart.curves(metrics, result.best_step),
        search=search,
        trials=trials,
        frame=chart,
        outside_trainers=OUTSIDE_TRAINERS,
    )


def _verdict(result: Result) -> list[str]:
    """Return the reasons and then each warning, without the advice that the checks show."""
    text = f" {result.verdict}"
    for check in result.checks:
        text = text.replace(f" {check.advice}", "") if check.advice else text
    return [part.strip() for part in text.split(" Beware: ")]


def _files(files: list[DataFile], changes: DataChanges | None) -> list[tuple[DataFile, str]]:
    """Pair each file with what has happened to it, and put the new and changed ones first."""
    states = {}
    if changes:
        states = dict.fromkeys(changes.added, "new") | dict.fromkeys(changes.changed, "changed")
    listed = [(file, states.get(file.label, "")) for file in files]
    return sorted(listed, key=lambda pair: not pair[1])


def _clipped(text: str, length: int = 600) -> str:
    """Keep both ends of a long text, since a prompt's question is often at its end."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kfp_finetune.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration, figure=figure, clipped=_clipped, counted=_counted, commas="{:,}".format
    )
    return environment.get_template("page.html.jinja")
