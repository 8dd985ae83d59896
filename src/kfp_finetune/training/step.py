"""The training step: find a training in the store, or have a job do it."""

import dataclasses
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from kfp_finetune.core.credentials import without_secrets
from kfp_finetune.core.logs import log
from kfp_finetune.core.watchdog import stall_limit
from kfp_finetune.data import PreparedData
from kfp_finetune.data.identity import data_hashes
from kfp_finetune.dispatch.in_process import estimate_run
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.launch import runs_locally
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.settings import LaunchSettings, TrackingSettings, TrainingSettings
from kfp_finetune.settings.keys import training_key
from kfp_finetune.settings.training import GenerationSettings
from kfp_finetune.storage import Source, Store, open_store
from kfp_finetune.storage.output import EVENTS, METRICS_FILE, claim, named_output
from kfp_finetune.storage.sources.models import first_fingerprint
from kfp_finetune.storage.sources.source import require_unchanged
from kfp_finetune.tasks.specs import CHECKPOINTS, EXPORT_RECIPE
from kfp_finetune.trainers import open_trainer
from kfp_finetune.training.corrections import had_altered_base, has_wrong_export, key_corrections
from kfp_finetune.training.export import export
from kfp_finetune.training.inputs import InitialWeights
from kfp_finetune.training.keys import (
    EXPORT_SETTINGS,
    RECIPE,
    Key,
    objective_key,
    stop_metric_key,
    weights_identity,
    with_each_export,
    with_init_adapter,
)
from kfp_finetune.training.outside import train_outside
from kfp_finetune.training.provenance import provenances, versions_to_match
from kfp_finetune.training.scores import scores_for
from kfp_finetune.training.tracking import follow
from kfp_finetune.training.trained import TrainedModel


def train(
    model: str | Path,
    data: str | Path,
    settings: TrainingSettings | None = None,
    *,
    answering: GenerationSettings | None = None,
    output: str | Path = "",
    launch: LaunchSettings | None = None,
    tracking: TrackingSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
    start_from: Path | None = None,
) -> TrainedModel:
    """Fine-tune a model and export its best checkpoint into the store.

    An interrupted training of the same model, data and settings is continued. Weights that the
    store already has are not trained again, even if they were exported in another form. If
    ``init_adapter`` names a current version that was trained on the same model, tokens and other
    settings, the result is that version's training. If ``backend`` names an outside trainer, that
    trains in place of our loop, and its weights are exported in the same way.

    Args:
        model: Any model location.
        data: The folder that ``prepare_dataset`` wrote.
        settings: How to train.
        answering: How answers are generated, for ``stop_metric`` and for GRPO.
        output: A run's output folder, to append ``metrics.jsonl`` to while training.
        launch: Where to train, and on how many processes.
        tracking: Where the metrics go, beside ``output``.
        run_id: The label by which ``clean_up`` finds the job.
        store: The store; by default that of this machine or pod.
        start_from: The folder of a trial with these very settings, whose checkpoints to take.
    """
    store = store or open_store()
    launch = launch or LaunchSettings()
    settings = settings or TrainingSettings()
    answering = answering or GenerationSettings()
    trainer = open_trainer(settings, launch, store)
    output_folder = named_output(str(output), store) if output else None
    live_metrics = [output_folder / METRICS_FILE] if isinstance(output_folder, Path) else []
    for path in live_metrics:
        claim(path.parent, store=store)
    prepared = PreparedData(store.folder(str(data), "data"))
    initial = InitialWeights.download(model, settings, store)
    base, adapter = initial.base, initial.adapter_path
    resolved = resolve(initial.pinned(settings), prepared.report, adapter, gpus=launch.gpus)

    def track(folder: Path, read: Callable[[int], bytes]) -> AbstractContextManager[None]:
        return follow(
            read,
            tracking or TrackingSettings(),
            events=live_metrics[0].with_name(EVENTS) if live_metrics else None,
            key=folder.stem,
            parameters={
                "model": base.origin.uri,
                "dataset": prepared.report.dataset.uri,
                **without_secrets(resolved.values_of(TrainingSettings)),
            },
        )

    def run_training(folder: Path) -> None:
        if trainer:
            task = initial.task(prepared, resolved)
            train_outside(trainer, task, folder, launch, store, run_id, partial(track, folder))
        else:
            run_own_loop(folder)
        require_unchanged([base, initial.adapter], store, discard=folder)
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)

    def run_own_loop(folder: Path) -> None:
        locally = runs_locally(launch)
        # A job's pods have the store, and no other volume.
        reachable = [path for path in live_metrics if locally or path.is_relative_to(store.root)]
        task = initial.task(prepared, resolved, answering)
        sizing = estimate_run(
            base.path,
            prepared.report,
            resolved,
            launch,
            locally=locally,
            adapter=adapter,
            new_tokens=answering.max_new_tokens,
        )
        if not locally:
            log.info("%s", sizing)
        if store.is_folder and not (folder / CHECKPOINTS).exists():
            sizing.require_space(folder)
        scores = scores_for(task, launch, store, run_id)
        store.note_use(folder.with_suffix(""), [*needs, scores])
        task = task.model_copy(
            update={"scores": scores, "is_of_trial": bool(start_from), "live_metrics": reachable}
        )
        if start_from:
            names = store.place(start_from).names()
            kept = (name for name in names if name.startswith((CHECKPOINTS, METRICS_FILE)))
            store.link(folder, {name: start_from / name for name in kept})
        with track(folder, partial(store.place(folder).read_from, METRICS_FILE)):
            run_task(task, folder, launch, store, run_id)

    key: Key = {
        "recipe": RECIPE,
        "model": base.origin.identity(),
        "data": data_hashes(prepared, store),
        "settings": training_key(resolved, launch) | (trainer.identity() if trainer else {}),
        **key_corrections(base, prepared, resolved, store),
    }
    key["settings"] |= objective_key(resolved, answering, prepared, store)
    with stall_limit(launch.stall_minutes, "Loading stop_metric"):
        key["settings"] |= stop_metric_key(resolved.stop_metric, answering, prepared, store)
    if initial.adapter:  # It counts by its content, not by its location.
        key = with_init_adapter(key, initial.adapter.origin.fingerprint)
    from_base = with_init_adapter(key, "")
    published, started_from = _published_training(from_base, initial, store)
    if published:
        key = with_init_adapter(key, started_from)
        initial = dataclasses.replace(initial, adapter_origin=published.record.init_adapter)
        as_trained = published.record.settings["init_adapter"]
        resolved = resolved.model_copy(update={"init_adapter": as_trained})
    elif any(
        version.training == store.entry_path("trainings", from_base).name
        for version in versions_to_match(initial.version)
    ):  # A version of release 0.1.0 whose entry is gone. The gate knows its training by name.
        key, initial, adapter = from_base, InitialWeights(base, None, store), None
        resolved = resolved.model_copy(update={"init_adapter": ""})
    needs = [base.path, prepared.folder, adapter]

    def find_or_train(key: Key, published: TrainedModel | None) -> tuple[Key, TrainedModel]:
        corrected_key = key | {"export_recipe": EXPORT_RECIPE}
        if corrected := store.find("exports", corrected_key):
            return corrected_key, TrainedModel(corrected)
        exported = store.find("exports", key)
        trained = TrainedModel(exported) if exported else _same_weights(key, base, store)
        if not trained and published and not store.find("trainings", key):
            trained = published
        if not trained:
            entry_key = _key_to_use(key, store)
            folder = store.entry("trainings", entry_key, run_training, resume=True, needs=needs)
            trained = TrainedModel(folder)
        return key, trained

    found_key, trained = find_or_train(key, published)
    if had_altered_base(trained.record):
        found_key, trained = find_or_train(key | {"nf4_in_bytes": True}, None)
    key = found_key
    # The gate knows a training by the name of its folder, so that must be of the key asked for.
    has_name = trained.folder.name == store.entry_path("trainings", key).name
    made_with = TrainingSettings.model_construct(**trained.record.settings)
    has_exports = all(
        getattr(made_with, name) == getattr(resolved, name) for name in EXPORT_SETTINGS
    )
    is_wrong = has_name and has_exports and has_wrong_export(trained, base, store)
    if is_wrong:  # It needs another name, or the gate would take it for the published one.
        key = key | {"export_recipe": EXPORT_RECIPE}
    if is_wrong or not (has_name and has_exports):
        task = initial.task(prepared, resolved)
        run_export = partial(export, trained, task, launch=launch, store=store, run_id=run_id)
        needs.append(trained.folder)
        trained = TrainedModel(store.entry("exports", key, run_export, resume=True, needs=needs))
    for path in live_metrics:
        shutil.copyfile(trained.folder / METRICS_FILE, path)
    return trained


