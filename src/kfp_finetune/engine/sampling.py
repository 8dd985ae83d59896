"""Drawing tokens with random numbers that belong to each answer.

An answer is then the same however the prompts are batched, and on any number of ranks. A token is
drawn by the Gumbel-max trick in two stages, first a block of the vocabulary and then a token in
that block. This is exact, and needs a few hundred random numbers in place of one for each token.
Unlike with a cumulative sum, rounding changes a draw only if two candidates nearly tie.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kfp_finetune.engine.attention.base import to_device
from kfp_finetune.models.network import LMHead

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    """How to sample an answer to each of some prompts."""

    temperature: float
    seeds: Sequence[Sequence[int]]
    """Some numbers for each prompt, which decide its answer's random numbers."""


def draw(
    hidden: Tensor, head: LMHead, temperature: float, generators: Sequence[np.random.Generator]
) -> Tensor:
    """Return a token for each of the hidden states ``[rows, hidden_size]``."""
    logits = head.at_temperature(temperature)(hidden)
    count = math.ceil(logits.shape[1] / _BLOCK)
    if missing := count * _BLOCK - logits.shape[1]:
        logits = F.pad(logits, (0, missing), value=-torch.inf)
    blocks = logits.unflatten(1, (count, _BLOCK))
    noise = np.stack([each.gumbel(size=count + _BLOCK) for each in generators])
    for_block, for_token = to_device(noise.astype(np.float32), logits.device).split(
        [count, _BLOCK], 1
    )
    block = (blocks.logsumexp(-1) + for_block).argmax(-1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    tokens: Tensor = block * _BLOCK + (within + for_token).argmax(-1)
    return tokens
