"""A pass as tensors, and running it: no padding, each shared prefix once, and the output head only
where the next token is learned. Loss and gradients are those of running every row alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Ids, Indices, build_trie
from kfp_finetune.engine.attention.sdpa import Ancestry, TrieAttention, to_device
from kfp_finetune.engine.loss import summed_loss
from kfp_finetune.engine.passes import Pass, inputs
from kfp_finetune.models.network import Finish, Head, Rule

Run = Callable[..., Tensor]
"""A network's forward pass."""


class Tokens:
    """Rows as a network takes them: a trie, or, without ``attention``, padded on the right."""

    def __init__(
        self,
        rows: Sequence[Ids],
        device: torch.device,
        attention: type[Ancestry] | None = TrieAttention,
        past: int = 0,
    ) -> None:
        self.device, self.attend = device, None
        if attention:
            trie = build_trie(rows)
            tokens, positions, self.paths = trie.tokens, past + trie.positions, trie.paths
            self.attend = attention(trie, device, past)
        else:
            length = max(map(len, rows))
            tokens = np.stack([np.pad(row, (0, length - len(row)), mode="edge") for row in rows])
            positions = np.arange(length)
            self.paths = [i * length + np.arange(len(row)) for i, row in enumerate(rows)]
        self.ids, self.positions = (
            to_device(x.astype(np.int64), device) for x in (tokens, positions)
        )

    def run(self, network: Run, keep: Indices, finish: Finish) -> Tensor:
        """One forward pass."""
        return network(self.ids, self.positions, self.attend, to_device(keep, self.device), finish)


@dataclass
class Held:
    """A prefix that has been run forward, and whose gradients are still coming in."""

    computed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Keys and values by layer."""
    loss: Tensor | None = None
    lent: dict[int, list[Tensor]] = field(default_factory=dict)
    """The same values as leaves, on which later passes add up their gradients."""

    def keep(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Note a layer's keys and values, unless this is its recomputation."""
        if layer not in self.computed:
            self.computed[layer] = k, v
            self.lent[layer] = [x.detach().requires_grad_(x.requires_grad) for x in (k, v)]

    def backward(self) -> None:
        """Pass the gradients on through the prefix, with those of its own loss."""
        assert self.loss is not None
        roots, gradients = [self.loss], [torch.ones_like(self.loss)]
        for layer, computed in self.computed.items():
            for tensor, leaf in zip(computed, self.lent[layer], strict=True):
                if leaf.grad is not None:
                    roots.append(tensor)
                    gradients.append(leaf.grad)
        torch.autograd.backward(roots, gradients)


class Batch:
    """A pass, ready on its device."""

    def __init__(self, work: Pass, device: torch.device, attention: type[Ancestry] | None) -> None:
        self.is_held, self.closes = work.stop is not None, work.closes
        start, stop = work.start, work.stop
        rows = [inputs(row)[start:stop] if attention else row.ids for row in work.rows]
        self.tokens = Tokens(rows, device, attention, start)
        # Targets are listed by row, not by token: the token at a branch predicts one for each row.
        pairs = []
        for row, path in zip(work.rows, self.tokens.paths, strict=True):
            at = np.flatnonzero(row.learned[start + 1 : start + 1 + len(path)])
            pairs.append(path[at] << 32 | row.ids[start + 1 + at])
        distinct, counts = np.unique(np.concatenate(pairs), return_counts=True)
        self._keep, self._targets, self._counts = (
            to_device(x, device)
            for x in (distinct >> 32, distinct & 0xFFFFFFFF, counts.astype(np.float32))
        )

    def loss(self, network: Run, held: list[Held], weight: float = 1.0) -> Tensor:
        """The loss, summed over the learned tokens and multiplied by ``weight``.

        ``held`` has the prefixes before this pass, and gains this one if it is held.
        """
        tokens, past, own = self.tokens, tuple(held), Held() if self.is_held else None

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            assert tokens.attend
            if own:
                own.keep(layer, k, v)
            if past:
                k, v = (
                    torch.cat([*(each.lent[layer][side] for each in past), x], dim=1)
                    for side, x in enumerate((k, v))
                )
            return tokens.attend(layer, q, k, v, rule)

        keep = self._keep if weight else self._keep[:0]

        def finish(hidden: Tensor, head: Head) -> Tensor:
            return summed_loss(hidden, head, self._targets, self._counts * weight)

        loss = network(tokens.ids, tokens.positions, tokens.attend and attend, keep, finish)
        if own:
            own.loss = loss
            held.append(own)
        return loss
