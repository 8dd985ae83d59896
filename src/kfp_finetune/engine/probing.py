"""Trying a model's shortcuts on a few tokens before they are relied on."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.core.logs import log
from kfp_finetune.data.trie import Ids, build_trie
from kfp_finetune.engine.attention.sdpa import Ancestry, TrieAttention
from kfp_finetune.engine.batch import Tokens
from kfp_finetune.engine.loss import summed_loss
from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import ModelError
from kfp_finetune.models import kernels
from kfp_finetune.models.network import Head, Rule


def settle_transformers(replica: Replica) -> None:
    """Keep each shortcut through a Transformers model only if it leaves the logits as they are."""
    from kfp_finetune.models.transformers_backend import NotExact, explaining

    network: Any = replica.network
    rows = _rows(network.vocabulary, shared=4, own=8)

    def logits(attention: type[Ancestry] | None) -> Tensor:
        tokens = Tokens(rows, network.device, attention)
        with torch.no_grad():
            found: Any = tokens.run(network, np.concatenate(tokens.paths), lambda x, head: head(x))
        return cast(Tensor, found.unflatten(0, (len(rows), -1)))

    layers: list[int] = []

    class Counting(TrieAttention):
        def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
            layers.append(layer)
            return super().__call__(layer, q, k, v, rule)

    with explaining(network.folder):
        plain = logits(None)
    if not plain.isfinite().all():
        return replica.rest()  # The first evaluation says so.
    if not _agree(plain[0, :4], plain[1, :4], network.compute_dtype):
        raise ModelError(
            "The model lets a token see those after it, as an encoder does, so it would learn "
            "nothing. Choose a causal language model."
        )
    if network.head_is_understood(lambda: logits(None)[0]):
        network.bypasses_head = True
        network.bypasses_head = not replica.ranks.any(
            not _agree(logits(None), plain, network.compute_dtype)
        )
    if not network.plain_because:
        try:
            # The last row branches off late in the trie, where any leak has come to show.
            same = _agree(logits(Counting)[-1, 4:], plain[-1, 4:], network.compute_dtype)
            reason = "" if same else "its tokens meet outside the attention"
            if len(layers) > len(set(layers)):
                reason = "a layer of it attends more than once"
        except Exception as error:  # Its code may do anything with what stands in for its mask.
            reason = (
                str(error) if isinstance(error, NotExact) else "its attention cannot be replaced"
            )
            getattr(network, "reset_iter_state", lambda: None)()
        network.plain_because = max(replica.ranks.all_gather(reason))
    if network.plain_because:
        log.info(
            "Taking the plain path, with padding and no shared prefixes: %s.", network.plain_because
        )
    if not network.bypasses_head:
        log.info("The output head runs on every token, since the model changes its result.")
    replica.rest()


def settle_gpu(replica: Replica) -> None:
    """Take FlexAttention and compiled kernels if on this device they match the plain ones."""
    from kfp_finetune.engine.attention.flex import FlexTrieAttention

    network, kinds = replica.network, set[tuple[Rule, torch.dtype, tuple[tuple[int, int], ...]]]()
    if network.plain_because:
        return
    tokens = Tokens(_rows(network.vocabulary, 1, 1), network.device)

    def note(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        assert tokens.attend
        kinds.add((rule, v.dtype, tuple((len(x), x.shape[2]) for x in (q, k, v))))
        return tokens.attend(layer, q, k, v, rule)

    with torch.no_grad():
        network(tokens.ids, tokens.positions, note, tokens.positions[:1], lambda x, _: x)
    replica.rest()
    trie, train = build_trie(_rows(1000, shared=150, own=140)), bool(replica.weights)
    device = network.device

    def attention_agrees() -> bool:
        for (rule, dtype, heads), past in itertools.product(kinds, (0, 200)):
            ours, flex = (kind(trie, device, past) for kind in (TrieAttention, FlexTrieAttention))
            lengths = [len(trie.tokens) + extra for extra in (0, past, past)]
            shapes = [(n, length, width) for (n, width), length in zip(heads, lengths, strict=True)]
            pair = (functools.partial(each, 0, rule=rule) for each in (ours, flex))
            with network.autocast(device):
                if not _same_function(
                    *pair, shapes=shapes, dtype=dtype, device=device, train=train
                ):
                    return False
        return True

    def kernels_agree() -> bool:
        def run(x: Tensor, compiled: bool) -> Tensor:
            kernels.use_compiler(compiled)
            angles, fixed = x.detach()[:, :1, :16].float(), x.detach().flatten(0, 1)
            x = kernels.rotate(x, angles.cos(), angles.sin())
            x = kernels.rms_norm(kernels.gated(x, x + 1, False), fixed[0], 1e-6).flatten(0, 1)
            targets = torch.arange(len(x), device=device)
            loss = summed_loss(
                x, Head(fixed / 8), targets, torch.full((len(x),), 1 / len(x), device=device)
            )
            return x * loss

        pair = (functools.partial(run, compiled=each) for each in (False, True))
        dtype = network.compute_dtype
        return _same_function(*pair, shapes=[(37, 4, 32)], dtype=dtype, device=device, train=train)

    if _works(replica, "FlexAttention", attention_agrees):
        replica.attention = FlexTrieAttention
    kernels.use_compiler(_works(replica, "torch.compile", kernels_agree))


def _works(replica: Replica, what: str, check: Callable[[], bool]) -> bool:
    try:
        with replica.ranks.heartbeat():
            fault = "" if check() else "its results differ from the plain path's"
    except Exception as error:  # A compiler fails in many ways, most often for want of gcc.
        fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if fault := max(replica.ranks.all_gather(fault)):
        log.warning("Not using %s (%s). Results are the same, and slower.", what, fault)
    return not fault


def _same_function(
    *functions: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    device: torch.device,
    train: bool,
) -> bool:
    generator = torch.Generator().manual_seed(0)
    given = [
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(train)
        for shape in shapes
    ]
    results = []
    for function in functions:
        output = function(*given)
        gradients = (
            torch.autograd.grad((output.float() * _ripple(output)).sum(), given) if train else ()
        )
        results.append([output, *gradients])
    return all(
        (a.float() - b.float()).norm() <= _tolerance(dtype) * a.float().norm()
        for a, b in zip(*results, strict=True)
    )


def _ripple(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).sin().view(like.shape)


def _rows(vocabulary: int, shared: int, own: int) -> list[Ids]:
    """Three rows that begin alike, in the trie's order."""
    low = min(vocabulary // 2, 300)  # Above the special tokens, where they usually are.
    rows = np.random.default_rng(0).integers(
        low, min(vocabulary, 5000), (3, shared + own), np.int32
    )
    rows[:, :shared], rows[:, shared] = rows[0, :shared], low + np.arange(3)
    return list(rows)


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-3 if dtype == torch.float32 else 5e-2


def _agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """In the median position, since rounding can send a single token to another expert."""
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    error = found - expected
    error = (error - error.mean(-1, keepdim=True)).norm(dim=-1)
    return bool((error / spread.clamp_min(1e-30)).median() <= _tolerance(dtype))
