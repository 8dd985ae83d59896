"""Attention over a trie in one FlexAttention call, for GPUs.

The block mask is worked out on the host from the trie's own arrays, so no mask is evaluated and
nothing is read back from the device.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from kfp_finetune.data.trie import Indices, Trie
from kfp_finetune.engine.attention.sdpa import Ancestry, to_device
from kfp_finetune.models.network import Rule, capped

TILE = 128


class FlexTrieAttention(Ancestry):
    """Sizes are padded to whole tiles and compiled as dynamic, so new ones compile nothing."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        super().__init__(trie, device, past)
        self._masks = {None: self.block_mask(None)}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        masks: dict[Any, BlockMask] = self._masks
        if (window := self.window(rule)) not in masks:
            masks[window] = self.block_mask(window)
        padded = (F.pad(x, (0, 0, 0, _padding(x.shape[1])))[None].contiguous() for x in (q, k, v))
        mixed = _compiled()(
            *padded, _capping(rule.cap), masks[window], scale=rule.scale, enable_gqa=True
        )
        return mixed[0, :, : q.shape[1]].transpose(0, 1)

    def block_mask(self, window: int | None) -> BlockMask:
        """Which tiles are seen in part and which wholly, and the rule for those seen in part."""
        own = np.arange(self.past, len(self.ends))
        # Spare queries repeat the last one, and spare keys come after every query.
        queries, key_ends, key_positions = map(_padded, (own, self.ends, self.positions))
        earliest = self.positions[queries] - window + 1 if window else np.zeros_like(queries)
        keys = np.arange(len(key_ends))

        def tiles(of_queries: Callable[..., Indices], of_keys: Callable[..., Indices]) -> Any:
            """The rule, on the extremes of each tile: the first function gives the lenient one."""

            def each(reduce: Callable[..., Indices], values: Indices) -> Indices:
                return reduce(values.reshape(-1, TILE), axis=1)

            return (
                (each(of_keys, keys) <= each(of_queries, queries)[:, None])
                & (each(of_keys, queries)[:, None] < each(of_queries, key_ends))
                & (each(of_queries, key_positions) >= each(of_keys, earliest)[:, None])
            )

        some, whole = tiles(np.max, np.min), tiles(np.min, np.max)
        index, lowest, ends, positions = (
            to_device(values.astype(np.int32), self.device)
            for values in (queries, earliest, key_ends, key_positions)
        )

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            at = index[query]
            return (key <= at) & (at < ends[key]) & (positions[key] >= lowest[query])

        return BlockMask.from_kv_blocks(
            *self._listed(some & ~whole), *self._listed(whole), BLOCK_SIZE=TILE, mask_mod=visible
        )

    def _listed(self, tiles: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        counts, order = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
        first, second = (
            to_device(x[None, None].astype(np.int32), self.device) for x in (counts, order)
        )
        return first, second


def _padding(length: int) -> int:
    """Up to at least two tiles, since the compiler treats a size of one apart."""
    return max(2 * TILE - length, -length % TILE)


def _padded(values: Indices) -> Indices:
    return np.pad(values, (0, _padding(len(values))), mode="edge")


@functools.cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return (lambda score, batch, head, query, key: capped(score, cap)) if cap else None


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=True)
    return compiled
