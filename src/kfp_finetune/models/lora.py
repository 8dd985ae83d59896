"""The linear layer of every adapter method, on both back ends."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.models import nf4
from kfp_finetune.models.matmul import linear
from kfp_finetune.models.network import LoraSpec, Network

MAGNITUDE = "lora_magnitude_vector"
_FUSED_INTO = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
    ("gate_proj", "up_proj"), "gate_up_proj"
)


class Adapted(nn.Module):
    """A frozen weight, perhaps packed, and perhaps with an adapter. Its names are PEFT's."""

    def __init__(
        self, layer: nn.Module, lora: LoraSpec, dtype: torch.dtype, *, adapt: bool
    ) -> None:
        super().__init__()
        self.transposed = type(layer).__name__ == "Conv1D"
        """Whether the checkpoint has the weight as ``[inputs, outputs]``, as GPT-2 does."""
        shape = layer.get_parameter("weight").shape
        self.out_features, self.in_features = shape[::-1] if self.transposed else shape
        self.lora, self.dtype, self.adapts = lora, dtype, adapt
        held = nf4.packed_width(self.in_features, dtype) if lora.nf4 else self.in_features
        with torch.device("meta"):
            self.weight = nn.Parameter(torch.empty(self.out_features, held))
            self.bias: Any = layer.bias
            if adapt:
                self.lora_A = nn.Linear(self.in_features, lora.rank, bias=False)
                self.lora_B = nn.Linear(lora.rank, self.out_features, bias=False)
            if adapt and lora.dora:
                self.register_parameter(MAGNITUDE, nn.Parameter(torch.empty(self.out_features)))

    def forward(self, x: Tensor) -> Tensor:
        x, lora = x.to(self.dtype), self.lora
        if not self.adapts:
            return self._project(x, self.bias)
        a, b = (side.weight.to(self.dtype) for side in (self.lora_A, self.lora_B))
        scale = lora.alpha / lora.rank
        dropped = F.dropout(x, lora.dropout) if self.training and lora.dropout else x
        if not lora.dora:
            if dropped is x:
                return self._project(x, self.bias, a, b)
            return self._project(x, self.bias) + F.linear(F.linear(dropped, a) * scale, b)
        with torch.no_grad():  # DoRA treats the lengths as constants.
            whole = torch.addmm(_dense(self.weight, self.in_features, lora.nf4), b, a, alpha=scale)
            lengths = torch.linalg.vector_norm(whole, dim=1, dtype=torch.float32)
        gain = self.get_parameter(MAGNITUDE) / lengths.clamp_min(1e-30)
        y: Tensor = (self._project(dropped, None, a, b) * gain).to(self.dtype)
        if dropped is not x:  # Dropout is for the adapter's share alone.
            y = y + self._project(x - dropped, None)
        return y if self.bias is None else y + self.bias

    def _project(self, x: Tensor, bias: Tensor | None, *adapter: Tensor) -> Tensor:
        return _project(x, self.lora, [(self.weight, bias)], adapter)[0]


