"""Learning from preferences: DPO, IPO, ORPO and SimPO on pairs, and KTO on labelled answers.

A step first finds the log-probabilities of all its rows, from which autograd derives each row's
weight, and only then backpropagates the weighted rows through the network. So a loss may span the
whole step, as KTO's does, and still not depend on how the step is divided into passes or ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.data.stored_scores import RowScores
from kfp_finetune.engine.objective import Objective, StepFigures
from kfp_finetune.engine.replica import Replica, count_learned
from kfp_finetune.metrics.preference import accuracies
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings.metrics import ANSWER_LOSS, PREFERENCE_ACCURACY

Example = tuple[TokenRow, ...]
"""The rows that are scored together: see :func:`example`."""

_SIMPO_MARGIN = 0.5
_MAX_IMBALANCE = 2
"""KTO weights the rarer label up, until the other outweighs it by no more than this factor."""
_NEARLY_CERTAIN = -1e-7
"""The odds of a mean log-probability of 0 would be infinite."""


def example(data: PreparedData, rows: Sequence[TokenRow], index: int) -> Example:
    """Return a pair's chosen and rejected row, or a labelled row and a mismatched one.

    The mismatched row, from which KTO estimates how far the model has drifted, has the same prompt
    and the answer of the row that lies half the dataset further on. Under ORPO a third row has the
    chosen one's tokens, all of them learned, since its supervised term covers the prompt too.
    """
    row = rows[index]
    if data.report.objective == "orpo" and row.rejected:
        return row, row.rejected, TokenRow(row.ids, np.arange(len(row.ids)) > 0)
    if row.rejected:
        return row, row.rejected
    other = rows[(index + len(rows) // 2) % len(rows)]
    ids = np.concatenate([row.prompt, other.ids[other.learned]])[: data.report.longest_row]
    return row, TokenRow(ids, np.arange(len(ids)) >= len(row.prompt))


def log_probs(replica: Replica, examples: Sequence[Example]) -> NDArray[np.float64]:
    """Return ``[examples, rows of each]``: the summed log-probability of the learned tokens."""
    return replica.log_probs([row for each in examples for row in each]).reshape(len(examples), -1)


@dataclass(frozen=True, kw_only=True)
class PreferenceLoss:
    """One of the losses, as TRL defines it for a step of one micro-batch."""

    name: str
    beta: float
    sft_weight: float = 0.0
    good_share: float = 0.5
    """The share of thumbs-up in all the training rows."""

    def __call__(
        self, logps: Tensor, reference: Tensor, examples: Sequence[Example]
    ) -> tuple[Tensor, dict[str, float]]:
        """Return the loss and the accuracy of some examples.

        ``logps`` is as :func:`log_probs` gives it. ``reference [examples, 2]`` is the same under
        the reference model, or zero for an objective that has none.
        """
        tokens = torch.tensor([[int(row.learned.sum()) for row in each] for each in examples])
        is_good = torch.tensor([each[0].is_good is not False for each in examples])
        ratios = logps[:, :2] - reference
        if self.name == "kto":
            loss = self._kto(ratios, is_good)
            right = accuracies(ratios[:, 0].detach().numpy(), is_good.numpy())
        else:
            loss = self._paired(ratios, ratios / tokens[:, :2]).mean()
            ranked = ratios if self.name in ("dpo", "ipo") else ratios / tokens[:, :2]
            right = accuracies((ranked[:, 0] - ranked[:, 1]).detach().numpy())
        if self.name == "orpo":
            loss = loss - logps[:, 2].sum() / tokens[:, 2].sum()
        if self.sft_weight and is_good.any():
            loss = loss - self.sft_weight * logps[is_good, 0].sum() / tokens[is_good, 0].sum()
        return loss, {PREFERENCE_ACCURACY: float(right.mean())} if len(right) else {}

    def _paired(self, sums: Tensor, means: Tensor) -> Tensor:
        if self.name == "dpo":
            return -F.logsigmoid(self.beta * (sums[:, 0] - sums[:, 1]))
        if self.name == "ipo":
            return (means[:, 0] - means[:, 1] - 0.5 / self.beta) ** 2
        if self.name == "simpo":
            return -F.logsigmoid(self.beta * (means[:, 0] - means[:, 1]) - _SIMPO_MARGIN)
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=_NEARLY_CERTAIN)))
        return -self.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])

    def _kto(self, ratios: Tensor, is_good: Tensor) -> Tensor:
        drift = ratios[:, 1].mean().detach().clamp(min=0)
        gains = torch.where(is_good, ratios[:, 0] - drift, drift - ratios[:, 0])
        odds = self.good_share / (1 - self.good_share)
        for_good, for_bad = (max(1.0, each / _MAX_IMBALANCE) for each in (1 / odds, odds))
        return (torch.where(is_good, for_good, for_bad) * torch.sigmoid(-self.beta * gains)).mean()

    def backward(
        self, replica: Replica, examples: Sequence[Example], reference: Tensor
    ) -> StepFigures:
        """Give the weights the gradient of the loss of some examples."""
        tokens = sum(len(row.ids) for each in examples for row in each[:2])
        figures = []

        @torch.enable_grad()
        def weigh(of_rows: NDArray[np.float64]) -> NDArray[np.float64]:
            logps = torch.tensor(of_rows, requires_grad=True)
            loss, metrics = self(logps.reshape(len(examples), -1), reference, examples)
            figures.append(StepFigures(loss.item(), tokens, metrics))
            return -torch.autograd.grad(loss, logps)[0].numpy()

        replica.backward([row for each in examples for row in each], divisor=1, weigh=weigh)
        return figures[-1]


class Preference(Objective):
    """Trains on one of the preference losses. ``scores`` holds those of the reference model."""

    def __init__(
        self, data: PreparedData, schedule: Schedule, loss: PreferenceLoss, scores: Path | None
    ) -> None:
        super().__init__(data, schedule)
        self._loss = loss
        self._scores = {side: RowScores(scores, side) for side in ("train", "eval") if scores}

    def backward(self, replica: Replica, step: int) -> StepFigures:
        rows = self.schedule.row_indices(step)
        examples = [example(self.data, self.data.train, index) for index in rows]
        return self._loss.backward(replica, examples, self._reference("train", rows))

    def evaluate(self, replica: Replica, step: int, rows: Sequence[int]) -> dict[str, float]:
        examples = [example(self.data, self.data.eval, index) for index in rows]
        logps = torch.from_numpy(log_probs(replica, examples))
        loss, metrics = self._loss(logps, self._reference("eval", rows), examples)
        good = [index for index, each in enumerate(examples) if each[0].is_good is not False]
        if tokens := count_learned([examples[index][0] for index in good]):
            metrics[ANSWER_LOSS] = -logps[good, 0].sum().item() / tokens
        return {"loss": loss.item(), **metrics}

    def _reference(self, side: str, rows: Sequence[int]) -> Tensor:
        if not self._scores:
            return torch.zeros(len(rows), 2)
        return torch.from_numpy(np.stack([self._scores[side][index] for index in rows]))
