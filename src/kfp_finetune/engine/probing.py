"""Checking each shortcut on a few tokens before a model relies on it.

All ranks reach the same decision: a shortcut that fails on one rank is used by none.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.core.logs import log
from kfp_finetune.data.trie import Ids
from kfp_finetune.engine.attention.base import TrieAttention
from kfp_finetune.engine.attention.sdpa import SdpaTrieAttention
from kfp_finetune.engine.batch import ModelInput
from kfp_finetune.engine.loss import weighted_cross_entropy
from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.backend import Backend
from kfp_finetune.models.network import AttentionSpec, LMHead

SHARED_TOKENS = 4
_FP16_LIMIT = torch.finfo(torch.float16).max / 4
"""Other rows, and training, may give larger activations than a probe does."""


def has_room_in_fp16(replica: Replica, backend: Backend) -> bool:
    """Return whether the outputs of all blocks stay well within the range of fp16.

    Some models that were trained in bf16, such as Gemma 3, have larger ones for every input.
    """
    network = replica.network
    attention = SdpaTrieAttention if backend.name == "torchtune" else None
    inputs = ModelInput(branching_rows(network.vocab_size, 4, 28), network.device, attention)
    largest = []

    def note(block: object, arguments: object, output: Tensor | tuple[Tensor, ...]) -> None:
        largest.append((output[0] if isinstance(output, tuple) else output).float().abs().amax())

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for block in network.blocks:
            hooks.enter_context(block.register_forward_hook(note))
        note(None, None, inputs.run(network, np.concatenate(inputs.paths), lambda x, _: x))
    replica.reshard()
    return not replica.ranks.any(not torch.stack(largest).amax().item() <= _FP16_LIMIT)


def probe_transformers_shortcuts(replica: Replica) -> None:
    """Bypass a Transformers model's head, and pack its rows, only if its logits stay the same."""
    # Transformers' modelling code takes seconds to import.
    from kfp_finetune.models.transformers_backend import (
        TransformersNetwork,
        UnsupportedAttention,
        as_model_error,
    )

    network = replica.network
    assert isinstance(network, TransformersNetwork)
    dtype = network.compute_dtype
    rows = branching_rows(network.vocab_size, shared=SHARED_TOKENS, own=8)

    def logits(attention: type[TrieAttention] | None) -> Tensor:
        """Return ``[rows, length, vocab_size]``, packed or, without ``attention``, padded."""
        inputs = ModelInput(rows, network.device, attention)
        with torch.no_grad():
            flat = inputs.run(network, np.concatenate(inputs.paths), lambda x, head: head(x))
        return flat.view(len(rows), -1, flat.shape[-1])

    layers_seen: list[int] = []

    class CountingAttention(SdpaTrieAttention):
        def __call__(
            self, layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
        ) -> Tensor:
            layers_seen.append(layer)
            return super().__call__(layer, q, k, v, spec)

    with as_model_error(network.folder):
        expected = logits(None)
    if not expected.isfinite().all():
        return replica.reshard()  # The first evaluation will report the damaged weights.
    if not _logits_agree(expected[0, :SHARED_TOKENS], expected[1, :SHARED_TOKENS], dtype):
        raise ModelError(
            "The model lets a token see those after it, as an encoder does, so it would learn "
            "nothing. Choose a causal language model."
        )

    if network.has_standard_head(lambda: logits(None)[0]):
        network.bypasses_head = True
        if replica.ranks.any(not _logits_agree(logits(None), expected, dtype)):
            network.bypasses_head = False

    if not network.padded_reason:
        reason = ""
        try:
            # In the trie, the last row's own tokens follow those of the other rows. So they change
            # if anything but the attention, such as a convolution, passes information along.
            packed = logits(CountingAttention)[-1, SHARED_TOKENS:]
            if len(layers_seen) > len(set(layers_seen)):  # The caches have one entry per layer.
                reason = "a layer of it attends more than once"
            elif not _logits_agree(packed, expected[-1, SHARED_TOKENS:], dtype):
                reason = "it mixes tokens outside the attention"
        except Exception as error:  # The model's code may do anything with our placeholder mask.
            is_known = isinstance(error, UnsupportedAttention)
            reason = str(error) if is_known else "its attention cannot be replaced"
            if hasattr(network, "reset_iter_state"):  # Newer FSDP can recover from a broken pass.
                network.reset_iter_state()  # type: ignore[operator]
        network.padded_reason = max(replica.ranks.all_gather(reason))

    if network.padded_reason:
        log.info("Taking the padded path, which shares no prefixes: %s.", network.padded_reason)
    if not network.bypasses_head:
        log.info("The output head runs on every token, since the model changes its result.")
    replica.reshard()


def always_uses_every_weight(replica: Replica) -> bool:
    """Return whether even a single token runs every block, and reaches every trainable weight.

    Some models skip blocks on text, or have weights that only some tokens reach, or that none do.
    """
    network = replica.network
    attention = None if network.padded_reason else SdpaTrieAttention
    inputs = ModelInput([np.zeros(1, np.int32)], network.device, attention)
    blocks_run = set()

    def no_loss(hidden: Tensor, head: LMHead) -> Tensor:
        return weighted_cross_entropy(
            hidden, head, inputs.ids.flatten(), hidden.new_zeros(1).float()
        )

    with contextlib.ExitStack() as hooks:
        for block in network.blocks:
            hooks.enter_context(block.register_forward_hook(lambda b, *_: blocks_run.add(b)))
        loss = inputs.run(network, np.zeros(1, np.int64), no_loss)
    # FSDP fills in the gradients of unused weights, so only autograd's graph tells them apart.
    nodes: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    reached = sum(hasattr(node, "variable") for node in nodes)
    loss.backward()
    network.zero_grad()
    is_whole = reached >= len(replica.weights) and len(blocks_run) == len(network.blocks)
    return not replica.ranks.any(not is_whole)


def branching_rows(vocab_size: int, shared: int, own: int) -> list[Ids]:
    """Return three random rows with a common prefix, sorted as the trie sorts them."""
    low = min(vocab_size // 2, 300)  # Special tokens usually have lower ids than this.
    high = min(vocab_size, 5000)
    rows = np.random.default_rng(0).integers(low, high, (3, shared + own), np.int32)
    rows[:, :shared] = rows[0, :shared]
    rows[:, shared] = low + np.arange(3)
    return list(rows)


def tolerance_of(dtype: torch.dtype) -> float:
    """Return the relative error that rounding may cause."""
    return 1e-3 if dtype == torch.float32 else 5e-2


def _logits_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compare logits ``[..., vocab_size]`` by their relative error at the median position.

    The maximum would be too strict, because rounding can send a single token to another expert.
    """
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    error = found - expected
    error = (error - error.mean(-1, keepdim=True)).norm(dim=-1)
    return bool((error / spread.clamp_min(1e-30)).median() <= tolerance_of(dtype))
