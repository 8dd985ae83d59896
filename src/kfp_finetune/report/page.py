"""Writing ``result.json`` and ``report.html``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import duration
from kfp_finetune.errors import SourceError
from kfp_finetune.evaluation.step import open_tuned
from kfp_finetune.evaluation.verdict import judge
from kfp_finetune.records import Evaluation, Gate, Record, Result, Search, Training
from kfp_finetune.report import chart
from kfp_finetune.settings import VerdictSettings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.output import METRICS_FILE, REPORT_FILE
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import TrainedModel
from kfp_finetune.training.tracking import read_records

SHOWN_SAMPLES = 20


class Subject(Record):
    """What a report was made from, so that it can be made again."""

    file_name = "subject.json"

    training: str
    evaluation: str
    gate: str
    search: str
    verdict: VerdictSettings
    run_settings: dict[str, Any]
    version: int | None = None

    def require_gate(self) -> str:
        """The gate, without which nothing is published."""
        if not self.gate:
            raise SourceError("The report was made without a gate. Give report the output of gate.")
        return self.gate


def write_report(
    training: str | Path,
    evaluation: str | Path,
    settings: VerdictSettings | None = None,
    *,
    run_settings: Mapping[str, object] | None = None,
    gate: str | Path = "",
    search: str | Path = "",
    store: Store | None = None,
) -> Path:
    """Judge a fine-tune, and give the folder of its ``result.json`` and ``report.html``.

    Args:
        training: The folder that ``train`` wrote.
        evaluation: The folder that ``evaluate`` wrote.
        settings: What the tuned model must achieve.
        run_settings: Further settings to list, beside those that the steps recorded.
        gate: The folder that ``gate`` wrote.
        search: The folder that ``tune`` wrote.
        store: The store; by default that of this machine or pod.
    """
    subject = Subject(
        training=str(training),
        evaluation=str(evaluation),
        gate=str(gate),
        search=str(search),
        verdict=settings or VerdictSettings(),
        run_settings=dict(run_settings or {}),
    )
    return _write(subject, store or open_store())


def rewrite_report(folder: Path, store: Store, **changes: object) -> Path:
    """A report as it is with another gate, or with its version."""
    return _write(Subject.read(folder).model_copy(update=changes), store)


def _write(subject: Subject, store: Store) -> Path:
    names = ("training", "evaluation", "gate", "search")
    folders = {n: store.folder(getattr(subject, n), n) for n in names if getattr(subject, n)}
    trained = TrainedModel(folders["training"])
    record = trained.record
    scores = Evaluation.read(folders["evaluation"])
    exports = [
        open_tuned(path, store).origin.fingerprint
        for path in (trained.model, trained.adapter)
        if path
    ]
    of = scores.subjects
    expected = (record.model.fingerprint, record.data.fingerprint())
    if (of.base, of.data) != expected or (of.tuned not in exports if of.tuned else exports):
        raise SourceError(
            "The evaluation is not of this training. Give evaluate the model and data that train "
            "had, and train's tuned_model."
        )
    gate = Gate.read(folders["gate"]) if subject.gate else None
    if gate and gate.training != trained.folder.name:
        raise SourceError("The gate is not of this training. Give both steps the same training.")
    search = Search.read(folders["search"]) if subject.search else None
    result = judge(record, scores, subject.verdict, subject.run_settings, gate)
    if gate and (number := subject.version or result.published_version):
        where = f"{VersionHistory(gate.name, store).place}/v{number}"
        result = result.model_copy(update={"published_version": number, "published": where})
    if search:
        result = result.model_copy(update={"trials": search.trials})
    metrics = read_records((trained.folder / METRICS_FILE).read_bytes())
    page = render(result, record, scores, metrics, search)

    def build(folder: Path) -> None:
        result.write(folder)
        subject.write(folder)
        (folder / REPORT_FILE).write_text(page, encoding="utf-8")

    key = {"content": digest([result.model_dump(), subject.model_dump(), page])}
    return store.entry("reports", key, build, needs=folders.values())


def render(
    result: Result,
    training: Training,
    evaluation: Evaluation,
    metrics: list[dict[str, Any]],
    search: Search | None = None,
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
        search=search,
        trials=search
        and chart.trial_chart([t.metrics.get(search.objective) for t in search.trials]),
        frame=chart,
    )
