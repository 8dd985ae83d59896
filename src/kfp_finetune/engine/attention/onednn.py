"""Trie attention by explicit matrix products, for processors on which oneDNN is faster than MKL.

torch's fused attention for CPUs always calls MKL. This replaces it at the same cost in memory: the
scores of only one block and one key head exist at a time, and the backward pass recomputes them.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Trie
from kfp_finetune.engine.attention.sdpa import SdpaTrieAttention
from kfp_finetune.models.matmul import uses_onednn
from kfp_finetune.models.network import AttentionSpec
from kfp_finetune.models.private_api import onednn_linear, softmax_backward_

MAX_QUERIES = 256
"""The most queries in a block. Smaller blocks waste less on masked pairs, and more on calls."""


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: Tensor | slice
    bias: Tensor
    """``[queries, 1, n]`` is 0 or minus infinity for the last n keys. No earlier key is masked."""


class OneDnnTrieAttention(SdpaTrieAttention):
    """Uses oneDNN where it is the faster library and there is no soft cap, and otherwise SDPA."""

    def __init__(self, trie: Trie, device: torch.device, past: int = 0) -> None:
        super().__init__(trie, device, past)
        self._onednn_blocks: dict[int | None, list[_Block]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        if spec.softcap or not uses_onednn(q):
            return super().__call__(layer, q, k, v, spec)
        if (window := self.effective_window(spec)) not in self._onednn_blocks:
            self._onednn_blocks[window] = self._make_onednn_blocks(window)
        output: Tensor = _Attention.apply(q, k, v, self._onednn_blocks[window], spec.scale)  # type: ignore[no-untyped-call]
        return output

    def _make_onednn_blocks(self, window: int | None) -> list[_Block]:
        blocks = []
        for first, last in self.query_blocks():
            count = math.ceil((last - first) / MAX_QUERIES)
            for queries in np.array_split(np.arange(first, last), count):
                keys = self.keys_for(queries, window)
                # Without a window, an earlier key that the last query attends to is an ancestor of
                # all the queries, and needs no mask.
                unmasked = 0 if window else (self.ends[keys[: -len(queries)]] > queries[-1]).sum()
                bias = np.where(self.mask(queries, keys[unmasked:], window), 0, -np.inf)
                is_contiguous = keys[-1] - keys[0] == len(keys) - 1
                blocks.append(
                    _Block(
                        slice(queries[0] - self.past, queries[-1] + 1 - self.past),
                        slice(keys[0], keys[-1] + 1) if is_contiguous else torch.from_numpy(keys),
                        torch.from_numpy(bias[:, None].astype(np.float32)),
                    )
                )
        return blocks


def _group_by_kv_head(x: Tensor, kv_heads: int, scale: float = 1.0) -> Tensor:
    """Scale ``[heads, tokens, head_dim]`` into ``[kv_heads, tokens, group, head_dim]``."""
    x = x.unflatten(0, (kv_heads, -1)).transpose(1, 2)
    return torch.mul(x, scale, out=x.new_empty(x.shape))


def _probs(q: Tensor, k: Tensor, block: _Block) -> Tensor:
    """Return the attention weights ``[queries * group, keys]`` of one block and one key head."""
    scores = onednn_linear(q, k)
    scores.view(len(block.bias), -1, len(k))[..., -block.bias.shape[2] :].add_(block.bias)
    return torch.softmax(scores, -1, out=scores)


class _Attention(torch.autograd.Function):
    """The inner loops run over key heads. ``onednn_linear(a, b)`` is ``a @ b.T``."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], scale: float
    ) -> Tensor:
        q, k, v = _group_by_kv_head(q, len(k), scale), k.contiguous(), v.contiguous()
        # The output is [tokens, kv_heads, group, head_dim].
        output = q.new_empty(q.shape[1], len(k), q.shape[2], v.shape[2])
        for block in blocks:
            for queries, keys, values, out in zip(
                q[:, block.queries].flatten(1, 2),
                k[:, block.keys],
                v[:, block.keys],
                output[block.queries].unbind(1),
                strict=True,
            ):
                out.copy_(onednn_linear(_probs(queries, keys, block), values.T).view_as(out))
        ctx.blocks = blocks
        ctx.scale = scale
        ctx.save_for_backward(q, k, v)
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        grad_output = _group_by_kv_head(grad_output.transpose(0, 1), len(k))
        grad_q = q.new_empty(q.shape[1], len(k), *q.shape[2:])
        grad_k, grad_v = torch.zeros_like(k), torch.zeros_like(v)
        for block in ctx.blocks:
            grad_keys, grad_values = [], []
            for queries, grad, keys, values, out in zip(
                q[:, block.queries].flatten(1, 2),
                grad_output[:, block.queries].flatten(1, 2),
                k[:, block.keys],
                v[:, block.keys],
                grad_q[block.queries].unbind(1),
                strict=True,
            ):
                probs = _probs(queries, keys, block)
                grad_scores = onednn_linear(grad, values)
                softmax_backward_(grad_scores, probs)
                torch.mul(onednn_linear(grad_scores, keys.T).view_as(out), ctx.scale, out=out)
                # These two come out transposed. oneDNN copies a first factor that is transposed,
                # so the small one goes first.
                grad_keys.append(onednn_linear(queries.T, grad_scores.T))
                grad_values.append(onednn_linear(grad.T, probs.T))
            grad_k[:, block.keys] += torch.stack(grad_keys).mT
            grad_v[:, block.keys] += torch.stack(grad_values).mT
        return grad_q.flatten(1, 2).transpose(0, 1), grad_k, grad_v, None, None
