"""Batched generation with a key-value cache.

The prompts are prefilled as a trie, as in training. The cache then holds the prefix that all of
them share once, and the rest of each row separately.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Ids, Trie, build_trie, group_rows, share_rows
from kfp_finetune.engine.attention.base import TrieAttention
from kfp_finetune.engine.batch import ModelInput
from kfp_finetune.engine.replica import Replica
from kfp_finetune.engine.sampling import Sampling, draw
from kfp_finetune.models.network import AttentionSpec, LMHead, apply_softcap
from kfp_finetune.planning.limits import CACHE_FACTOR, MAX_BATCH_ROWS


def generate(
    replica: Replica,
    prompts: Sequence[Ids],
    *,
    max_new_tokens: int,
    stop_tokens: Collection[int],
    sampling: Sampling | None = None,
) -> list[list[int]]:
    """Return every prompt's answer, on every rank. It is the greedy one unless it is sampled.

    An answer ends with a stop token, unless it reached ``max_new_tokens`` or the context length.
    """
    network = replica.network
    mine = share_rows(prompts, replica.ranks.size)[replica.ranks.rank]
    generate_batch = _generate_alone if network.padded_reason else _generate_packed
    answers: dict[int, list[int]] = {}

    def answer_remaining() -> None:
        remaining = [index for index in mine if index not in answers]
        budget = replica.micro_batch_tokens
        size = max(1, min(MAX_BATCH_ROWS, CACHE_FACTOR * budget // max_new_tokens))
        if network.padded_reason:
            size = 1
        for group in group_rows([prompts[i] for i in remaining], budget):
            for start in range(0, len(group), size):
                chosen = [remaining[i] for i in group[start : start + size]]
                rows = [prompts[i] for i in chosen]
                limits = [min(max_new_tokens, network.context_length - len(row)) for row in rows]
                generated = generate_batch(
                    replica, rows, limits, stop_tokens, _Chooser(sampling, chosen)
                )
                answers.update(zip(chosen, generated, strict=True))

    with replica.inference():
        replica.retry_on_oom(answer_remaining)
    answers = replica.ranks.merge(answers)
    return [answers[index] for index in range(len(prompts))]


class _Chooser:
    """Chooses the next token of each row that is still active in a batch."""

    def __init__(self, sampling: Sampling | None, prompts: list[int]) -> None:
        self.sampling = sampling
        self.active = list(range(len(prompts)))
        seeds = [sampling.seeds[index] for index in prompts] if sampling else []
        self._generators = list(map(np.random.default_rng, seeds))

    def __call__(self, hidden: Tensor, head: LMHead) -> Tensor:
        if not self.sampling:
            return head(hidden).argmax(-1)
        generators = [self._generators[row] for row in self.active]
        return draw(hidden, head, self.sampling.temperature, generators)


def _generate_alone(
    replica: Replica,
    prompts: list[Ids],
    limits: list[int],
    stop_tokens: Collection[int],
    choose: _Chooser,
) -> list[list[int]]:
    """Answer a single prompt on the padded path."""
    (prompt,) = prompts
    limit = max(1, *limits)
    network = replica.network
    if not (replica.is_sharded or choose.sampling):
        replica.poll(is_busy=True)
        ids = torch.tensor(prompt, dtype=torch.int64, device=network.device)
        return [network.generate(ids, limit, list(stop_tokens))]
    # Under FSDP every pass must go through the replica, to keep the ranks in step, and sampling
    # needs our head. Both rule out the model's own cache, so the row is run again for each token.
    answer: list[int] = []
    while len(answer) < limit and not (answer and answer[-1] in stop_tokens):
        inputs = ModelInput([np.array([*prompt, *answer])], network.device, None)
        answer += inputs.run(replica, inputs.paths[0][-1:], choose).tolist()
    return [answer]


def _generate_packed(
    replica: Replica,
    prompts: list[Ids],
    limits: list[int],
    stop_tokens: Collection[int],
    choose: _Chooser,
) -> list[list[int]]:
    """Answer a batch of prompts, and drop each row from the batch when it has finished."""
    device = replica.network.device

    def tensor(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=device)

    trie = build_trie(prompts)
    cache = _KVCache(trie, max(1, *limits), replica.attention(trie, device))
    last = tensor([path[-1] for path in trie.paths])
    tokens = replica(tensor(trie.tokens), tensor(trie.positions), cache.prefill, last, choose)
    answers: list[list[int]] = [[] for _ in prompts]
    active = choose.active
    while True:
        for row, token in zip(active, tokens.tolist(), strict=True):
            answers[row].append(token)
        unfinished = [
            index
            for index, row in enumerate(active)
            if answers[row][-1] not in stop_tokens and len(answers[row]) < limits[row]
        ]
        if not unfinished:
            return answers
        if len(unfinished) < len(active):
            cache.keep_rows(tensor(unfinished))
            choose.active = active = [active[index] for index in unfinished]
        positions = tensor([len(prompts[row]) + len(answers[row]) - 1 for row in active])
        cache.advance(positions)
        tokens = replica(
            tensor([answers[row][-1] for row in active]),
            positions,
            cache.decode,
            tensor(range(len(active))),
            choose,
        )


class _KVCache:
    """The keys and values of a batch of rows, by layer.

    The prefix that all rows share is held once, as ``[kv_heads, tokens, head_dim]``. The rest is
    ``[kv_heads, rows, slots, head_dim]``. Shorter prompts are padded on the right, so that every
    row writes its next token to the same slot. Keys are held in fp32, since 16 bits are too coarse
    for large scores, and converting them for every token would take longer than the attention.
    """

    def __init__(self, trie: Trie, max_new_tokens: int, attention: TrieAttention) -> None:
        self._attention = attention
        shortest = min(map(len, trie.paths))
        # A token belongs to every row if its descendants reach to the end of the trie.
        self._shared_length = int((trie.ends[:shortest] == len(trie.tokens)).cumprod().sum())
        self._used_slots = max(map(len, trie.paths)) - self._shared_length
        sources = np.zeros((len(trie.paths), self._used_slots + max_new_tokens), np.int64)
        positions = np.full((len(trie.paths), self._shared_length + sources.shape[1]), -1)
        for row, path in enumerate(trie.paths):
            own = path[self._shared_length :]
            sources[row, : len(own)] = own
            positions[row, : len(path)] = np.arange(len(path))
        self._sources = torch.from_numpy(sources).to(attention.device)
        """``[rows, slots]``: the index in the trie from which each slot is filled."""
        self._positions = torch.from_numpy(positions).to(attention.device)
        """``[rows, shared tokens + slots]``: each cached token's position, or -1 for padding."""
        self._shared: dict[int, list[Tensor]] = {}
        self._own: dict[int, list[Tensor]] = {}

    def prefill(self, layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        """Compute the attention over the prompts' trie, and cache its keys and values."""
        cached = (k.float(), v)
        self._shared[layer] = [x[:, : self._shared_length].contiguous() for x in cached]
        self._own[layer] = [x[:, self._sources].contiguous() for x in cached]
        return self._attention(layer, q, k, v, spec)

    def advance(self, positions: Tensor) -> None:
        """Open the next slot, for new tokens at ``positions [rows]``."""
        self._positions[:, self._shared_length + self._used_slots] = positions
        self._used_slots += 1

    def decode(self, layer: int, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
        """Compute the attention of one new token per row. ``q`` is ``[heads, rows, head_dim]``."""
        shared_k, shared_v = self._shared[layer]
        own_k, own_v = (x[:, :, : self._used_slots] for x in self._own[layer])
        own_k[:, :, -1], own_v[:, :, -1] = k, v
        positions = self._positions[:, None, : self._shared_length + self._used_slots]
        masked = positions < 0
        if spec.sliding_window:
            masked |= positions <= positions[..., -1:] - spec.sliding_window
        # The axes are h: kv head, r: row, g: query head in its group, t: cached token, d: head_dim.
        q = (q.float().unflatten(0, (len(k), -1)) * spec.scale).transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            parts = [torch.einsum("hrgd,htd->hrgt", q, shared_k), q @ own_k.mT]
        scores = apply_softcap(torch.cat(parts, dim=-1), spec.softcap)
        probs = scores.masked_fill_(masked, -torch.inf).softmax(-1).to(v.dtype)
        on_shared, on_own = probs.split([self._shared_length, self._used_slots], dim=-1)
        output: Tensor = torch.einsum("hrgt,htd->hrgd", on_shared, shared_v) + on_own @ own_v
        return output.transpose(0, 1).flatten(1, 2)

    def keep_rows(self, rows: Tensor) -> None:
        """Drop all rows but these."""
        self._positions = self._positions[rows]
        for layer, own in self._own.items():
            self._own[layer] = [x.index_select(1, rows) for x in own]
