"""The arithmetic that a step spends its time in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_compiling = False


def use_compiler(wanted: bool) -> None:
    """Switch every :func:`fusable` function between its compiled and its plain form."""
    global _compiling
    _compiling = wanted


def fusable(function: Callable[P, R]) -> Callable[P, R]:
    """Marks elementwise work. It is compiled for sizes that vary, so no step compiles anew."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def run(*given: P.args, **options: P.kwargs) -> R:
        return (compiled() if _compiling else function)(*given, **options)

    return run


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x W' + bias`` in a new contiguous tensor, outside autograd."""
    y = x.new_empty(*x.shape[:-1], len(weight))
    if bias is None:
        torch.mm(x.flatten(0, -2), weight.T, out=y.flatten(0, -2))
    else:
        torch.addmm(bias, x.flatten(0, -2), weight.T, out=y.flatten(0, -2))
    return y


@fusable
def rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Computed in fp32."""
    return F.rms_norm(x.float(), scale.shape, scale.float(), eps).to(x.dtype)


@fusable
def gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """SwiGLU's or GeGLU's product."""
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up


@fusable
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on ``[tokens, heads, width]``, turning the halves of its first part into each other."""
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin, rest)
    return torch.cat(turned, dim=-1).to(x.dtype)
