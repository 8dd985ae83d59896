"""The linear layer of every adapter method, on both back ends."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfp_finetune.errors import SettingsError, suggestion
from kfp_finetune.models import kernels, nf4
from kfp_finetune.models.network import Lora, Network

MAGNITUDE = "lora_magnitude_vector"
_FUSED_INTO = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
    ("gate_proj", "up_proj"), "gate_up_proj"
)


class Adapted(nn.Module):
    """A frozen weight, perhaps packed, and perhaps with an adapter. Its names are PEFT's."""

    def __init__(self, layer: nn.Module, lora: Lora, dtype: torch.dtype, *, adapt: bool) -> None:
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

    def _project(
        self, x: Tensor, bias: Tensor | None, a: Tensor | None = None, b: Tensor | None = None
    ) -> Tensor:
        y: Tensor = _Project.apply(x, self.weight, bias, a, b, self.lora)  # type: ignore[no-untyped-call]
        return y


def _dense(weight: Tensor, width: int, packed: bool) -> Tensor:
    return nf4.unpack(weight, width).to(weight.dtype) if packed else weight


class _Project(torch.autograd.Function):
    """``x W' + bias + scale x A' B'`` with W frozen. The adapter adds into the result in place, in
    both directions, and a packed W is unpacked again for the backward pass, not kept."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, lora: Lora
    ) -> Tensor:
        y = kernels.linear(x, _dense(weight, x.shape[-1], lora.nf4), bias)
        low = None
        if a is not None:
            low = (x.flatten(0, -2) @ a.T).mul_(lora.alpha / lora.rank)
            y.flatten(0, -2).addmm_(low, b.T)
        ctx.lora, ctx.width = lora, x.shape[-1]
        ctx.save_for_backward(None if a is None else x, weight, a, b, low)
        return y

    @staticmethod
    def backward(ctx: Any, to_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        to_x = to_a = to_b = None
        if ctx.needs_input_grad[0]:
            to_x = kernels.linear(to_y, _dense(weight, ctx.width, ctx.lora.nf4).T)
        if a is not None:
            flat = to_y.flatten(0, -2)
            to_low = (flat @ b).mul_(ctx.lora.alpha / ctx.lora.rank)
            to_a, to_b = to_low.T @ x.flatten(0, -2), flat.T @ low
            if to_x is not None:
                to_x.flatten(0, -2).addmm_(to_low, a)
        return to_x, None, None, to_a, to_b, None


def adapt(network: Network, lora: Lora) -> None:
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
