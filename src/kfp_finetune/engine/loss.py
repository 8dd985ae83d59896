"""Cross-entropy fused with the output head, a chunk of positions at a time.

The logits ``[positions, vocab_size]`` would be the largest tensor of a step. But their gradient is
just ``softmax - onehot(target)``, so each chunk is backpropagated through the head at once, during
the forward pass, and its logits are never kept.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfp_finetune.engine import distillation
from kfp_finetune.models import compiler, matmul
from kfp_finetune.models.network import LMHead, apply_softcap
from kfp_finetune.planning.limits import CHUNK_LOGITS, GPU_CHUNK_FACTOR


class Teacher(NamedTuple):
    """What a teacher predicts at each position, and the weight of the divergence from it."""

    summaries: Tensor
    """``[positions, 2 k + 1]``, as ``engine.distillation`` describes."""
    weights: Tensor
    """``[positions]``."""


def weighted_cross_entropy(
    hidden: Tensor, head: LMHead, targets: Tensor, weights: Tensor, teacher: Teacher | None = None
) -> Tensor:
    """Return the sum over positions of each one's cross-entropy times its weight.

    ``hidden`` is ``[positions, hidden_size]``; ``targets`` and ``weights`` are ``[positions]``.
    With a ``teacher``, the weighted divergence from it is added.
    """
    token_rows = head.token_rows[1] if head.token_rows else None
    loss: Tensor = _FusedHeadLoss.apply(  # type: ignore[no-untyped-call]
        hidden,
        head.weight,
        head.bias,
        token_rows,
        head,
        targets,
        weights,
        teacher,
        torch.is_grad_enabled(),
    )
    return loss


def score_tokens(
    hidden: Tensor, head: LMHead, targets: Tensor, teacher: Teacher | None = None
) -> Tensor:
    """Return ``[positions, 2]``: the cross-entropy, and 1 if the target is the likeliest token.

    With a ``teacher``, a third column has the divergence from it.
    """
    scores = []
    for rows, logits in _chunks_of_logits(hidden, head):
        losses = torch.nn.functional.cross_entropy(logits, targets[rows], reduction="none")
        columns = [losses, (logits.argmax(-1) == targets[rows]).float()]
        if teacher:
            columns.append(distillation.divergence(logits, teacher.summaries[rows]))
        scores.append(torch.stack(columns, 1))
    return torch.cat(scores)


def summarise_tokens(hidden: Tensor, head: LMHead, top_k: int, vocab_size: int) -> Tensor:
    """Return a teacher's summaries ``[positions, 2 k + 1]``, over a student's vocabulary."""
    chunks = _chunks_of_logits(hidden, head)
    return torch.cat([distillation.summarise(x[:, :vocab_size], top_k) for _, x in chunks])


def _chunks_of_logits(hidden: Tensor, head: LMHead) -> Iterator[tuple[slice, Tensor]]:
    """Yield ranges of positions with their logits. Without positions there is one empty chunk."""
    size = _chunk_size(hidden, hidden.shape[1] if head.weight is None else len(head.weight))
    for start in range(0, max(1, len(hidden)), size):
        rows = slice(start, start + size)
        yield rows, head(hidden[rows])


def _loss_and_gradient(
    output: Tensor,
    targets: Tensor,
    weights: Tensor,
    scale: float,
    softcap: float | None,
    train: bool,
    teacher: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor | None]:
    """Return a chunk's loss, and its gradient with respect to the head's ``output``.

    ``output [n, vocab_size]`` may be overwritten. ``targets`` and ``weights`` are ``[n, 1]``.
    """
    logits = apply_softcap(output.float() if scale == 1 else output.float() * scale, softcap)
    softcap_slope = 1 - (logits / softcap).square() if softcap and train else None
    if teacher:
        loss, gradient = distillation.loss_and_gradient(logits, targets, weights, *teacher)
        gradient = gradient if scale == 1 else gradient.mul_(scale)
    else:
        target_logits = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets)
        exp_sums = logits.exp_().sum(-1, keepdim=True)
        loss = ((exp_sums.log() - target_logits) * weights).sum()
        if not train:
            return loss, None
        gradient = logits.mul_(scale * weights / exp_sums)
        gradient.scatter_add_(1, targets, -scale * weights)
    if softcap_slope is not None:
        gradient.mul_(softcap_slope)
    return loss, gradient.to(output.dtype)


def _zero_gradient(like: Tensor, *, accumulates: bool) -> Tensor:
    """Return fp32 zeros, as a stride-0 view if nothing will be accumulated into them.

    A held prefix or a dummy pass keeps its gradient for a long time, and the view takes no memory.
    """
    zeros = like.new_zeros((), dtype=torch.float32).expand(like.shape)
    return zeros.clone() if accumulates else zeros


def _chunk_size(hidden: Tensor, vocab_size: int) -> int:
    """Return the number of positions that cuts ``hidden`` into equal chunks within the limit."""
    limit = CHUNK_LOGITS * (GPU_CHUNK_FACTOR if hidden.is_cuda else 1)
    chunks = max(1, math.ceil(len(hidden) * vocab_size / limit))
    return max(1, math.ceil(len(hidden) / chunks))


class _FusedHeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        bias: Any,
        token_rows: Any,
        head: LMHead,
        targets: Tensor,
        weights: Tensor,
        teacher: Teacher | None,
        train: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if train else None
        grad_weight, grad_bias, grad_rows = (
            _zero_gradient(x, accumulates=len(hidden) > 0) if train and needed else None
            for x, needed in zip((weight, bias, token_rows), ctx.needs_input_grad[1:4], strict=True)
        )
        weight = None if weight is None else weight.to(hidden.dtype)
        kernel = compiler.compile_once(_loss_and_gradient) if head.compiled else _loss_and_gradient
        size = _chunk_size(hidden, hidden.shape[1] if weight is None else len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk = hidden[rows]
            output = chunk.clone() if weight is None else head.project(chunk, weight)
            taught = (teacher.summaries[rows], teacher.weights[rows, None]) if teacher else None
            loss, grad = kernel(
                output,
                targets[rows, None],
                weights[rows, None],
                head.scale,
                head.softcap,
                train,
                taught,
            )
            total += loss
            if grad_hidden is not None and grad is not None:
                grad_hidden[rows] = grad if weight is None else matmul.linear(grad, weight.T)
                if grad_weight is not None and grad.dtype == grad_weight.dtype:
                    grad_weight.addmm_(grad.T, chunk)
                elif grad_weight is not None:
                    grad_weight += grad.T @ chunk
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
                if head.token_rows and grad_rows is not None:
                    ids = head.token_rows[0]
                    grad_hidden[rows] += grad[:, ids] @ (token_rows.to(grad.dtype) - weight[ids])
                    grad_rows += grad[:, ids].T @ chunk
        ctx.gradients = grad_hidden, grad_weight, grad_bias, grad_rows
        return total

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [x if x is None else x.contiguous().mul_(grad_loss) for x in ctx.gradients]
        ctx.gradients = None
        return *scaled, None, None, None, None, None
