"""Estimating by arithmetic how much memory a rank needs. docs/memory.md explains the method."""

import math
from dataclasses import dataclass, replace

from kfp_finetune.model_info.method import Method
from kfp_finetune.planning.limits import (
    CACHE_FACTOR,
    CHECKPOINT_FILE_BYTES,
    CHECKPOINTS_KEPT,
    CHUNK_LOGITS,
    GPU_CHUNK_FACTOR,
    GPU_CONTEXT_BYTES,
    MAX_BATCH_ROWS,
    MAX_STAGED_BYTES,
)
from kfp_finetune.records import DataReport
from kfp_finetune.settings.training import GRPO_NEW_TOKENS, TrainingSettings

_PROCESS_BYTES = 0.55e9
"""The size of a Python process that has imported torch and torchtune."""
_TRANSFORMERS_BYTES = 0.2e9
"""What Transformers' modelling code and the probe of a model add to that."""
_ALLOCATOR_OVERHEAD = 1.15
"""An allocator holds this many times the size of the activations that are alive."""
_NF4_BYTES = 36 / 64
"""A block of 64 values takes 32 bytes of codes and a 4-byte scale."""
_UNPACKING_BYTES = 8
"""What each value of an NF4 weight takes while eager code unpacks it."""
_FP32_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes of a network, counted in values and not in bytes."""

    parameters: int
    """The parameters of the base model, without the adapter."""
    adapter_parameters: int
    linear_parameters: int
    """The parameters that QLoRA quantises."""
    largest_weight: int
    largest_linear: int
    largest_block: int
    outside_blocks: int
    """The parameters of the embeddings, the final norm and the head."""
    num_layers: int
    hidden_size: int
    vocab_size: int
    activations_per_token: int
    """What one block saves for its backward pass."""
    kv_per_token: int
    """The keys and values in one block."""
    heads_with_scores: int
    """How many heads also save a score for each pair of tokens, as unfused attention does."""
    uses_transformers: bool
    experts: int = 0
    """How many experts each layer of a mixture has."""
    expert_parameters: int = 0
    """The part of ``linear_parameters`` that belongs to them."""
    idle_parameters: int = 0
    """The part of those that a token does not pass through."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a network is asked to do, and on how many ranks."""

    method: Method | None
    """How the network is trained, or None if it is only evaluated."""
    dtype_bytes: int
    ranks: int
    nodes: int = 1
    on_gpu: bool
    longest_row: int
    step_tokens: float = math.inf
    """The tokens that all ranks together compute in one of the larger steps."""
    prefers_one_pass: bool = False
    """Whether a step that takes several passes must run them all forward twice."""
    moments: int = 2
    """How many values the optimiser keeps for each parameter."""
    answered_rows: int = 0
    """The rows that all ranks together generate answers to."""


def estimate_step(
    data: DataReport, settings: TrainingSettings, ranks: int, new_tokens: int | None = None
) -> tuple[int, float]:
    """Estimate :attr:`Workload.longest_row` and ``step_tokens`` from the training rows' lengths.

    ``new_tokens`` is the length that the answers which GRPO samples may have, if that is known.
    """
    rows = min(settings.rows_per_step(), data.train_rows)
    longest, per_row = (
        data.longest_row,
        data.train_tokens / data.train_rows * (1 - data.prefix_share),
    )
    if data.objective == "grpo":
        longest += new_tokens or GRPO_NEW_TOKENS
        per_row += settings.group_size * (new_tokens or GRPO_NEW_TOKENS)
    # The square root allows for longer rows than usual. Each further rank computes a shared prefix
    # again, which is at most as long as the longest row.
    return longest, per_row * (rows + math.sqrt(rows)) + longest * (ranks - 1)


def trained_parameters(network: Footprint, work: Workload) -> int:
    """Count the trained parameters. An adapter that has not been built is taken to be typical."""
    if work.method is None:
        return 0
    if work.method is Method.FULL:
        return network.parameters
    return network.adapter_parameters or network.linear_parameters // 150


def state_bytes(network: Footprint, work: Workload) -> float:
    """Return the size of the weights, the gradients and the optimiser's state, unsharded."""
    frozen = 0.0 if work.method is Method.FULL else network.parameters * work.dtype_bytes
    if work.method and work.method.is_quantized:
        frozen -= network.linear_parameters * (work.dtype_bytes - _NF4_BYTES)
    return frozen + trained_parameters(network, work) * _FP32_BYTES * (2 + work.moments)


