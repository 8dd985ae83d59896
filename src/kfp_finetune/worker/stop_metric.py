"""Scoring a model in training by its answers, for ``stop_metric``."""

from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import MetricError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.scoring import Scorer
from kfp_finetune.metrics.task import Task
from kfp_finetune.worker.turns import HeldOutTurns


class AnswerMetric:
    """A metric of a model's answers to some held-out turns."""

    def __init__(self, metric: Metric, turns: HeldOutTurns) -> None:
        self._metric = metric
        self._turns = turns
        self._scorer: Scorer | None = None

    def score(self, replica: Replica) -> float:
        """Generate on all ranks, and give each the same figure or the same error.

        Only the leader calls the metric, since a user's function may be paid for, or random.
        """
        ranks, answers = replica.ranks, self._turns.answer(replica)
        outcome: float | MetricError = 0.0
        if ranks.is_leader:
            if not self._scorer:
                with ranks.reporting_progress():
                    task = Task.recognise(answers, self._turns.trained_answers())
                self._scorer = Scorer(self._metric, task, after_call=ranks.note_progress)
            try:
                outcome = self._scorer.value(answers)
            except MetricError as error:
                outcome = MetricError(f"For stop_metric: {error}")
        if isinstance(outcome := ranks.all_gather(outcome)[0], MetricError):
            raise outcome
        return outcome
