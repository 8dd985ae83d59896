"""Cutting a step's rows into forward passes that each fit a budget of tokens.

Rows in one pass share their common prefix through the trie. If the rows under a long prefix need
several passes, the prefix gets a pass of its own and is *held*: its keys, values and autograd graph
stay in memory while those rows run, and its backward pass runs once, after the last of theirs.

For example, four rows have a 100-token prefix P and then 40 tokens of their own, a to d. With a
budget of 200 tokens the passes are::

    Pass([a, b, c, d], start=0, stop=100)     forward P, and hold it
    Pass([a, b], start=100)                   forward and backward a and b, which attend to P
    Pass([c, d], start=100, releases=1)       the same for c and d, and then backward P

That computes 260 tokens, where separate rows would take 560. Held prefixes can nest, so they form
a stack. ``engine.batch.PrefixKV`` carries the gradients back to them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import Ids, walk
from kfp_finetune.planning.limits import SPARE_TOKENS

MIN_HELD_TOKENS = 64
"""A shorter prefix costs less to compute again than to hold in a pass of its own."""


@dataclass
class Pass:
    """One forward pass, over the tokens ``start:stop`` of some rows."""

    rows: list[TokenRow]
    start: int = 0
    """The tokens before this position belong to prefixes that are being held."""
    stop: int | None = None
    """If set, the rows are equal up to this position, and this pass computes a prefix to hold."""
    releases: int = 0
    """How many held prefixes, innermost first, are no longer needed after this pass."""

    @property
    def is_held(self) -> bool:
        """Whether the backward pass must wait until a later pass releases this one."""
        return self.stop is not None


@dataclass(frozen=True)
class _SortedRow:
    row: TokenRow
    length: int
    shared: int
    """How many leading tokens it has in common with the previous row in sorted order."""


def input_ids(row: TokenRow) -> Ids:
    """Return the tokens before the last learned one. No loss depends on the state of the others."""
    return row.ids[: np.flatnonzero(row.learned)[-1]]


def trie_passes(rows: Sequence[TokenRow], budget: int, *, training: bool = True) -> list[Pass]:
    """Return the passes for some rows, in the order in which they run.

    Args:
        rows: The rows, in any order.
        budget: The most tokens in a pass. A row that is longer runs alone.
        training: Whether held prefixes keep their activations, and so count against the budget.
    """

    def cut(rows: list[_SortedRow], start: int) -> list[Pass]:
        """Return the passes for sorted rows whose first ``start`` tokens are held."""
        room = max(budget - start if training else budget, min(budget // 2, SPARE_TOKENS))
        rows = [each for each in rows if each.length > start]
        # Neighbouring rows form a group while they share enough further tokens to be worth holding.
        group_starts = [
            i for i, each in enumerate(rows) if i == 0 or each.shared < start + MIN_HELD_TOKENS
        ]
        passes: list[Pass] = []
        open_size = None  # The tokens in the last pass, as long as more rows may join it.
        for group in (rows[a:b] for a, b in itertools.pairwise([*group_starts, len(rows)])):
            members = [each.row for each in group]
            size = group[0].length - start + sum(each.length - each.shared for each in group[1:])
            added = size - max(0, group[0].shared - start)
            if open_size is not None and open_size + added <= room:
                passes[-1].rows += members
                open_size += added
            elif size > room and size > max(each.length for each in group) - start:
                # The group is too large and it branches, so hold the prefix and cut the branches.
                common = min(each.shared for each in group[1:])
                passes += [Pass(members, start, common), *cut(group, common)]
                passes[-1].releases += 1
                open_size = None
            else:
                passes.append(Pass(members, start))
                open_size = size
        return passes

    ids = [input_ids(row) for row in rows]
    return cut([_SortedRow(rows[i], len(ids[i]), shared) for i, shared in walk(ids)], 0)


def padded_passes(rows: Sequence[TokenRow], budget: int) -> list[Pass]:
    """Group rows of similar length, so that each group fits the budget when it is padded."""
    passes: list[Pass] = []
    for row in sorted(rows, key=lambda row: -len(row.ids)):
        if passes and len(passes[-1].rows[0].ids) * (len(passes[-1].rows) + 1) <= budget:
            passes[-1].rows.append(row)
        else:
            passes.append(Pass([row]))
    return passes
