"""A prefix trie of token rows, flattened so that a model computes each shared prefix only once.

Under causal attention, a token's activations depend only on the tokens before it. Rows that start
alike, say with one system prompt, therefore have the same activations there. The trie stores those
tokens once. Take three rows, with letters for token ids:

    row 0:  S A x          S --+-- A --+-- x
    row 2:  S A y              |       +-- y
    row 1:  S B z              +-- B ----- z

The rows are sorted (0, 2, 1), and each appends only what follows the prefix that it shares with
the previous row. That lists the trie in depth-first order, in 6 tokens in place of 9:

    index       0  1  2  3  4  5
    tokens      S  A  x  y  B  z
    positions   0  1  2  2  1  2
    ends        6  4  3  4  6  6

    paths       [0, 1, 2], [0, 4, 5], [0, 1, 3]
    cuts        [0, 3, 4, 6]

In depth-first order a token's descendants come straight after it, so one number for each token
describes the whole attention mask: token ``i`` attends to token ``j`` exactly when
``j <= i < ends[j]``. Here y (3) attends to S, A and itself, but not to x, whose ``ends`` is 3.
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
    """A trie in depth-first order. Each node is one token, and stands for one distinct prefix."""

    tokens: Indices
    """[nodes]: the token ids."""
    positions: Indices
    """[nodes]: each token's position in its own row, which is its position id."""
    ends: Indices
    """[nodes]: the index just past each token's last descendant."""
    paths: list[Indices]
    """For each row, in the order given, the indices of its tokens: [row length]."""
    cuts: list[int]
    """Each row's new tokens are a run without branches. These are the bounds of the runs."""


def common_prefix(first: Ids, second: Ids) -> int:
    """Return the length of the prefix that two rows share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def walk(rows: Sequence[Ids]) -> Iterator[tuple[int, int]]:
    """Yield each row's index in sorted order, with the prefix length shared with the row before."""
    previous: Ids = np.empty(0, np.int32)
    # Big-endian bytes sort in the same order as the ids, and compare much faster than lists.
    for index in sorted(range(len(rows)), key=lambda i: rows[i].astype(">u4").tobytes()):
        yield index, common_prefix(previous, rows[index])
        previous = rows[index]


def build_trie(rows: Sequence[Ids]) -> Trie:
    """Merge rows of token ids into one trie."""
    tokens, positions, ends = np.empty((3, sum(map(len, rows))), np.int64)
    path: Indices = np.empty(0, np.int64)
    paths = [path] * len(rows)
    cuts = [0]
    for index, shared in walk(rows):
        start = cuts[-1]
        end = start + len(rows[index]) - shared
        tokens[start:end] = rows[index][shared:]
        positions[start:end] = np.arange(shared, len(rows[index]))
        paths[index] = path = np.concatenate([path[:shared], np.arange(start, end)])
        ends[path] = end  # The new tokens descend from every token on this row's path.
        if end > start:  # A duplicate row adds nothing.
            cuts.append(end)
    return Trie(tokens[: cuts[-1]], positions[: cuts[-1]], ends[: cuts[-1]], paths, cuts)


def group_rows(rows: Sequence[Ids], budget: int) -> list[list[int]]:
    """Group row indices so that each group's trie has at most ``budget`` tokens.

    Rows with a shared prefix stay together. A row longer than the budget gets a group of its own.
    """
    return _pack([(i, len(rows[i]), shared) for i, shared in walk(rows)], budget)


def share_rows(rows: Sequence[Ids], parts: int) -> list[list[int]]:
    """Split row indices into ``parts`` groups, such as one for each rank. Some may be empty.

    Rows stay in sorted order, to keep shared prefixes together. A binary search over the token
    budget makes the largest group's trie as small as that order allows.
    """
    if parts == 1:
        return [list(range(len(rows)))]
    walked = [(i, len(rows[i]), shared) for i, shared in walk(rows)]
    budgets = range(sum(map(len, rows)) + 1)
    least = bisect.bisect_left(budgets, True, key=lambda size: len(_pack(walked, size)) <= parts)
    groups = _pack(walked, least)
    return groups + [[] for _ in range(parts - len(groups))]


def _pack(walked: list[tuple[int, int, int]], budget: int) -> list[list[int]]:
    """Fill groups greedily from (row index, row length, shared prefix length) in sorted order."""
    groups: list[list[int]] = []
    size = 0
    for index, length, shared in walked:
        size += length - shared
        if not groups or size > budget:
            groups.append([])
            size = length  # The first row of a group shares nothing.
        groups[-1].append(index)
    return groups
