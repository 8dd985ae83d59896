"""Measuring a tuned model against whatever it is about to replace, and against its floors.

The rules that turn these measurements into a status are in ``verdict.py``.
"""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.data import PreparedData
from kfp_finetune.evaluation.benchmarks import benchmark_errors, run_benchmarks, with_benchmarks
from kfp_finetune.evaluation.contest import Contest, Standing
from kfp_finetune.evaluation.guard import prepare_guard
from kfp_finetune.evaluation.incumbent import open_delivered, open_published, rows_of_parent
from kfp_finetune.evaluation.judge import Judge, read_answers, with_own_grader
from kfp_finetune.evaluation.stakes import find_stakes
from kfp_finetune.evaluation.verdict import gate_checks
from kfp_finetune.records import Check, Evaluation, Gate
from kfp_finetune.settings import EvaluationSettings, GateSettings, LaunchSettings
from kfp_finetune.settings.base import AUTO
from kfp_finetune.settings.objectives import TeacherSettings
from kfp_finetune.settings.training import ComputeSettings, GenerationSettings
from kfp_finetune.storage import Store, download_model, open_store
from kfp_finetune.storage.output import PREDICTIONS_FILE, named_output
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import TrainedModel

_SAFE_FOR_ANY_MODEL = {"backend": "transformers", "parallelism": "fsdp", "cpu_offload": True}


