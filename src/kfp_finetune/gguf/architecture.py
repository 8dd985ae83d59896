"""A model's configuration, as llama.cpp reads it from a GGUF file.

llama.cpp fixes some options that Transformers reads from ``config.json``. A model that sets one of
them otherwise is refused, since its file would load and then give other answers.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.config import read_model_config, text_config

_ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma": "gemma",
    "gemma2": "gemma2", "gemma3_text": "gemma3", "phi": "phi2", "phi3": "phi3",
}  # fmt: skip
"""llama.cpp's name for each ``model_type``."""
_WITH_TOWERS = ("gemma3", "mistral3")
"""Only the language model of these is exported."""
_GELU = ("gelu", "gelu_new", "gelu_pytorch_tanh")
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""llama.cpp knows these two models by their depth, and scales their attention otherwise."""
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class NoGguf(ModelError):
    """A GGUF file of this model would not answer as the model does."""

    def __init__(self, cause: str, fix: str = "Remove gguf, or choose another model.") -> None:
        super().__init__(f"This model cannot be exported as GGUF: {cause}. {fix}")


@dataclass
class GgufArchitecture:
    """What a GGUF file says about the network."""

    name: str
    layers: int
    head_dim: int
    vocab_size: int
    is_tied: bool
    context: int
    """The most tokens on which llama.cpp computes what Transformers does."""
    metadata: dict[str, Any]
    """Values by their keys, without the architecture's name in front."""
    tensors: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """Tensors that follow from the configuration, and are in no checkpoint."""


