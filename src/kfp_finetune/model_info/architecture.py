"""The shape of a decoder that the torchtune back end can build, read from ``config.json``.

A key that is not understood sends the model to the Transformers back end: a network built
without it would run, and be wrong.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.config import read_model_config

_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        "max_position_embeddings": 2048,
        "head_dim": None,
        "attention_bias": False,
        "mlp_bias": False,
    },
    "qwen2": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "head_dim": None,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": None,
        "sliding_window": 4096,
    },
    "gemma2": {
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "phi3": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "head_dim": None,
        "sliding_window": None,
    },
}
"""The optional keys that affect each family, with the defaults of its Transformers config."""
_COMMON_DEFAULTS = {"num_key_value_heads": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_IGNORED_KEYS = {
    "_attn_implementation_autoset", "_from_model_config", "_name_or_path", "architectures",
    "attention_dropout", "auto_map", "bos_token_id", "cache_implementation", "dtype", "embd_pdrop",
    "eos_token_id", "full_attn_mod", "initializer_range", "interpolate_factor", "is_llama_config",
    "max_length", "max_sequence_length", "pad_token_id", "pretraining_tp", "resid_pdrop",
    "sliding_window_size", "torch_dtype", "transformers.js_config", "transformers_version",
    "unsloth_fixed", "unsloth_version", "use_cache",
}  # fmt: skip
_IGNORED_IF_FALSE = {
    "attention_bias", "is_encoder_decoder", "lm_head_bias", "mlp_bias", "rope_interleaved",
    "use_bidirectional_attention", "use_mrope",
}  # fmt: skip
"""Flags of other families. One that is true may mean a custom model, so it is not ignored."""
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_ROPE_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT},
    "longrope": {"short_factor", "long_factor", _ORIGINAL_CONTEXT},
}

FAMILIES = tuple(_DEFAULTS)


class UnsupportedArchitecture(ModelError):
    """The torchtune back end cannot build this model."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The model's config.json has {what}, which the torchtune back end cannot build. "
            "Use backend=auto."
        )
        self.what = what


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes and options of a decoder of one of the :data:`FAMILIES`."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_type: str
    rope_theta: float
    rope_scaling: dict[str, Any]
    rotary_dim: int
    """How many elements of each head RoPE rotates."""
    sliding_windows: tuple[int | None, ...]
    """For each layer, how many of the latest tokens a token attends to. None means all."""
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None


def read_architecture(folder: Path) -> Architecture:
    """Read the architecture of the model in a folder."""
    # Each key is popped as it is understood, so that those left at the end are the unknown ones.
    config = read_model_config(folder)
    if (family := config.pop("model_type", None)) not in FAMILIES:
        raise UnsupportedArchitecture(f"the model_type {family!r}")
    if missing := [name for name in (*_SIZES, "num_attention_heads") if name not in config]:
        raise UnsupportedArchitecture(f"no {missing[0]}")
    options = {
        name: config.pop(name, value)
        for name, value in (_COMMON_DEFAULTS | _DEFAULTS[family]).items()
    }
    vocab_size, hidden_size, intermediate_size, num_layers = map(config.pop, _SIZES)
    num_heads = config.pop("num_attention_heads")
    head_dim = options["head_dim"] or hidden_size // num_heads

    activation = options.get("hidden_activation", config.pop("hidden_act", "silu"))
    if activation not in (("gelu_pytorch_tanh",) if family == "gemma2" else ("silu", "swish")):
        raise UnsupportedArchitecture(f"the activation {activation!r}")
    old_style, new_style = config.pop("rope_scaling", None), config.pop("rope_parameters", None)
    rope = dict(old_style or new_style or {})
    theta = rope.pop("rope_theta", config.pop("rope_theta", 10_000.0))
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    rotary_fraction = 1.0
    if family == "phi3":
        rotary_fraction = rope.pop("partial_rotary_factor", options["partial_rotary_factor"])
        if rope_type == "longrope":
            rope[_ORIGINAL_CONTEXT] = options[_ORIGINAL_CONTEXT]
    if _ROPE_KEYS.get(rope_type) != set(rope):
        raise UnsupportedArchitecture(f"the RoPE scaling {rope_type!r} with {sorted(rope)}")
    if unknown := sorted(
        name
        for name, value in config.items()
        if name not in _IGNORED_KEYS
        and value is not None
        and (value or name not in _IGNORED_IF_FALSE)
    ):
        raise UnsupportedArchitecture(f"keys that are not understood ({', '.join(unknown)})")

    return Architecture(
        family=family,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=options["num_key_value_heads"] or num_heads,
        head_dim=head_dim,
        context_length=options["max_position_embeddings"],
        norm_eps=options["rms_norm_eps"],
        attention_bias=options.get("attention_bias", False),
        mlp_bias=options.get("mlp_bias", False),
        tied_embeddings=options["tie_word_embeddings"],
        rope_type=rope_type,
        rope_theta=theta,
        rope_scaling=rope,
        rotary_dim=int(head_dim * rotary_fraction),
        sliding_windows=_sliding_windows(family, options, num_layers),
        attention_scale=options.get("query_pre_attn_scalar", head_dim) ** -0.5,
        attention_softcap=options.get("attn_logit_softcapping"),
        logit_softcap=options.get("final_logit_softcapping"),
    )


def _sliding_windows(family: str, options: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = options.get("sliding_window") if options.get("use_sliding_window", True) else None
    if kinds := options.get("layer_types"):
        if len(kinds) != layers or set(kinds) - {"sliding_attention", "full_attention"}:
            raise UnsupportedArchitecture(f"the layer_types {sorted(set(kinds))}")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    # Gemma 2 has a window in every other layer, and Qwen2 from max_window_layers on.
    sliding = range(options.get("max_window_layers", 0), layers, 2 if family == "gemma2" else 1)
    return tuple(window if layer in sliding else None for layer in range(layers))
