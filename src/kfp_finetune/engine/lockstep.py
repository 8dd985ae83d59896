"""Ordering the forward and backward passes of all ranks so that their collectives match.

FSDP all-gathers each layer in every forward pass, and gathers and reduce-scatters it in every
backward pass. So at any moment all ranks must be going in the same direction, or they hang. But
ranks get different rows, and so differ in how many passes they have and in their order, because a
held prefix postpones its backward pass.

A rank whose next pass goes the wrong way therefore runs a *dummy* pass, of one token with a loss
weight of 0. For example, rank 0 holds a prefix P for its passes a and b, and rank 1 has only the
pass x. F is forward, B is backward, and a dash is a dummy::

    rank 0    F(P)  F(a)  B(a)  F(b)  B(b)  B(P)
    rank 1    F(x)  F(-)  B(x)  F(-)  B(-)  B(-)

A dummy backward pass needs the graph of an earlier dummy forward pass. It always has one, because
all ranks have made equally many forward passes and equally many backward passes.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from kfp_finetune.engine.passes import Pass


class PassOp(NamedTuple):
    """Either the next forward pass, or the backward pass of the latest that has not had one."""

    is_forward: bool
    is_dummy: bool = False
    """Dummy passes form a stack of their own, apart from the real ones."""


def lockstep_schedule(passes_by_rank: Sequence[Sequence[Pass]]) -> list[list[PassOp]]:
    """Return each rank's operations. The lists are equally long, and agree in direction."""
    queues = [_directions(passes) for passes in passes_by_rank]
    schedules: list[list[PassOp]] = [[] for _ in queues]
    open_dummies = [0] * len(queues)  # These are dummy forward passes without a backward pass yet.
    while any(queues) or any(open_dummies):
        # Go forward only for a rank that has no open dummy, so that dummies do not pile up.
        is_forward = any(
            queue and queue[0] and not dummies
            for queue, dummies in zip(queues, open_dummies, strict=True)
        )
        for rank, queue in enumerate(queues):
            is_real = bool(queue) and queue[0] == is_forward
            if is_real:
                queue.popleft()
            else:
                open_dummies[rank] += 1 if is_forward else -1
            schedules[rank].append(PassOp(is_forward, is_dummy=not is_real))
    return schedules


def _directions(passes: Sequence[Pass]) -> deque[bool]:
    """Return the order in which a lone rank would go forward (True) and backward (False)."""
    directions: deque[bool] = deque()
    for each in passes:
        directions.append(True)
        if not each.is_held:
            directions.append(False)
        directions.extend([False] * each.releases)
    return directions
