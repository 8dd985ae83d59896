"""The two ends of a run: checking it before any download, and handing over its result."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kfp_finetune.data import prepare_dataset
from kfp_finetune.data.rows import RowReader
from kfp_finetune.errors import RejectedError, SettingsError
from kfp_finetune.evaluation.gate import read_guard
from kfp_finetune.evaluation.metrics import Metric
from kfp_finetune.launch import runs_locally
from kfp_finetune.launch.launchers import missing_launcher
from kfp_finetune.locations import CA_BUNDLE, HubLocation, S3Location, in_step_pod, parse_location
from kfp_finetune.models.backend import choose_backend
from kfp_finetune.records import Result
from kfp_finetune.settings import DataSettings, Settings
from kfp_finetune.storage import Store, download_dataset, download_model, fetch_dataset
from kfp_finetune.storage.models import download_adapter
from kfp_finetune.storage.output import (
    EVENTS,
    METRICS_FILE,
    PREVIOUS_RESULT,
    REPORT_FILE,
    Output,
    claim,
    named_output,
    open_output,
    output_folder,
    replace_contents,
    set_result_aside,
)
from kfp_finetune.storage.places import Place
from kfp_finetune.storage.sources import existing_path
from kfp_finetune.tasks import job_on
from kfp_finetune.tracking import read_records, write_events
from kfp_finetune.training import TrainedModel
from kfp_finetune.training.plan import resolve

if TYPE_CHECKING:
    from kfp_finetune.training.sizing import Sizing


def take_output(settings: Settings, store: Store) -> Output:
    """Claim a run's output folder, where no earlier result may now pass for this run's."""
    store.require_writable()
    folder = output_folder(settings, store)
    claim(folder, store=store)
    set_result_aside(open_output(folder, store))
    return folder


def start_run(settings: Settings, store: Store | None = None) -> Output:
    """Check all that can be checked without a download, and claim the output folder."""
    store = store or Store(settings)
    folder = take_output(settings, store)
    if settings.ca_bundle and in_step_pod() and not CA_BUNDLE.is_file():
        raise SettingsError(
            f"ca_bundle is {settings.ca_bundle}, but this pod has no such ConfigMap with the key "
            f"{CA_BUNDLE.name}. Create it with kubectl create configmap --from-file."
        )
    _check_launch(settings, store)
    for name in ("model", "dataset", "eval_dataset"):
        text = getattr(settings, name)
        if text and not isinstance(
            location := parse_location(text, name), HubLocation | S3Location
        ):
            if name == "model":
                existing_path(location, store, name)
            else:
                next(RowReader(settings, quiet=True).rows(fetch_dataset(text, store)))
    for metric in settings.metrics:
        Metric(metric, store).fingerprint()
    if settings.guard_dataset:
        _check_guard(settings, store)
    if settings.serve_as:
        from kfp_finetune.publishing.serving import check_serving  # Slow to import.

        check_serving(store)
    if settings.init_adapter:
        location = parse_location(settings.init_adapter, "init_adapter")
        if not isinstance(location, HubLocation | S3Location):
            download_adapter(settings.init_adapter, store)
    return folder


def plan_run(settings: Settings, store: Store | None = None) -> "Sizing":
    """Prepare a run's data, and say what the run needs. No weights are downloaded."""
    from kfp_finetune.training.sizing import size_run  # Takes seconds to import.

    store = store or Store(settings)
    dataset, held_out = download_dataset(settings, store)
    base = download_model(settings.model, store, weights=False)
    choose_backend(base.path, settings.backend, trust_remote_code=settings.trust_remote_code)
    evaluated = held_out.path if held_out else ""
    data = prepare_dataset(dataset.path, base.path, settings, eval_dataset=evaluated, store=store)
    adapter = download_adapter(settings.init_adapter, store).path if settings.init_adapter else None
    resolved = resolve(settings, data.report, adapter)
    # A plan for GPUs or several nodes is about another machine than this one.
    is_here = settings.num_nodes == 1 and settings.job_kind in ("auto", "local")
    return size_run(base.path, data.report, resolved, settings, locally=is_here, adapter=adapter)


def _check_guard(settings: Settings, store: Store) -> None:
    rows = fetch_dataset(settings.guard_dataset, store)
    read_guard(
        DataSettings.taken_from(settings), lambda how: next(RowReader(how, quiet=True).rows(rows))
    )


def _check_launch(settings: Settings, store: Store) -> None:
    locally = runs_locally(settings)
    if (locally or not settings.image) and (advice := missing_launcher(settings.launcher)):
        raise SettingsError(advice)
    if not locally:
        from kfp_finetune.launch.api import Api  # Slow to import.
        from kfp_finetune.launch.checks import plan_job

        plan_job(job_on(store, "ft-check", settings), Api())


def deliver(
    training: str | Path, report: str | Path, output: str | Path, store: Store | None = None
) -> Output:
    """Copy a run's model, metrics, result and report into its output folder.

    Raises:
        RejectedError: after delivering a rejected run, whose best checkpoint goes under
            ``rejected/`` and leaves an earlier ``model/`` and ``adapter/`` as they are.
    """
    store = store or Store()
    trained = TrainedModel(store.folder(str(training), "training"))
    reported = store.folder(str(report), "report")
    result = Result.read(reported)
    folder = named_output(str(output), store)
    claim(folder, store=store)

    exports = {"model": trained.model, "adapter": trained.adapter}
    contents: dict[str, Path | None] = {"rejected": None}
    if result.status == "rejected":
        contents |= {f"rejected/{name}": path for name, path in exports.items() if path}
    else:
        contents[PREVIOUS_RESULT] = None
        if not _has_exports(open_output(folder, store), result, exports):
            contents |= exports
    with tempfile.TemporaryDirectory() as scratch:
        metrics, events = trained.folder / METRICS_FILE, Path(scratch, EVENTS)
        write_events(read_records(metrics.read_bytes()), events)
        # result.json comes last, so that whoever sees it can trust the rest.
        contents |= {EVENTS: events, METRICS_FILE: metrics}
        contents |= {name: reported / name for name in (REPORT_FILE, Result.file_name)}
        replace_contents(folder, contents, store)
    if result.status == "rejected":
        raise RejectedError(f"The run is rejected. {result.verdict} See {folder}/{REPORT_FILE}.")
    return folder


def _has_exports(output: Place, result: Result, exports: Mapping[str, Path | None]) -> bool:
    """Whether an output folder holds the version that an unchanged run would copy into it."""
    if result.status != "unchanged":
        return False
    try:
        text = output.read(Result.file_name) or output.read(PREVIOUS_RESULT) or b""
        earlier = Result.parse(text, str(output))
    except (ValueError, KeyError):
        return False
    there = output.top_names()
    is_same = (earlier.published, earlier.tuned) == (result.published, result.tuned)
    return is_same and all((name in there) == bool(path) for name, path in exports.items())
