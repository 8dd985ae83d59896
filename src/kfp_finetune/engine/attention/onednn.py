"""Attention over a trie by explicit products, for processors on which oneDNN is the faster library.

torch's fused attention for CPUs always calls MKL. This takes its place with the same needs: the
scores of one block and one key head exist at a time, and the backward pass computes them again.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Trie
from kfp_finetune.engine.attention.sdpa import TrieAttention
from kfp_finetune.models.matmul import onednn, takes_onednn
from kfp_finetune.models.network import Rule

QUERIES = 256
"""The most in a block. Fewer would waste less on hidden pairs, and more on calls."""


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: Tensor | slice
    bias: Tensor
    """``[queries, 1, last keys]``: minus infinity where a key is hidden. All see the others."""


class ExplicitTrieAttention(TrieAttention):
    """Takes what oneDNN can, and leaves the rest to torch's attention."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        super().__init__(trie, device, past)
        self._explicit: dict[int | None, list[_Block]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if rule.cap or not takes_onednn(q):
            return super().__call__(layer, q, k, v, rule)
        if (window := self.window(rule)) not in self._explicit:
            self._explicit[window] = self._blocks_for(window)
        mixed: Tensor = _Attend.apply(q, k, v, self._explicit[window], rule.scale)  # type: ignore[no-untyped-call]
        return mixed

    def _blocks_for(self, window: int | None) -> list[_Block]:
        blocks = []
        for first, last in self.ranges():
            for queries in np.array_split(np.arange(first, last), -(-(last - first) // QUERIES)):
                keys = self.keys_of(queries, window)
                # Without a window, a key that the last query sees is seen by all after it.
                known = 0 if window else (self.ends[keys[: -len(queries)]] > queries[-1]).sum()
                bias = np.where(self.visible(queries, keys[known:], window), 0, -np.inf)
                is_run = keys[-1] - keys[0] == len(keys) - 1
                blocks.append(
                    _Block(
                        slice(queries[0] - self.past, queries[-1] + 1 - self.past),
                        slice(keys[0], keys[-1] + 1) if is_run else torch.from_numpy(keys),
                        torch.from_numpy(bias[:, None].astype(np.float32)),
                    )
                )
        return blocks


def _by_key_head(x: Tensor, key_heads: int, scale: float = 1.0) -> Tensor:
    """``[heads, tokens, width]`` as ``[key heads, tokens, heads that share one, width]``."""
    x = x.unflatten(0, (key_heads, -1)).transpose(1, 2)
    return torch.mul(x, scale, out=x.new_empty(x.shape))


def _weights(q: Tensor, k: Tensor, block: _Block) -> Tensor:
    scores = onednn(q, k)
    scores.view(len(block.bias), -1, len(k))[..., -block.bias.shape[2] :].add_(block.bias)
    return torch.softmax(scores, -1, out=scores)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], scale: float
    ) -> Tensor:
        q, k, v = _by_key_head(q, len(k), scale), k.contiguous(), v.contiguous()
        mixed = q.new_empty(q.shape[1], len(k), q.shape[2], v.shape[2])
        for block in blocks:
            parts = q[:, block.queries].flatten(1, 2), k[:, block.keys], v[:, block.keys]
            for queries, keys, values, into in zip(
                *parts, mixed[block.queries].unbind(1), strict=True
            ):
                into.copy_(onednn(_weights(queries, keys, block), values.T).view_as(into))
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(q, k, v)
        return mixed.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, to_mixed: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        to_mixed = _by_key_head(to_mixed.transpose(0, 1), len(k))
        to_q = q.new_empty(q.shape[1], len(k), *q.shape[2:])
        to_k, to_v = torch.zeros_like(k), torch.zeros_like(v)
        for block in ctx.blocks:
            rows = [x[:, block.queries].flatten(1, 2) for x in (q, to_mixed)]
            to_keys, to_values = [], []
            for queries, given, keys, values, into in zip(
                *rows,
                k[:, block.keys],
                v[:, block.keys],
                to_q[block.queries].unbind(1),
                strict=True,
            ):
                weights, to_scores = _weights(queries, keys, block), onednn(given, values)
                torch._softmax_backward_data(
                    to_scores, weights, -1, weights.dtype, grad_input=to_scores
                )
                torch.mul(onednn(to_scores, keys.T).view_as(into), ctx.scale, out=into)
                # Transposed, since oneDNN copies its first factor to turn it.
                to_keys.append(onednn(queries.T, to_scores.T))
                to_values.append(onednn(given.T, weights.T))
            to_k[:, block.keys] += torch.stack(to_keys).mT
            to_v[:, block.keys] += torch.stack(to_values).mT
        return to_q.flatten(1, 2).transpose(0, 1), to_k, to_v, None, None
