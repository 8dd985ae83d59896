"""The training loop."""

import copy
import math
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from kfp_finetune.core.logs import log
from kfp_finetune.engine.checkpoints import Checkpoints, LoopState
from kfp_finetune.engine.objective import Objective
from kfp_finetune.engine.optimizer import Optimizer
from kfp_finetune.engine.progress import Progress
from kfp_finetune.engine.replica import Replica
from kfp_finetune.engine.stopping import EarlyStopper
from kfp_finetune.errors import ModelError, SettingsError, StoppedError, TrainingError
from kfp_finetune.planning.schedule import Schedule

CHECKPOINT_SECONDS = 600
"""Unless ``checkpoint_steps`` is set, a checkpoint that is quick to write is written this often."""
_SLOW_SAVE_SECONDS = 60
"""For a checkpoint that takes longer, the time between two grows in proportion."""
_LOSS_SCALE_STEPS = 200
"""The loss scale of fp16 is doubled this often. An overflow then costs one step's time."""
_MAX_LOSS_SCALE = 2.0**24
_MEMORISED_LOSS = 0.1
"""A zero gradient is normal for memorised rows. Above this loss, it may mean a collapsed model."""


class DivergedError(TrainingError):
    """A loss or a gradient is no longer finite, or the gradient has collapsed to zero."""


class StopMetric(Protocol):
    """A metric of generated answers, which early stopping follows in place of the loss."""

    def score(self, replica: Replica) -> float:
        """Return the same figure on every rank."""


