"""Batched greedy generation with a key-value cache.

The prompts are computed as a trie, as in training. The cache then holds the prefix that all of
them share once, and each row's remainder on its own.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from kfp_finetune.data.trie import Ids, Trie, build_trie, group_rows, share_rows
from kfp_finetune.training.attention import TrieAttention
from kfp_finetune.training.replica import Replica

BATCH_ROWS = 64
CACHE_BUDGETS = 8
"""Cached tokens, in micro-batch budgets: a token's keys take far less room than its activations."""


def generate(
    replica: Replica, prompts: Sequence[Ids], *, max_new_tokens: int, stop_tokens: Collection[int]
) -> list[list[int]]:
    """Each prompt's answer, ending in a stop token unless the limit or the context came first."""
    answers: dict[int, list[int]] = {}
    size = max(1, min(BATCH_ROWS, CACHE_BUDGETS * replica.budget // max_new_tokens))
    mine = share_rows(prompts, replica.ranks.size)[replica.ranks.rank]
    with replica.inference():
        for group in group_rows([prompts[i] for i in mine], replica.budget):
            for start in range(0, len(group), size):
                chosen = [mine[i] for i in group[start : start + size]]
                batch = _generate(
                    replica, [prompts[i] for i in chosen], max_new_tokens, stop_tokens
                )
                answers.update(zip(chosen, batch, strict=True))
    for part in replica.ranks.gather(answers):
        answers |= part
    return [answers[index] for index in range(len(prompts))]


def _most_likely(hidden: Tensor, head: Tensor) -> Tensor:
    return (hidden @ head.to(hidden.dtype).T).argmax(-1)


def _generate(
    replica: Replica, prompts: list[Ids], max_new_tokens: int, stop_tokens: Collection[int]
) -> list[list[int]]:
    device, context = replica.network.device, replica.network.shape.context

    def tensor(values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=device)

    trie = build_trie(prompts)
    cache = _Cache(trie, max_new_tokens, device)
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
            if answers[row][-1] not in stop_tokens
            and len(answers[row]) < min(max_new_tokens, context - len(prompts[row]))
        ]
        if not going_on:
            return answers
        if len(going_on) < len(active):
            cache.keep_rows(tensor(going_on))
            active = [active[place] for place in going_on]
        cache.advance()
        tokens = replica(
            tensor([answers[row][-1] for row in active]),
            tensor([len(prompts[row]) + len(answers[row]) - 1 for row in active]),
            cache.extend,
            tensor(range(len(active))),
            _most_likely,
        )


class _Cache:
    """Keys and values by layer: ``[2, kv heads, tokens, width]`` of the shared prefix, and
    ``[2, kv heads, rows, slots, width]`` of the rest, padded so that all rows grow at one slot."""

    def __init__(self, trie: Trie, room: int, device: torch.device) -> None:
        self._prefill = TrieAttention(trie, device)
        shortest = min(map(len, trie.paths))
        self._shared_length = int((trie.ends[:shortest] == len(trie.tokens)).cumprod().sum())
        self._used = max(map(len, trie.paths)) - self._shared_length
        sources = np.zeros((len(trie.paths), self._used + room), np.int64)
        padding = np.zeros(sources.shape, bool)
        for row, path in enumerate(trie.paths):
            own = path[self._shared_length :]
            sources[row, : len(own)] = own
            padding[row, len(own) : self._used] = True
        self._sources = torch.from_numpy(sources).to(device)
        self._padding = torch.from_numpy(padding).to(device)
        self._shared: dict[int, Tensor] = {}
        self._own: dict[int, Tensor] = {}

    def fill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over the prompts."""
        both = torch.stack([k, v])
        self._shared[layer] = both[:, :, : self._shared_length].clone()
        self._own[layer] = both[:, :, self._sources]
        return self._prefill(layer, q, k, v)

    def advance(self) -> None:
        """Open the slot for each row's next token."""
        self._used += 1

    def extend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention for one new token in each row."""
        shared, own = self._shared[layer], self._own[layer][:, :, :, : self._used]
        own[:, :, :, -1] = torch.stack([k, v])
        # h: kv head, g: query head within it, r: row, t: cached token, d: width.
        q = q.unflatten(0, (len(k), -1)) * q.shape[-1] ** -0.5
        on_own = torch.einsum("hgrd,hrtd->hgrt", q, own[0])
        on_own.masked_fill_(self._padding[:, : self._used], -torch.inf)
        scores = torch.cat([torch.einsum("hgrd,htd->hgrt", q, shared[0]), on_own], dim=-1)
        weights = scores.float().softmax(-1).to(v.dtype)
        mixed = torch.einsum("hgrt,htd->hgrd", weights[..., : self._shared_length], shared[1])
        mixed += torch.einsum("hgrt,hrtd->hgrd", weights[..., self._shared_length :], own[1])
        return mixed.flatten(0, 1)

    def keep_rows(self, rows: Tensor) -> None:
        """Drop the rows that have finished."""
        self._padding = self._padding[rows]
        for layer, own in self._own.items():
            self._own[layer] = own[:, :, rows]
