"""Matrix multiplication by whichever of torch's two CPU libraries is faster on this processor.

torch multiplies fp32 with Intel's MKL, which leaves AVX-512 unused on AMD's processors. There the
oneDNN that torch also ships is twice as fast, in the same precision. The choice follows the kind of
processor and not a timing, so that a run gives the same bits each time.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kfp_finetune.models.private_api import has_onednn_linear, onednn_linear

FEW_ROWS = 48
"""With fewer input rows than this, MKL is up to three times faster with the weight on the left."""
_CACHED_SHAPES = "128"
"""oneDNN generates code for every shape. Its default cache of 1,024 shapes wastes memory."""


@functools.cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512, under a torch that uses MKL."""
    info = Path("/proc/cpuinfo")
    if not (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    ):
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _CACHED_SHAPES)
    return True


def uses_onednn(x: Tensor) -> bool:
    """Return whether oneDNN multiplies this tensor. ``torch.backends.mkldnn`` can forbid it."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and prefers_onednn()
        and has_onednn_linear()
        and bool(torch.backends.mkldnn.enabled)
        and x.numel() > 0
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute ``x @ weight.T + bias`` into a new contiguous tensor, outside autograd.

    ``x`` is ``[..., inputs]``, ``weight`` is ``[outputs, inputs]``, and the result is
    ``[..., outputs]``.
    """
    if uses_onednn(x) and (weight.is_contiguous() or weight.T.is_contiguous()):
        # Without detach, autograd would forbid a caller to change the result in place.
        return onednn_linear(x, weight, bias).detach()
    y = x.new_empty(*x.shape[:-1], len(weight))
    flat = x.flatten(0, -2)
    if x.is_cpu and 1 < len(flat) < FEW_ROWS and weight.is_contiguous():
        y.flatten(0, -2).copy_((weight @ flat.T).T)
        return y if bias is None else y.add_(bias)
    if bias is None:
        torch.mm(flat, weight.T, out=y.flatten(0, -2))
    else:
        torch.addmm(bias, flat, weight.T, out=y.flatten(0, -2))
    return y


class Linear(torch.autograd.Function):
    """:func:`linear` for ``x [tokens, inputs]``, with a backward pass in the same library."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            linear(grad_y, weight.T) if ctx.needs_input_grad[0] else None,
            linear(grad_y.T, x.T) if ctx.needs_input_grad[1] else None,
            grad_y.sum(0) if ctx.needs_input_grad[2] else None,
        )