def gate(
    model: str | Path,
    data: str | Path,
    training: str | Path,
    evaluation: str | Path,
    name: str,
    settings: GateSettings | None = None,
    *,
    output: str = "",
    is_release: bool = True,
    compute: ComputeSettings | None = None,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
) -> Path:
    """Take the measurements that a verdict needs beyond those of ``evaluate``.

    Args:
        model: The base model.
        data: The folder that ``prepare_dataset`` wrote.
        training: The folder that ``train`` wrote.
        evaluation: The folder that ``evaluate`` wrote for it.
        name: The name whose current version is compared with.
        settings: What to measure.
        output: The output folder, whose model is compared with too.
        is_release: If false, the run is an experiment for its output folder. It leaves the name's
            current version alone, unless there is none or the folder holds a version.
        compute: How to run the models. By default this follows ``evaluation`` where that is safe.
        launch: Where to run the models.
        run_id: The label by which ``clean_up`` finds the jobs.
        store: The store; by default that of this machine or pod.

    Returns:
        A folder that :meth:`Gate.read` opens, for ``write_report``.
    """
    store, settings = store or open_store(), settings or GateSettings()
    trained = TrainedModel(store.folder(str(training), "training"))
    evaluation_folder = store.folder(str(evaluation), "evaluation")
    prepared = PreparedData(store.folder(str(data), "data"))
    history, base = VersionHistory(name, store), download_model(model, store)
    folder = named_output(output, store) if output else None
    stakes = find_stakes(history, trained, prepared.folder, folder, is_release=is_release)
    settings = with_own_grader(settings, trained.record)
    judge = Judge(
        read_answers(evaluation_folder),
        settings,
        store,
        skips_selection=not trained.record.chose_on_all_rows,
        launch=launch,
    )
    if settings.gate_metric == AUTO:
        settings = settings.model_copy(update={"gate_metric": judge.deciding})
    contest = Contest(
        base=base.path,
        data=prepared,
        trained=trained,
        parent=rows_of_parent(trained.record, store),
        judge=judge,
        settings=_evaluation_settings(Evaluation.read(evaluation_folder), compute),
        launch=launch,
        run_id=run_id,
        store=store,
    )

    standings: list[Standing] = []
    if trained.tuned and settings.compare_published:
        if version := stakes.version_to_beat:
            opening = partial(open_published, history, version, base)
            standings.append(contest.against(f"the published v{version.number}", opening))
        if folder and (delivered := stakes.output_to_beat):
            opening = partial(open_delivered, folder, delivered, base, store)
            standings.append(contest.against("the model in the output folder", opening))
    previous = standings[0] if standings else Standing([])
    comparisons = [each for standing in standings for each in standing.comparisons]
    guard = None
    if trained.tuned and settings.guard_dataset:
        rows = prepare_guard(settings.guard_dataset, str(model), str(data), store)
        comparisons.append(contest.against_base(rows))
        (change,) = comparisons[-1].changes
        guard = {"base": change.before, "tuned": change.after}

    assessment = judge.assess(required=[floor.name for floor in settings.floors])
    if trained.tuned and settings.benchmarks:
        benchmarks = run_benchmarks(
            base.path,
            trained.tuned,
            settings,
            contest.settings,
            launch=launch,
            run_id=run_id,
            store=store,
            entries=contest.evaluations,
        )
        comparisons.append(benchmarks)
        before, after = with_benchmarks(
            assessment.base, assessment.tuned, benchmarks, settings.required_benchmarks
        )
        errors = assessment.metric_errors | benchmark_errors(benchmarks)
        assessment = assessment.model_copy(
            update={"base": before, "tuned": after, "metric_errors": errors}
        )
    checks = []
    if stakes.is_new_export and stakes.current:
        finding = f"It has the weights of the published v{stakes.current.number}, in other files."
        checks.append(Check(name="The same weights", outcome="passed", finding=finding))
    if trained.tuned:
        checks += gate_checks(assessment, comparisons, judge.class_f1, settings)
    inputs = {"model": model, "data": data, "training": training, "evaluation": evaluation}
    record = Gate(
        name=history.name,
        training=trained.folder.name,
        current=stakes.current.number if stakes.current else None,
        same_as=stakes.same_as,
        base=assessment.base,
        tuned=assessment.tuned,
        previous=previous.scores,
        guard=guard,
        objections=[check.finding for check in checks if check.outcome != "passed"],
        inputs={key: str(value) for key, value in inputs.items()} | {"output": output},
        settings=settings.values_of(GateSettings),
        comparisons=comparisons,
        checks=checks,
        data_changes=stakes.data_changes(prepared.report),
        asks_release=is_release,
        is_release=stakes.is_release,
        output_holds=stakes.output_holds,
        output_model=stakes.delivered.identity.files if stakes.delivered else "",
    )
    predictions = judge.predictions(previous.answers)

    def build(entry: Path) -> None:
        record.write(entry)
        assessment.write(entry)
        (entry / PREDICTIONS_FILE).write_bytes(predictions)

    content = [
        record.model_dump(),
        assessment.model_dump(),
        hashlib.sha256(predictions).hexdigest(),
    ]
    needs = [trained.folder, evaluation_folder, *contest.evaluations]
    return store.entry("gates", {"content": digest(content)}, build, needs=needs)


def _evaluation_settings(
    evaluation: Evaluation, compute: ComputeSettings | None
) -> EvaluationSettings:
    """Return the settings for the gate's own evaluations, whose model may be another architecture.

    The precision and the questions are those of the run's evaluation, so that scores compare.
    """
    recorded = evaluation.settings
    values: dict[str, Any]
    if compute:
        values = compute.values_of(ComputeSettings)
    else:
        # An evaluation records what "auto" became for its own model, which may not suit another.
        values = {n: recorded[n] for n in ("compile", "device_memory") if n in recorded}
        values |= {n: safe for n, safe in _SAFE_FOR_ANY_MODEL.items() if recorded.get(n) == safe}
    if values.get("backend") == "torchtune":
        values["backend"] = "auto"  # This is torchtune too, for every model that it can build.
    same = (
        "dtype",
        "trust_remote_code",
        *GenerationSettings.model_fields,
        *TeacherSettings.model_fields,
    )
    values |= {name: recorded[name] for name in same if name in recorded}
    if evaluation.has_automatic_length:  # Other rows may have longer references.
        values["max_new_tokens"] = None
    return EvaluationSettings(**values)
