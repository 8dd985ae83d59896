"""Batched greedy generation with a key-value cache.

The prompts are computed as a trie, as in training. The cache then holds the prefix that all of
them share once, and each row's remainder on its own.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Ids, Trie, build_trie, group_rows, share_rows
from kfp_finetune.engine.attention.sdpa import Ancestry
from kfp_finetune.engine.batch import Tokens
from kfp_finetune.engine.replica import Replica
from kfp_finetune.models.network import Head, Rule, capped

BATCH_ROWS = 64
CACHE_BUDGETS = 8
"""Cached tokens, in micro-batch budgets: a token's keys take far less room than its activations."""


def generate(
    replica: Replica, prompts: Sequence[Ids], *, max_new_tokens: int, stop_tokens: Collection[int]
) -> list[list[int]]:
    """Each prompt's answer, ending in a stop token unless the limit or the context came first."""
    mine = share_rows(prompts, replica.ranks.size)[replica.ranks.rank]
    answers: dict[int, list[int]] = {}

    def answer_the_rest() -> None:
        rest = [index for index in mine if index not in answers]
        size = max(1, min(BATCH_ROWS, CACHE_BUDGETS * replica.budget // max_new_tokens))
        size = 1 if replica.network.plain_because else size
        for group in group_rows([prompts[i] for i in rest], replica.budget):
            for start in range(0, len(group), size):
                chosen = [rest[i] for i in group[start : start + size]]
                rows = [prompts[i] for i in chosen]
                limits = [min(max_new_tokens, replica.network.context - len(row)) for row in rows]
                method = _generate_plainly if replica.network.plain_because else _generate
                answers.update(zip(chosen, method(replica, rows, limits, stop_tokens), strict=True))

    with replica.inference():
        replica.with_room(answer_the_rest)
    for part in replica.ranks.all_gather(answers):
        answers |= part
    return [answers[index] for index in range(len(prompts))]


def _most_likely(hidden: Tensor, head: Head) -> Tensor:
    return head(hidden).argmax(-1)


def _generate_plainly(
    replica: Replica, prompts: list[Ids], limits: list[int], stop_tokens: Collection[int]
) -> list[list[int]]:
    """One row, with the model's own cache; under FSDP, whose ranks keep in step, with none."""
    (prompt,), limit = prompts, max(1, *limits)
    network: Any = replica.network
    if not replica.is_sharded:
        replica.ranks.check_in(True)
        ids = torch.tensor(prompt, dtype=torch.int64, device=network.device)
        return [network.generate(ids, limit, list(stop_tokens))]
    answer: list[int] = []
    while len(answer) < limit and not (answer and answer[-1] in stop_tokens):
        tokens = Tokens([np.array([*prompt, *answer])], network.device, None)
        answer += tokens.run(replica, tokens.paths[0][-1:], _most_likely).tolist()
    return [answer]


def _generate(
    replica: Replica, prompts: list[Ids], limits: list[int], stop_tokens: Collection[int]
) -> list[list[int]]:
    device = replica.network.device

    def tensor(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=device)

    trie = build_trie(prompts)
    cache = _Cache(trie, max(1, *limits), replica.attention(trie, device))
    last = tensor([path[-1] for path in trie.paths])
    tokens = replica(tensor(trie.tokens), tensor(trie.positions), cache.fill, last, _most_likely)
    answers: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    while True:
        for row, token in zip(active, tokens.tolist(), strict=True):
            answers[row].append(token)
        going_on = [
            place
            for place, row in enumerate(active)
            if answers[row][-1] not in stop_tokens and len(answers[row]) < limits[row]
        ]
        if not going_on:
            return answers
        if len(going_on) < len(active):
            cache.keep_rows(tensor(going_on))
            active = [active[place] for place in going_on]
        positions = tensor([len(prompts[row]) + len(answers[row]) - 1 for row in active])
        cache.advance(positions)
        tokens = replica(
            tensor([answers[row][-1] for row in active]),
            positions,
            cache.extend,
            tensor(range(len(active))),
            _most_likely,
        )


class _Cache:
    """Keys and values by layer: ``[kv heads, tokens, width]`` of the shared prefix, and
    ``[kv heads, rows, slots, width]`` of the rest, padded so that all rows grow at one slot."""

    def __init__(self, trie: Trie, room: int, prefill: Ancestry) -> None:
        self._prefill = prefill
        shortest = min(map(len, trie.paths))
        self._shared_length = int((trie.ends[:shortest] == len(trie.tokens)).cumprod().sum())
        self._used = max(map(len, trie.paths)) - self._shared_length
        sources = np.zeros((len(trie.paths), self._used + room), np.int64)
        positions = np.full((len(trie.paths), self._shared_length + sources.shape[1]), -1)
        for row, path in enumerate(trie.paths):
            own = path[self._shared_length :]
            sources[row, : len(own)] = own
            positions[row, : len(path)] = np.arange(len(path))
        self._sources = torch.from_numpy(sources).to(prefill.device)
        self._positions = torch.from_numpy(positions).to(prefill.device)
        """Of each shared token and each slot, for each row; -1 for padding."""
        self._shared: dict[int, list[Tensor]] = {}
        self._own: dict[int, list[Tensor]] = {}

    def fill(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """Attention over the prompts."""
        self._shared[layer] = [x[:, : self._shared_length].contiguous() for x in (k, v)]
        self._own[layer] = [x[:, self._sources].contiguous() for x in (k, v)]
        return self._prefill(layer, q, k, v, rule)

    def advance(self, positions: Tensor) -> None:
        """Open the slot for each row's next token."""
        self._positions[:, self._shared_length + self._used] = positions
        self._used += 1

    def extend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        """Attention for one new token in each row."""
        shared, own = self._shared[layer], [x[:, :, : self._used] for x in self._own[layer]]
        own[0][:, :, -1], own[1][:, :, -1] = k, v
        positions = self._positions[:, None, : self._shared_length + self._used]
        hidden = positions < (
            (positions[..., -1:] - rule.window + 1).clamp_min(0) if rule.window else 0
        )
        # h: kv head, r: row, g: query head within it, t: cached token, d: width.
        q = (q.float().unflatten(0, (len(k), -1)) * rule.scale).transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):  # bf16 is too coarse for large scores.
            parts = [torch.einsum("hrgd,htd->hrgt", q, shared[0].float()), q @ own[0].float().mT]
        scores = torch.cat(parts, dim=-1)
        weights = capped(scores, rule.cap).masked_fill_(hidden, -torch.inf).softmax(-1)
        on_shared, on_own = weights.to(v.dtype).split([self._shared_length, self._used], dim=-1)
        mixed: Tensor = torch.einsum("hrgt,htd->hrgd", on_shared, shared[1]) + on_own @ own[1]
        return mixed.transpose(0, 1).flatten(1, 2)

    def keep_rows(self, rows: Tensor) -> None:
        """Drop the rows that have finished."""
        self._positions = self._positions[rows]
        for layer, own in self._own.items():
            self._own[layer] = [x.index_select(1, rows) for x in own]
