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
    """The tensors of some safetensors files, each mapped into memory when it is asked for."""

    def __init__(self, paths: Iterable[Path], prefix: str = "") -> None:
        self._prefix = prefix
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    # Old checkpoints carry their RoPE tables, which follow from the config.
                    for key in (key for key in file.keys() if not key.endswith(".inv_freq")):  # noqa: SIM118
                        self._paths[key.removeprefix(prefix)] = path
                        self.shapes[key.removeprefix(prefix)] = torch.Size(
                            file.get_slice(key).get_shape()
                        )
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
    """A model's weights."""
    return TensorFiles(folder / name for name in weight_files(folder))


def open_adapter(folder: Path) -> tuple[LoraSpec, Mapping[str, Tensor]]:
    """A LoRA or DoRA adapter in PEFT's format."""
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
    """Rows of a weight after training: replaced, merged with its adapter in fp32, or as it was.

    ``packed`` says that it was trained through its NF4 form, which the adapter has learned to
    correct, and so is merged into.
    """
    if name in trained:
        return trained[name][rows]
    layer, weight = name.removesuffix(".weight"), base[name]
    weight = nf4.rounded(weight[rows]) if packed else weight[rows] if weight.ndim else weight
    if lora is None or f"{layer}.lora_A.weight" not in trained:
        return weight
    a, b = (trained[f"{layer}.lora_{side}.weight"].float() for side in "AB")
    merged = torch.addmm(weight.float(), b[rows], a, alpha=lora.alpha / lora.rank)
    if lora.dora:
        lengths = merged.norm(dim=1).clamp_min(1e-30)
        merged *= (trained[f"{layer}.{MAGNITUDE}"][rows] / lengths)[:, None]
    return merged
