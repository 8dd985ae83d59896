"""Measuring the loss and the answers of two models, one in memory at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.core.machine import return_freed_memory
from kfp_finetune.data import PreparedData
from kfp_finetune.data.stored_scores import RowScores
from kfp_finetune.engine.loaded_model import load_model
from kfp_finetune.engine.oom import advise_on_oom
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.errors import TrainingError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.preference import against_reference
from kfp_finetune.metrics.scoring import Scorer, scores_of
from kfp_finetune.metrics.task import Task
from kfp_finetune.records import Answer, Answers, Evaluation, Sample, Scores
from kfp_finetune.settings import EvaluationSettings
from kfp_finetune.settings.objectives import WITH_REFERENCE
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import CHECKPOINTS, EvaluateTask
from kfp_finetune.worker.turns import HeldOutTurns


@dataclass(frozen=True)
class _Outcome:
    answers: list[Answer]
    resolved_settings: dict[str, object]
    mix_losses: list[float | None]


def evaluate_models(task: EvaluateTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Score the base model, and the tuned model or the base with its adapter, into a folder."""
    settings = task.settings
    data = PreparedData(task.data)
    oom_place = store.place(folder / CHECKPOINTS)
    teacher = RowScores(task.teacher_scores, "eval") if task.teacher_scores else None
    with ranks.reporting_progress():
        turns = HeldOutTurns(task.base, data, settings, task.tokens)

    def score(name: str, model: Path, adapter: Path | None = None) -> _Outcome:
        log.info("Scoring %s: %d rows, %d answers.", name, len(data.eval), len(turns.prompts))
        return_freed_memory()  # An earlier model has reference cycles, so it needs a collection.
        with advise_on_oom():
            loaded = load_model(
                model,
                settings,
                ranks,
                adapter=adapter,
                longest_row=data.report.longest_row,
                answered_rows=len(turns.prompts),
                oom_place=oom_place,
            )
            scores = turns.scores(loaded.replica, teacher)
            if not math.isfinite(loss := sum(sum(each.values()) for each in scores)):
                raise TrainingError(
                    f"The held-out loss of {adapter or model} is {loss}: its weights hold NaN "
                    "or overflow. Check the checkpoint, and any step that altered it."
                )
            mix = [loaded.replica.mean_loss(rows) if rows else None for rows in data.mixed_eval]
            answers = zip(turns.answer(loaded.replica), scores, strict=True)
        scored = [answer.model_copy(update=own) for answer, own in answers]
        return _Outcome(scored, loaded.resolved_settings(), mix)

    has_two = task.scores_base and bool(task.tuned or task.adapter)
    first = score(task.names[0], task.base) if has_two else None
    after = score(task.names[1], task.tuned or task.base, task.adapter)
    before = first or after
    if not ranks.is_leader:
        return
    with ranks.reporting_progress():
        old, new, objective = before.answers, after.answers, data.report.objective
        if objective in WITH_REFERENCE and task.scores_base:
            old, new = against_reference(old, old), against_reference(new, old)
        answers = Answers(base=old, tuned=new, trained=turns.trained_answers(), objective=objective)
        base, tuned = _scores(answers, store)
    oom_place.remove()
    answers.write(folder)
    Evaluation(
        subjects=task.subjects,
        rows=len(data.eval),
        base=base,
        tuned=tuned,
        samples=[
            _sample(prompt, before.answers[index], after.answers[index])
            for index, prompt in turns.prompts.items()
        ],
        settings=settings.values_of(EvaluationSettings)
        | after.resolved_settings
        | {"max_new_tokens": turns.max_new_tokens},
        mix=[
            None if old is None or new is None else {"base": old, "tuned": new}
            for old, new in zip(before.mix_losses, after.mix_losses, strict=True)
        ],
        has_automatic_length=not settings.max_new_tokens,
    ).write(folder)


def _scores(answers: Answers, store: Store) -> tuple[Scores, Scores]:
    """Compute the built-in metrics that fit the references."""
    task = Task.recognise(answers.tuned, answers.trained)
    scorers = {name: Scorer(Metric(name, store), task) for name in task.metrics}
    return scores_of(answers.base, scorers)[0], scores_of(answers.tuned, scorers)[0]


def _sample(prompt: str, base: Answer, tuned: Answer) -> Sample:
    return Sample(
        question=tuned.prompt,
        prompt=prompt,
        reference=tuned.reference,
        base=base.answer or "",
        tuned=tuned.answer or "",
        base_matches=base.is_match,
        tuned_matches=tuned.is_match,
    )
