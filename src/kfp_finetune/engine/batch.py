"""Turning a pass into tensors, and computing its loss.

There is no padding, each shared prefix is computed once, and the output head runs only where the
next token is learned. The loss and the gradients equal those of running every row alone.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import Ids, Indices, build_trie
from kfp_finetune.engine.attention.base import TrieAttention, to_device
from kfp_finetune.engine.loss import Teacher, score_tokens, weighted_cross_entropy
from kfp_finetune.engine.passes import Pass, input_ids
from kfp_finetune.engine.router_loss import count_choices, router_loss
from kfp_finetune.models.network import AttentionSpec, HeadFn, LMHead

ForwardFn = Callable[..., Tensor]
"""A network, or a wrapper such as DDP that takes the arguments of ``Network.forward``."""
Weigh = Callable[[NDArray[np.float64]], NDArray[np.float64]]
"""Turns the summed log-probability of each of some rows into the weight of its cross-entropy."""


@dataclass(frozen=True, kw_only=True)
class WeightedRow(TokenRow):
    """A row whose part in a step's loss is not just its cross-entropy."""

    weight: float = 1.0
    """Multiplies the cross-entropy of each learned token."""
    teacher: NDArray[np.float32] | None = None
    """A summary for each learned token, from which the divergence is added to the loss."""


class ModelInput:
    """Rows in the form that a network takes: a trie or, without ``attention``, a padded matrix.

    Attributes:
        paths: For each row, the flat indices of its tokens in ``ids``.
    """

    def __init__(
        self,
        rows: Sequence[Ids],
        device: torch.device,
        attention: type[TrieAttention] | None,
        past: int = 0,
    ) -> None:
        self.device = device
        self.attention = None
        if attention:
            trie = build_trie(rows)
            tokens = trie.tokens
            positions = past + trie.positions
            self.paths = trie.paths
            self.attention = attention(trie, device, past)
        else:
            length = max(map(len, rows))
            tokens = np.stack([np.pad(row, (0, length - len(row)), mode="edge") for row in rows])
            positions = np.arange(length)
            self.paths = [i * length + np.arange(len(row)) for i, row in enumerate(rows)]
        self.ids = to_device(tokens.astype(np.int64), device)
        self.positions = to_device(positions.astype(np.int64), device)

    def run(self, network: ForwardFn, keep: Indices, head_fn: HeadFn) -> Tensor:
        """Run one forward pass, and apply ``head_fn`` at the flat indices ``keep``."""
        kept = to_device(keep, self.device)
        return network(self.ids, self.positions, self.attention, kept, head_fn)


