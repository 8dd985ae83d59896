"""What the training loop asks of an objective, and supervised fine-tuning as the simplest one.

Any loss that is a function of the log-probabilities of some answers has the gradient of a
cross-entropy in which each answer has the weight ``-dloss / dlogprob``. An objective therefore only
chooses rows and weights. The trie, the fused head, DDP and FSDP are the same for all.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.engine.replica import Replica
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.records import RewardLog

_COLLAPSE_CHECK_ROWS = 8


@dataclass(frozen=True)
class StepFigures:
    """What an objective reports of one step."""

    loss: float
    tokens: int
    """Those of all its rows, each counted in full."""
    metrics: dict[str, float] = field(default_factory=dict)


class Objective(ABC):
    """Turns a step's rows into a gradient, and measures a model on the held-out rows.

    Every rank makes the same calls, and gets the same figures.
    """

    rewards: RewardLog | None = None
    """What the objective has noted so far. Checkpoints keep it."""

    def __init__(self, data: PreparedData, schedule: Schedule) -> None:
        self.data = data
        self.schedule = schedule

    @abstractmethod
    def backward(self, replica: Replica, step: int) -> StepFigures:
        """Give the weights the gradient of a step's loss."""

    @abstractmethod
    def evaluate(self, replica: Replica, step: int, rows: Sequence[int]) -> dict[str, float]:
        """Return the ``loss``, and any other figures, on some of the held-out rows."""

    def rows_with_gradient(self) -> Sequence[TokenRow]:
        """Return rows whose cross-entropy has a gradient in any model that has not collapsed.

        There are none if the objective's own gradient may be zero at any loss.
        """
        return ()

    def require_signal(self) -> None:  # noqa: B027
        """Raise if the steps so far have shown that there is nothing to learn from."""


class Supervised(Objective):
    """The mean cross-entropy of a step's learned tokens."""

    _next: tuple[int, Sequence[TokenRow]] = (0, ())

    def backward(self, replica: Replica, step: int) -> StepFigures:
        rows = self._next[1] if self._next[0] == step else self.rows_of(step)
        self._next = step + 1, self.rows_of(step + 1)
        loss = replica.backward(rows, self._next[1])
        return StepFigures(loss, sum(len(row.ids) for row in rows))

    def evaluate(self, replica: Replica, step: int, rows: Sequence[int]) -> dict[str, float]:
        held_out = self.data.eval
        some = held_out if len(rows) == len(held_out) else [held_out[index] for index in rows]
        return {"loss": replica.mean_loss(some)}

    def rows_with_gradient(self) -> Sequence[TokenRow]:
        return self.data.eval[:_COLLAPSE_CHECK_ROWS]

    def rows_of(self, step: int) -> Sequence[TokenRow]:
        """Return the rows that a step trains on."""
        return [self.data.train[index] for index in self.schedule.row_indices(step)]