def read_gguf_architecture(folder: Path) -> GgufArchitecture:
    """Read the ``config.json`` in a folder.

    Raises:
        NoGguf: if llama.cpp would compute another network.
    """
    outer = read_model_config(folder)
    family = (text_config(outer) if outer.get("model_type") in _WITH_TOWERS else outer).get(
        "model_type"
    )
    if family not in _ARCHITECTURES:
        raise NoGguf(
            f"its model_type is {outer.get('model_type')}, and the export is for Llama, Mistral, "
            "Qwen2, Qwen3, Gemma 1 to 3 and Phi, without experts"
        )
    from transformers import AutoConfig  # It knows the defaults, and the old names of keys.

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().to_dict()
    name, heads = _ARCHITECTURES[family], config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    epsilon = {"attention.layer_norm_rms_epsilon": config.get("rms_norm_eps")}
    if name == "phi2":
        epsilon = {"attention.layer_norm_epsilon": config["layer_norm_eps"]}
    found = GgufArchitecture(
        name=name,
        layers=config["num_hidden_layers"],
        head_dim=head_dim,
        vocab_size=config["vocab_size"],
        is_tied=bool(outer.get("tie_word_embeddings", config.get("tie_word_embeddings"))),
        context=config["max_position_embeddings"],
        metadata={
            "block_count": config["num_hidden_layers"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": heads,
            "attention.head_count_kv": config.get("num_key_value_heads") or heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            **epsilon,
        },
    )
    _require_fixed_options(found, config)
    _read_windows(found, config)
    _read_rope(found, config["rope_parameters"])
    for key, own in (("attn", "attn_logit_softcapping"), ("final", "final_logit_softcapping")):
        if name in ("gemma2", "gemma3") and config.get(own):
            found.metadata[f"{key}_logit_softcapping"] = float(config[own])
    found.metadata["context_length"] = found.context
    return found


def _require_fixed_options(found: GgufArchitecture, config: dict[str, Any]) -> None:
    name = found.name
    activation = config.get("hidden_activation") or config["hidden_act"]
    width = config["hidden_size"] // config["num_attention_heads"]
    scalar = width if found.layers == _LAYERS_OF_27B.get(name) else found.head_dim
    is_gemma, caps = name.startswith("gemma"), ("attn", "final")
    differs = {
        "activation": activation not in (_GELU if is_gemma or name == "phi2" else ("silu",)),
        "attention_bias": name != "llama" and config.get("attention_bias"),
        "head_dim": name in ("qwen2", "phi2", "phi3") and found.head_dim != width,
        "query_pre_attn_scalar": config.get("query_pre_attn_scalar", scalar) != scalar,
        "qk_layernorm": config.get("qk_layernorm"),
        "use_bidirectional_attention": config.get("use_bidirectional_attention"),
        "tie_word_embeddings": found.is_tied if name == "phi2" else is_gemma and not found.is_tied,
        "soft caps": name == "gemma2" and not all(config[f"{c}_logit_softcapping"] for c in caps),
    }
    for option in filter(differs.get, differs):
        raise NoGguf(f"llama.cpp would ignore its {option}")


def _read_windows(found: GgufArchitecture, config: dict[str, Any]) -> None:
    window = config.get("sliding_window")
    kinds = config.get("layer_types") or ["sliding_attention"] * found.layers
    sliding = [bool(window) and kind == "sliding_attention" for kind in kinds]
    every = _FULL_ATTENTION_EVERY.get(found.name)
    if every:
        found.metadata["attention.sliding_window"] = window or found.context
    if every and sliding != [(layer + 1) % every > 0 for layer in range(found.layers)]:
        raise NoGguf("llama.cpp would ignore its layer_types")
    # The other families have no window in llama.cpp, so they are exact only within it.
    if not every and window and any(sliding):
        found.context = min(found.context, window)


def _read_rope(found: GgufArchitecture, rope: dict[str, Any]) -> None:
    if found.name == "gemma3":
        if rope["sliding_attention"] != {"rope_type": "default", "rope_theta": 10_000}:
            raise NoGguf("llama.cpp would ignore the RoPE of its sliding layers")
        rope = rope["full_attention"]
    kind, theta = rope["rope_type"], float(rope["rope_theta"])
    rotated = int(found.head_dim * rope.get("partial_rotary_factor", 1))
    found.metadata |= {"rope.freq_base": theta, "rope.dimension_count": rotated}
    is_plain_yarn = kind == "yarn" and rope.keys() <= {
        "rope_type", "type", "rope_theta", "factor", _ORIGINAL_CONTEXT,
    }  # fmt: skip
    if kind == "linear" or is_plain_yarn:
        found.metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if is_plain_yarn:
            found.metadata["rope.scaling.original_context_length"] = rope[_ORIGINAL_CONTEXT]
    elif kind == "llama3" and found.name == "llama":
        found.tensors["rope_freqs.weight"] = _llama3_factors(rope, theta, rotated)
    elif kind == "longrope" and found.name == "phi3":
        original = rope[_ORIGINAL_CONTEXT]
        stretch = max(1, rope.get("factor") or found.context / original)
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original))
        found.metadata["rope.scaling.attn_factor"] = float(scale)
        found.metadata["rope.scaling.original_context_length"] = original
        # Transformers takes the long factors for a long sequence, but llama.cpp would take them for
        # every sequence once its context is large.
        found.context = min(found.context, original)
        for length in ("short", "long"):
            factors = np.array(rope["short_factor"], np.float32)
            found.tensors[f"rope_factors_{length}.weight"] = factors
    elif kind not in ("default", "dynamic"):  # Within the context, dynamic scaling does nothing.
        raise NoGguf(f"its RoPE scaling, {kind}, has options that llama.cpp would ignore")


def _llama3_factors(rope: dict[str, Any], theta: float, rotated: int) -> NDArray[np.float32]:
    """Return what each frequency is divided by: 1 for the high ones, and ``factor`` for the low."""
    turns = rope[_ORIGINAL_CONTEXT] * theta ** (-np.arange(0, rotated, 2) / rotated) / (2 * math.pi)
    bounds = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.asarray(1 / np.interp(turns, bounds, (1 / rope["factor"], 1)), np.float32)
