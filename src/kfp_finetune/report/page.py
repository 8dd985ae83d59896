"""Writing ``result.json`` and ``report.html``."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from kfp_finetune.errors import SourceError
from kfp_finetune.evaluation.plan import open_tuned
from kfp_finetune.evaluation.verdict import judge
from kfp_finetune.hashing import digest
from kfp_finetune.logs import duration
from kfp_finetune.records import Evaluation, Result, Training
from kfp_finetune.report import chart
from kfp_finetune.settings import VerdictSettings
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE, REPORT_FILE
from kfp_finetune.training import TrainedModel

SHOWN_SAMPLES = 20


def write_report(
    training: str | Path,
    evaluation: str | Path,
    settings: VerdictSettings | None = None,
    *,
    run_settings: Mapping[str, object] | None = None,
    store: Store | None = None,
) -> Path:
    """Judge a fine-tune, and give the folder of its ``result.json`` and ``report.html``.

    Args:
        training: The folder that ``train`` wrote.
        evaluation: The folder that ``evaluate`` wrote.
        settings: What the tuned model must achieve.
        run_settings: Further settings to list, beside those that the steps recorded.
        store: The store; by default that of this machine or pod.
    """
    store = store or Store()
    trained = TrainedModel(store.folder(str(training), "training"))
    record = trained.record
    scores = Evaluation.read(store.folder(str(evaluation), "evaluation"))
    exports = [
        open_tuned(path, store).origin.fingerprint
        for path in (trained.model, trained.adapter)
        if path
    ]
    of = scores.subjects
    expected = (record.model.fingerprint, digest(record.data.model_dump()))
    if (of.base, of.data) != expected or (of.tuned not in exports if of.tuned else exports):
        raise SourceError(
            "The evaluation is not of this training. Give evaluate the model and data that train "
            "had, and train's tuned_model."
        )
    result = judge(record, scores, settings or VerdictSettings(), run_settings or {})
    metrics = [
        json.loads(line) for line in (trained.folder / METRICS_FILE).read_bytes().splitlines()
    ]
    page = render(result, record, scores, metrics)

    def build(folder: Path) -> None:
        result.write(folder)
        (folder / REPORT_FILE).write_text(page, encoding="utf-8")

    return store.entry("reports", {"content": digest([result.model_dump(), page])}, build)


def render(
    result: Result, training: Training, evaluation: Evaluation, metrics: list[dict[str, Any]]
) -> str:
    """The page. Every value is escaped, and the page's own policy forbids scripts and requests."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kfp_finetune.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    return environment.get_template("page.html.jinja").render(
        result=result,
        training=training,
        samples=evaluation.samples[:SHOWN_SAMPLES],
        chart=chart.loss_chart(metrics, result.best_step),
        frame=chart,
    )
