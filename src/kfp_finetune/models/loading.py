"""From a checkpoint's folder to a network that is ready to run."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_finetune.errors import ModelError
from kfp_finetune.models.architecture import read_architecture
from kfp_finetune.models.llama import Llama
from kfp_finetune.models.network import Lora, Network, local_part, local_rows
from kfp_finetune.models.weights import TensorFiles, open_adapter, open_checkpoint, tuned_weight

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def build_network(
    folder: Path, *, train: Lora | bool = False, dtype: torch.dtype = torch.float32
) -> Network:
    """A model's network from its ``config.json``, on the meta device: it takes no memory yet.

    Whatever is trained is held in fp32 under any ``dtype``: in bf16 an update below 0.4% of a
    weight would be rounded away.

    Args:
        folder: A Transformers checkpoint.
        train: A new adapter to train, True to train every weight, False to train nothing.
        dtype: Precision of the computation and of the frozen weights.
    """
    network = Llama(read_architecture(folder), train if isinstance(train, Lora) else None, dtype)
    _check_shapes(network, open_checkpoint(folder), folder)
    for name, weight in network.named_weights().items():
        weight.requires_grad_(train is True or ".lora_" in name)
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    return network


@torch.no_grad()
def fill_network(
    network: Network,
    folder: Path,
    *,
    adapter: Path | None = None,
    seed: int = 0,
    on_weight: Callable[[], None] = lambda: None,
) -> None:
    """Give a network its values. Of a sharded weight, only this rank's rows are read.

    Args:
        network: From :func:`build_network`, after ``to_empty``.
        folder: The same checkpoint.
        adapter: A PEFT adapter to merge into the weights.
        seed: Decides a new adapter's first values.
        on_weight: Called after each weight.
    """
    base = open_checkpoint(folder)
    lora, merged = open_adapter(adapter) if adapter else (None, TensorFiles([]))
    for name, shape in merged.shapes.items():
        layer, side, _ = name.rsplit(".", 2)
        axis = int(side == "lora_A")
        if base.shapes.get(f"{layer}.weight", (0, 0))[axis] != shape[axis]:
            raise ModelError(f"The adapter {adapter} was made for another model than {folder}.")

    for name, weight in network.named_weights().items():
        rows = local_rows(weight)
        if ".lora_" in name:
            value = _new_adapter_weight(name, weight.shape, seed)[rows]
        else:
            value = tuned_weight(name, base, merged, lora, rows)
        if not value.is_floating_point():
            raise ModelError(f"{name} in {folder} is {value.dtype}; use the unquantised model.")
        local_part(weight).copy_(value)
        on_weight()


def _new_adapter_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A as PEFT draws it and B zero, from a generator of its own: alike on every rank."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)


def _check_shapes(network: Network, base: TensorFiles, folder: Path) -> None:
    wanted = {n: w.shape for n, w in network.named_weights().items() if ".lora_" not in n}
    missing, unused = wanted.keys() - base.keys(), base.keys() - wanted.keys()
    if _HEAD in unused and not missing:
        if not torch.equal(base[_HEAD], base[_EMBEDDINGS]):
            raise ModelError(
                f"{folder} has an output head that differs from its embeddings, but config.json "
                "ties them. Set tie_word_embeddings to false there."
            )
        unused.remove(_HEAD)
    if missing or unused:
        what = f"lacks the weight {min(missing)}" if missing else f"has the weight {min(unused)}"
        raise ModelError(
            f"{folder} {what}, so it is not the causal language model that its config.json "
            "describes. Save it from AutoModelForCausalLM with save_pretrained."
        )
    for name, shape in wanted.items():
        if base.shapes[name] != shape:
            raise ModelError(
                f"{name} in {folder} has the shape {list(base.shapes[name])}, but config.json "
                f"calls for {list(shape)}. Save the model again with save_pretrained."
            )