def device_bytes(
    network: Footprint,
    work: Workload,
    micro_batch_tokens: int,
    *,
    shards: int | None,
    checkpointing: bool,
    offload: bool,
    keeps_weights: bool,
    keeps_gradients: bool,
) -> float:
    """Return the peak of one rank: of its GPU's memory, or on a CPU of its process.

    ``shards`` is the number of ranks that share one copy of the model, or None without FSDP.
    """
    size = work.dtype_bytes
    is_full = work.method is Method.FULL
    network = _padded(network, shards or 1)
    resident = 0.0 if offload else state_bytes(network, work) / (shards or 1)
    if shards:
        # FSDP has two blocks and the embeddings gathered at a time, with their fp32 gradients.
        gathered = 2 * network.largest_block + network.outside_blocks
        resident += gathered * (size + _FP32_BYTES if is_full else size)
        if keeps_weights:
            resident += (network.parameters + network.adapter_parameters) * size
        if keeps_gradients:
            resident += trained_parameters(network, work) * _FP32_BYTES
    elif is_full and size < _FP32_BYTES:
        resident += network.parameters * size  # Autocast keeps a 16-bit copy of each weight.

    transient = _ALLOCATOR_OVERHEAD * _activation_bytes(
        network, work, micro_batch_tokens, checkpointing
    )
    if work.on_gpu:
        return GPU_CONTEXT_BYTES + resident + transient
    staged = _checkpoint_bytes(network, work) / work.ranks
    if staged > MAX_STAGED_BYTES:
        staged = 0
    return _process_bytes(network) + resident + staged + transient


def export_bytes(network: Footprint, work: Workload, shard_bytes: int) -> float:
    """Return the main memory of a rank that merges and writes the model."""
    whole = network.parameters * work.dtype_bytes
    return _process_bytes(network) + min(shard_bytes, whole) + 2 * _reading_bytes(network)


def host_bytes(network: Footprint, work: Workload, *, offloaded_shards: int | None) -> float:
    """Return the main memory of a rank that loads a model and runs it on a GPU."""
    offloaded = 0.0
    if offloaded_shards:
        state = state_bytes(_padded(network, offloaded_shards), work)
        offloaded = _ALLOCATOR_OVERHEAD * state / offloaded_shards
    one_file = CHECKPOINT_FILE_BYTES + _FP32_BYTES * network.largest_weight
    saving = min(one_file, _checkpoint_bytes(network, work) / work.ranks)
    return _process_bytes(network) + max(_reading_bytes(network), saving) + offloaded


def store_bytes(network: Footprint, work: Workload, export: str) -> float:
    """Return the most that the checkpoints and the export take in the store."""
    exported = 0
    if export != "adapter":
        exported += network.parameters * work.dtype_bytes
    if work.method is not Method.FULL:  # The adapter is kept under any export.
        exported += _FP32_BYTES * trained_parameters(network, work)
    checkpoint = _checkpoint_bytes(network, work)
    # Beside the newest checkpoints and the best, either a new one or the export is being written.
    return (CHECKPOINTS_KEPT + 1) * checkpoint + max(checkpoint, exported)


def _activation_bytes(
    network: Footprint, work: Workload, micro_batch_tokens: int, checkpointing: bool
) -> float:
    size = work.dtype_bytes
    is_full = work.method is Method.FULL
    tokens = max(work.longest_row, min(micro_batch_tokens, work.step_tokens / work.ranks))
    scores = network.heads_with_scores * work.longest_row * 6  # Each is kept in fp32 and in bf16.
    one_block = tokens * (network.activations_per_token * size + scores)
    if work.method is None:
        rows = min(MAX_BATCH_ROWS, math.ceil(work.answered_rows / work.ranks))
        cached = min(rows * work.longest_row, CACHE_FACTOR * micro_batch_tokens)
        # Generation holds its keys in fp32.
        keys_and_values = cached * (size + _FP32_BYTES) / 2 + tokens * size
        total = one_block + keys_and_values * network.kv_per_token * network.num_layers
    elif checkpointing:
        block_inputs = tokens * network.hidden_size * network.num_layers
        total = 2 * one_block + block_inputs * (_FP32_BYTES if is_full else size)
    else:
        total = one_block * (network.num_layers + 1)
    chunk = CHUNK_LOGITS * (GPU_CHUNK_FACTOR if work.on_gpu else 1)
    # Under bf16, a chunk of logits also has an fp32 copy and a bf16 gradient.
    total += min(chunk, tokens * network.vocab_size) * (4 if size == _FP32_BYTES else 8)
    if is_full:  # The head and the embeddings each have a temporary gradient.
        total += 2 * _FP32_BYTES * network.largest_weight
    elif work.method:  # One layer's experts have a copy with the adapter added, and its gradient.
        total += 2 * size * network.expert_parameters / max(1, network.num_layers)
    if work.method and work.method.is_quantized:
        total += _UNPACKING_BYTES * network.largest_linear
    return total


def _padded(network: Footprint, shards: int) -> Footprint:
    """FSDP gives each rank equally many whole experts, so 8 on 16 ranks take the room of 16."""
    if not network.experts:
        return network
    padding = network.expert_parameters * (-network.experts % shards) // network.experts
    return replace(
        network,
        parameters=network.parameters + padding,
        linear_parameters=network.linear_parameters + padding,
        largest_block=network.largest_block + padding // network.num_layers,
    )


def _reading_bytes(network: Footprint) -> int:
    """Reading one weight takes this much. A layer's experts are read, stacked and then joined."""
    return (3 if network.experts else 1) * _FP32_BYTES * network.largest_weight


def _checkpoint_bytes(network: Footprint, work: Workload) -> int:
    return trained_parameters(network, work) * _FP32_BYTES * (1 + work.moments)


def _process_bytes(network: Footprint) -> float:
    return _PROCESS_BYTES + (_TRANSFORMERS_BYTES if network.uses_transformers else 0)
