"""Checking a run before any download, and estimating what it needs."""

from pathlib import Path

from kfp_finetune.core.locations import (
    CA_BUNDLE,
    OWN_VERSION,
    PublishedLocation,
    VolumeLocation,
    in_step_pod,
    parse_model_location,
)
from kfp_finetune.core.logs import log
from kfp_finetune.data import prepare_dataset
from kfp_finetune.data.rows import RowReader
from kfp_finetune.dispatch.in_process import estimate_run
from kfp_finetune.dispatch.jobs import job_on
from kfp_finetune.errors import SettingsError
from kfp_finetune.evaluation.guard import read_guard
from kfp_finetune.launch import runs_locally
from kfp_finetune.launch.launchers import missing_launcher
from kfp_finetune.metrics.benchmark import check_benchmarks
from kfp_finetune.metrics.metric import load_metrics
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.planning.sizing import Sizing
from kfp_finetune.publishing.copies import check_copy
from kfp_finetune.publishing.model_registry import check_registry
from kfp_finetune.settings import DataSettings, Settings
from kfp_finetune.settings.training import OUTSIDE_TRAINERS
from kfp_finetune.storage import Store, download_dataset, download_model, fetch_dataset, open_store
from kfp_finetune.storage.names import name_in
from kfp_finetune.storage.output import (
    Output,
    claim,
    open_output,
    output_folder,
    set_result_aside,
)
from kfp_finetune.storage.sources.models import download_adapter
from kfp_finetune.storage.sources.published import open_version
from kfp_finetune.storage.sources.source import existing_path
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.trainers import open_trainer


def claim_output(settings: Settings, store: Store) -> Output:
    """Claim a run's output folder, and move an earlier run's ``result.json`` out of the way."""
    store.require_writable()
    folder = output_folder(settings, store)
    claim(folder, store=store)
    set_result_aside(open_output(folder, store))
    return folder


def start_run(settings: Settings, store: Store | None = None) -> Output:
    """Claim the output folder, and check the run."""
    store = store or open_store(settings)
    folder = claim_output(settings, store)
    check_run(settings, store)
    return folder


def resolve_init_adapter(settings: Settings, store: Store | None = None) -> Settings:
    """Replace ``init_adapter=published`` by ``published:NAME``, or by none before a version."""
    if settings.init_adapter != OWN_VERSION:
        return settings
    store = store or open_store(settings)
    history = VersionHistory(name_in(store, settings), store)
    if not (current := history.current()):
        return settings.model_copy(update={"init_adapter": ""})
    # Publishing repairs a version too, but a run cannot get there from a damaged one.
    if not history.store.is_intact(history.folder(current.number)):
        with history.locked():
            kinds = ("exports", "trainings")
            entries = [history.store.root / kind / current.training for kind in kinds]
            history.repair(current.number, entries)
    return settings.model_copy(update={"init_adapter": str(PublishedLocation(history.name))})


def check_run(settings: Settings, store: Store) -> None:
    """Check everything that can be checked without downloading the model."""
    output_folder(settings, store)  # This refuses an output folder that overlaps an input.
    if settings.ca_bundle and in_step_pod() and not CA_BUNDLE.is_file():
        raise SettingsError(
            f"ca_bundle is {settings.ca_bundle}, but this pod has no such ConfigMap with the key "
            f"{CA_BUNDLE.name}. Create it with kubectl create configmap --from-file."
        )
    open_trainer(settings, settings, store)  # This refuses what an outside trainer cannot do.
    if settings.gguf != "none":
        from kfp_finetune.gguf import require_gguf_tools  # Slow to import.

        require_gguf_tools(settings)
    _check_launch(settings, store)
    for name in ("model", "teacher") if settings.teacher else ("model",):
        if open_version(uri := getattr(settings, name), name, store):
            download_model(uri, store, weights=False)
        elif model := _local_location(uri, name):
            existing_path(model, store, name)
    for name in ("dataset", "eval_dataset"):
        if _local_location(uri := getattr(settings, name), name):
            next(RowReader(settings, quiet=True).rows(fetch_dataset(uri, store)))
    for entry in settings.mixed_datasets:
        if _local_location(entry.dataset, "mix"):
            reading = DataSettings.from_values(entry.model_dump())
            next(RowReader(reading, quiet=True).rows(fetch_dataset(entry.dataset, store)))
    load_metrics(settings.metrics, settings.grader, settings, store)
    check_benchmarks(settings.benchmarks, settings.required_benchmarks, store)
    VersionHistory(name_in(store, settings), store).check()
    if settings.guard_dataset:
        _check_guard(settings, store)
    _check_destinations(settings, store)
    if (adapter := resolve_init_adapter(settings, store).init_adapter) and (
        open_version(adapter, "init_adapter", store) or _local_location(adapter, "init_adapter")
    ):
        download_adapter(adapter, store)


