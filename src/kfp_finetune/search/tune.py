"""A search, and the model of its best trial."""

from dataclasses import dataclass
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.core.watchdog import stall_limit
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import selection_sequences
from kfp_finetune.data.identity import data_hashes
from kfp_finetune.data.prepare import settings_of
from kfp_finetune.errors import SettingsError, TrainingError
from kfp_finetune.launch import runs_locally
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.model_info.method import Method
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.records import Search
from kfp_finetune.search.advice import log_advice
from kfp_finetune.search.keys import complete_key, earlier_trials, key_to_use, published_search
from kfp_finetune.search.variants import prepare_variants, scored_data
from kfp_finetune.settings import (
    EvaluationSettings,
    LaunchSettings,
    SearchSettings,
    TrackingSettings,
    TrainingSettings,
)
from kfp_finetune.settings.groups import check_space
from kfp_finetune.settings.keys import answering_key, search_key, training_key
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.settings.objectives import PREFERENCES, USED_BY, WITH_REFERENCE
from kfp_finetune.settings.publishing import ReportedSettings
from kfp_finetune.settings.training import with_values
from kfp_finetune.storage import Store, open_store
from kfp_finetune.tasks.specs import CHECKPOINTS, TrainTask
from kfp_finetune.tasks.trials import SearchPlan, Trials, data_variant
from kfp_finetune.training import TrainedModel, train
from kfp_finetune.training.corrections import key_corrections
from kfp_finetune.training.inputs import InitialWeights
from kfp_finetune.training.keys import Key, objective_key, stop_metric_key
from kfp_finetune.training.scores import scores_for


@dataclass(frozen=True)
class Tuned:
    """The result of ``tune``: the search's folder and record, and the best trial's model."""

    folder: Path
    record: Search
    trained: TrainedModel
    data: Path
    """The prepared data of the best trial."""


