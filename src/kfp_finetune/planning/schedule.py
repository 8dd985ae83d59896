"""The rows and the learning rate of each optimiser step, which depend only on its number."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kfp_finetune.data.trie import Indices

WARMUP_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Steps count from 1. An epoch has every row once, so its last step may have fewer rows."""

    rows: int
    batch_size: int
    steps: int
    eval_steps: int
    peak_learning_rate: float
    seed: int
    warmup_steps: int | None = None
    decay: str = "cosine"

    def row_indices(self, step: int) -> list[int]:
        """Return the indices of a step's training rows."""
        epoch, batch = divmod(step - 1, steps_per_epoch(self.rows, self.batch_size))
        order = _shuffled(self.rows, self.seed, epoch)
        return list(map(int, order[batch * self.batch_size : (batch + 1) * self.batch_size]))

    def epoch(self, step: int) -> float:
        """Return how many epochs are complete after a step, as a fraction."""
        return step / steps_per_epoch(self.rows, self.batch_size)

    def learning_rate(self, step: int) -> float:
        """Warm up linearly to the peak, then decay so as to reach 0 one step after the last."""
        warmup = self.warmup_steps
        warmup = math.ceil(self.steps * WARMUP_SHARE) if warmup is None else warmup
        if step <= warmup:
            return self.peak_learning_rate * step / warmup
        progress = (step - warmup) / (self.steps - warmup + 1)
        shares = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
        return self.peak_learning_rate * shares.get(self.decay, 1)

    def evaluates_after(self, step: int) -> bool:
        """Return whether an evaluation follows a step. One always follows the last."""
        return step % self.eval_steps == 0 or step == self.steps


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """Return the number of optimiser steps in one epoch."""
    return math.ceil(rows / batch_size)


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng([seed, epoch]).permutation(rows)
