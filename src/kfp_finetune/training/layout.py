"""How a model is spread over its ranks, from an estimate of the memory that it needs."""

from dataclasses import dataclass
from typing import Literal

from kfp_finetune.models.architecture import Architecture
from kfp_finetune.settings.groups import ComputeSettings

_WEIGHTS_SHARE = 0.6
"""Of a device's memory: the rest is for activations, logits and the allocator's slack."""
_USABLE_SHARE = 0.85
_TRAINED_BYTES = 16
"""A trained weight, its gradient and Adam's two moments, all in fp32."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The settings of the same names, worked out."""

    parallelism: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    cpu_offload: bool = False
    reason: str = ""


def choose_layout(
    settings: ComputeSettings,
    shape: Architecture,
    *,
    trained: int,
    frozen: int,
    value_bytes: int,
    budget: int,
    ranks: int,
    memory: int,
    on_gpu: bool,
) -> Layout:
    """Take the fastest layout that fits: DDP, then FSDP, then FSDP with CPU offload.

    Args:
        settings: Whatever is not ``auto`` there is obeyed.
        shape: The network.
        trained: Parameters that are trained; 0 for an evaluation.
        frozen: Parameters that are not.
        value_bytes: Size of a frozen weight or an activation.
        budget: Tokens in a micro-batch.
        ranks: Processes in all.
        memory: Bytes that the smallest rank has.
        on_gpu: Whether that memory is a GPU's.
    """
    state = trained * _TRAINED_BYTES + frozen * value_bytes
    room = _WEIGHTS_SHARE * memory
    offload = settings.cpu_offload
    if offload is None:
        offload = (
            on_gpu and settings.parallelism != "ddp" and state / ranks > _USABLE_SHARE * memory
        )
    sharded = settings.parallelism == "fsdp" or offload
    if settings.parallelism == "auto" and ranks > 1 and state > room:
        sharded = True

    held = 0 if offload else state / ranks if sharded else state
    # What a layer keeps for its backward pass, counted from the tensors of a Llama block.
    activations = budget * shape.layers * (12 * shape.width + 5 * shape.mlp_width) * value_bytes
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = held + activations > _USABLE_SHARE * memory

    what = "weights, gradients and optimiser" if trained else "weights"
    reason = f"{what} take {state / 1e9:.3g} GB, and a rank has {memory / 1e9:.3g} GB"
    if settings.parallelism != "auto":
        reason = f"as set; {reason}"
    return Layout(
        parallelism="fsdp" if sharded else "ddp",
        activation_checkpointing=recompute and trained > 0,
        cpu_offload=offload,
        reason=reason,
    )