@dataclass
class PrefixKV:
    """The keys and values of a held prefix, whose backward pass is still to come.

    Later passes attend to detached copies, so their backward passes stop at the copies and add to
    the copies' ``grad``. :meth:`backward` then sends those sums through the prefix's graph once. By
    the chain rule, the weights get the same gradients as if every pass had computed the prefix.

    All tensors are ``[kv_heads, prefix tokens, head_dim]``, in pairs by layer.
    """

    computed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    detached: dict[int, list[Tensor]] = field(default_factory=dict)
    loss: Tensor | None = None
    """The loss of the learned tokens within the prefix itself."""

    def record(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Keep a layer's keys and values, unless activation checkpointing is recomputing them."""
        if layer not in self.computed:
            self.computed[layer] = k, v
            self.detached[layer] = [x.detach().requires_grad_(x.requires_grad) for x in (k, v)]

    def backward(self) -> None:
        """Backpropagate the prefix's own loss, and the gradients that later passes have left."""
        assert self.loss is not None
        roots, gradients = [self.loss], [torch.ones_like(self.loss)]
        for layer, computed in self.computed.items():
            for tensor, leaf in zip(computed, self.detached[layer], strict=True):
                if leaf.grad is not None:
                    roots.append(tensor)
                    gradients.append(leaf.grad)
        torch.autograd.backward(roots, gradients)


class MicroBatch:
    """A pass whose inputs and targets are on the device.

    Attributes:
        size: How many tokens it computes, and at how many positions it applies the head.
    """

    def __init__(
        self, plan: Pass, device: torch.device, attention: type[TrieAttention] | None
    ) -> None:
        self.is_held = plan.is_held
        self.releases = plan.releases
        start = plan.start
        rows = [input_ids(row)[start : plan.stop] if attention else row.ids for row in plan.rows]
        self._input = ModelInput(rows, device, attention, start)
        # A token at which rows branch has several targets, and a token that rows share may have the
        # same target several times. So find the distinct (index, target) pairs, each as one int64.
        pairs = []
        self._places: list[tuple[TokenRow, Indices]] = []
        for row, path in zip(plan.rows, self._input.paths, strict=True):
            predicting = np.flatnonzero(row.learned[start + 1 : start + 1 + len(path)])
            pairs.append(path[predicting] << 32 | row.ids[start + 1 + predicting])
            self._places.append((row, start + 1 + predicting))
        distinct, first, self._pair_of_place, counts = np.unique(
            np.concatenate(pairs), return_index=True, return_inverse=True, return_counts=True
        )
        self.rows = plan.rows
        self._row_of_place = np.repeat(np.arange(len(pairs)), [len(each) for each in pairs])
        self._keep = to_device(distinct >> 32, device)
        self._targets = to_device(distinct & 0xFFFFFFFF, device)
        weights = [row.weight if isinstance(row, WeightedRow) else 1.0 for row in plan.rows]
        self._weights = self._weights_of_targets(np.array(weights))
        self._teacher = None
        if summaries := list(self._summaries()):
            taught = np.concatenate(summaries)[first], counts.astype(np.float32)
            self._teacher = Teacher(*(to_device(each, device) for each in taught))
        self.size = (self._input.ids.numel(), len(distinct))

    def loss(
        self,
        network: ForwardFn,
        held: list[PrefixKV],
        weight: float = 1.0,
        router_weights: Tensor | None = None,
        temperature: float = 1.0,
        weigh: Weigh | None = None,
    ) -> Tensor:
        """Return the loss, summed over the learned tokens and multiplied by ``weight``.

        ``held`` is the stack of prefixes that this pass continues. If this pass is held too, it is
        pushed onto that stack. With ``router_weights``, the routers' loss is added. ``weigh``
        gives the weights of :attr:`rows`, which must then lie wholly in this pass.
        """

        def head_fn(hidden: Tensor, head: LMHead) -> Tensor:
            if weigh:
                self._weights = self._weights_of_targets(weigh(self._log_probs(hidden, head)))
            taught = self._teacher
            teacher = taught and Teacher(taught.summaries, taught.weights * weight)
            loss = weighted_cross_entropy(
                hidden,
                head.at_temperature(temperature),
                self._targets,
                self._weights * weight,
                teacher,
            )
            if router_weights is None:
                return loss
            return loss + router_loss(head.router_logits, self._repeats(), router_weights)

        keep = self._keep if weight else self._keep[:0]  # A dummy pass computes no logits.
        return self._run(network, held, keep, head_fn)

    def expert_choices(self, network: ForwardFn, held: list[PrefixKV], top_k: int) -> Tensor:
        """Return ``[experts]``: how many of the rows' tokens are sent to each, over all layers."""

        def head_fn(hidden: Tensor, head: LMHead) -> Tensor:
            return count_choices(head.router_logits, self._repeats(), top_k)

        return self._run(network, held, self._keep[:0], head_fn)

    def token_scores(
        self, network: ForwardFn, held: list[PrefixKV], head_fn: HeadFn | None = None
    ) -> Iterator[tuple[TokenRow, Indices, NDArray[np.float32]]]:
        """Yield each row, the positions of its learned tokens in this pass, and their scores."""
        head_fn = head_fn or functools.partial(
            score_tokens, targets=self._targets, teacher=self._teacher
        )
        scores = self._run(network, held, self._keep, head_fn).cpu().numpy()[self._pair_of_place]
        ends = np.cumsum([len(positions) for _, positions in self._places])
        for (row, positions), own in zip(self._places, np.split(scores, ends[:-1]), strict=True):
            yield row, positions, own

    @torch.no_grad()
    def _log_probs(self, hidden: Tensor, head: LMHead) -> NDArray[np.float64]:
        losses = score_tokens(hidden, head, self._targets)[:, 0].cpu().numpy()
        return -np.bincount(self._row_of_place, losses[self._pair_of_place]).astype(np.float64)

    def _weights_of_targets(self, of_rows: NDArray[np.float64]) -> Tensor:
        summed = np.bincount(self._pair_of_place, of_rows[self._row_of_place])
        return to_device(summed.astype(np.float32), self._input.device)

    def _summaries(self) -> Iterator[NDArray[np.float32]]:
        """Yield the teacher's summaries of the tokens that each row learns in this pass."""
        for row, positions in self._places:
            if isinstance(row, WeightedRow) and row.teacher is not None:
                yield row.teacher[np.flatnonzero(row.learned).searchsorted(positions)]

    def _repeats(self) -> Tensor:
        """Return ``[tokens]``: how many rows have each token. Padding belongs to none."""
        paths = zip(self.rows, self._input.paths, strict=True)
        used = np.concatenate([path[: len(input_ids(row))] for row, path in paths])
        repeats = np.bincount(used, minlength=self.size[0]).astype(np.float32)
        return to_device(repeats, self._input.device)

    def _run(
        self, network: ForwardFn, held: list[PrefixKV], keep: Tensor, head_fn: HeadFn
    ) -> Tensor:
        inputs = self._input
        prefixes = tuple(held)  # Checkpointing calls `attention` again after the stack has changed.
        own = PrefixKV() if self.is_held else None

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
            assert inputs.attention
            if own:
                own.record(layer, k, v)
            if prefixes:
                past_k, past_v = zip(*(each.detached[layer] for each in prefixes), strict=True)
                k, v = torch.cat([*past_k, k], dim=1), torch.cat([*past_v, v], dim=1)
            return inputs.attention(layer, q, k, v, spec)

        loss = network(
            inputs.ids, inputs.positions, attention if inputs.attention else None, keep, head_fn
        )
        if own:
            own.loss = loss
            held.append(own)
        return loss
