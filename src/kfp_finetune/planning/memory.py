"""How much memory a rank needs, by arithmetic alone. docs/memory.md has the method."""

import dataclasses
import math
from dataclasses import dataclass

from kfp_finetune.planning.limits import CHUNK_LOGITS, GPU_CHUNKS, KEPT, STAGED_BYTES
from kfp_finetune.records import DataReport
from kfp_finetune.settings import TrainingSettings

_PROCESS = 0.55e9
"""Python with torch and torchtune."""
_TRANSFORMERS = 0.2e9
"""Its modelling code, and the pass that tries a model."""
_GPU_CONTEXT = 1.2e9
"""CUDA's and NCCL's own."""
_SLACK = 1.15
"""What an allocator holds beyond the activations that are alive."""
_NF4_BYTES = 36 / 64


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A network, in numbers of values."""

    parameters: int
    adapter: int
    linear: int
    """The parameters that QLoRA packs."""
    largest: int
    block: int
    outside_blocks: int
    layers: int
    width: int
    vocabulary: int
    kept: int
    """For each token, by each block, for the backward pass."""
    keys: int
    """A token's keys and values in one block."""
    scores: int = 0
    """Heads that also keep a score for each pair of tokens."""
    is_torchtune: bool = True
    has_experts: bool = False
    """Whether it has stacked experts, which Transformers must load and save as a whole model."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """What is asked of a network, and of how many ranks."""

    method: str
    """Empty for an evaluation."""
    value_bytes: int
    ranks: int
    on_gpu: bool
    longest_row: int
    step_tokens: float = float("inf")
    """Over all ranks, in one of the larger steps."""
    moments: int = 2
    """Values that the optimiser keeps for a parameter."""
    answer_tokens: int = 0
    """In the key-value cache."""


def trained(network: Footprint, work: Work) -> int:
    """Parameters. An adapter that has not been built is taken to be a typical one."""
    if work.method in ("full", ""):
        return network.parameters if work.method else 0
    return network.adapter or network.linear // 150


def state_bytes(network: Footprint, work: Work) -> float:
    """Weights, gradients and optimiser."""
    frozen = 0.0 if work.method == "full" else network.parameters * work.value_bytes
    if work.method.startswith("q"):
        frozen -= network.linear * (work.value_bytes - _NF4_BYTES)
    return frozen + trained(network, work) * 4 * (2 + work.moments)


def device_bytes(
    network: Footprint, work: Work, budget: int, *, sharded: bool, recompute: bool, offload: bool
) -> float:
    """The peak of one rank: its GPU's memory, or on a CPU that of its process."""
    size, is_full = work.value_bytes, work.method == "full"
    share = 1 / work.ranks if sharded else 1
    held = 0.0 if offload else state_bytes(network, work) * share
    if sharded:  # Two blocks are whole at a time, beside the embeddings; so are their gradients.
        held += (2 * network.block + network.outside_blocks) * (size + 4 * is_full)
    elif is_full and size < 4:
        held += network.parameters * size  # Autocast's copies.

    tokens = max(work.longest_row, min(budget, work.step_tokens / work.ranks))
    block = tokens * (network.kept * size + network.scores * work.longest_row * 6)
    if not work.method:
        cached = work.answer_tokens * network.keys * size
        passing = block + (cached + tokens * network.keys * size) * network.layers
    elif recompute:
        passing = 2 * block + tokens * network.width * network.layers * (4 if is_full else size)
    else:
        passing = block * (network.layers + 1)
    chunk = CHUNK_LOGITS * (GPU_CHUNKS if work.on_gpu else 1)
    passing += min(chunk, tokens * network.vocabulary) * (4 if size == 4 else 8)
    passing += 2 * 4 * network.largest * is_full  # The head's and the embeddings' gradients.
    if work.on_gpu:
        return _GPU_CONTEXT + held + _SLACK * passing
    staged = trained(network, work) * 4 * (1 + work.moments) * share
    return _process(network) + held + staged * (staged <= STAGED_BYTES) + _SLACK * passing


def export_bytes(network: Footprint, work: Work, shard_bytes: int) -> float:
    """Main memory of a rank that merges and writes the model."""
    whole = network.parameters * work.value_bytes
    held = 2 * whole if network.has_experts else min(shard_bytes, whole)
    return _process(network) + held + 2 * 4 * network.largest


def host_bytes(network: Footprint, work: Work, *, offload: bool) -> float:
    """Main memory of a rank that loads a model, and trains it on a GPU."""
    loading = network.parameters * work.value_bytes if network.has_experts else 4 * network.largest
    return _process(network) + loading + offload * state_bytes(network, work) / work.ranks


def _process(network: Footprint) -> float:
    return _PROCESS + _TRANSFORMERS * (not network.is_torchtune)


def store_bytes(network: Footprint, work: Work, export: str) -> float:
    """Checkpoints at their most, with the export beside them."""
    count = trained(network, work)
    merged = network.parameters * work.value_bytes * (export != "adapter")
    adapter = 4 * count * (work.method != "full" and export != "merged")
    checkpoint = 4 * count * (1 + work.moments)
    return (KEPT + 1) * checkpoint + max(checkpoint, merged + adapter)


def training_work(work: Work, settings: TrainingSettings, data: DataReport) -> Work:
    """Work on the same ranks that trains."""
    rows = min(settings.batch_size, data.train_rows)
    computed = data.train_tokens / data.train_rows * (1 - data.prefix_share)
    return dataclasses.replace(
        work,
        method=settings.method,
        moments=settings.moments,
        # Lengths vary, and each rank computes a shared prefix for itself.
        step_tokens=computed * (rows + math.sqrt(rows)) + data.longest_row * (work.ranks - 1),
    )
