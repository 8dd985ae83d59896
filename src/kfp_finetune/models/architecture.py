"""A network's shape, read from the checkpoint's ``config.json``.

A key that is not understood is refused: a network built without it would run, and be wrong.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_finetune.data.tokenizer import read_model_config
from kfp_finetune.errors import ModelError

_REQUIRED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0, None),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "is_encoder_decoder": (False, None),
}
_WITHOUT_EFFECT = {
    "_attn_implementation_autoset",
    "_from_model_config",
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "is_llama_config",
    "max_length",
    "max_sequence_length",
    "pad_token_id",
    "pretraining_tp",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
}
_ROPE_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A Llama decoder."""

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_type: str
    rope_theta: float
    rope_scaling: dict[str, float]


def read_architecture(folder: Path) -> Architecture:
    """The architecture of the model in a folder. Defaults are those of ``LlamaConfig``."""
    config = read_model_config(folder)

    def refuse(what: str, fix: str = "Choose a model without it.") -> ModelError:
        return ModelError(f"The model's config.json has {what}. {fix}")

    if (family := config.pop("model_type", None)) != "llama":
        raise refuse(
            f"model_type {family!r}, and only the Llama family can be trained",
            "Choose a model whose type is llama, such as Llama 2, Llama 3 or SmolLM2.",
        )
    if config.pop("quantization_config", None):
        raise refuse("quantised weights", "Use the model that they were made from.")
    for name, allowed in _REQUIRED_VALUES.items():
        if (value := config.pop(name, allowed[0])) not in allowed:
            raise refuse(f"{name}={value!r}, and only {allowed[0]!r} is supported")

    old_style, new_style = config.pop("rope_scaling", None), config.pop("rope_parameters", None)
    rope = dict(old_style or new_style or {})
    theta = rope.pop("rope_theta", config.pop("rope_theta", 10_000.0))
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    if _ROPE_KEYS.get(rope_type) != set(rope):
        raise refuse(f"the RoPE scaling {rope_type!r} with {sorted(rope)}, which is not supported")

    try:
        width, heads = config.pop("hidden_size"), config.pop("num_attention_heads")
        architecture = Architecture(
            vocabulary=config.pop("vocab_size"),
            width=width,
            mlp_width=config.pop("intermediate_size"),
            layers=config.pop("num_hidden_layers"),
            heads=heads,
            kv_heads=config.pop("num_key_value_heads", None) or heads,
            head_width=config.pop("head_dim", None) or width // heads,
            context=config.pop("max_position_embeddings", 2048),
            norm_eps=config.pop("rms_norm_eps", 1e-6),
            attention_bias=config.pop("attention_bias", False),
            mlp_bias=config.pop("mlp_bias", False),
            tied_embeddings=config.pop("tie_word_embeddings", False),
            rope_type=rope_type,
            rope_theta=theta,
            rope_scaling=rope,
        )
    except KeyError as missing:
        raise refuse(f"no {missing}", "Save the model again with save_pretrained.") from None
    if unknown := sorted(
        k for k, v in config.items() if k not in _WITHOUT_EFFECT and v is not None
    ):
        raise refuse(
            f"keys that are not understood ({', '.join(unknown)})",
            "If they do not change the network, remove them from a copy of the model.",
        )
    return architecture