def project_together(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    """The results of linear layers that take one input. Plain adapters share their work on it."""
    lora = getattr(layers[0], "lora", None)
    is_plain = lora and not lora.dora and not (lora.dropout and layers[0].training)
    if not (lora and is_plain and all(getattr(layer, "adapts", False) for layer in layers)):
        return [layer(x) for layer in layers]
    adapters = [torch.cat([layer.lora_A.weight for layer in layers])]
    adapters += [layer.lora_B.weight for layer in layers]
    frozen, dtype = [(layer.weight, layer.bias) for layer in layers], layers[0].dtype
    return _project(x.to(dtype), lora, frozen, [side.to(dtype) for side in adapters])


def _project(
    x: Tensor, lora: LoraSpec, frozen: Sequence[tuple[Tensor, Any]], adapters: Sequence[Tensor]
) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _Project.apply(x, lora, frozen, *adapters)  # type: ignore[no-untyped-call]
    return results


def _dense(weight: Tensor, width: int, packed: bool) -> Tensor:
    return nf4.unpack(weight, width).to(weight.dtype) if packed else weight


class _Project(torch.autograd.Function):
    """``x W' + bias + scale x A' B'`` for each of some frozen W and bias. ``adapters`` is nothing,
    or all A in one, and then each B. They add into the results in place, in both directions, and a
    packed W is unpacked again for the backward pass, not kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, lora: LoraSpec, frozen: Any, *adapters: Tensor) -> Any:
        ys = [linear(x, _dense(weight, x.shape[-1], lora.nf4), bias) for weight, bias in frozen]
        kept = []
        if adapters:
            low = linear(x.flatten(0, -2), adapters[0]).mul_(lora.alpha / lora.rank)
            for y, part, b in zip(ys, low.chunk(len(ys), 1), adapters[1:], strict=True):
                y.flatten(0, -2).addmm_(part, b.T)
            kept = [x, low, *adapters]
        ctx.lora, ctx.width = lora, x.shape[-1]
        ctx.save_for_backward(*(weight for weight, _ in frozen), *kept)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *to_ys: Tensor) -> tuple[Tensor | None, ...]:
        saved, lora, to_x = ctx.saved_tensors, ctx.lora, None
        for to_y, weight in zip(to_ys, saved, strict=False) if ctx.needs_input_grad[0] else ():
            part = linear(to_y, _dense(weight, ctx.width, lora.nf4).T)
            to_x = part if to_x is None else to_x.add_(part)
        if len(saved) == len(to_ys):
            return to_x, None, None
        (x, low, a, *bs), flats = saved[len(to_ys) :], [to_y.flatten(0, -2) for to_y in to_ys]
        to_low = torch.cat([linear(flat, b.T) for flat, b in zip(flats, bs, strict=True)], dim=1)
        to_low.mul_(lora.alpha / lora.rank)
        if to_x is not None:
            to_x.flatten(0, -2).addmm_(to_low, a)
        lows = low.T.chunk(len(flats))
        to_bs = [linear(part, flat.T).T for part, flat in zip(lows, flats, strict=True)]
        return to_x, None, None, linear(to_low.T, x.flatten(0, -2).T), *to_bs


def adapt(network: Network, lora: LoraSpec) -> None:
    """Put :class:`Adapted` layers in the place of those that an adapter method changes."""
    in_blocks = {module for block in network.blocks for module in block.modules()}
    layers = {
        path: module
        for path, module in network.named_modules()
        if module in in_blocks and is_linear(module) and network.adaptable(path)
    }
    chosen = _chosen(lora.targets, [network.public_name(path) for path in layers])
    for path, layer in layers.items():
        if (is_target := network.public_name(path) in chosen) or lora.nf4:
            network.set_submodule(
                path, Adapted(layer, lora, network.compute_dtype, adapt=is_target)
            )


def adapted_layers(network: Network) -> dict[str, Adapted]:
    """By their public names."""
    modules = network.named_modules()
    return {network.public_name(path): m for path, m in modules if isinstance(m, Adapted)}


def is_linear(module: nn.Module) -> bool:
    """Whether a module computes ``x W + b`` and nothing else."""
    kind = type(module)
    return kind.forward is nn.Linear.forward or kind.__name__ in (
        "_Linear",
        "Conv1D",
        "FalconLinear",
    )


def _chosen(targets: tuple[str, ...], layers: list[str]) -> set[str]:
    if not layers:
        raise SettingsError("The model has no linear layers to adapt. Use method=full.")
    chosen = set() if targets else set(layers)
    for target in targets:
        ends = (f".{target}", f".{_FUSED_INTO.get(target, target)}")
        if not (found := {name for name in layers if f".{name}".endswith(ends)}):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise SettingsError(
                f"lora_targets has {target}, but this model's linear layers are "
                f"{', '.join(known)}.{suggestion(target, known)}"
            )
        chosen |= found
    return chosen
