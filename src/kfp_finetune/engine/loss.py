"""Cross-entropy through the output head, a chunk of positions at a time.

Its gradient with respect to the logits is ``softmax - onehot(target)``, so each chunk is
differentiated at once and its logits are never kept.
"""

from typing import Any

import torch
from torch import Tensor

from kfp_finetune.models import kernels, matmul
from kfp_finetune.models.network import Head, capped
from kfp_finetune.planning.limits import CHUNK_LOGITS, GPU_CHUNKS


def summed_loss(hidden: Tensor, head: Head, targets: Tensor, weights: Tensor) -> Tensor:
    """The sum over positions of each one's loss times its weight."""
    loss: Tensor = _HeadLoss.apply(  # type: ignore[no-untyped-call]
        hidden, head.weight, head.bias, head, targets, weights, torch.is_grad_enabled()
    )
    return loss


@kernels.fusable
def _loss_and_gradient(
    output: Tensor, targets: Tensor, weights: Tensor, scale: float, cap: float | None, train: bool
) -> tuple[Tensor, Tensor | None]:
    """From a head's output, which is overwritten."""
    logits = capped(output.float() if scale == 1 else output.float() * scale, cap)
    slope = 1 - (logits / cap).square() if cap and train else None
    at_target = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets)
    totals = logits.exp_().sum(-1, keepdim=True)
    loss = ((totals.log() - at_target) * weights).sum()
    if not train:
        return loss, None
    gradient = logits.mul_(scale * weights / totals).scatter_add_(1, targets, -scale * weights)
    return loss, (gradient if slope is None else gradient.mul_(slope)).to(output.dtype)


def _zeros(like: Tensor, *, are_filled: bool) -> Tensor:
    """Those that stay zero take no room, since a held or idle pass keeps them for long."""
    zeros = like.new_zeros((), dtype=torch.float32).expand(like.shape)
    return zeros.clone() if are_filled else zeros


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        bias: Any,
        head: Head,
        targets: Tensor,
        weights: Tensor,
        train: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        to_hidden = torch.empty_like(hidden) if train else None
        to_weight, to_bias = (
            _zeros(x, are_filled=len(hidden) > 0) if train and wanted else None
            for x, wanted in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        weight, bias = (x if x is None else x.to(hidden.dtype) for x in (weight, bias))
        vocabulary = hidden.shape[1] if weight is None else len(weight)
        chunks = -(
            -len(hidden) * vocabulary // (CHUNK_LOGITS * (GPU_CHUNKS if hidden.is_cuda else 1))
        )
        size = -(-len(hidden) // max(1, chunks))
        for start in range(0, len(hidden), max(1, size)):
            at = slice(start, start + size)
            chunk = hidden[at]
            output = chunk.clone() if weight is None else matmul.linear(chunk, weight, bias)
            loss, gradient = _loss_and_gradient(
                output, targets[at, None], weights[at, None], head.scale, head.cap, train
            )
            total += loss
            if to_hidden is not None and gradient is not None:
                to_hidden[at] = gradient if weight is None else matmul.linear(gradient, weight.T)
                if to_weight is not None and gradient.dtype == to_weight.dtype:
                    to_weight.addmm_(gradient.T, chunk)
                elif to_weight is not None:
                    to_weight += gradient.T @ chunk
                if to_bias is not None:
                    to_bias += gradient.sum(0)
        ctx.gradients = to_hidden, to_weight, to_bias
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(x if x is None else x.contiguous().mul_(scale) for x in gradients), *[None] * 4
