"""One rank's copy or shard of a network, which computes that rank's share of each batch of rows.

Every rank is given all the rows and divides them in the same way, so no rank has to tell another
what it does. The results equal those of one process.
"""

import contextlib
import functools
import gc
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import share_rows
from kfp_finetune.engine.attention.base import TrieAttention
from kfp_finetune.engine.attention.onednn import OneDnnTrieAttention
from kfp_finetune.engine.batch import MicroBatch, PrefixKV, Weigh, WeightedRow
from kfp_finetune.engine.lockstep import PassOp, lockstep_schedule
from kfp_finetune.engine.oom import OomFallback, is_out_of_memory
from kfp_finetune.engine.passes import Pass, input_ids, padded_passes, trie_passes
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.router_loss import probability_weights
from kfp_finetune.engine.sharding import Sharding
from kfp_finetune.models.network import HeadFn, Network, RouterLoss, local_shard

# The argument that replaces it is missing from the older versions of torch that we support.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")

T = TypeVar("T")

_EVAL_ROWS_PER_RANK = 4096
"""An evaluation sorts this many rows a rank into tries at a time, which bounds its memory."""
_DUMMY = Pass([TokenRow(np.zeros(2, np.int32), np.array([False, True]))])
"""A rank runs this pass when it has no work of its own, to take part in the others' collectives."""
_POLL_SECONDS = 1.0
"""Between the passes of an evaluation, a rank looks at the job's control files this often."""
_FIRST_LOSS_SCALE = 2.0**16


@dataclass(frozen=True)
class _PreparedStep:
    """This rank's part of one training step, ready to run."""

    rows: Sequence[TokenRow]
    micro_batch_tokens: int
    ops: list[PassOp]
    batches: list[MicroBatch]
    """One for each forward operation, in order."""


