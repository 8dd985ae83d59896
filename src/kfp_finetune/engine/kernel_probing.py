"""Checking FlexAttention and compiled code against eager code, before all ranks or none use it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.core.logs import log
from kfp_finetune.data.trie import build_trie
from kfp_finetune.engine.attention.sdpa import SdpaTrieAttention
from kfp_finetune.engine.batch import ModelInput
from kfp_finetune.engine.loss import weighted_cross_entropy
from kfp_finetune.engine.probing import SHARED_TOKENS, branching_rows, tolerance_of
from kfp_finetune.engine.replica import Replica
from kfp_finetune.model_info.backend import Backend
from kfp_finetune.models import compiler, kernels, nf4
from kfp_finetune.models.network import AttentionSpec, LMHead, local_shard


def probe_gpu_kernels(replica: Replica, backend: Backend) -> None:
    """Turn on FlexAttention and compiled kernels, each if it matches eager code on this device."""
    # FlexAttention imports the compiler, which takes seconds.
    from kfp_finetune.engine.attention.flex import FlexTrieAttention

    network = replica.network
    device = network.device
    same = functools.partial(_functions_agree, device=device, backward=bool(replica.weights))
    attention_kinds = set() if network.padded_reason else _attention_kinds(replica)

    def flex_agrees() -> bool:
        trie = build_trie(branching_rows(1000, shared=150, own=140))
        for (spec, dtype, sizes), past in itertools.product(attention_kinds, (0, 200)):
            lengths = [len(trie.tokens) + extra for extra in (0, past, past)]
            shapes = [(heads, n, dim) for (heads, dim), n in zip(sizes, lengths, strict=True)]
            sdpa, flex = (
                functools.partial(kind(trie, device, past), 0, spec=spec)
                for kind in (SdpaTrieAttention, FlexTrieAttention)
            )
            with network.autocast(device):
                if not same(sdpa, flex, shapes=shapes, dtype=dtype):
                    return False
        return True

    def compiled_agrees() -> bool:
        eager, compiled = (functools.partial(_use_all_kernels, compiled=c) for c in (False, True))
        return same(eager, compiled, shapes=[(37, 4, 32)], dtype=network.compute_dtype)

    if attention_kinds and _passes_on_all_ranks(replica, "FlexAttention", flex_agrees):
        replica.attention = FlexTrieAttention
    if not _passes_on_all_ranks(replica, "torch.compile", compiled_agrees):
        return
    network.compile_kernels()
    # Transformers collects the routers' logits with hooks, which compiled code would not run.
    is_plain = not network.padded_reason and not network.router_loss
    if backend.name == "transformers" and replica.weights and is_plain:
        _probe_compiled_blocks(replica)


def _probe_compiled_blocks(replica: Replica) -> None:
    """Compile a Transformers model's blocks, if that leaves the gradients as they are."""
    from kfp_finetune.models.transformers_backend import TransformersNetwork

    network = replica.network
    assert isinstance(network, TransformersNetwork)
    rows = branching_rows(network.vocab_size, shared=SHARED_TOKENS, own=21)
    inputs = ModelInput(rows, network.device, SdpaTrieAttention)
    keep = np.arange(len(inputs.ids))
    weights = torch.full((len(keep),), 1 / len(keep), device=network.device)

    def gradient_norms(*, compiled: bool) -> Tensor:
        network.compiles_blocks = compiled
        head_fn = functools.partial(weighted_cross_entropy, targets=inputs.ids, weights=weights)
        inputs.run(network, keep, head_fn).backward()
        gradients = (w.grad for w in replica.weights.values() if w.grad is not None)
        norms = torch.stack([local_shard(gradient).norm() for gradient in gradients])
        network.zero_grad()
        return norms

    def blocks_agree() -> bool:
        expected, found = (gradient_norms(compiled=each) for each in (False, True))
        tolerance = tolerance_of(network.compute_dtype)
        return bool((found - expected).norm() <= tolerance * expected.norm())

    # A rank that went on after an error would leave FSDP's collectives half done. So a sharded
    # block whose forward pass fails to compile runs eagerly, and any other error ends the job.
    network.compiles_blocks = _passes_on_all_ranks(
        replica, "compiled blocks", blocks_agree, may_raise=not replica.is_sharded
    )
    network.zero_grad()


_AttentionKind = tuple[AttentionSpec, torch.dtype, tuple[tuple[int, int], ...]]
"""A layer's spec and dtype, and ``(heads, head_dim)`` of each of its q, k and v."""


def _attention_kinds(replica: Replica) -> set[_AttentionKind]:
    """Run a few tokens to find the distinct kinds of attention that the layers use."""
    network = replica.network
    kinds: set[_AttentionKind] = set()
    inputs = ModelInput(branching_rows(network.vocab_size, 1, 1), network.device, SdpaTrieAttention)

    def record(layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        assert inputs.attention
        kinds.add((spec, v.dtype, tuple((len(x), x.shape[2]) for x in (q, k, v))))
        return inputs.attention(layer, q, k, v, spec)

    with torch.no_grad():
        network(inputs.ids, inputs.positions, record, inputs.positions[:1], lambda x, _: x)
    replica.reshard()
    return kinds


def _use_all_kernels(x: Tensor, compiled: bool) -> Tensor:
    """Pass ``x [tokens, heads, 32]`` through every kernel that can be compiled."""
    angles = x.detach()[:, :1, :16].float()
    constants = x.detach().flatten(0, 1)
    x = kernels.apply_rope(x, angles.cos(), angles.sin(), compiled)
    x = kernels.gated_activation(x, x + 1, False, compiled)
    x = kernels.rms_norm(x, constants[0], 1e-6, compiled).flatten(0, 1)
    x = x + nf4.unpack(nf4.pack(constants.repeat(1, 4)), 32, x.dtype, compiled=compiled)
    targets = torch.arange(len(x), device=x.device)
    weights = torch.full((len(x),), 1 / len(x), device=x.device)
    return x * weighted_cross_entropy(x, LMHead(constants / 8, compiled=compiled), targets, weights)


def _passes_on_all_ranks(
    replica: Replica, feature: str, check: Callable[[], bool], *, may_raise: bool = True
) -> bool:
    trial = compiler.on_trial() if may_raise else contextlib.nullcontext()
    try:
        with replica.ranks.reporting_progress(), trial:
            fault = "" if check() else "its results differ from those of eager code"
    except Exception as error:  # A compiler fails in many ways, most often because gcc is missing.
        if not may_raise:
            error.add_note(f"This happened while trying {feature}. Set compile=false to skip that.")
            raise
        first_line = str(error).strip().partition("\n")[0]
        fault = f"{type(error).__name__}: {first_line}"
    if fault := max(replica.ranks.all_gather(fault)):
        log.warning("Not using %s (%s). Results are the same, and slower.", feature, fault)
    return not fault


def _functions_agree(
    *functions: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
    backward: bool,
) -> bool:
    """Return whether two functions give the same output, and gradients, for random inputs."""
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(backward)
        for shape in shapes
    ]
    results = []
    for function in functions:
        output = function(*inputs)
        result = [output]
        if backward:
            # Unequal weights keep errors from cancelling, as they might in a plain sum.
            weights = torch.arange(output.numel(), device=device).sin().view(output.shape)
            result += torch.autograd.grad((output.float() * weights).sum(), inputs)
        results.append(result)
    return all(
        (a.float() - b.float()).norm() <= tolerance_of(dtype) * a.float().norm()
        for a, b in zip(*results, strict=True)
    )
