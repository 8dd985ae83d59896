"""Making an accepted model the current version of its name."""

from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError
from kfp_finetune.evaluation.gate import gate
from kfp_finetune.evaluation.result import Findings, ReportInputs
from kfp_finetune.publishing.copies import copy_version
from kfp_finetune.publishing.model_registry import register
from kfp_finetune.publishing.retention import delete_old_runs, record_run
from kfp_finetune.publishing.version import version_contents
from kfp_finetune.records import Gate
from kfp_finetune.report.step import store_report
from kfp_finetune.settings import GateSettings, LaunchSettings, PublishSettings
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.versions import VersionHistory


def publish(
    report: str | Path,
    settings: PublishSettings | None = None,
    *,
    compute: ComputeSettings | None = None,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Path:
    """Publish a model if the verdict accepts it, and return the folder of the final report.

    If the current version has changed since the gate ran, the gate runs again first.

    Args:
        report: The folder that ``write_report`` wrote, given a gate.
        settings: Where to publish, and what to keep.
        compute: How to run the models if the gate runs again.
        launch: Where to run them.
        run_id: The label by which ``clean_up`` finds those jobs. The version records it too.
        store: The store; by default that of this machine or pod.
    """
    store, settings = store or open_store(), settings or PublishSettings()
    first_report = final_report = store.folder(str(report), "report")
    findings = Findings.load(ReportInputs.read(first_report), store)
    if not (gated := findings.gate):
        raise SourceError("The report was made without a gate. Give report the output of gate.")
    history = VersionHistory(gated.name, store)
    with history.locked():
        if settings.publish and gated.same_as and findings.verdict().status == "unchanged":
            history.finish_switch(gated.same_as)
        now = history.current()
        is_stale = settings.publish and (now.number if now else None) != gated.current
        if is_stale:
            log.info("The current version of %s has changed; comparing again.", history.name)
            new_gate = gate(
                **gated.inputs,
                name=history.name,
                settings=GateSettings(**gated.settings),
                is_release=gated.asks_release,
                compute=compute,
                launch=launch,
                run_id=run_id,
                store=store,
            )
            inputs = findings.inputs.model_copy(update={"gate": store.address(new_gate)})
            findings, gated = Findings.load(inputs, store), Gate.read(new_gate)

        result = findings.result()
        if settings.publish and gated.is_release and result.status == "succeeded":
            number = history.next_number()
            final_report = store_report(findings.published_as(number))
            files, written = version_contents(findings, final_report, number, run_id)
            history.begin_switch(number)
            store.assemble(history.folder(number), files, written)
            history.switch(number)
            if settings.keep_versions:
                history.trim(settings.keep_versions)
            address = store.address(history.folder(number))
            log.info("Published %s v%d: %s", history.name, number, address)
        elif is_stale:
            final_report = store_report(findings)

        record_run(history, gated.training, [first_report, final_report])
        if settings.keep_versions:
            delete_old_runs(history)
        if current := history.current():
            copy = ""
            if settings.publish_to:
                replace = not gated.settings["compare_published"]
                copy = copy_version(history, current, settings, replace=replace)
            if settings.registry:
                register(history, settings.registry, copy)
    return final_report
