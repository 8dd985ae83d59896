"""One trial, on each of its ranks."""

import statistics
from pathlib import Path

from kfp_finetune.engine.loop import Loop
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.errors import InputError, OutOfRoomError, TrainingError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.records import Trial
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import TrialTask
from kfp_finetune.tasks.trials import (
    MIN_COMPLETED_TRIALS,
    MIN_EVALUATIONS,
    Trials,
    data_variant,
    print_metrics,
)
from kfp_finetune.worker.evaluate import Questions
from kfp_finetune.worker.train import make_loop


def run_trial(task: TrialTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Train, and record the figures of the best checkpoint, or why there are none."""
    trials = Trials(folder.parent, task.metrics[0], store)
    trial = ranks.all_gather(store.place(folder).load(Trial))[0]
    assert trial

    def note(**changes: object) -> None:
        nonlocal trial
        assert trial
        trial = (
            trials.update(trial, **changes) if ranks.is_leader else trial.model_copy(update=changes)
        )

    def peers() -> list[Trial]:
        """Those whose loss is over the same tokens."""
        assert trial
        return [
            other
            for other in trials.all()
            if data_variant(other.values) == data_variant(trial.values)
        ]

    def is_behind(loop: Loop, loss: float) -> bool:
        assert trial
        share = loop.step / loop.schedule.steps
        curve = [*(point for point in trial.curve if point[0] < share), (share, loss)]
        best = min(value for _, value in curve)
        # Katib stops a trial from outside, so its record must be whole after each evaluation.
        steps = {"steps": loop.step, "best_step": loop.stopper.best_step}
        note(curve=curve, loss=best, metrics={"loss": best}, **steps)
        if ranks.is_leader:
            print_metrics({"loss": loss})
        may_stop = (
            task.stops_itself and ranks.is_leader and len(curve) >= MIN_EVALUATIONS and share < 1
        )
        return ranks.any(may_stop and behind_the_median(best, share, peers()))

    try:
        loop, compute = make_loop(task.training, folder, ranks, store)
        loop.gives_up = is_behind
        with compute.explaining_memory():
            loop.run()
            if loop.gave_up:
                return note(status="stopped", crashes=0)
            figures = {"loss": loop.stopper.best_loss} | _answer(task, loop, store)
    except (InputError, TrainingError) as error:
        if not isinstance(error, OutOfRoomError):
            note(status="failed", message=str(error), loss=None, metrics={}, crashes=0)
        raise
    if ranks.is_leader:
        print_metrics(figures)
    note(
        status="completed",
        loss=figures["loss"],
        metrics=figures,
        steps=loop.step,
        best_step=loop.stopper.best_step,
        crashes=0,
    )


def behind_the_median(best: float, share: float, others: list[Trial]) -> bool:
    """Whether a loss is above the median of the completed trials' best, as far into their runs."""
    then = [
        min(losses)
        for other in others
        if other.status == "completed"
        and (losses := [y for x, y in other.curve if x <= share + 1e-9])
    ]
    return len(then) >= MIN_COMPLETED_TRIALS and best > statistics.median(then)


def _answer(task: TrialTask, loop: Loop, store: Store) -> dict[str, float]:
    metrics = [Metric(spec, store) for spec in task.metrics if spec != "loss"]
    if not metrics:
        return {}
    if loop.stopper.best_step:
        best = {f"weight/{name}": weight.detach() for name, weight in loop.replica.weights.items()}
        loop.checkpoints.load(loop.stopper.best_step, best)
    training = task.training
    questions = Questions(training.base.path, loop.data, task.answering, training.tokens)
    answers, matches = questions.answer(loop.replica)
    columns = questions.questions, answers, questions.references
    return {
        metric.name: metric.compute(*columns)
        if metric.is_own or not matches
        else statistics.fmean(matches)
        for metric in metrics
    }
