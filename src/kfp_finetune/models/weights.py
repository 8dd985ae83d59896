"""Checkpoints and PEFT adapters on disk, read one tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.adapters import PEFT_PREFIX, read_adapter
from kfp_finetune.models import nf4
from kfp_finetune.models.lora import MAGNITUDE
from kfp_finetune.models.network import LoraSpec
from kfp_finetune.storage.sources.models import ADAPTER_FILES, weight_files


class TensorFiles(Mapping[str, Tensor]):
    """Maps names, less ``prefix``, to the tensors of safetensors files, each read on demand."""

    def __init__(self, paths: Iterable[Path], prefix: str = "") -> None:
        self._prefix = prefix
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        if key.endswith(".inv_freq"):
                            continue  # Old checkpoints store RoPE's table, which we compute.
                        name = key.removeprefix(prefix)
                        self._paths[name] = path
                        self.shapes[name] = torch.Size(file.get_slice(key).get_shape())
            except SafetensorError as error:
                raise ModelError(
                    f"{path} is damaged, cut off or a Git LFS pointer ({error}). Copy it again."
                ) from None

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(self._prefix + name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def open_checkpoint(folder: Path) -> TensorFiles:
    """Open the weights of a model."""
    return TensorFiles(folder / name for name in weight_files(folder))


def open_adapter(folder: Path) -> tuple[LoraSpec, Mapping[str, Tensor]]:
    """Return the shape and the weights of a LoRA or DoRA adapter in PEFT's format."""
    config = read_adapter(folder)
    lora = LoraSpec(rank=config.rank, alpha=config.alpha, targets=config.layers, dora=config.dora)
    return lora, TensorFiles([folder / ADAPTER_FILES[1]], PEFT_PREFIX)


def tuned_weight(
    name: str,
    base: Mapping[str, Tensor],
    trained: Mapping[str, Tensor],
    lora: LoraSpec | None,
    rows: slice = slice(None),
    *,
    packed: bool = False,
) -> Tensor:
    """Return a weight as it is after training: replaced, merged with its adapter, or unchanged.

    Args:
        name: The name of the weight in Transformers.
        base: The weights before training.
        trained: The trained weights, which are an adapter's or those of a full fine-tune.
        lora: The shape of the adapter, if there is one. It is merged in fp32.
        rows: The rows to return.
        packed: Whether the weight was held in NF4 during training. The adapter is then merged into
            the rounded weight, because that is what it has learned to correct.
    """
    if name in trained:
        return trained[name][rows]
    layer = name.removesuffix(".weight")
    weight = base[name]
    if weight.ndim:
        weight = weight[rows]
    if packed:
        weight = nf4.rounded(weight)
    if lora is None or f"{layer}.lora_A.weight" not in trained:
        return weight
    a, b = (trained[f"{layer}.lora_{side}.weight"].float() for side in "AB")
    merged = torch.addmm(weight.float(), b[rows], a, alpha=lora.alpha / lora.rank)
    if lora.dora:
        row_norms = merged.norm(dim=1).clamp_min(1e-30)
        merged *= (trained[f"{layer}.{MAGNITUDE}"][rows] / row_norms)[:, None]
    return merged
