"""Learning a teacher's probabilities at the learned tokens of the rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.data.stored_scores import RowScores
from kfp_finetune.engine.batch import WeightedRow
from kfp_finetune.engine.objective import Supervised
from kfp_finetune.engine.replica import Replica, count_learned
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings.metrics import TEACHER_KL


def taught(row: TokenRow, summaries: NDArray[np.float32], sft_weight: float = 0) -> WeightedRow:
    """Join a row with its teacher's summaries, as they are stored."""
    teacher = summaries.reshape(int(row.learned.sum()), -1)
    return WeightedRow(row.ids, row.learned, weight=sft_weight, teacher=teacher)


class Distillation(Supervised):
    """The mean divergence from the teacher, plus ``sft_weight`` times the cross-entropy."""

    def __init__(
        self, data: PreparedData, schedule: Schedule, scores: Path, sft_weight: float
    ) -> None:
        super().__init__(data, schedule)
        self._train, self._eval = RowScores(scores, "train"), RowScores(scores, "eval")
        self._sft_weight = sft_weight

    def rows_of(self, step: int) -> Sequence[TokenRow]:
        rows = self.schedule.row_indices(step)
        return [taught(self.data.train[i], self._train[i], self._sft_weight) for i in rows]

    def evaluate(self, replica: Replica, step: int, rows: Sequence[int]) -> dict[str, float]:
        held_out = [taught(self.data.eval[index], self._eval[index]) for index in rows]
        sums = sum(each.sum(0, dtype=float) for each in replica.token_scores(held_out))
        cross_entropy, _, divergence = (np.asarray(sums) / count_learned(held_out)).tolist()
        return {"loss": divergence + self._sft_weight * cross_entropy, TEACHER_KL: divergence}
