"""Attention over a trie: each token sees its ancestors and itself.

One mask over the whole trie would cost the square of its size. So it is cut into blocks, of one
long row or a few short ones, and a block attends only to itself and to its own ancestors.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kfp_finetune.data.trie import Trie

BLOCK_TOKENS = 128
"""Short rows share a block up to this size: below it, a call costs more than the masked pairs."""


@dataclass(frozen=True)
class _Block:
    queries: int
    keys: int
    mask: Tensor | None
    """None for a single run of tokens, which the plain causal kernel can take."""


class TrieAttention:
    """An :data:`~kfp_finetune.models.network.Attend` for the tokens of a trie."""

    def __init__(self, trie: Trie, device: torch.device) -> None:
        self._blocks, key_indices = [], []
        for start, end in _block_ranges(trie.cuts):
            queries = np.arange(start, end)
            keys = np.concatenate([np.flatnonzero(trie.ends[:start] > start), queries])
            mask = None
            if trie.ends[keys].min() < end or len(keys) > 2 * len(queries):
                visible = (keys <= queries[:, None]) & (queries[:, None] < trie.ends[keys])
                mask = torch.from_numpy(visible).to(device)
            self._blocks.append(_Block(len(queries), len(keys), mask))
            key_indices.append(keys)
        self._keys = torch.from_numpy(np.concatenate(key_indices)).to(device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # One gather and one split for all blocks: slicing each would make the backward pass
        # fill a whole-trie gradient once per block.
        key_counts = [block.keys for block in self._blocks]
        pieces = zip(
            self._blocks,
            q.split([block.queries for block in self._blocks], dim=1),
            k.index_select(1, self._keys).split(key_counts, dim=1),
            v.index_select(1, self._keys).split(key_counts, dim=1),
            strict=True,
        )
        return torch.cat([_attend(*piece) for piece in pieces], dim=1)


def _attend(block: _Block, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    causal = block.mask is None
    # The causal kernel wants a query for every key, so the ancestors get blank ones.
    blanks = block.keys - block.queries if causal else 0
    if blanks:
        q = F.pad(q, (0, 0, blanks, 0))
    mixed = F.scaled_dot_product_attention(
        q[None], k[None], v[None], attn_mask=block.mask, is_causal=causal, enable_gqa=True
    )
    return mixed[0, :, blanks:]


def _block_ranges(cuts: list[int]) -> list[tuple[int, int]]:
    ranges = [(cuts[0], cuts[1])]
    for end in cuts[2:]:
        start, previous_end = ranges[-1]
        if end - start <= BLOCK_TOKENS:
            ranges[-1] = (start, end)
        else:
            ranges.append((previous_end, end))
    return ranges
