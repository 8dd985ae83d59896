"""The loss of a set of rows, computing only what it depends on.

No padding, each shared prefix once, and the output head only where the next token is learned.
Loss and gradients are those of running every row alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import Ids, build_trie
from kfp_finetune.training.attention import TrieAttention

CHUNK_LOGITS = 1 << 25
"""Logits alive at once: 128 MB in fp32."""


def inputs(row: TokenRow) -> Ids:
    """All before the last learned token: no loss depends on that token's state, or later ones'."""
    return row.ids[: np.flatnonzero(row.learned)[-1]]


def summed_loss(
    network: Callable[..., Tensor], device: torch.device, rows: Sequence[TokenRow]
) -> Tensor:
    """The loss of one micro-batch, summed over its learned tokens."""
    trie = build_trie([inputs(row) for row in rows])
    # Targets are listed by row, not by token: the token at a branch predicts one for each row.
    places = [np.flatnonzero(row.learned) for row in rows]
    predictors = np.concatenate([path[at - 1] for path, at in zip(trie.paths, places, strict=True)])
    wanted = np.concatenate([row.ids[at] for row, at in zip(rows, places, strict=True)])
    tokens, positions, keep, targets = (
        torch.from_numpy(array).to(device, torch.int64)
        for array in (trie.tokens, trie.positions, predictors, wanted)
    )

    def finish(hidden: Tensor, head: Tensor) -> Tensor:
        loss: Tensor = _HeadLoss.apply(hidden, head, targets, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
        return loss

    return network(tokens, positions, TrieAttention(trie, device), keep, finish)


class _HeadLoss(torch.autograd.Function):
    """Summed cross-entropy of ``hidden @ head.T``, a chunk of positions at a time.

    Its gradient with respect to the logits is ``softmax - onehot(target)``, so each chunk is
    differentiated at once and its logits are never kept.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, training: bool) -> Tensor:
        weight = head.to(hidden.dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        to_hidden = torch.empty_like(hidden) if training else None
        to_head = (
            torch.zeros_like(head, dtype=torch.float32) if training and head.requires_grad else None
        )
        size = max(1, CHUNK_LOGITS // len(head))
        for start in range(0, len(hidden), size):
            chunk, wanted = hidden[start : start + size], targets[start : start + size, None]
            log_probabilities = (chunk @ weight.T).float().log_softmax(-1)
            at_target = log_probabilities.gather(1, wanted)
            total -= at_target.sum()
            if to_hidden is not None:
                to_logits = log_probabilities.exp_().scatter_(1, wanted, at_target.expm1())
                to_logits = to_logits.to(hidden.dtype)
                to_hidden[start : start + size] = to_logits @ weight
                if to_head is not None:
                    to_head += to_logits.T @ chunk
        ctx.save_for_backward(to_hidden, to_head)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        to_hidden, to_head = ctx.saved_tensors
        return to_hidden * scale, None if to_head is None else to_head * scale, None, None
