"""Attention over a trie: each token sees its ancestors and itself.

One mask over the whole trie would cost the square of its size. So it is cut into blocks, of one
long row or a few short ones, and a block attends only to itself and to its own ancestors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kfp_finetune.data.trie import Indices, Trie
from kfp_finetune.models.network import Rule, capped

BLOCK_TOKENS = 128
"""Short rows share a block up to this size: below it, a call costs more than the masked pairs."""
MASKED_TOKENS = 512
"""The most queries of a long row that go under one explicit mask."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array as a tensor. The host does not wait for a GPU to take it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Ancestry:
    """Which token sees which. The keys begin with ``past`` tokens that all of the trie follows."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        self.device, self.past = device, past
        self.ends = past + np.concatenate([np.full(past, len(trie.tokens)), trie.ends])
        self.positions = np.concatenate([np.arange(past), past + trie.positions])
        self.cuts = [past + cut for cut in trie.cuts]
        self._longest = int(self.positions.max()) + 1

    def window(self, rule: Rule) -> int | None:
        """A rule's window, if it hides anything."""
        return rule.window if rule.window and rule.window < self._longest else None

    def ranges(self) -> list[tuple[int, int]]:
        """The own tokens, cut into one long row or a few short ones at a time."""
        ranges = [(self.cuts[0], self.cuts[1])]
        for end in self.cuts[2:]:
            start, previous_end = ranges[-1]
            # Each block copies its ancestors' keys, so a long prefix calls for larger ones.
            if end - start <= max(BLOCK_TOKENS, self.positions[start] // 2):
                ranges[-1] = (start, end)
            else:
                ranges.append((previous_end, end))
        return ranges

    def keys_of(self, queries: Indices, window: int | None) -> Indices:
        """The tokens that any of some consecutive ones sees, in order."""
        ancestors = np.flatnonzero(self.ends[: queries[0]] > queries[0])
        keys: Indices = np.concatenate([ancestors, queries])
        if window:
            keys = keys[self.positions[keys] > self.positions[queries].min() - window]
        return keys

    def visible(self, queries: Indices, keys: Indices, window: int | None) -> NDArray[np.bool_]:
        """For each query, which keys it sees."""
        seen: NDArray[np.bool_] = keys <= queries[:, None]
        seen &= queries[:, None] < self.ends[keys]
        if window:
            seen &= self.positions[keys] > self.positions[queries, None] - window
        return seen

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """An :data:`~kfp_finetune.models.network.Attend`."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Block:
    queries: int
    keys: int
    mask: Tensor | None
    """None for a single run of tokens, which the plain causal kernel can take."""


class TrieAttention(Ancestry):
    """A call of torch's attention for each block."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        super().__init__(trie, device, past)
        self._blocks: dict[tuple[int | None, bool], tuple[list[_Block], Tensor]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        kind = (self.window(rule), bool(rule.cap))
        if kind not in self._blocks:
            self._blocks[kind] = self._cut(*kind)
        blocks, keys = self._blocks[kind]
        # One gather and one split for all blocks: slicing each would make the backward pass
        # fill a whole-trie gradient once per block.
        key_counts = [block.keys for block in blocks]
        pieces = zip(
            q.transpose(0, 1).split([block.queries for block in blocks]),
            k.transpose(0, 1).index_select(0, keys).split(key_counts),
            v.transpose(0, 1).index_select(0, keys).split(key_counts),
            blocks,
            strict=True,
        )
        return torch.cat([_attend(*piece, rule) for piece in pieces])

    def _cut(self, window: int | None, is_capped: bool) -> tuple[list[_Block], Tensor]:
        masked = bool(window or is_capped)
        blocks, key_indices = [], []
        for first, last in self.ranges():
            size = MASKED_TOKENS if masked else last - first
            for start in range(first, last, size):
                queries = np.arange(start, min(last, start + size))
                keys, mask = self.keys_of(queries, window), None
                if masked or self.ends[keys].min() <= queries[-1] or len(keys) > 2 * len(queries):
                    mask = to_device(self.visible(queries, keys, window), self.device)
                blocks.append(_Block(len(queries), len(keys), mask))
                key_indices.append(keys)
        return blocks, to_device(np.concatenate(key_indices), self.device)


def _attend(q: Tensor, k: Tensor, v: Tensor, block: _Block, rule: Rule) -> Tensor:
    """From and to ``[tokens, heads, width]``."""
    causal = block.mask is None
    # The causal kernel wants a query for every key, so the ancestors get blank ones.
    blanks = block.keys - block.queries if causal else 0
    if blanks:
        q = F.pad(q, (0, 0, 0, 0, blanks, 0))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    if rule.cap and block.mask is not None:
        scores = capped(q.unflatten(0, (len(k), -1)) @ k[:, None].mT * rule.scale, rule.cap)
        weights = scores.masked_fill(~block.mask, -torch.inf).softmax(-1, dtype=torch.float32)
        return (weights.to(v.dtype) @ v[:, None]).flatten(0, 1).transpose(0, 1)
    if q.is_cuda and not causal:  # Only CUDA's slowest kernel takes both a mask and fewer keys.
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    mixed = F.scaled_dot_product_attention(
        q[None],
        k[None],
        v[None],
        block.mask,
        is_causal=causal,
        scale=rule.scale,
        enable_gqa=len(k) < len(q),
    )
    return mixed.squeeze(0).transpose(0, 1)[blanks:]
