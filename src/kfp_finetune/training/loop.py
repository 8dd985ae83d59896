"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kfp_finetune.data import PreparedData
from kfp_finetune.errors import ModelError, TrainingError
from kfp_finetune.models.network import Network
from kfp_finetune.training.loss import backward_rows, mean_loss
from kfp_finetune.training.progress import Progress
from kfp_finetune.training.schedule import Schedule
from kfp_finetune.training.stopping import EarlyStopper

MAX_GRAD_NORM = 1.0


class DivergedError(TrainingError):
    """A loss or a gradient is no longer a number."""


@dataclass(kw_only=True)
class Loop:
    """Trains with AdamW, evaluating the base model first and then as the schedule says."""

    network: Network
    data: PreparedData
    schedule: Schedule
    stopper: EarlyStopper
    progress: Progress
    budget: int
    keep_best: Callable[[], None]
    """Called while the network holds the best weights so far."""
    step: int = 0
    base_loss: float = math.nan

    def run(self) -> None:
        """Train until the last step, or until patience runs out."""
        weights = list(self.network.trainable_weights().values())
        optimizer = torch.optim.AdamW(weights, weight_decay=0.0, fused=True)
        self.base_loss = self._evaluate()
        while self.step < self.schedule.steps and not self.stopper.should_stop:
            self.step += 1
            self._train(optimizer)
            if self.schedule.evaluates_after(self.step):
                self._evaluate()

    def _train(self, optimizer: torch.optim.Optimizer) -> None:
        started = time.perf_counter()
        (group,) = optimizer.param_groups
        group["lr"] = self.schedule.learning_rate(self.step)
        rows = [self.data.train[index] for index in self.schedule.row_indices(self.step)]
        loss = backward_rows(self.network, rows, self.budget)
        grad_norm = torch.nn.utils.clip_grad_norm_(group["params"], MAX_GRAD_NORM).item()
        self._require_finite("training loss", loss)
        self._require_finite("gradient norm", grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        self.progress.step(
            self.step,
            loss=loss,
            grad_norm=grad_norm,
            tokens=sum(len(row.ids) for row in rows),
            seconds=time.perf_counter() - started,
        )

    def _evaluate(self) -> float:
        started = time.perf_counter()
        loss = mean_loss(self.network.eval(), self.data.eval, self.budget)
        self.network.train()
        self._require_finite("held-out loss", loss)
        is_best = self.stopper.record(self.step, loss)
        if is_best and self.step:
            self.keep_best()
        seconds = time.perf_counter() - started
        self.progress.evaluation(self.step, loss=loss, is_best=is_best, seconds=seconds)
        return loss

    def _require_finite(self, what: str, value: float) -> None:
        if math.isfinite(value):
            return
        if self.step == 0:
            raise ModelError(
                f"The base model's {what} is {value} before any training: its weights hold NaN "
                "or overflow. Check the checkpoint, and any step that altered it."
            )
        raise DivergedError(
            f"The {what} is {value} at step {self.step}: training has diverged. "
            f"Lower learning_rate (it is {self.schedule.peak_learning_rate:g})."
        )
