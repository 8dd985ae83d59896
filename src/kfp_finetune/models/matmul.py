"""Matrix products, by whichever of torch's two libraries is faster on this processor.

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

FEW_ROWS = 48
"""Below this, MKL is up to three times faster with the weight on the left."""
_CACHED_SHAPES = "128"
"""oneDNN generates code for every shape, and by default keeps 1,024 of them."""


@functools.cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, under a torch that has both libraries."""
    info = Path("/proc/cpuinfo")
    if not (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and info.exists()
        and "AuthenticAMD" in info.read_text()
    ):
        return False
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _CACHED_SHAPES)
    return True


def takes_onednn(x: Tensor) -> bool:
    """Whether products of a tensor go to oneDNN. ``torch.backends.mkldnn`` can forbid it."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and prefers_onednn()
        and bool(torch.backends.mkldnn.enabled)
        and x.numel() > 0
    )


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x W' + bias``. W must be contiguous as it is or transposed, or this is very slow."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x W' + bias`` in a new contiguous tensor, outside autograd."""
    if takes_onednn(x) and (weight.is_contiguous() or weight.T.is_contiguous()):
        return onednn(x, weight, bias).detach()  # Or a caller could not change it in place.
    y, flat = x.new_empty(*x.shape[:-1], len(weight)), x.flatten(0, -2)
    if x.is_cpu and 1 < len(flat) < FEW_ROWS and weight.is_contiguous():
        y.flatten(0, -2).copy_((weight @ flat.T).T)
        return y if bias is None else y.add_(bias)
    if bias is None:
        torch.mm(flat, weight.T, out=y.flatten(0, -2))
    else:
        torch.addmm(bias, flat, weight.T, out=y.flatten(0, -2))
    return y


class Linear(torch.autograd.Function):
    """:func:`linear` of a matrix, with a backward pass that takes the same library."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, to_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(to_y, weight.T) if wanted[0] else None,
            linear(to_y.T, x.T) if wanted[1] else None,
            to_y.sum(0) if wanted[2] else None,
        )