class Replica:
    """Runs a network in step with the other ranks. Every rank must make the same calls."""

    attention: type[TrieAttention] = OneDnnTrieAttention

    def __init__(
        self,
        network: Network,
        micro_batch_tokens: int,
        ranks: Ranks,
        oom_fallback: OomFallback,
        sharding: Sharding | None = None,
    ) -> None:
        self.network = network
        self.micro_batch_tokens = micro_batch_tokens
        self.ranks = ranks
        self.loss_scale = _FIRST_LOSS_SCALE if network.compute_dtype == torch.float16 else None
        """In fp16 the loss is multiplied by this, so that small gradients do not round to zero."""
        self.step_size = (0.0, 0.0)
        """The tokens and the output positions that all ranks computed in the last step."""
        self.sharding = sharding
        self._next_poll = 0.0
        self.weights = network.trainable_weights()
        self._oom_fallback = oom_fallback
        self._prefetched: _PreparedStep | None = None
        self._ddp = None
        if self.weights and ranks.size > 1 and not sharding:
            self._ddp = DistributedDataParallel(
                network,
                init_sync=False,  # Every rank has loaded the same values already.
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=network.may_have_unused_weights,
            )

    @property
    def is_sharded(self) -> bool:
        """Whether the network is under FSDP."""
        return self.sharding is not None

    def backward(
        self,
        rows: Sequence[TokenRow],
        next_rows: Sequence[TokenRow] = (),
        *,
        divisor: float | None = None,
        temperature: float = 1.0,
        weigh: Weigh | None = None,
    ) -> float:
        """Give the weights the gradient of the rows' loss, and return that loss.

        If a gradient overflows fp16, the step is not skipped, but done again with half the loss
        scale.

        Args:
            rows: Plain or weighted rows. Without any, there is no gradient.
            next_rows: Their micro-batches are prepared while the device is still working.
            divisor: Divides the sum over all learned tokens. By default it is their number.
            temperature: Divides the logits.
            weigh: Gives the rows their weights, on every rank, once all have been scored. Unless
                each rank has a single pass, that takes a further forward pass over them.
        """
        if not rows:
            self.step_size = (0.0, 0.0)
            return 0.0
        run = functools.partial(
            self._forward_backward, rows, divisor or count_learned(rows), temperature, weigh
        )
        while True:
            total, size = self.retry_on_oom(run)
            if next_rows:
                self._prefetched = self._prepare_step(next_rows)
            scale = self.loss_scale or 1.0
            loss, tokens, targets = self.ranks.sum(total.item() / self.ranks.size / scale, *size)
            self.step_size = (tokens, targets)
            if scale == 1 or not math.isfinite(loss):
                return loss
            if math.isfinite(self._gradient_norm()):
                self._scale_gradients(1 / scale)
                return loss
            self.network.zero_grad()
            self.loss_scale = scale / 2

    def clip_gradients(self, limit: float) -> float:
        """Scale the gradient down to a norm of at most ``limit``, and return the norm it had."""
        norm = self._gradient_norm()
        if limit < norm < math.inf:
            self._scale_gradients(limit / (norm + 1e-6))
        return norm

    def mean_loss(self, rows: Sequence[TokenRow]) -> float:
        """Return the mean loss over all learned tokens of the rows, without gradients."""
        total = 0.0
        learned = 0
        size = _EVAL_ROWS_PER_RANK * self.ranks.size
        with self.inference():
            for start in range(0, len(rows), size):
                mine = self._split_among_ranks(rows[start : start + size])[self.ranks.rank]
                total += self.retry_on_oom(functools.partial(self._summed_loss, mine))
                learned += count_learned(mine)
        total, count = self.ranks.sum(total, learned)
        return total / count

    def token_scores(
        self, rows: Sequence[TokenRow], head_fn: HeadFn | None = None
    ) -> Iterator[NDArray[np.float32]]:
        """Yield, on every rank, each row's ``[tokens, scores]``, with 0 where nothing is learned.

        The scores are those of ``head_fn``, or by default of ``engine.loss.score_tokens``.
        """
        size = _EVAL_ROWS_PER_RANK * self.ranks.size
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            mine = share_rows([input_ids(row) for row in some], self.ranks.size)[self.ranks.rank]
            with self.inference():
                own = self.retry_on_oom(
                    functools.partial(self._token_scores, [some[index] for index in mine], head_fn)
                )
            scores = self.ranks.merge(dict(zip(mine, own, strict=True)))
            yield from (scores[index] for index in range(len(some)))

    def log_probs(self, rows: Sequence[TokenRow]) -> NDArray[np.float64]:
        """Return, on every rank, the summed log-probability of each row's learned tokens."""
        return -np.array([each[:, 0].sum(dtype=float) for each in self.token_scores(rows)])

    def retry_on_oom(self, action: Callable[[], T]) -> T:
        """Run an action, and run it again with a smaller layout each time that memory runs out."""
        while True:
            try:
                return action()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the except block, whose traceback would keep the activations alive.
            self.network.zero_grad()
            layout = self._oom_fallback.shrink()
            self.micro_batch_tokens = layout.micro_batch_tokens
            self.network.activation_checkpointing = layout.activation_checkpointing
            gc.collect()
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Let each rank call this replica as often as its own work needs, without gradients.

        A rank that has finished waits here until no other is busy, and under FSDP matches each of
        their passes with a dummy one.
        """
        self.network.eval()
        self._next_poll = 0.0
        with torch.no_grad():
            yield
            while self.poll(is_busy=False):
                if self.is_sharded:
                    self._micro_batch(_DUMMY).loss(self.network, [])
        self.reshard()

    def poll(self, *, is_busy: bool) -> bool:
        """Within :meth:`inference`, return whether any rank is busy, and stop if asked to.

        Unsharded ranks need not meet for every generated token. They leave a collective together,
        so their clocks bring them to the next one together too.
        """
        is_due = time.monotonic() >= self._next_poll
        if is_busy and not (is_due or self.is_sharded):
            return True
        uses_files = is_due or not self.is_sharded
        is_any_busy = self.ranks.poll(is_busy, uses_files=uses_files)
        if uses_files:
            self._next_poll = time.monotonic() + _POLL_SECONDS
        return is_any_busy

    def reshard(self) -> None:
        """Free the weights that FSDP leaves gathered after a forward pass without a backward."""
        if self.sharding:
            self.sharding.reshard()

    def __call__(self, *arguments: object) -> Tensor:
        """Run the network's forward pass. This may be called only inside :meth:`inference`."""
        self.poll(is_busy=True)
        result: Tensor = self.network(*arguments)
        return result

    def _gradients(self) -> list[Tensor]:
        return [local_shard(w.grad) for w in self.weights.values() if w.grad is not None]

    def _gradient_norm(self) -> float:
        squared = torch.nn.utils.get_total_norm(self._gradients()).item() ** 2
        # The equal norms of ranks with the same weights are averaged, so all have the same number.
        copies = self.ranks.size // (self.sharding.shards if self.sharding else 1)
        return math.sqrt(self.ranks.sum(squared / copies)[0])

    def _scale_gradients(self, factor: float) -> None:
        for gradient in self._gradients():
            gradient.mul_(factor)

    def _forward_backward(
        self, rows: Sequence[TokenRow], divisor: float, temperature: float, weigh: Weigh | None
    ) -> tuple[Tensor, NDArray[np.float64]]:
        """Return this rank's part of the scaled loss, and of :attr:`step_size`."""
        if weigh and not self._is_one_pass(rows):
            rows, weigh = _weighted(rows, weigh(self.log_probs(rows))), None
        step, self._prefetched = self._prefetched, None
        if not (step and step.rows is rows and step.micro_batch_tokens == self.micro_batch_tokens):
            step = self._prepare_step(rows)
        scale = self.ranks.size * (self.loss_scale or 1)  # DDP and FSDP average over the ranks.
        token_weight = scale / divisor
        module: nn.Module = self._ddp or self.network
        if not self.network.training:
            self.network.train()
        router_weights = None
        if spec := self.network.router_loss:
            router_weights = scale * probability_weights(self._expert_choices(rows, spec), spec)
        total, size = torch.zeros((), device=self.network.device), np.zeros(2)
        held: list[PrefixKV] = []
        # These two stacks hold the backward passes that are still to be run.
        real: list[Callable[[], object]] = []
        dummies: list[Callable[[], object]] = []
        for index, op in enumerate(step.ops, 1):
            pending = dummies if op.is_dummy else real
            if op.is_forward:
                batch = step.batches.pop(0)
                with self._gradient_sync(is_last=not step.batches):
                    if op.is_dummy:
                        loss = batch.loss(module, [], weight=0.0)
                    else:
                        own = weigh and functools.partial(self._weigh_own, weigh, rows, batch.rows)
                        loss = batch.loss(
                            module, held, token_weight, router_weights, temperature, own
                        )
                        size += batch.size
                pending.append((lambda: held.pop().backward()) if batch.is_held else loss.backward)
                total += loss.detach()
            else:
                if self.sharding:
                    self.sharding.before_backward(is_last=index == len(step.ops))
                pending.pop()()
            self.ranks.note_progress()
        return total, size

    def _is_one_pass(self, rows: Sequence[TokenRow]) -> bool:
        """The routers' loss is over the rows that have a weight, so it must know them before."""
        shares = self._split_among_ranks(rows)
        is_one = all(len(self._passes(share, training=True)) == 1 for share in shares)
        return is_one and not self.network.router_loss

    def _weigh_own(
        self,
        weigh: Weigh,
        rows: Sequence[TokenRow],
        own: Sequence[TokenRow],
        log_probs: NDArray[np.float64],
    ) -> NDArray[np.float64]:
        """Exchange the log-probabilities of this rank's rows for their weights among all rows."""
        index_of = {id(row): index for index, row in enumerate(rows)}
        indices, of_all = [index_of[id(row)] for row in own], np.zeros(len(rows))
        of_all[indices] = log_probs
        return weigh(np.array(self.ranks.sum(*of_all)))[indices]

    @torch.no_grad()
    def _expert_choices(self, rows: Sequence[TokenRow], spec: RouterLoss) -> Tensor:
        """Return ``[experts]``: how many of a step's tokens, on all ranks, are sent to each."""
        passes = [self._passes(share, training=False) for share in self._split_among_ranks(rows)]
        mine = passes[self.ranks.rank]
        # FSDP needs equally many passes on all ranks, and a rank without rows needs the shape.
        dummies = (max(map(len, passes)) if self.is_sharded else max(1, len(mine))) - len(mine)
        counts = [
            batch.expert_choices(self.network, held, spec.top_k) * (index < len(mine))
            for index, (batch, held) in enumerate(self._in_turn([*mine, *[_DUMMY] * dummies]))
        ]
        totals = self.ranks.sum(*torch.stack(counts).sum(0).tolist())
        return torch.tensor(totals, dtype=torch.float32, device=self.network.device)

    def _prepare_step(self, rows: Sequence[TokenRow]) -> _PreparedStep:
        shares = self._split_among_ranks(rows)
        if self.is_sharded:  # FSDP communicates in every pass, so all ranks' passes must line up.
            passes = [self._passes(share, training=True) for share in shares]
            mine = passes[self.ranks.rank]
            ops = lockstep_schedule(passes)[self.ranks.rank]
        else:
            mine = self._passes(shares[self.ranks.rank], training=True)
            (ops,) = lockstep_schedule([mine])
        if self._ddp and (not mine or mine[-1].releases):
            # DDP all-reduces in the backward pass of the last forward pass. If this rank has none,
            # or a held prefix adds gradients after it, end with a dummy pass.
            ops += [PassOp(is_forward=True, is_dummy=True), PassOp(is_forward=False, is_dummy=True)]
        batches = [
            self._micro_batch(_DUMMY if op.is_dummy else mine.pop(0)) for op in ops if op.is_forward
        ]
        return _PreparedStep(rows, self.micro_batch_tokens, ops, batches)

    def _summed_loss(self, rows: Sequence[TokenRow]) -> float:
        total = torch.zeros((), device=self.network.device)
        for batch, held in self._in_turn(self._passes(rows, training=False)):
            total += batch.loss(self, held)
        return total.item()

    def _token_scores(
        self, rows: Sequence[TokenRow], head_fn: HeadFn | None
    ) -> list[NDArray[np.float32]]:
        scores: dict[int, NDArray[np.float32]] = {}
        for batch, held in self._in_turn(self._passes(rows, training=False)):
            for row, positions, values in batch.token_scores(self, held, head_fn):
                if id(row) not in scores:
                    scores[id(row)] = np.zeros((len(row.ids), values.shape[1]), np.float32)
                scores[id(row)][positions] = values
        return [scores[id(row)] for row in rows]

    def _in_turn(self, passes: Sequence[Pass]) -> Iterator[tuple[MicroBatch, list[PrefixKV]]]:
        """Yield each pass that needs no gradient, with the stack of prefixes that it continues."""
        held: list[PrefixKV] = []
        for batch in map(self._micro_batch, passes):
            yield batch, held
            del held[len(held) - batch.releases :]

    def _split_among_ranks(self, rows: Sequence[TokenRow]) -> list[list[TokenRow]]:
        shares = share_rows([input_ids(row) for row in rows], self.ranks.size)
        return [[rows[index] for index in share] for share in shares]

    def _passes(self, rows: Sequence[TokenRow], *, training: bool) -> list[Pass]:
        budget = self.micro_batch_tokens
        if self.network.padded_reason:
            return padded_passes(rows, 1 if self.network.one_row_per_pass else budget)
        return trie_passes(rows, budget, training=training)

    def _micro_batch(self, plan: Pass) -> MicroBatch:
        attention = None if self.network.padded_reason else self.attention
        return MicroBatch(plan, self.network.device, attention)

    def _gradient_sync(self, *, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Keep DDP from all-reducing the gradients before the last pass of a step."""
        if self._ddp and not is_last:
            return self._ddp.no_sync()
        return contextlib.nullcontext()


def _weighted(rows: Sequence[TokenRow], weights: NDArray[np.float64]) -> list[WeightedRow]:
    """Leave out the rows of weight 0, unless that would leave none."""
    pairs = zip(rows, weights.tolist(), strict=True)
    weighted = [WeightedRow(row.ids, row.learned, weight=weight) for row, weight in pairs]
    return [row for row in weighted if row.weight] or weighted


def count_learned(rows: Sequence[TokenRow]) -> int:
    """Count the learned tokens of some rows."""
    return sum(int(row.learned.sum()) for row in rows)