def tune(
    model: str | Path,
    data: str | Path,
    search: SearchSettings,
    settings: TrainingSettings | None = None,
    *,
    answering: EvaluationSettings | None = None,
    extra_metrics: list[str] | None = None,
    dataset: str | Path = "",
    eval_dataset: str | Path = "",
    output: str | Path = "",
    launch: LaunchSettings | None = None,
    tracking: TrackingSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Tuned:
    """Search for the best settings, and export their model. An interrupted search is continued.

    The trials of a finished search that differs only in ``max_trials`` are not trained again.

    Args:
        model: Any model location.
        data: The folder that ``prepare_dataset`` wrote.
        search: What to vary, and how.
        settings: The settings that are not varied.
        answering: How held-out rows are answered, for metrics other than the loss.
        extra_metrics: More metrics to record for each trial.
        dataset: What ``data`` was made from, if a setting of the data is varied.
        eval_dataset: The same for its evaluation set.
        output: A run's output folder, for the final training's ``metrics.jsonl``.
        launch: Where each trial runs, and on how many processes.
        tracking: Where the final training's metrics go.
        run_id: The label by which ``clean_up`` finds the jobs.
        store: The store; by default that of this machine or pod.
    """
    store = store or open_store()
    settings = settings or TrainingSettings()
    launch = launch or LaunchSettings()
    answering = answering or EvaluationSettings()
    named = [search.objective, *ReportedSettings(extra_metrics=extra_metrics or []).extra_metrics]
    objective, *extras = (settings.function_of(spec) for spec in named)
    search = search.model_copy(update={"objective": objective})
    prepared = PreparedData(store.folder(str(data), "data"))
    if not search.search:
        raise SettingsError(
            "search is empty. Name what to vary, as in learning_rate=log(1e-5,1e-3)."
        )
    check_space(search, settings.model_dump() | settings_of(prepared.folder).model_dump())
    _check_objective(search, settings, prepared.report.objective)
    initial = InitialWeights.download(model, settings, store)
    base = initial.base
    varied = prepare_variants(search, prepared, base.path, dataset, eval_dataset, store)
    variants = {name: each.data for name, each in varied.items()}
    scored = scored_data(varied, search.objective)
    needs = [base.path, *(each.folder for each in variants.values())]

    def train_best(record: Search, *, start_from: Path | None = None) -> TrainedModel:
        values = record.trials[record.best].values
        steps = {} if search.trains_anew else search.shortened
        # Trials continued one version, even if another has become current since.
        fixed = settings if published else initial.pinned(settings)
        return train(
            model,
            variants[data_variant(values)].folder,
            with_values(fixed.model_dump() | steps, values),
            answering=answering,
            output=output,
            launch=launch,
            tracking=tracking,
            run_id=run_id,
            store=store,
            start_from=start_from,
        )

    def task_on(data: PreparedData) -> TrainTask:
        task = initial.task(data, settings, answering)
        if data.report.objective == "sft":  # Only a trial's own values may make its settings fit.
            return task
        resolved = resolve(settings, data.report, initial.adapter_path, gpus=launch.gpus)
        scores = scores_for(task.model_copy(update={"settings": resolved}), launch, store, run_id)
        return task.model_copy(update={"scores": scores})

    def build(folder: Path) -> None:
        plan = SearchPlan(
            folder=store.trials_path(folder),
            tasks={name: task_on(each) for name, each in variants.items()},
            scored_data=scored,
            search=search,
            extra_metrics=extras,
            answering=answering,
            launch=launch,
            storage=store.settings,
        )
        store.note_use(folder.with_suffix(""), [*needs, *(t.scores for t in plan.tasks.values())])
        trials = Trials(plan.folder, search.objective, store)
        trials.adopt(earlier_trials(key, metrics, store), plan)
        # Trials can be compared only on the same rows.
        if not all(map(selection_sequences, variants.values())):
            plan = plan.on_all_rows()
        elif any(trial.chose_on_all_rows for trial in trials.all()):
            log.info("This search began on all held-out rows, so it continues on all of them.")
            plan = plan.on_all_rows()
        engine = _run_trials(plan, trials, settings.seed, store, run_id)
        ended = trials.review(search.max_failed_trials)
        if not (best := trials.best(ended)):
            last = next((trial.message for trial in reversed(ended) if trial.message), "")
            raise TrainingError(f"No trial ran to its end. {last}".strip())
        log.info("The best of %d trials has %s.", len(ended), best.label)
        record = Search(
            engine=engine, objective=trials.metric.name, best=ended.index(best), trials=ended
        )
        # An earlier search's trial has no checkpoints. Its export is reused, or it is trained anew.
        checkpoints = store.place(plan.folder / best.folder / CHECKPOINTS)
        if not search.trains_anew and checkpoints.names():
            train_best(record, start_from=plan.folder / best.folder)
        record.write(folder)

    metrics = [Metric(spec, store) for spec in (search.objective, *extras)]
    needs_answers = any(metric.spec not in WITHOUT_ANSWERS for metric in metrics)
    key: Key = {
        "model": base.origin.identity(),
        "data": [data_hashes(each, store) for each in variants.values()],
        "settings": training_key(settings, launch),
        "init_adapter": initial.adapter and initial.adapter.origin.fingerprint,
        "search": search_key(search),
        "answering": needs_answers and answering_key(answering, launch),
        **key_corrections(base, prepared, settings, store),
    }
    if scored:  # The first release scored each trial on its own cut rows.
        key["scored_on_uncut_rows"] = True
    key["settings"] |= objective_key(settings, answering, prepared, store)
    with stall_limit(launch.stall_minutes, "Loading the metrics"):
        key["settings"] |= stop_metric_key(settings.stop_metric, answering, prepared, store)
        key = complete_key(key, metrics)
    key = key_to_use(key, store)
    published = published_search(key, initial.version, store)
    folder = published or store.entry("searches", key, build, resume=True, needs=needs)
    store.remove(store.trials_path(folder))
    record = Search.read(folder)
    values, trained = record.trials[record.best].values, train_best(record)
    log_advice(search, values)
    return Tuned(folder, record, trained, variants[data_variant(values)].folder)


def _check_objective(search: SearchSettings, settings: TrainingSettings, objective: str) -> None:
    """Refuse a search whose trials could not share their held-out rows or their reference."""
    varied = search.space
    settings.require_fit(objective)
    for name in varied.keys() & USED_BY.keys():
        if objective not in USED_BY[name]:
            raise SettingsError(
                f"search has {name}, which has no effect under training_objective={objective}."
            )
    fixed = ["max_length"] * (objective != "sft") + ["lora_dropout"] * (objective in PREFERENCES)
    for name in varied.keys() & fixed:
        raise SettingsError(f"search cannot vary {name} under training_objective={objective}.")
    methods = (settings.method, *(search.space["method"].choices if "method" in varied else ()))
    if objective in WITH_REFERENCE and len({Method(each).is_quantized for each in methods}) > 1:
        raise SettingsError(
            f"The trials of {objective} share one reference model, so method and all its values in "
            "search must be 4-bit methods, or none of them."
        )


def _run_trials(plan: SearchPlan, trials: Trials, seed: int, store: Store, run_id: str) -> str:
    """Run the trials that are left, and give the name of the engine that was used."""
    engine, locally = plan.search.search_engine, runs_locally(plan.launch)
    if engine == "katib" and locally:
        raise SettingsError("search_engine is katib, which needs a cluster's jobs. Use auto.")
    ended = [trial for trial in trials.all() if trial.status != "running"]
    if engine != "optuna" and not locally and len(ended) < plan.search.max_trials:
        # Each engine is slow to import.
        from kfp_finetune.launch.kinds import Unusable
        from kfp_finetune.search.katib import Experiment

        try:
            experiment = Experiment(plan, trials, seed, store, run_id)
        except Unusable as reason:
            if engine == "katib":
                raise
            log.info("Searching with Optuna. %s", reason)
        else:
            experiment.run()
            return "katib"
    from kfp_finetune.search.local import search_with_optuna

    search_with_optuna(plan, trials, seed, store, run_id)
    return "optuna"
