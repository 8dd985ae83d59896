"""Counting a network's weights and activations without giving it any memory."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from kfp_finetune.models.lora import adapted_layers, is_linear
from kfp_finetune.models.network import Network, Rule
from kfp_finetune.planning.memory import Footprint

_TOKENS = 67
"""A prime, so that a tensor's size tells whether it has a row for each token."""


class _Enough(Exception):
    pass


def measure(network: Network) -> Footprint:
    """The footprint of a network on the meta device, whose trained weights have been chosen."""
    adapted = list(adapted_layers(network).values())
    sizes = {weight: weight.numel() for weight in network.parameters()}
    sizes |= {layer.weight: layer.in_features * layer.out_features for layer in adapted}
    adapter = sum(sizes[w] for name, w in network.named_weights().items() if ".lora_" in name)
    blocks = [sum(sizes[weight] for weight in block.parameters()) for block in network.blocks]
    linear: list[Any] = [
        module
        for block in network.blocks
        for name, module in block.named_modules()
        if (is_linear(module) and "lora_" not in name) or module in adapted
    ]
    width = min(max(sizes, key=lambda w: (network.vocabulary in w.shape, w.numel())).shape)
    kept, keys, heads = _kept_by_a_block(network, width)
    return Footprint(
        parameters=sum(sizes.values()) - adapter,
        adapter=adapter,
        linear=sum(sizes[layer.weight] for layer in linear),
        largest=max(sizes.values()),
        block=max(blocks, default=0),
        outside_blocks=sum(sizes.values()) - sum(blocks),
        layers=len(blocks),
        width=width,
        vocabulary=network.vocabulary,
        kept=kept,
        keys=keys,
        scores=heads,
        has_experts=any(
            "experts" in name and w.ndim == 3 for name, w in network.named_parameters()
        ),
        is_torchtune=not hasattr(network, "model"),
    )


def _kept_by_a_block(network: Network, width: int) -> tuple[int, int, int]:
    """For one token: the values that a middle block keeps for its backward pass, its keys and
    values, and the heads whose scores are kept too."""
    saved: dict[int, Tensor] = {}
    keys, heads = 2 * width, max(1, width // 64) if network.plain_because else 0

    def note(tensor: Tensor) -> Tensor:
        if tensor.numel() % _TOKENS == 0 and tensor.numel() % _TOKENS**2:
            saved[tensor.untyped_storage()._cdata] = tensor
        return tensor

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        nonlocal keys, heads
        keys, heads = (k.numel() + v.numel()) // _TOKENS, len(q) if rule.cap else 0
        for tensor in (q, k, v, q.clone()):
            note(tensor.clone())
        return (q[..., :1] + v[:1] + k.sum()).transpose(0, 1).contiguous()

    def enough(*_: object) -> None:
        raise _Enough

    tokens = torch.zeros(_TOKENS, dtype=torch.int64, device="meta")
    network = copy.deepcopy(network).to("meta")  # A pass may leave tensors behind in it.
    given = (tokens[None], tokens, None) if network.plain_because else (tokens, tokens, attend)
    try:
        with contextlib.ExitStack() as stack:
            block = network.blocks[min(1, len(network.blocks) - 1)]
            stack.enter_context(block.register_forward_pre_hook(lambda *_: saved.clear()))
            stack.enter_context(block.register_forward_hook(enough))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda x: x))
            network(*given, tokens, None)
    except _Enough:
        # In values of the block's own type: what it keeps in fp32 counts double under bf16.
        size = next(w for w in block.parameters() if w.is_floating_point()).dtype.itemsize
        if kept := sum(x.untyped_storage().nbytes() for x in saved.values()) // size // _TOKENS:
            return kept, keys, heads
    except Exception:  # Routing tokens to experts, for one, needs real values.
        pass
    return 32 * width, keys, heads
