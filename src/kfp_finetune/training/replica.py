"""One rank's copy or shard of a network. Given all the rows, it computes its share of them.

Every rank divides the rows the same way, so none has to tell another what it does, and results
are those of one process.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.nn.parallel import DistributedDataParallel

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import group_rows, share_rows
from kfp_finetune.models.network import Network, local_part
from kfp_finetune.training.loss import inputs, summed_loss
from kfp_finetune.training.ranks import Ranks

_SORTED_TOGETHER = 4096
_IDLE = [TokenRow(np.zeros(2, np.int32), np.array([False, True]))]
"""What a rank without rows computes, at weight 0, to take part in the others' collectives."""


def shard(network: Network, ranks: Ranks, *, offload: bool) -> None:
    """Split a network over the ranks with FSDP2, a layer at a time, before it has any values."""
    ranks.require_group()
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    precision = MixedPrecisionPolicy(
        network.compute_dtype, torch.float32, cast_forward_inputs=False
    )
    keeping = (
        CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if offload else OffloadPolicy()
    )
    for module in (*network.blocks, network):
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=keeping)


class Replica:
    """Runs a network in step with the other ranks."""

    def __init__(
        self, network: Network, budget: int, ranks: Ranks | None = None, *, sharded: bool = False
    ) -> None:
        self.network, self.budget, self.ranks = network, budget, ranks or Ranks()
        self.weights = network.trainable_weights()
        self._sharded = sharded
        self._training: nn.Module = network
        if self.weights and self.ranks.size > 1 and not sharded:
            # Every rank has loaded the same values already.
            self._training = DistributedDataParallel(
                network, init_sync=False, gradient_as_bucket_view=True
            )

    def backward(self, rows: Sequence[TokenRow]) -> float:
        """Give the weights the gradient of the rows' mean loss, and return that loss."""
        shares = self._micro_batches(rows)
        mine = shares[self.ranks.rank]
        # FSDP communicates in every pass, DDP only in the last.
        passes = max(map(len, shares)) if self._sharded else max(1, len(mine))
        scale = 1 / _learned(rows)
        total = torch.zeros((), device=self.network.device)
        self.network.train()
        for index in range(passes):
            batch, weight = (mine[index], scale) if index < len(mine) else (_IDLE, 0.0)
            with self._holding_gradients(index < passes - 1):
                loss = summed_loss(self._training, self.network.device, batch) * weight
                (loss * self.ranks.size).backward()  # The ranks' gradients are averaged.
            total += loss.detach()
            self.ranks.note_progress()
        return self.ranks.sum(total.item())[0]

    def clip_gradients(self, limit: float) -> float:
        """Scale the gradient down to a norm of at most ``limit``, and return the norm it had."""
        gradients = [local_part(w.grad) for w in self.weights.values() if w.grad is not None]
        squared = torch.nn.utils.get_total_norm(gradients).item() ** 2
        # Copies add theirs up too, so that all ranks hold the very same number.
        norm = math.sqrt(self.ranks.sum(squared / (1 if self._sharded else self.ranks.size))[0])
        if limit < norm < math.inf:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        return norm

    def mean_loss(self, rows: Sequence[TokenRow]) -> float:
        """The mean loss over all learned tokens of the rows."""
        total, learned, window = 0.0, 0, _SORTED_TOGETHER * self.ranks.size
        with self.inference():
            for start in range(0, len(rows), window):
                for batch in self._micro_batches(rows[start : start + window])[self.ranks.rank]:
                    total += summed_loss(self, self.network.device, batch).item()
                    learned += _learned(batch)
        total, count = self.ranks.sum(total, learned)
        return total / count

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """A stretch in which each rank may call this replica as often as its own work needs."""
        self.network.eval()
        with torch.no_grad():
            yield
            while self.ranks.check_in():
                if self._sharded:
                    summed_loss(self.network, self.network.device, _IDLE)
        if isinstance(self.network, FSDPModule):
            self.network.reshard()

    def __call__(self, *arguments: object) -> Tensor:
        """The network's forward pass, inside :meth:`inference`."""
        self.ranks.check_in(True)
        result: Tensor = self.network(*arguments)
        return result

    def _micro_batches(self, rows: Sequence[TokenRow]) -> list[list[list[TokenRow]]]:
        """For each rank, its rows in groups that fit the budget."""
        ids = [inputs(row) for row in rows]
        return [
            [
                [rows[share[i]] for i in group]
                for group in group_rows([ids[i] for i in share], self.budget)
            ]
            for share in share_rows(ids, self.ranks.size)
        ]

    def _holding_gradients(self, hold: bool) -> contextlib.AbstractContextManager[None]:
        if hold and isinstance(self._training, DistributedDataParallel):
            return self._training.no_sync()
        return contextlib.nullcontext()


def _learned(rows: Sequence[TokenRow]) -> int:
    return sum(int(row.learned.sum()) for row in rows)
