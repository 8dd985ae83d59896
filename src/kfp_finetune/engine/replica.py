"""One rank's copy or shard of a network. Given all the rows, it computes its share of them.

Every rank divides the rows the same way, so none has to tell another what it does, and results
are those of one process.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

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
from kfp_finetune.data.trie import share_rows
from kfp_finetune.engine.attention.onednn import ExplicitTrieAttention
from kfp_finetune.engine.attention.sdpa import Ancestry
from kfp_finetune.engine.batch import Batch, Held
from kfp_finetune.engine.passes import Move, Pass, in_lockstep, inputs, padded_passes, trie_passes
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.models.network import Network, local_part

# Its successor is missing from the older versions of torch that we support.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")

T = TypeVar("T")

_SORTED_TOGETHER = 4096
_IDLE = Pass([TokenRow(np.zeros(2, np.int32), np.array([False, True]))])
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
    if network.may_skip_weights and hasattr(network, "set_reduce_scatter_unused_params"):
        cast(FSDPModule, network).set_reduce_scatter_unused_params(True)  # Since torch 2.13.


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, on any device."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        "can't allocate memory" in str(error)
    )


class Replica:
    """Runs a network in step with the other ranks."""

    attention: type[Ancestry] = ExplicitTrieAttention
    make_room: Callable[[], None] | None = None
    """Lowers the need for memory, or raises."""

    def __init__(
        self, network: Network, budget: int, ranks: Ranks | None = None, *, sharded: bool = False
    ) -> None:
        self.network, self.budget, self.ranks = network, budget, ranks or Ranks()
        self.weights = network.trainable_weights()
        self.is_sharded = sharded
        self._ahead: tuple[Sequence[TokenRow], int, list[Batch], list[Move]] | None = None
        self._training: nn.Module = network
        if self.weights and self.ranks.size > 1 and not sharded:
            # Every rank has loaded the same values already.
            self._training = DistributedDataParallel(
                network,
                init_sync=False,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=network.may_skip_weights,
            )

    def backward(self, rows: Sequence[TokenRow], following: Sequence[TokenRow] = ()) -> float:
        """Give the weights the gradient of the rows' mean loss, and return that loss.

        The batches of the ``following`` rows are built while the device works.
        """
        total = self.with_room(lambda: self._backward(rows))
        if following:
            self._ahead = (following, self.budget, *self._step(following))
        return self.ranks.sum(total.item() / self.ranks.size)[0]

    def clip_gradients(self, limit: float) -> float:
        """Scale the gradient down to a norm of at most ``limit``, and return the norm it had."""
        gradients = [local_part(w.grad) for w in self.weights.values() if w.grad is not None]
        squared = torch.nn.utils.get_total_norm(gradients).item() ** 2
        # Copies add theirs up too, so that all ranks hold the very same number.
        norm = math.sqrt(self.ranks.sum(squared / (1 if self.is_sharded else self.ranks.size))[0])
        if limit < norm < math.inf:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        return norm

    def mean_loss(self, rows: Sequence[TokenRow]) -> float:
        """The mean loss over all learned tokens of the rows."""
        total, learned, window = 0.0, 0, _SORTED_TOGETHER * self.ranks.size
        with self.inference():
            for start in range(0, len(rows), window):
                mine = self._shares(rows[start : start + window])[self.ranks.rank]
                total += self.with_room(functools.partial(self._summed_loss, mine))
                learned += _learned(mine)
        total, count = self.ranks.sum(total, learned)
        return total / count

    def with_room(self, action: Callable[[], T]) -> T:
        """Do something, and again with less memory each time that it runs out."""
        while True:
            try:
                return action()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.make_room):
                    raise
            self.network.zero_grad()
            self.make_room()  # Only here has the traceback let go of the activations.

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """A stretch in which each rank may call this replica as often as its own work needs."""
        self.network.eval()
        with torch.no_grad():
            yield
            while self.ranks.check_in():
                if self.is_sharded:
                    self._batch(_IDLE).loss(self.network, [])
        self.rest()

    def rest(self) -> None:
        """Let go of the weights that a pass without gradients has left whole."""
        if isinstance(self.network, FSDPModule):
            self.network.reshard()

    def __call__(self, *arguments: object) -> Tensor:
        """The network's forward pass, inside :meth:`inference`."""
        self.ranks.check_in(True)
        result: Tensor = self.network(*arguments)
        return result

    def _backward(self, rows: Sequence[TokenRow]) -> Tensor:
        ahead, self._ahead = self._ahead, None
        is_ready = ahead and ahead[0] is rows and ahead[1] == self.budget
        batches, moves = ahead[2:] if ahead and is_ready else self._step(rows)
        scale = self.ranks.size / _learned(rows)  # The ranks' gradients are averaged.
        total, held = torch.zeros((), device=self.network.device), list[Held]()
        own, idle = list[Callable[[], object]](), list[Callable[[], object]]()
        if not self.network.training:
            self.network.train()
        for move in moves:
            backwards = idle if move.idle else own
            if move.forward:
                batch = batches.pop(0)
                before, weight = ([], 0.0) if move.idle else (held, scale)
                with self._holding_gradients(bool(batches)):
                    loss = batch.loss(self._training, before, weight)
                backwards.append(
                    (lambda: held.pop().backward()) if batch.is_held else loss.backward
                )
                total += loss.detach()
            else:
                backwards.pop()()
            self.ranks.note_progress()
        return total

    def _step(self, rows: Sequence[TokenRow]) -> tuple[list[Batch], list[Move]]:
        """This rank's moves, and a batch for each that goes forward."""
        shares, rank = self._shares(rows), self.ranks.rank
        if not self.is_sharded:  # FSDP communicates in every move.
            shares, rank = [shares[rank]], 0
        passes = [self._passes(share, training=True) for share in shares]
        mine, moves = passes[rank], in_lockstep(passes)[rank]
        if self._training is not self.network and (not mine or mine[-1].closes):
            moves += [Move(True, idle=True), Move(False, idle=True)]  # DDP does in the last pass.
        return [self._batch(_IDLE if m.idle else mine.pop(0)) for m in moves if m.forward], moves

    def _summed_loss(self, rows: Sequence[TokenRow]) -> float:
        total, held = torch.zeros((), device=self.network.device), list[Held]()
        for batch in map(self._batch, self._passes(rows, training=False)):
            total += batch.loss(self, held)
            del held[len(held) - batch.closes :]
        return total.item()

    def _shares(self, rows: Sequence[TokenRow]) -> list[list[TokenRow]]:
        shares = share_rows([inputs(row) for row in rows], self.ranks.size)
        return [[rows[index] for index in share] for share in shares]

    def _passes(self, rows: Sequence[TokenRow], *, training: bool) -> list[Pass]:
        if self.network.plain_because:
            return padded_passes(rows, 1 if self.network.rows_alone else self.budget)
        return trie_passes(rows, self.budget, held_count=training)

    def _batch(self, work: Pass) -> Batch:
        return Batch(
            work, self.network.device, None if self.network.plain_because else self.attention
        )

    def _holding_gradients(self, hold: bool) -> contextlib.AbstractContextManager[None]:
        if hold and isinstance(self._training, DistributedDataParallel):
            return self._training.no_sync()
        return contextlib.nullcontext()


def _learned(rows: Sequence[TokenRow]) -> int:
    return sum(int(row.learned.sum()) for row in rows)
