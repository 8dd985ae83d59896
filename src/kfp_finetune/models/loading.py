"""From a checkpoint's folder to a network that is ready to run."""

import math
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

from kfp_finetune.errors import ModelError
from kfp_finetune.models.architecture import read_architecture
from kfp_finetune.models.llama import Llama
from kfp_finetune.models.network import Lora, Network
from kfp_finetune.models.weights import TensorFiles, open_adapter, open_checkpoint, tuned_weight

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CPU = torch.device("cpu")


def load_network(
    folder: Path,
    *,
    train: Lora | bool = False,
    adapter: Path | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device = _CPU,
    seed: int = 0,
) -> Network:
    """Build a model from its ``config.json`` and fill it from its weights.

    Whatever is trained is held in fp32 under any ``dtype``: in bf16 an update below 0.4% of a
    weight would be rounded away.

    Args:
        folder: A Transformers checkpoint.
        train: A new adapter to train, True to train every weight, False to train nothing.
        adapter: A PEFT adapter to merge into the weights.
        dtype: Precision of the computation and of the frozen matrices.
        device: Where to put it.
        seed: Decides a new adapter's first values.
    """
    network = Llama(read_architecture(folder), train if isinstance(train, Lora) else None, dtype)
    base = open_checkpoint(folder)
    _check_names(network, base, folder)
    lora, merged = open_adapter(adapter) if adapter else (None, TensorFiles([]))
    if any(name.rsplit(".", 2)[0] + ".weight" not in base for name in merged):
        raise ModelError(f"The adapter {adapter} was made for another model than {folder}.")

    for name, parameter in network.named_weights().items():
        is_adapter = ".lora_" in name
        if is_adapter:
            value = _new_adapter_weight(name, parameter.shape, seed)
        else:
            value = tuned_weight(name, base, merged, lora)
        if value.shape != parameter.shape or not value.is_floating_point():
            raise ModelError(
                f"{name} in {folder} is {value.dtype} {list(value.shape)}, but config.json calls "
                f"for floats {list(parameter.shape)}. Save the model again with save_pretrained."
            )
        trainable = is_adapter or train is True
        kept_as = torch.float32 if trainable or "norm" in name else dtype
        filled = nn.Parameter(value.to(device, kept_as, copy=True), requires_grad=trainable)
        torch.utils.swap_tensors(parameter, filled)
    return network.eval()


def _new_adapter_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A as PEFT draws it and B zero, from a generator of its own: alike on every device."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5), generator=generator)


def _check_names(network: Network, base: TensorFiles, folder: Path) -> None:
    wanted = {name for name in network.named_weights() if ".lora_" not in name}
    missing, unused = wanted - set(base), set(base) - wanted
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