@dataclass(kw_only=True)
class Loop:
    """Trains a replica. It evaluates the base model first, and then as the schedule says."""

    replica: Replica
    optimizer: Optimizer
    objective: Objective
    schedule: Schedule
    stopper: EarlyStopper
    progress: Progress
    checkpoints: Checkpoints
    checkpoint_steps: int | None
    dtype: str
    selection: list[int] | None = None
    """The held-out sequences that choose the checkpoint, or None for all."""
    follows: str = "loss"
    """The name of the figure that chooses the checkpoint."""
    stop_metric: StopMetric | None = None
    """Gives that figure, unless the objective does."""
    step: int = 0
    evaluated_step: int = -1
    base_loss: float = math.nan
    resumed_from_step: int | None = None
    should_prune: Callable[["Loop", float], bool] | None = None
    """Gets each held-out loss after the base model's, and ends the run if it returns true.

    It must return the same on every rank.
    """
    is_pruned: bool = False

    def __post_init__(self) -> None:
        self._started = self._saved_at = time.monotonic()
        self._saved = (0, 0)  # The step and the evaluated step of the last checkpoint.

    @property
    def seconds(self) -> float:
        """The time spent so far, including that before any restart."""
        return time.monotonic() - self._started

    def run(self) -> None:
        """Train from the last checkpoint to the last step, or until patience runs out."""
        self._resume()
        try:
            while True:
                if self.schedule.evaluates_after(self.step) and self.evaluated_step < self.step:
                    self._evaluate()
                    if self._must_save_evaluation():
                        self._save()
                elif self.checkpoint_steps and self.step % self.checkpoint_steps == 0:
                    self._save()
                if self._has_ended:
                    self.objective.require_signal()
                    return
                slowness = max(1, self.checkpoints.seconds_to_write / _SLOW_SAVE_SECONDS)
                overdue = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS * slowness
                if self.replica.ranks.poll(overdue and not self.checkpoint_steps):
                    self._save()
                self._train()
        except StoppedError:
            self._save()
            self.checkpoints.finish()
            log.info("Stopped at step %d; the same run again continues from there.", self.step)
            raise
        finally:
            self.checkpoints.finish()

    @property
    def _has_ended(self) -> bool:
        return self.step == self.schedule.steps or self.stopper.should_stop or self.is_pruned

    def _must_save_evaluation(self) -> bool:
        """A slow checkpoint follows an evaluation only if it may be exported, or is asked for."""
        is_asked_for = self.checkpoint_steps and self.step % self.checkpoint_steps == 0
        if is_asked_for or self._has_ended or self.stopper.best_step == self.step:
            return True
        return not self.replica.ranks.any(self.checkpoints.seconds_to_write > _SLOW_SAVE_SECONDS)

    def _train(self) -> None:
        started = time.perf_counter()
        step = self.step + 1
        # Seeding dropout from the step means that a checkpoint need not store a generator.
        torch.manual_seed(
            zlib.crc32(b"%d %d %d" % (self.schedule.seed, step, self.replica.ranks.rank))
        )
        figures = self.objective.backward(self.replica, step)
        self.step = step  # Not before: a stop request may end an objective's own forward passes.
        loss, computed = figures.loss, self.replica.step_size
        grad_norm = self.replica.clip_gradients(self.optimizer.max_grad_norm)
        self._require_finite("training loss", loss, updates=self.step - 1)
        self._require_finite("gradient norm", grad_norm, updates=self.step - 1)
        if grad_norm == 0 and loss > _MEMORISED_LOSS:
            self._require_gradient(updates=self.step - 1)
        self.optimizer.step(self.schedule.learning_rate(self.step))
        if self.replica.loss_scale and self.step % _LOSS_SCALE_STEPS == 0:
            self.replica.loss_scale = min(_MAX_LOSS_SCALE, 2 * self.replica.loss_scale)
        self.progress.step(
            self.step,
            loss=loss,
            grad_norm=grad_norm,
            metrics=figures.metrics,
            tokens=figures.tokens,
            computed=computed,
            seconds=time.perf_counter() - started,
        )

    def held_out_figures(self) -> dict[str, float]:
        """Measure the present weights on the rows that choose the checkpoint."""
        rows = self.selection or range(len(self.objective.data.eval))
        return self.objective.evaluate(self.replica, self.step, rows)

    def _evaluate(self) -> None:
        started = time.perf_counter()
        figures = self.held_out_figures()
        loss = figures["loss"]
        self._require_finite("held-out loss", loss, updates=self.step)
        if self.step == 0:
            self.base_loss = loss
        elif math.isclose(loss, math.log(self.replica.network.vocab_size), rel_tol=1e-4):
            # This is the loss of uniform guessing, which logits that are all 0 would have.
            self._require_gradient(updates=self.step)
        if self.stop_metric:
            figures[self.follows] = self.stop_metric.score(self.replica)
        score = None if self.follows == "loss" else figures.get(self.follows)
        is_best = self.stopper.record(self.step, loss, score)
        self.evaluated_step = self.step
        seconds = time.perf_counter() - started
        self.progress.evaluation(self.step, figures, is_best=is_best, seconds=seconds)
        self.is_pruned = bool(self.step and self.should_prune and self.should_prune(self, loss))

    def _save(self) -> None:
        if self.step == 0 or self._saved == (self.step, self.evaluated_step):
            return
        state = LoopState(
            step=self.step,
            evaluated_step=self.evaluated_step,
            stopper=copy.copy(self.stopper),
            base_loss=self.base_loss,
            seconds=self.seconds,
            metrics_bytes=self.progress.persist(),
            dtype=self.dtype,
            selection=self.selection,
            loss_scale=self.replica.loss_scale,
            rewards=self.objective.rewards,
        )
        self.checkpoints.save(state, self.optimizer.tensors())
        self._saved = (self.step, self.evaluated_step)
        self._saved_at = time.monotonic()

    def _resume(self) -> None:
        state = self.checkpoints.latest()
        if state and state.dtype != self.dtype:
            raise SettingsError(
                f"This training began in {state.dtype}, and dtype=auto now means {self.dtype}. "
                f"Continue on the same kind of device, or set dtype={self.dtype} to start anew."
            )
        self.progress.start(kept_bytes=state.metrics_bytes if state else 0)
        if state:
            self._restore(state)
        if self.selection:
            log.info(
                "%d of the %d held-out rows choose the checkpoint, and the gate has the others.",
                len(self.selection),
                len(self.objective.data.eval),
            )

    def _restore(self, state: LoopState) -> None:
        self.optimizer.allocate_state(state.step)
        self.checkpoints.load(state.step, self.optimizer.tensors())
        self.step = state.step
        self.evaluated_step = state.evaluated_step
        self._saved = (state.step, state.evaluated_step)
        self.stopper = state.stopper
        self.base_loss = state.base_loss
        self.replica.loss_scale = state.loss_scale
        self.objective.rewards = state.rewards
        self.resumed_from_step = state.step
        self._started -= state.seconds
        log.info("Resuming from the checkpoint of step %d.", state.step)
        if self.selection and not state.selection:
            log.info("This training began on all held-out rows, so it continues on all of them.")
        self.selection = state.selection  # Losses on other rows would not compare with its own.

    def _require_finite(self, what: str, value: float, *, updates: int) -> None:
        if math.isfinite(value):
            return
        if updates == 0:
            raise ModelError(
                f"The initial model's {what} is {value} before any training: its weights hold NaN "
                "or overflow. Check the checkpoint, any init_adapter, and what made them."
                + self._advice_on_fp16()
            )
        raise self._diverged(what, value)

    def _require_gradient(self, *, updates: int) -> None:
        """Raise if the model has collapsed, so that nothing has a gradient any more.

        RMSNorm turns an overflow into zeros, so this can happen while every number stays finite. A
        healthy model may have no gradient on particular rows too, so held-out rows decide. Their
        gradient is discarded, and updates no weight.
        """
        if not (rows := self.objective.rows_with_gradient()):
            return
        loss = self.replica.backward(rows)
        grad_norm = self.replica.clip_gradients(math.inf)
        self.replica.network.zero_grad()
        self._require_finite("gradient norm", grad_norm, updates=updates)
        if grad_norm > 0 or loss <= _MEMORISED_LOSS:
            return
        if updates == 0:
            raise ModelError(
                "The gradient is 0 before any training: no trained weight affects the loss. "
                "Check lora_targets, the checkpoint, any init_adapter, and what made them."
            )
        raise self._diverged("gradient norm", 0)

    def _diverged(self, what: str, value: float) -> DivergedError:
        return DivergedError(
            f"The {what} is {value} at step {self.step}: training has diverged. "
            f"Lower learning_rate (it is {self.schedule.peak_learning_rate:g})."
            + self._advice_on_fp16()
        )

    def _advice_on_fp16(self) -> str:
        advice = " It may also need more range than fp16 has: set dtype=fp32."
        return advice if self.dtype == "fp16" else ""
