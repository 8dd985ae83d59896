"""The elementwise work of a step.

Each function has a plain form, which the compiler fuses on a GPU, and for a CPU one
with a backward pass of its own, which allocates and keeps far less than autograd would.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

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


def fusable(function: Callable[P, R], by_hand: Any = None) -> Callable[P, R]:
    """Marks elementwise work. It is compiled for sizes that vary, so no step compiles anew."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def run(*given: P.args, **options: P.kwargs) -> R:
        first: Any = given[0]
        if _compiling:
            return compiled()(*given, **options)
        if by_hand and not first.is_cuda and first.dtype == torch.float32:
            result: R = by_hand.apply(*given)
            return result
        return function(*given, **options)

    return run


def _rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Computed in fp32."""
    return F.rms_norm(x.float(), scale.shape, scale.float(), eps).to(x.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, eps: float) -> Any:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse = lengths.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, scale, inverse)
        return (x * inverse).mul_(scale)

    @staticmethod
    def backward(ctx: Any, to_y: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, scale, inverse = ctx.saved_tensors
        products = to_y * x
        wanted = ctx.needs_input_grad[1]
        to_scale = products.flatten(0, -2).T @ inverse.flatten() if wanted else None
        along_x = (products @ scale.float())[..., None] * inverse.square() / x.shape[-1]
        to_x = torch.mul(to_y, scale, out=products).addcmul_(x, along_x, value=-1).mul_(inverse)
        return to_x, to_scale, None


def _gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """SwiGLU's or GeGLU's product."""
    return _activated(gate, gelu) * up


def _activated(gate: Tensor, gelu: bool) -> Tensor:
    return F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.gelu = gelu
        ctx.save_for_backward(gate, up)
        return _activated(gate, gelu).mul_(up)

    @staticmethod
    def backward(ctx: Any, to_y: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        to_gate = to_y * up
        if ctx.gelu:
            torch.ops.aten.gelu_backward(to_gate, gate, approximate="tanh", grad_input=to_gate)
        else:
            torch.ops.aten.silu_backward(to_gate, gate, grad_input=to_gate)
        return to_gate, _activated(gate, ctx.gelu).mul_(to_y), None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on ``[tokens, heads, width]``, turning the halves of its first part into each other."""
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin, rest)
    return torch.cat(turned, dim=-1).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _Rotate.turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, to_y: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _Rotate.turn(to_y, cos, sin, -1), None, None

    @staticmethod
    def turn(x: Tensor, cos: Tensor, sin: Tensor, way: int) -> Tensor:
        y, half = x.new_empty(x.shape), cos.shape[-1]
        sizes = [half, half, x.shape[-1] - 2 * half]
        (first, second, rest), into = x.split(sizes, dim=-1), y.split(sizes, dim=-1)
        torch.mul(first, cos, out=into[0]).addcmul_(second, sin, value=-way)
        torch.mul(second, cos, out=into[1]).addcmul_(first, sin, value=way)
        into[2].copy_(rest)
        return y


rms_norm = fusable(_rms_norm, _RmsNorm)
gated = fusable(_gated, _Gated)
rotate = fusable(_rotate, _Rotate)
