"""The KL divergence from a teacher, of which only the likeliest tokens are known.

A position's *summary* is ``[2 k + 1]`` in fp32: the ids of the teacher's k likeliest tokens, their
log-probabilities, and the log-probability of all other tokens together, which is the *tail*. The
divergence is over those k + 1 outcomes. It never exceeds that over the whole vocabulary, and equals
it when the tail has one token or none.
"""

import torch
from torch import Tensor

_NEVER = -1e30
"""The logit of an outcome that cannot happen. Infinity would turn an empty tail into NaN."""


def summarise(logits: Tensor, top_k: int) -> Tensor:
    """Turn a teacher's logits ``[n, vocab_size]`` into summaries. The logits are overwritten."""
    ids = logits.topk(top_k).indices
    return torch.cat([ids.float(), _coarse_log_probs(logits, ids)], 1)


def divergence(logits: Tensor, summaries: Tensor) -> Tensor:
    """Return ``[n]``: the divergence of a student's logits, which are overwritten."""
    ids, theirs = _unpack(summaries)
    return (theirs.exp() * (theirs - _coarse_log_probs(logits, ids))).sum(-1)


def loss_and_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, summaries: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sum of ``counts * divergence + weights * cross-entropy``, and its gradient.

    ``logits`` are overwritten. ``targets``, ``weights`` and ``counts`` are ``[n, 1]``.
    """
    ids, theirs = _unpack(summaries)
    cross_entropy = logits.logsumexp(-1, keepdim=True) - logits.gather(1, targets)
    ours = _coarse_log_probs(logits, ids)
    wanted = theirs.exp()
    loss = (counts * wanted * (theirs - ours)).sum() + (weights * cross_entropy).sum()
    # Each outcome's logit has this gradient. The tail's is shared out by the student's own odds.
    coarse = (counts + weights) * ours.exp() - counts * wanted
    gradient = logits.softmax(-1).mul_(coarse[:, -1:]).scatter_(1, ids, coarse[:, :-1])
    return loss, gradient.scatter_add_(1, targets, -weights)


def _unpack(summaries: Tensor) -> tuple[Tensor, Tensor]:
    top_k = summaries.shape[1] // 2
    return summaries[:, :top_k].long(), summaries[:, top_k:]


def _coarse_log_probs(logits: Tensor, ids: Tensor) -> Tensor:
    """Return ``[n, k + 1]`` for some tokens and the tail, and leave only the tail in ``logits``."""
    top = logits.gather(1, ids)
    tail = logits.scatter_(1, ids, _NEVER).logsumexp(-1, keepdim=True)
    return torch.cat([top, tail], 1).log_softmax(-1)
