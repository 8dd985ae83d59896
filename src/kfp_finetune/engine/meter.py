"""How much of its devices' speed a training uses."""

import functools
import time
from dataclasses import dataclass
from typing import Self

import torch

from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.model_info.method import Method
from kfp_finetune.models import matmul
from kfp_finetune.planning.memory import Footprint, Workload

_ENOUGH_SECONDS = 0.01
"""Matrices are doubled in size until their product takes this long."""


@dataclass(frozen=True, kw_only=True)
class Meter:
    """Counts the products of the linear layers, the adapter and the head.

    Attention, and whatever activation checkpointing computes again, are not counted.
    """

    device: torch.device
    peak_flops: float
    """The sum of all ranks' :func:`matrix_peak`."""
    flops_per_token: float
    flops_per_target: float

    @classmethod
    def of(cls, network: Footprint, work: Workload, dtype: torch.dtype, ranks: Ranks) -> Self:
        """Measure the ranks' devices, for a training of a network. All must make this call."""
        # A product takes 2 FLOPs a weight: forward, for the input's gradient, and for the weight's.
        per_weight = 6 if work.method is Method.FULL else 4
        active = 1 - network.idle_parameters / max(1, network.linear_parameters)
        in_blocks = per_weight * network.linear_parameters + 6 * network.adapter_parameters
        return cls(
            device=ranks.device,
            peak_flops=ranks.sum(matrix_peak(ranks.device, dtype))[0],
            flops_per_token=active * in_blocks,
            flops_per_target=per_weight * network.hidden_size * network.vocab_size,
        )

    def seconds_at_peak(self, tokens: float, targets: float) -> float:
        """Return the least time for the tokens that were computed, and their output positions."""
        return (tokens * self.flops_per_token + targets * self.flops_per_target) / self.peak_flops


@functools.cache
def matrix_peak(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """Measure the FLOP/s of a large square matrix product, as the best of ``repeats`` at each size.

    The default takes a fraction of a second. That can read too low on a CPU that has been idle,
    whose threads may share one core for so long.
    """

    def seconds(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        matmul.linear(matrix, matrix)[0, 0].item()
        return time.perf_counter() - started

    best, size = 0.0, 256
    while True:
        # A constant matrix would draw less power than real ones, and so run at a higher clock.
        generator = torch.Generator(device).manual_seed(0)
        matrix = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        fastest = min(seconds(matrix) for _ in range(repeats))
        best = max(best, 2 * size**3 / fastest)
        if fastest > _ENOUGH_SECONDS or size == 8192:
            return best
        size *= 2
