"""Writing a trained model as Transformers and PEFT expect it, one shard at a time."""

import errno
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kfp_finetune.model_info.adapters import PEFT_PREFIX
from kfp_finetune.model_info.config import read_model_config
from kfp_finetune.models.base_weights import BaseWeights
from kfp_finetune.models.network import LoraSpec
from kfp_finetune.models.weights import tuned_weight
from kfp_finetune.storage import Source
from kfp_finetune.storage.sources.models import (
    ADAPTER_FILES,
    WEIGHT_INDEX,
    WEIGHTS,
)

SHARD_BYTES = 4 << 30


class MergedModel:
    """A base model with what was trained merged in, as files that can be written one by one."""

    def __init__(
        self,
        base: BaseWeights,
        trained: Mapping[str, Tensor],
        lora: LoraSpec | None,
        dtype: torch.dtype,
        quantized_layers: Collection[str] = (),
    ) -> None:
        """``quantized_layers`` were NF4 in training, so the adapter merges into those values."""
        self.base, self.trained, self.lora = base, trained, lora
        self._dtype = dtype
        self._quantized_layers = quantized_layers
        groups: list[list[str]] = []
        self._bytes = shard_bytes = 0
        for name, shape in base.shapes.items():
            size = shape.numel() * dtype.itemsize
            if not groups or (shard_bytes + size > SHARD_BYTES and not base.is_converted):
                groups.append([])
                shard_bytes = 0
            groups[-1].append(name)
            shard_bytes += size
            self._bytes += size
        numbered = [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
        self.shards = dict(zip(numbered if len(groups) > 1 else [WEIGHTS], groups, strict=True))

    def write_shard(self, folder: Path, file_name: str) -> None:
        """Merge and write the weights of one file."""
        if self.base.is_converted:
            return self._write_converted(folder)
        _save_tensors(
            {name: self._merged(name) for name in self.shards[file_name]}, folder / file_name
        )

    def write_description(self, folder: Path) -> None:
        """Write ``config.json``, and the index if there are several shards."""
        if WEIGHTS not in self.shards:
            places = {name: file for file, names in self.shards.items() for name in names}
            _write(
                folder / WEIGHT_INDEX,
                {"metadata": {"total_size": self._bytes}, "weight_map": places},
            )
        config = read_model_config(folder if self.base.is_converted else self.base.folder)
        # Transformers 4 reads the first key, and Transformers 5 the second.
        precision = dict.fromkeys(("torch_dtype", "dtype"), str(self._dtype).removeprefix("torch."))
        if "text_config" in config:
            config["text_config"] |= precision
        _write(folder / "config.json", config | precision)

    def _merged(self, name: str) -> Tensor:
        packed = name.removesuffix(".weight") in self._quantized_layers
        weight = tuned_weight(name, self.base, self.trained, self.lora, packed=packed)
        if name in self.base.transposed and name not in self.trained:
            weight = weight.T
        is_cast = weight.is_floating_point() and name not in self.base.buffers
        return (weight.to(self._dtype) if is_cast else weight).contiguous()

    def _write_converted(self, folder: Path) -> None:
        """Only Transformers can undo its conversion, and it takes the whole model to do so."""
        model = self.base.whole_model()
        for name, weight in model.named_parameters():
            weight.data = self._merged(name)
        model.generation_config = type(model.generation_config)()  # Ours is written after it.
        model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
        for path in folder.glob("*.safetensors"):
            path.chmod((folder / "config.json").stat().st_mode)


def export_adapter(
    folder: Path, base: Source, weights: BaseWeights, trained: Mapping[str, Tensor], lora: LoraSpec
) -> None:
    """Write a PEFT adapter that names the exact model it belongs to."""
    on_hub = base.origin.uri.startswith("hf://")
    layers = sorted({name.partition(".lora_")[0] for name in trained})
    names = tuple(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
    alike = [name for name in weights if name.endswith(tuple(f".{n}.weight" for n in names))]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.origin.uri[5:] if on_hub else str(base.path),
        "revision": base.origin.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": names if len(alike) == len(layers) else layers,
        "use_dora": lora.dora,
        "fan_in_fan_out": f"{layers[0]}.weight" in weights.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    _write(folder / ADAPTER_FILES[0], config)
    _save_tensors(
        {PEFT_PREFIX + name: trained[name] for name in trained}, folder / ADAPTER_FILES[1]
    )


def _save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors would make a file that only its owner can read; a server runs as another user.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if "No space left" in str(error):
            raise OSError(errno.ENOSPC, "No space left on device", str(path)) from None
        raise
    path.chmod(mode)


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
