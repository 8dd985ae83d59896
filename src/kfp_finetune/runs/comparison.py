"""Evaluating an existing model, alone or against another, into a report like a run's."""

from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.version import __version__
from kfp_finetune.errors import SettingsError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.evaluation.benchmarks import benchmark_errors, run_benchmarks, with_benchmarks
from kfp_finetune.evaluation.entrant import Entrant, prepare_rows
from kfp_finetune.evaluation.judge import Judge, paired, read_answers, with_comparable_losses
from kfp_finetune.evaluation.verdict import describe, floor_checks, weaknesses
from kfp_finetune.metrics.benchmark import check_benchmarks
from kfp_finetune.metrics.metric import load_metrics
from kfp_finetune.records import Answer, Answers, Comparison, Evaluation, Result
from kfp_finetune.report.page import render
from kfp_finetune.settings import LaunchSettings
from kfp_finetune.settings.base import AUTO, unknown_setting
from kfp_finetune.settings.comparison import COMPARISON_SETTINGS, ComparisonSettings
from kfp_finetune.storage import Store, fetch_dataset, open_store
from kfp_finetune.storage.output import (
    PREDICTIONS_FILE,
    REPORT_FILE,
    claim,
    named_output,
    replace_contents,
)
from kfp_finetune.storage.tuned import ModelFiles

_OTHER = "the other model"


def evaluate_model(
    model: str | Path,
    dataset: str | Path,
    output: str | Path = "",
    *,
    against: str | Path = "",
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
    **given: Any,
) -> Path:
    """Score a model on every row of a dataset, and return the store's folder of the report.

    Args:
        model: A model, an adapter, an output folder, or ``published:NAME[@vN]``.
        dataset: Any dataset location.
        output: A folder to copy ``result.json``, ``report.html`` and ``predictions.jsonl`` into.
        against: A second model, to compare with on the same rows.
        launch: Where to run the models, and on how many processes.
        run_id: The label by which ``clean_up`` finds the jobs.
        store: The store; by default that of this machine or pod.
        given: Any of ``COMPARISON_SETTINGS``. The columns and the prompt are by default those that
            each model was trained with.
    """
    for name in sorted(given.keys() - COMPARISON_SETTINGS):
        raise SettingsError(unknown_setting(name, COMPARISON_SETTINGS))
    store, settings = store or open_store(), ComparisonSettings(dataset=str(dataset), **given)
    load_metrics(
        settings.named_metrics.values(), settings.grader, launch or LaunchSettings(), store
    )
    check_benchmarks(settings.benchmarks, settings.required_benchmarks, store)
    folder = named_output(str(output), store) if output else None
    if folder:
        claim(folder, "evaluation", store=store)
    source = fetch_dataset(
        dataset, store, subset=settings.dataset_subset, split=settings.eval_split or None
    )
    entrants = [Entrant.open(model, "model", store)]
    entrants += [Entrant.open(against, "against", store)] if against else []
    rows = prepare_rows(source, entrants[0], entrants[-1] if against else None, given)
    has_references = rows[0].report.unanswered_rows < rows[0].report.eval_rows
    if not (has_references or settings.named_metrics):
        raise SettingsError("The rows are prompts without references. Set grader to score them.")
    evaluations = [
        evaluate(
            each.base.path,
            each.adapter.path if each.adapter else None,
            data.folder,
            settings,
            launch=launch,
            run_id=run_id,
            store=store,
            scores_base=False,
        )
        for each, data in zip(entrants, rows, strict=True)
    ]
    files, needs = [ModelFiles(each.base, each.adapter) for each in entrants], [*evaluations]
    benchmarks = run_benchmarks(
        files[-1],
        files[0],
        settings,
        settings,
        launch=launch,
        run_id=run_id,
        store=store,
        entries=needs,
    )

    pairs = paired(*(read_answers(evaluations[side]).tuned for side in (-1, 0)))
    answers = Answers(
        base=[other for other, _ in pairs],
        tuned=[own for _, own in pairs],
        trained=_known_labels(entrants[0]),
        objective=rows[0].report.objective,
    )
    seen = set[int]().union(*map(Entrant.seen, entrants, rows))
    judge = Judge(answers, settings, store, launch=launch)
    data, evaluation = rows[0].report, Evaluation.read(evaluations[0])
    deciding = {"gate_metric": judge.deciding} if settings.gate_metric == AUTO else {}
    origins = zip(("model", "against"), (each.export.origin for each in entrants), strict=False)
    result = Result(
        **_findings(judge, benchmarks, settings, seen, has_other=bool(against)),
        stop_reason="completed",
        steps=0,
        best_step=0,
        resumed_from_step=None,
        train_rows=0,
        eval_rows=len({each.row for each in answers.tuned}),
        generated_rows=sum(each.answer is not None for each in answers.tuned),
        dropped=data.dropped,
        cut_rows=data.cut_rows,
        inputs={**dict(origins), "dataset": source.origin},
        settings={
            name: value
            for name, value in (
                settings.model_dump() | data.settings | evaluation.settings | deciding
            ).items()
            if name in COMPARISON_SETTINGS
        },
        version=__version__,
    )
    predictions = judge.predictions(with_base=bool(against))
    page = render(result, predictions)

    def build(entry: Path) -> None:
        result.write(entry)
        (entry / REPORT_FILE).write_text(page, encoding="utf-8")
        (entry / PREDICTIONS_FILE).write_bytes(predictions)

    key = {"content": digest([result.model_dump(), page, predictions.decode()])}
    report = store.entry("reports", key, build, needs=needs)
    if folder:
        names = PREDICTIONS_FILE, REPORT_FILE, Result.file_name
        replace_contents(folder, {name: report / name for name in names}, store)
    return report


