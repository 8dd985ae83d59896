"""Checkpoints and PEFT adapters on disk, read one tensor at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kfp_finetune.errors import ModelError
from kfp_finetune.models.network import Lora
from kfp_finetune.storage.models import ADAPTER_FILES, weight_files

PEFT_PREFIX = "base_model.model."
_PEFT_VARIANTS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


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


def open_adapter(folder: Path) -> tuple[Lora, TensorFiles]:
    """A plain LoRA adapter in PEFT's format."""
    config = json.loads((folder / ADAPTER_FILES[0]).read_bytes())
    weights = TensorFiles([folder / ADAPTER_FILES[1]], PEFT_PREFIX)
    plain = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in weights)
    if config.get("peft_type") != "LORA" or not plain or any(map(config.get, _PEFT_VARIANTS)):
        raise ModelError(f"{folder} is not a plain LoRA adapter. Merge it, and give the model.")
    targets = tuple(sorted({name.split(".")[-3] for name in weights}))
    return Lora(rank=config["r"], alpha=config["lora_alpha"], targets=targets), weights


def tuned_weight(
    name: str,
    base: Mapping[str, Tensor],
    trained: Mapping[str, Tensor],
    lora: Lora | None,
    rows: slice = slice(None),
) -> Tensor:
    """Rows of a weight after training: replaced, merged with its adapter in fp32, or as it was."""
    if name in trained:
        return trained[name][rows]
    layer = name.removesuffix(".weight")
    if lora is None or f"{layer}.lora_A.weight" not in trained:
        return base[name][rows]
    a, b = (trained[f"{layer}.lora_{side}.weight"].float() for side in "AB")
    return torch.addmm(base[name][rows].float(), b[rows], a, alpha=lora.alpha / lora.rank)
