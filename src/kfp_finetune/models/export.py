"""Writing a trained model as Transformers and PEFT expect it, one shard at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from kfp_finetune.data.tokenizer import DEFAULT_TEMPLATE, Tokenizer, read_model_config
from kfp_finetune.models.network import Lora
from kfp_finetune.models.weights import PEFT_PREFIX, open_checkpoint, tuned_weight
from kfp_finetune.storage import Source
from kfp_finetune.storage.models import ADAPTER_FILES, TOKENIZER_FILES, WEIGHT_INDEX, WEIGHTS

SHARD_BYTES = 4 << 30


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Replace a safetensors file in one move. Others may read it, as they may any new file."""
    temporary = path.with_suffix(".tmp")
    temporary.touch()
    mode = temporary.stat().st_mode
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, temporary, metadata={"format": "pt"})
    temporary.chmod(mode)
    temporary.replace(path)


def export_model(
    folder: Path, base: Source, trained: Mapping[str, Tensor], lora: Lora | None, dtype: torch.dtype
) -> None:
    """Write the base model with what was trained merged in."""
    folder.mkdir()
    weights, config = open_checkpoint(base.path), read_model_config(base.path)
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_tensors(pending, folder / f"{len(shards)}.safetensors")
        shards.append(list(pending))
        pending.clear()

    for name in weights:
        if name == "lm_head.weight" and config.get("tie_word_embeddings"):
            continue
        tensor = tuned_weight(name, weights, trained, lora).to(dtype)
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()

    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        numbered = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / (numbered if shards[1:] else WEIGHTS))
        places |= dict.fromkeys(names, numbered)
    if shards[1:]:
        _write(folder / WEIGHT_INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    # Transformers 4 reads the first key, and Transformers 5 the second.
    precision = dict.fromkeys(("torch_dtype", "dtype"), str(dtype).removeprefix("torch."))
    _write(folder / "config.json", config | precision)


def export_adapter(folder: Path, base: Source, trained: Mapping[str, Tensor], lora: Lora) -> None:
    """Write a PEFT adapter that names the exact model it belongs to."""
    folder.mkdir()
    on_hub = base.origin.uri.startswith("hf://")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.origin.uri[5:] if on_hub else str(base.path),
        "revision": base.origin.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(lora.targets),
        "bias": "none",
        "inference_mode": True,
    }
    _write(folder / ADAPTER_FILES[0], config)
    save_tensors({PEFT_PREFIX + name: trained[name] for name in trained}, folder / ADAPTER_FILES[1])


def export_tokenizer(folder: Path, base: Source, tokenizer: Tokenizer, stops: list[int]) -> None:
    """Add the tokenizer, the template that was trained with, and the tokens that end an answer."""
    for name in TOKENIZER_FILES:
        if name in base.files:
            shutil.copyfile(base.path / name, folder / name)
    if tokenizer.chat_template == DEFAULT_TEMPLATE:
        (folder / "chat_template.jinja").write_text(DEFAULT_TEMPLATE, encoding="utf-8")
    generation = _generation_config(base.path) | {"eos_token_id": stops}
    generation.pop("_from_model_config", None)
    _write(folder / "generation_config.json", generation)


def stop_tokens(model: Path, tokenizer: Tokenizer, end_of_turn_ids: list[int]) -> list[int]:
    """The tokens that end an answer: the model's own, and those that it is taught."""
    own = _generation_config(model).get("eos_token_id")
    listed = own if isinstance(own, list) else [own]
    stops = [*listed, tokenizer.eos_token_id, *end_of_turn_ids]
    return [token for token in dict.fromkeys(stops) if token is not None]


def _generation_config(model: Path) -> dict[str, Any]:
    path = model / "generation_config.json"
    if path.is_file():
        return dict(json.loads(path.read_bytes()))
    config = read_model_config(model)
    return {name: value for name, value in config.items() if name.endswith("_token_id")}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
