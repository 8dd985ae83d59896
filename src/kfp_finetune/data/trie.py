"""Rows laid end to end, with every shared prefix kept once.

The rows are sorted, and each adds only the tokens in which it differs from the one before. That
is a depth-first walk of their trie, so a token's descendants are the tokens straight after it:
token ``j`` is visible to token ``i`` exactly when ``j <= i < ends[j]``.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Trie:
    """The distinct prefixes of some rows, one token each."""

    tokens: Indices
    positions: Indices
    """Each token's place in its own row."""
    ends: Indices
    """One past each token's last descendant."""
    paths: list[Indices]
    """For each row, in the order given, where its tokens are."""
    cuts: list[int]
    """0, and the end of each run of tokens that one row added."""


def common_prefix(first: Ids, second: Ids) -> int:
    """How many tokens two rows begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def walk(rows: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """The index of each row in sorted order, and how many tokens it shares with the last."""
    previous: Ids = np.empty(0, np.int32)
    for index in sorted(range(len(rows)), key=lambda i: rows[i].astype(">u4").tobytes()):
        yield index, common_prefix(previous, rows[index])
        previous = rows[index]


def build_trie(rows: Sequence[Ids]) -> Trie:
    """Merge rows."""
    tokens, positions, ends = np.empty((3, sum(map(len, rows))), np.int64)
    path: Indices = np.empty(0, np.int64)
    paths, cuts = [path] * len(rows), [0]
    for index, shared in walk(rows):
        start, end = cuts[-1], cuts[-1] + len(rows[index]) - shared
        tokens[start:end] = rows[index][shared:]
        positions[start:end] = np.arange(shared, len(rows[index]))
        paths[index] = path = np.concatenate([path[:shared], np.arange(start, end)])
        ends[path] = end
        if end > start:
            cuts.append(end)
    return Trie(tokens[: cuts[-1]], positions[: cuts[-1]], ends[: cuts[-1]], paths, cuts)


def group_rows(rows: Sequence[Ids], budget: int) -> list[list[int]]:
    """Indices of rows, in groups whose tries have at most ``budget`` tokens.

    Rows that begin alike stay together. A row longer than the budget goes alone.
    """
    return _cut([(i, len(rows[i]), shared) for i, shared in walk(rows)], budget)


def share_rows(rows: Sequence[Ids], parts: int) -> list[list[int]]:
    """Indices of rows in so many parts, some perhaps empty, with the largest trie as small as
    it can be while rows that begin alike stay together."""
    if parts == 1:
        return [list(range(len(rows)))]
    walked = [(i, len(rows[i]), shared) for i, shared in walk(rows)]
    budgets = range(sum(map(len, rows)) + 1)
    least = bisect.bisect_left(budgets, True, key=lambda size: len(_cut(walked, size)) <= parts)
    groups = _cut(walked, least)
    return groups + [[] for _ in range(parts - len(groups))]


def _cut(walked: list[tuple[int, int, int]], budget: int) -> list[list[int]]:
    groups: list[list[int]] = []
    size = 0
    for index, length, shared in walked:
        size += length - shared
        if not groups or size > budget:
            groups.append([])
            size = length
        groups[-1].append(index)
    return groups
