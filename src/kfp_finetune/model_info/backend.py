"""Which back end builds a model, and which models none can train. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.architecture import (
    FAMILIES,
    UnsupportedArchitecture,
    read_architecture,
)
from kfp_finetune.model_info.config import read_model_config, text_config


@dataclass(frozen=True, kw_only=True)
class Backend:
    """How one model is built."""

    name: Literal["torchtune", "transformers"]
    reason: str
    trust_remote_code: bool = False
    rows_alone: bool = False
    """Whether a token's state depends on the length of its row, as it does under LongRoPE."""


def choose_backend(
    folder: Path, backend: str = "auto", *, trust_remote_code: bool = False, longest_row: int = 0
) -> Backend:
    """Take the torchtune back end if it can build the model exactly, or the one asked for."""
    config = read_model_config(folder)
    _require_trainable(config, trust_remote_code)
    rows_alone = longest_row > (short_context(config) or longest_row)
    try:
        if trust_remote_code and _has_code(config):
            raise UnsupportedArchitecture("code of its own")
        if rows_alone:
            raise UnsupportedArchitecture(
                f"a RoPE that changes after {short_context(config)} tokens"
            )
        family = read_architecture(folder).family
        if backend != "transformers":
            return Backend(name="torchtune", reason=f"it builds the {family} family")
        reason = "as set"
    except UnsupportedArchitecture as refusal:
        if backend == "torchtune":
            raise
        reason = f"config.json has {refusal.what}"
    return Backend(
        name="transformers",
        reason=reason,
        trust_remote_code=trust_remote_code,
        rows_alone=rows_alone,
    )


def short_context(config: dict[str, Any]) -> int | None:
    """Under LongRoPE, the longest row that is rotated by the short factors."""
    text, name = text_config(config), "original_max_position_embeddings"
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return text.get(name) or rope.get(name) if "long_factor" in rope else None


def _has_code(config: dict[str, Any]) -> bool:
    return "AutoModelForCausalLM" in (config.get("auto_map") or {})


def _require_trainable(config: dict[str, Any], trust_remote_code: bool) -> None:
    if quantised := config.get("quantization_config") or config.get("quantization"):
        how = f" ({quantised['quant_method']})" if "quant_method" in quantised else ""
        raise ModelError(
            f"The model's weights are already quantised{how}. Give the model that they were "
            "made from; method=qlora quantises it as it is loaded."
        )
    if (family := config.get("model_type")) in FAMILIES:
        return
    if _has_code(config) and trust_remote_code:
        return
    from transformers.models.auto import modeling_auto as names  # Takes seconds to import.

    is_causal = family in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    advice = "Choose a causal language model, such as Llama, Qwen, Gemma or GPT-2."
    if _has_code(config) and not is_causal:
        raise ModelError(
            f"Transformers does not know the model_type {family!r}; the model brings code of its "
            "own. If you have read that code and trust it, set trust_remote_code."
        )
    if config.get("is_encoder_decoder") or (
        family in names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES and not is_causal
    ):
        raise ModelError(f"The model is an encoder-decoder ({family}). {advice}")
    if family in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder"):
        raise ModelError(f"The model is an encoder ({family}), which writes no text. {advice}")
    if not is_causal:
        raise ModelError(
            f"Transformers has no causal language model of the model_type {family!r}. {advice} "
            "For a very new one, upgrade transformers."
        )