def missed_floors(result: Result) -> str:
    """Return a sentence for each floor in ``require`` that the model has missed."""
    return " ".join(check.finding for check in result.checks if check.outcome == "failed")


def _findings(
    judge: Judge,
    benchmarks: Comparison,
    settings: ComparisonSettings,
    seen: set[int],
    *,
    has_other: bool,
) -> dict[str, Any]:
    """Return the fields of the result that hold the scores and the verdict."""
    answers: list[Answer] = judge.answers.tuned
    tuned = judge.scores(answers, "the model", [floor.name for floor in settings.floors])
    base, comparisons, sentences = tuned, [], []
    if has_other:
        base = judge.scores(judge.answers.base, _OTHER)
        fair = [pair for pair in judge.pairs(judge.answers.base) if pair[1].prompt_id not in seen]
        changes = judge.changes(fair, _OTHER) if fair else []
        comparisons.append(Comparison(against=_OTHER, changes=changes))
        sentences += [describe(change, comparisons[0]) for change in changes[:1]]
        if benchmarks.changes:
            comparisons.append(benchmarks.model_copy(update={"against": _OTHER}))
        if not with_comparable_losses(judge.pairs(judge.answers.base)):
            sentences.append("Beware: their tokens differ, so their losses do not compare.")
    else:
        sentences.append(f"Its {judge.deciding} is {tuned.figure(judge.deciding):.4g}.")
    base, tuned = with_benchmarks(base, tuned, benchmarks, settings.required_benchmarks)
    checks = floor_checks(settings.floors, tuned, judge.class_f1)
    failed = [check.finding for check in checks if check.outcome == "failed"]
    sentences += [f"It meets {check.name}." for check in checks if check.outcome == "passed"]
    breakdown = judge.task.breakdown(answers)
    sentences += weaknesses(breakdown)
    if seen:
        prompts = len({each.prompt_id for each in answers})
        sentences.append(
            f"Beware: {len(seen):,} of the {prompts:,} prompts were trained on. They flatter the "
            f"scores{', and the comparison leaves them out' * has_other}."
        )
    return {
        "status": "rejected" if failed else "succeeded",
        "verdict": " ".join([*failed, *sentences]),
        "base": base,
        "tuned": tuned,
        "checks": checks,
        "comparisons": comparisons,
        "breakdown": breakdown,
        "metric_errors": judge.errors | benchmark_errors(benchmarks),
    }


def _known_labels(model: Entrant) -> dict[str, int]:
    """A small dataset may lack some of the model's labels, which are not invented for that."""
    result = model.trained_with.result
    if not result or result.breakdown.label_field:
        return {}
    return {each.label: each.rows for each in result.breakdown.classes}