def _published_training(
    from_base: Key, initial: InitialWeights, store: Store
) -> tuple[TrainedModel | None, str]:
    """Find the version that has learned a run's data already, and the adapter that it continued.

    ``from_base`` is the run's key without its ``init_adapter``.
    """
    identities = _identities(from_base, initial.base)
    for number, provenance in provenances(initial.version, store):
        assert initial.version
        # That part only sets a training apart from an altered one, which the caller looks out for.
        made_with = provenance.training_key | {"nf4_in_bytes": None}
        if weights_identity(with_init_adapter(made_with, "")) in identities:
            history = initial.version.history
            trained = TrainedModel(history.open(number), provenance.training)
            if trained.can_export(from_base["settings"]["export"]):
                log.info(
                    "%s v%d was trained on this data with these settings, so nothing is trained.",
                    history.name,
                    number,
                )
                return trained, provenance.training_key["settings"].get("init_adapter", "")
    return None, ""


def _identities(key: Key, base: Source) -> tuple[str, str]:
    as_first_released = key | {"model": {"fingerprint": first_fingerprint(base)}}
    return weights_identity(key), weights_identity(as_first_released)


def _same_weights(key: Key, base: Source, store: Store) -> TrainedModel | None:
    """Find a finished training under another key that has the weights which this key asks for."""
    if store.has("trainings", key):
        return None
    identities = _identities(key, base)
    for other in store.keys("trainings"):
        if weights_identity(other) in identities and (folder := store.find("trainings", other)):
            trained = TrainedModel(folder)
            if trained.can_export(key["settings"]["export"]):
                return trained
    return None


def _key_to_use(key: Key, store: Store) -> Key:
    """Continue an interrupted training even if it was begun under another ``export``."""
    if store.has("trainings", key):
        return key
    for each in with_each_export(key):
        if store.is_started("trainings", each) and not store.has("trainings", each):
            return each
    return key
