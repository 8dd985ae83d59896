"""Cutting rows into forward passes that fit a budget of tokens. This needs no torch.

A long prefix whose rows fill several passes gets a pass of its own. Its keys and values are held
while those rows are computed, and it is differentiated once, after the last of them.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import Ids, walk
from kfp_finetune.planning.limits import SPARE_TOKENS

HELD_TOKENS = 64
"""A shorter prefix costs less to compute again than to give a pass."""


@dataclass
class Pass:
    """The tokens of some rows, from ``start``, before which all are held."""

    rows: list[TokenRow]
    start: int = 0
    stop: int | None = None
    """If set, the rows are alike up to here, and this pass is held."""
    closes: int = 0
    """How many held passes, latest first, are not needed after this one."""


class Move(NamedTuple):
    """Running the next pass, or differentiating the latest that has not been."""

    forward: bool
    idle: bool = False
    """Whether the pass is none of the rank's own, but one that only keeps it in step."""


@dataclass(frozen=True)
class _Sorted:
    row: TokenRow
    length: int
    shared: int
    """With the row before."""


def inputs(row: TokenRow) -> Ids:
    """All before the last learned token: no loss depends on that token's state, or later ones'."""
    return row.ids[: np.flatnonzero(row.learned)[-1]]


def trie_passes(rows: Sequence[TokenRow], budget: int, *, held_count: bool = True) -> list[Pass]:
    """Passes in the order in which they run. A row longer than the budget goes alone.

    Args:
        rows: Any rows.
        budget: The most tokens of a pass.
        held_count: Whether held tokens take from the budget.
    """

    def cut(rows: list[_Sorted], start: int) -> list[Pass]:
        room = max(budget - start * held_count, min(budget // 2, SPARE_TOKENS))
        rows = [each for each in rows if each.length > start]
        firsts = [
            i for i, each in enumerate(rows) if not (i and each.shared >= start + HELD_TOKENS)
        ]
        passes: list[Pass] = []
        size = None  # Of the last pass, while it can take more.
        for run in (rows[a:b] for a, b in itertools.pairwise([*firsts, len(rows)])):
            own = run[0].length - start + sum(each.length - each.shared for each in run[1:])
            added, members = own - max(0, run[0].shared - start), [each.row for each in run]
            if size is not None and size + added <= room:
                passes[-1].rows += members
                size += added
            elif own > room and own > max(each.length for each in run) - start:
                common = min(each.shared for each in run[1:])
                passes += [Pass(members, start, common), *cut(run, common)]
                passes[-1].closes += 1
                size = None
            else:
                passes.append(Pass(members, start))
                size = own
        return passes

    ids = [inputs(row) for row in rows]
    return cut([_Sorted(rows[i], len(ids[i]), shared) for i, shared in walk(ids)], 0)


def padded_passes(rows: Sequence[TokenRow], budget: int) -> list[Pass]:
    """Rows of like length together, with their padding counted."""
    passes: list[Pass] = []
    for row in sorted(rows, key=lambda row: -len(row.ids)):
        if passes and len(passes[-1].rows[0].ids) * (len(passes[-1].rows) + 1) <= budget:
            passes[-1].rows.append(row)
        else:
            passes.append(Pass([row]))
    return passes


def in_lockstep(shares: Sequence[Sequence[Pass]]) -> list[list[Move]]:
    """The moves that train on each rank's passes, with all ranks going the same way at a time."""
    queues = [
        deque(way for p in share for way in [True] + [False] * ((p.stop is None) + p.closes))
        for share in shares
    ]
    moves: list[list[Move]] = [[] for _ in shares]
    idle = [0] * len(shares)  # The idle passes that each rank has yet to differentiate.
    while any(queues) or any(idle):
        forward = any(queue and queue[0] and not n for queue, n in zip(queues, idle, strict=True))
        for rank, queue in enumerate(queues):
            if is_own := bool(queue) and queue[0] == forward:
                queue.popleft()
            else:
                idle[rank] += 1 if forward else -1
            moves[rank].append(Move(forward, not is_own))
    return moves
