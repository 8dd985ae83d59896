"""Storing ``result.json`` and ``report.html``."""

from collections.abc import Mapping
from pathlib import Path

from kfp_finetune.core.hashing import digest
from kfp_finetune.evaluation.result import Findings, ReportInputs
from kfp_finetune.report.page import render
from kfp_finetune.settings import VerdictSettings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.output import METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE
from kfp_finetune.training.tracking import read_records


def write_report(
    training: str | Path,
    evaluation: str | Path,
    settings: VerdictSettings | None = None,
    *,
    run_settings: Mapping[str, object] | None = None,
    gate: str | Path = "",
    search: str | Path = "",
    gguf: str | Path = "",
    store: Store | None = None,
) -> Path:
    """Judge a fine-tune, and return the folder of its ``result.json`` and ``report.html``.

    Args:
        training: The folder that ``train`` wrote.
        evaluation: The folder that ``evaluate`` wrote.
        settings: What the tuned model must achieve.
        run_settings: Further settings to list, beside those that the steps recorded.
        gate: The folder that ``gate`` wrote.
        search: The folder that ``tune`` wrote.
        gguf: The folder that ``export_gguf`` wrote. The file is then published and delivered too.
        store: The store; by default that of this machine or pod.
    """
    inputs = ReportInputs(
        training=str(training),
        evaluation=str(evaluation),
        gate=str(gate),
        search=str(search),
        gguf=str(gguf),
        verdict=settings or VerdictSettings(),
        run_settings=dict(run_settings or {}),
    )
    findings = Findings.load(inputs, store or open_store())
    findings.require_one_training()
    return store_report(findings)


def store_report(findings: Findings) -> Path:
    """Write the result and its page as a store entry, and return that folder."""
    result, page = findings.result(), _page(findings, shows_rows=True)

    def build(folder: Path) -> None:
        result.write(folder)
        findings.inputs.write(folder)
        (folder / REPORT_FILE).write_text(page, encoding="utf-8")
        (folder / PREDICTIONS_FILE).write_bytes(findings.predictions)

    key = {"content": digest([result.model_dump(), findings.inputs.model_dump(), page])}
    return findings.store.entry("reports", key, build, needs=findings.folders)


def shared_page(report: Path, *, share_rows: bool, store: Store) -> bytes:
    """Return the page for KFP's artifact bucket, given the folder that ``write_report`` wrote."""
    if share_rows:
        return (report / REPORT_FILE).read_bytes()
    return _page(Findings.load(ReportInputs.read(report), store), shows_rows=False).encode()


def _page(findings: Findings, *, shows_rows: bool) -> str:
    trained = findings.trained
    return render(
        findings.result(),
        findings.predictions,
        training=trained.record,
        metrics=read_records((trained.folder / METRICS_FILE).read_bytes()),
        search=findings.search,
        shows_rows=shows_rows,
    )
