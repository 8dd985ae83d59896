"""Reading a model's JSON files without Transformers."""

import json
from pathlib import Path
from typing import Any

from kfp_finetune.errors import ModelError

QUANTIZATION_KEYS = ("quantization_config", "quantization")
_LEAST_SERVED_TOKENS = 8192


def read_model_config(folder: Path) -> dict[str, Any]:
    """Read a model's ``config.json``."""
    return _read_json(folder / "config.json")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ModelError(f"{path} is damaged; save the model again.") from None


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Read ``generation_config.json`` or, if there is none, the token ids in ``config.json``."""
    path = folder / "generation_config.json"
    if path.is_file():
        return _read_json(path)
    config = read_model_config(folder)
    return {
        name: section[name]
        for section in (text_config(config), config)  # The outer one prevails, as in Transformers.
        for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        if section.get(name) is not None
    }


def read_processor_template(folder: Path) -> str:
    """Read the chat template of a model's processor, which its tokenizer may lack, if any."""
    path = folder / "chat_template.json"
    return str(_read_json(path).get("chat_template") or "") if path.is_file() else ""


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config, which is all of it unless it is multimodal."""
    return config.get("text_config") or config


def quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return how a model's weights are quantised, which is empty if they are not."""
    parts = (config, text_config(config))
    found = (part.get(name) for part in parts for name in QUANTIZATION_KEYS)
    return next(filter(None, found), {})


def draft_layers(config: dict[str, Any]) -> range:
    """Return the indices after the last layer, where a multi-token head may store its layers."""
    text = text_config(config)
    names = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    first = text.get("num_hidden_layers") or 0
    return range(first, first + max(text.get(name) or 0 for name in names))


def context_length(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a model can attend to, if its config says."""
    names = ("max_position_embeddings", "n_positions", "max_seq_len")
    return next((int(length) for length in map(text_config(config).get, names) if length), None)


def serving_context(context: int, longest_row: int) -> int:
    """Return the context to serve a model with: ample for its rows, but not all that it has.

    A server sets memory aside for its whole context, which for 128k tokens is as much as the
    weights of an 8B model.
    """
    return min(context, max(_LEAST_SERVED_TOKENS, 2 << (longest_row - 1).bit_length()))
