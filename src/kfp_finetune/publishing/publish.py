"""Making an accepted model the current version of its name."""

from datetime import UTC, datetime
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data.prepare import settings_of
from kfp_finetune.evaluation.gate import gate
from kfp_finetune.publishing.card import model_card
from kfp_finetune.publishing.copies import copy_version
from kfp_finetune.publishing.retention import forget_old_runs
from kfp_finetune.records import DataReport, Gate, Result
from kfp_finetune.report.page import Subject, rewrite_report
from kfp_finetune.settings import GateSettings, LaunchSettings, PublishSettings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.output import METRICS_FILE, REPORT_FILE
from kfp_finetune.storage.versions import HELD_OUT, Version, VersionHistory
from kfp_finetune.training import TrainedModel


def publish(
    report: str | Path,
    settings: PublishSettings | None = None,
    *,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Path:
    """Publish a model if its report accepts it, and give the report as it then stands.

    If another run has published since the gate looked, the gate looks again first.

    Args:
        report: The folder that ``write_report`` wrote, given a gate.
        settings: Where to publish, and what to keep.
        launch: Where to run the models for a second look.
        run_id: The label by which ``clean_up`` finds those jobs.
        store: The store; by default that of this machine or pod.
    """
    store, settings = store or open_store(), settings or PublishSettings()
    first = folder = store.folder(str(report), "report")
    seen = Gate.read(store.folder(Subject.read(folder).require_gate(), "gate"))
    line = VersionHistory(seen.name, store)
    with line.locked():
        if settings.publish and getattr(line.current(), "number", None) != seen.current:
            log.info("The current version of %s has changed; comparing again.", line.name)
            chosen, given = GateSettings(**seen.settings), seen.inputs
            inputs = given["model"], given["data"], given["training"], given["evaluation"]
            again = gate(*inputs, line.name, chosen, launch=launch, run_id=run_id, store=store)
            folder = rewrite_report(folder, store, gate=store.address(again))
        result = Result.read(folder)
        if settings.publish and result.status == "succeeded":
            number = max((version.number for version in line.versions()), default=0) + 1
            folder = rewrite_report(folder, store, version=number)
            _add(line, number, seen, folder)
            line.switch(number)
            if settings.keep_versions:
                line.trim(settings.keep_versions)
            log.info("Published %s v%d: %s", line.name, number, store.address(line.folder(number)))
        elif result.status == "unchanged" and result.published_version:
            line.finish_switch(result.published_version)
        forget_old_runs(line, seen.training, [first, folder], delete=settings.keep_versions > 0)
        if settings.publish_to and (current := line.current()):
            copy_version(line, current, settings)
    return folder


def _add(line: VersionHistory, number: int, seen: Gate, report: Path) -> None:
    store, result = line.store, Result.read(report)
    trained = TrainedModel(store.folder(seen.inputs["training"], "training"))
    prepared = store.folder(seen.inputs["data"], "data")
    parts = {
        "model": trained.model,
        "adapter": trained.adapter,
        f"{HELD_OUT}/eval": prepared / "eval",
    }
    files = {
        f"{top}/{name}": path / name
        for top, path in parts.items()
        if path
        for name in store.names(path)
    }
    files |= {name: report / name for name in (Result.file_name, REPORT_FILE)}
    files[METRICS_FILE] = trained.folder / METRICS_FILE
    data = trained.record.data
    version = Version(
        number=number,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        training=seen.training,
        has_model=bool(trained.model),
        base=trained.record.model,
        dataset=data.dataset,
        data_settings=settings_of(prepared).model_dump(),
        tuned=result.tuned,
    )
    held_out = data.model_copy(update={"train_rows": 0, "examples": []})
    written = {
        Version.file_name: version.as_bytes(),
        "README.md": model_card(result, has_model=version.has_model).encode(),
        f"{HELD_OUT}/{DataReport.file_name}": held_out.as_bytes(),
    }
    line.begin_switch(number)
    store.assemble(line.folder(number), files, written)
