"""Running one trial of a search, on each of its ranks."""

import statistics
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import selection_sequences
from kfp_finetune.engine.loop import Loop
from kfp_finetune.engine.oom import advise_on_oom
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.errors import (
    CheckpointError,
    InputError,
    MetricError,
    OutOfRoomError,
    SourceError,
    TrainingError,
)
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.scoring import Scorer
from kfp_finetune.metrics.task import Task
from kfp_finetune.records import Trial
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import TrialTask
from kfp_finetune.tasks.trials import (
    MIN_COMPLETED_TRIALS,
    MIN_EVALUATIONS,
    Trials,
    data_variant,
    print_metrics,
)
from kfp_finetune.worker.train import make_loop
from kfp_finetune.worker.turns import HeldOutTurns


def run_trial(task: TrialTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Train, and record the figures of the best checkpoint, or why there are none."""
    trials = Trials(folder.parent, task.metrics[0], store)
    trial = ranks.all_gather(store.place(folder).load(Trial))[0]
    assert trial

    def update(**changes: object) -> None:
        nonlocal trial
        assert trial
        trial = (
            trials.update(trial, **changes) if ranks.is_leader else trial.model_copy(update=changes)
        )

    def peers() -> list[Trial]:
        """Return the trials whose loss is over the same tokens, and so can be compared."""
        assert trial
        return [
            other
            for other in trials.all()
            if data_variant(other.values) == data_variant(trial.values)
        ]

    def record_and_judge(loop: Loop, loss: float) -> bool:
        """Record an evaluation, and return whether the median stopping rule prunes the trial."""
        assert trial
        progress = loop.step / loop.schedule.steps
        curve = [*(point for point in trial.curve if point[0] < progress), (progress, loss)]
        best = min(value for _, value in curve)
        # Katib stops a trial from outside, so its record must be complete after each evaluation.
        steps = {"steps": loop.step, "best_step": loop.stopper.best_step}
        steps["chose_on_all_rows"] = not loop.selection
        update(curve=curve, loss=best, metrics={"loss": best}, crashes=0, **steps)
        if ranks.is_leader and not task.scored_data:  # Katib takes the lowest for the result.
            print_metrics({"loss": loss})
        may_stop = (
            task.stops_itself and ranks.is_leader and len(curve) >= MIN_EVALUATIONS and progress < 1
        )
        return ranks.any(may_stop and behind_the_median(best, progress, peers()))

    try:
        loop, _ = make_loop(task.training, folder, ranks, store)
        loop.should_prune = record_and_judge
        with advise_on_oom():
            loop.run()
            if loop.is_pruned:
                return update(status="stopped", crashes=0)
            figures = {"loss": _final_loss(task, loop)} | _other_metrics(task, loop, store)
    except (OutOfRoomError, CheckpointError, SourceError):
        raise  # The trial can go on with less memory, or when the store is in order again.
    except (InputError, TrainingError) as error:
        # Any rank records this, since it may be the only one to run out of memory.
        trials.update(trial, status="failed", message=str(error), loss=None, metrics={}, crashes=0)
        raise
    if ranks.is_leader:
        print_metrics(figures)
    update(
        status="completed",
        loss=figures["loss"],
        metrics=figures,
        steps=loop.step,
        best_step=loop.stopper.best_step,
        crashes=0,
    )


def _final_loss(task: TrialTask, loop: Loop) -> float:
    """Return the best checkpoint's loss, and leave the loop with the rows that it was scored on."""
    if not task.scored_data:
        return loop.stopper.best_loss
    _load_best(loop)
    loop.objective.data = data = PreparedData(task.scored_data)
    loop.selection = loop.selection and selection_sequences(data)
    return loop.held_out_figures()["loss"]


def _load_best(loop: Loop) -> None:
    """Go back to the best checkpoint, if any was better than the start."""
    if loop.stopper.best_step:
        best = {f"weight/{name}": weight.detach() for name, weight in loop.replica.weights.items()}
        loop.checkpoints.load(loop.stopper.best_step, best)


def behind_the_median(best: float, progress: float, others: list[Trial]) -> bool:
    """Return whether a loss exceeds the median of the completed trials' best at the same stage."""
    their_best = [
        min(losses)
        for other in others
        if other.status == "completed"
        and (losses := [y for x, y in other.curve if x <= progress + 1e-9])
    ]
    return len(their_best) >= MIN_COMPLETED_TRIALS and best > statistics.median(their_best)


def _other_metrics(task: TrialTask, loop: Loop, store: Store) -> dict[str, float]:
    """Compute the metrics other than the loss, with the best checkpoint's weights."""
    if not (wanted := [spec for spec in task.metrics if spec != "loss"]):
        return {}
    _load_best(loop)
    own = loop.held_out_figures() if set(wanted).intersection(WITHOUT_ANSWERS) else {}
    figures = {spec: own[spec] for spec in wanted if spec in own and spec in WITHOUT_ANSWERS}
    if not (metrics := [Metric(spec, store) for spec in wanted if spec not in figures]):
        return figures
    training = task.training
    turns = HeldOutTurns(
        training.base.path,
        loop.objective.data,
        task.answering,
        training.tokens,
        only_selection=bool(loop.selection),
    )
    answers = turns.answer(loop.replica)
    recognised = Task.recognise(answers, turns.trained_answers())
    for metric in metrics:
        try:
            scorer = Scorer(metric, recognised, after_call=loop.replica.ranks.note_progress)
            figures[metric.name] = scorer.value(answers)
        except MetricError as error:
            if metric.spec == task.metrics[0]:
                raise
            log.warning("%s", error)
    return figures
