"""What a PEFT adapter's folder says about it. This needs no torch."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path

from kfp_finetune.errors import ModelError
from kfp_finetune.storage.sources.models import ADAPTER_FILES

PEFT_PREFIX = "base_model.model."
_PARTS = (".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector")
_VARIANTS = (
    "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens",
    "target_parameters", "use_qalora",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """A LoRA or DoRA adapter."""

    rank: int
    alpha: float
    dora: bool
    layers: tuple[str, ...]


def read_adapter(folder: Path) -> AdapterConfig:
    """Describe an adapter, or refuse one that cannot be applied here as PEFT would apply it."""
    try:
        config = json.loads((folder / ADAPTER_FILES[0]).read_bytes())
        with (folder / ADAPTER_FILES[1]).open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            names = json.loads(file.read(min(length, 1 << 26))).keys() - {"__metadata__"}
    except (ValueError, struct.error, AttributeError):
        raise ModelError(f"The adapter {folder} is damaged or cut off. Copy it again.") from None
    if (
        config.get("peft_type") != "LORA"
        or not all(name.endswith(_PARTS) and ".lm_head." not in name for name in names)
        or any(map(config.get, _VARIANTS))
        or str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
    ):
        raise ModelError(
            f"{folder} is not a plain LoRA or DoRA adapter of linear layers. Merge it with PEFT's "
            "merge_and_unload, and give the result as the model."
        )
    layers = {name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in names}
    return AdapterConfig(
        rank=config["r"],
        alpha=config["lora_alpha"] * (math.sqrt(config["r"]) if config.get("use_rslora") else 1),
        dora=any(name.endswith(_PARTS[-1]) for name in names),  # torchtune's config does not say.
        layers=tuple(sorted(layers)),
    )
