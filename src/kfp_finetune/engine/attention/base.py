"""Attention over a prefix trie, in which each token attends to its ancestors and to itself.

Rows that begin alike have the same keys and values for their common prefix, so they are packed into
one sequence that has the prefix once. The rows ``A B C``, ``A B D E`` and ``F G`` become::

    index      0  1  2  3  4  5  6
    token      A  B  C  D  E  F  G
    position   0  1  2  2  3  0  1     the token's position in its own row, for RoPE
    end        5  5  3  5  5  7  7     one past the index of its last descendant

The order is depth-first, so a token's descendants follow it directly. Query ``i`` therefore attends
to key ``j`` exactly when ``j <= i < ends[j]``. E (4) attends to A, B, D and itself, but not to C,
whose end is 3. Every token gets the result that it would get in its own row.

A trie may also continue a held prefix, which an earlier pass has computed (see ``engine.passes``).
The keys then begin with those ``past`` tokens, which are ancestors of every query. All indices in
this package count the past tokens too, so the first query has the index ``past``.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kfp_finetune.data.trie import Indices, Trie
from kfp_finetune.models.network import AttentionSpec

BLOCK_TOKENS = 128
"""Short rows share a block up to this size, below which a call costs more than the masked pairs."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to a device, without making the host wait for a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class TrieAttention(ABC):
    """The attention of all layers for one trie. An instance is an ``AttentionFn``."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        self.device = device
        self.past = past
        self.ends = past + np.concatenate([np.full(past, len(trie.tokens)), trie.ends])
        self.positions = np.concatenate([np.arange(past), past + trie.positions])
        self._row_starts = [past + cut for cut in trie.cuts]
        self._longest_row = int(self.positions.max()) + 1

    @abstractmethod
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        """Compute one layer's attention.

        Args:
            layer: The index of the layer.
            q: ``[heads, tokens, head_dim]``.
            k: ``[kv_heads, past + tokens, head_dim]``.
            v: ``[kv_heads, past + tokens, head_dim]``.
            spec: The layer's scale, sliding window and soft cap.

        Returns:
            ``[tokens, heads, head_dim]``.
        """

    def effective_window(self, spec: AttentionSpec) -> int | None:
        """Return a layer's sliding window, or None if no row is long enough for it to matter."""
        window = spec.sliding_window
        return window if window and window < self._longest_row else None

    def query_blocks(self) -> list[tuple[int, int]]:
        """Cut the queries into ranges that each hold one long row's tokens or a few short rows'.

        One mask over the whole trie would cost the square of its size. A block needs only its own
        keys and those of its ancestors.
        """
        blocks = [(self._row_starts[0], self._row_starts[1])]
        for end in self._row_starts[2:]:
            start, previous_end = blocks[-1]
            # Each block copies its ancestors' keys, so a long prefix calls for larger blocks.
            if end - start <= max(BLOCK_TOKENS, self.positions[start] // 2):
                blocks[-1] = (start, end)
            else:
                blocks.append((previous_end, end))
        return blocks

    def keys_for(self, queries: Indices, window: int | None) -> Indices:
        """Return, in order, the keys to which any of some consecutive queries attends."""
        ancestors = np.flatnonzero(self.ends[: queries[0]] > queries[0])
        keys: Indices = np.concatenate([ancestors, queries])
        if window:
            keys = keys[self.positions[keys] > self.positions[queries].min() - window]
        return keys

    def mask(self, queries: Indices, keys: Indices, window: int | None) -> NDArray[np.bool_]:
        """Return ``[queries, keys]``, which is true where the query attends to the key."""
        attends: NDArray[np.bool_] = keys <= queries[:, None]
        attends &= queries[:, None] < self.ends[keys]
        if window:
            attends &= self.positions[keys] > self.positions[queries, None] - window
        return attends