def check_model(folder: Path, settings: Settings) -> None:
    """Refuse a model by its ``config.json``, if it cannot be trained or exported as is asked."""
    choose_backend(folder, settings.backend, trust_remote_code=settings.trust_remote_code)
    if settings.gguf != "none":
        from kfp_finetune.gguf.architecture import read_gguf_architecture  # Slow to import.

        read_gguf_architecture(folder)


def plan_run(settings: Settings, store: Store | None = None) -> Sizing:
    """Prepare a run's data, and say what the run needs. No weights are downloaded."""
    store = store or open_store(settings)
    settings = resolve_init_adapter(settings, store)
    dataset, held_out = download_dataset(settings, store)
    base = download_model(settings.model, store, weights=False)
    check_model(base.path, settings)
    eval_rows = held_out.path if held_out else ""
    data = prepare_dataset(dataset.path, base.path, settings, eval_dataset=eval_rows, store=store)
    adapter = download_adapter(settings.init_adapter, store).path if settings.init_adapter else None
    resolved = resolve(settings, data.report, adapter, gpus=settings.gpus)
    if settings.backend in OUTSIDE_TRAINERS:
        log.warning("This plan is for our own loop. backend=%s may need more.", settings.backend)
    # A plan for GPUs or several nodes is about another machine than this one.
    is_here = settings.num_nodes == 1 and settings.job_kind in ("auto", "local")
    return estimate_run(
        base.path,
        data.report,
        resolved,
        settings,
        locally=is_here,
        adapter=adapter,
        new_tokens=settings.max_new_tokens,
    )


def _local_location(uri: str, setting: str) -> Path | VolumeLocation | None:
    location = parse_model_location(uri, setting) if uri else None
    return location if isinstance(location, Path | VolumeLocation) else None


def _check_destinations(settings: Settings, store: Store) -> None:
    """Refuse a copy or a service whose model the gate will not compare the new one with."""
    history = VersionHistory(name_in(store, settings), store)
    replace = not settings.compare_published
    if settings.publish_to:
        check_copy(history, settings, replace=replace)
    if settings.registry:
        check_registry(history, settings.registry)
    if settings.serve_as:
        from kfp_finetune.publishing.serving import check_service  # Slow to import.

        check_service(history, settings, replace=replace)


def _check_guard(settings: Settings, store: Store) -> None:
    rows = fetch_dataset(settings.guard_dataset, store)
    read_guard(settings, lambda reading: next(RowReader(reading, quiet=True).rows(rows)))


def _check_launch(settings: Settings, store: Store) -> None:
    locally = runs_locally(settings)
    if (locally or not settings.image) and (advice := missing_launcher(settings.launcher)):
        raise SettingsError(advice)
    if not locally:
        from kfp_finetune.launch.api import Api  # Slow to import.
        from kfp_finetune.launch.checks import plan_job

        plan_job(job_on(store, "ft-check", settings), Api())
