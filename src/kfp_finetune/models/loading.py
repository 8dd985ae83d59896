"""From a checkpoint's folder to a network that is ready to run."""

import math
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.architecture import read_architecture
from kfp_finetune.model_info.backend import Backend
from kfp_finetune.models import nf4
from kfp_finetune.models.base_weights import BaseWeights
from kfp_finetune.models.lora import MAGNITUDE, adapt, adapted_layers
from kfp_finetune.models.network import LoraSpec, Network, local_part, local_rows
from kfp_finetune.models.weights import open_adapter, tuned_weight


def build_network(folder: Path, backend: Backend, dtype: torch.dtype = torch.float32) -> Network:
    """A model's network from its ``config.json``, on the meta device: it takes no memory yet."""
    # Each back end takes seconds to import.
    if backend.name == "torchtune":
        from kfp_finetune.models.torchtune_backend import Decoder

        return Decoder(read_architecture(folder), dtype)
    from kfp_finetune.models.transformers_backend import Pretrained

    return Pretrained(folder, backend, dtype)


def choose_trained(network: Network, train: LoraSpec | bool) -> None:
    """Give a network a new adapter to train, or train all of it (True), or none (False).

    Whatever is trained is held in fp32 under any dtype: in bf16 an update below 0.4% of a weight
    would be rounded away.
    """
    if isinstance(train, LoraSpec):
        adapt(network, train)
    whole = set(network.text_weights() if train is True else ())
    for name, weight in network.named_weights().items():
        if weight.is_floating_point():
            weight.requires_grad_(weight in whole or ".lora_" in name)
            weight.data = weight.data.to(
                torch.float32 if weight.requires_grad else network.compute_dtype
            )


def allocate(network: Network, device: torch.device) -> None:
    """Give a network's parameters memory. Tied ones stay tied, and buffers keep their values."""
    paths = list(network.named_parameters(remove_duplicate=False))
    buffers = list(network.named_buffers(remove_duplicate=False))
    network.to_empty(device=device)
    first: dict[int, nn.Parameter] = {}
    tied = [(path, first.setdefault(id(old), network.get_parameter(path))) for path, old in paths]
    for path, tensor in (*tied, *((path, old.to(network.device)) for path, old in buffers)):
        parent, _, name = path.rpartition(".")
        setattr(network.get_submodule(parent), name, tensor)


@torch.no_grad()
def fill_network(
    network: Network,
    base: BaseWeights,
    *,
    adapter: Path | None = None,
    seed: int = 0,
) -> None:
    """Give a network its values. Of a sharded weight, only this rank's rows are read.

    Args:
        network: After :func:`allocate`.
        base: Its checkpoint.
        adapter: A PEFT adapter to continue, or to merge in if the network has none of its own.
        seed: Decides a new adapter's first values.
    """
    lora, earlier = open_adapter(adapter) if adapter else (None, dict[str, Tensor]())
    for name in earlier:
        layer, _, part = name.partition(".lora_")
        weight, axis = f"{layer}.weight", int(part == "A.weight")
        size = base.shapes.get(weight, (0, 0))[axis ^ (weight in base.transposed)]
        if size != earlier[name].shape[axis]:
            raise ModelError(
                f"The adapter {adapter} was made for another model than {base.folder}."
            )

    layers = adapted_layers(network)
    for name, parameter in network.named_weights().items():
        rows, own = local_rows(parameter), layers.get(name.removesuffix(".weight"))
        if ".lora_" not in name:
            merged = {} if layers else earlier
            if not own and name in base.transposed:
                value = tuned_weight(name, base, merged, lora).T[rows]
            else:
                value = tuned_weight(name, base, merged, lora, rows)
            if value.is_floating_point() != parameter.is_floating_point():
                raise ModelError(
                    f"{name} in {base.folder} is {value.dtype}; use the unquantised model."
                )
            if own and own.lora.nf4:
                value = nf4.pack(value.to(network.device), parameter.dtype)
        elif name in earlier:
            value = earlier[name][rows]
        elif name.endswith(MAGNITUDE):
            layer = name.removesuffix(f".{MAGNITUDE}")
            packed = layers[layer].lora.nf4
            value = tuned_weight(f"{layer}.weight", base, earlier, lora, rows, packed=packed)
            value = value.float().norm(dim=1)
        else:
            value = _first_value(name, parameter.shape, seed)[rows]
        local_part(parameter).copy_(value)
    for path, buffer in network.named_buffers():
        if (name := network.public_name(path)) in base:
            buffer.copy_(base[name])
    base.release()


def _first_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A as PEFT draws it and B zero, from a generator of its own: alike on every rank."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)
