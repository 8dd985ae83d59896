"""All that training and generation know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Attention for one layer: ``(layer, q, k, v)``, each ``[heads, tokens, head width]``, to the same
shape as ``q``. The caller of a network supplies it, and so decides which token sees which."""


@dataclass(frozen=True, kw_only=True)
class Lora:
    """An adapter's shape: each target computes ``W x + (alpha / rank) B A x``."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float = 0.0


class Network(nn.Module, ABC):
    """A causal language model, cut in two before its output head."""

    compute_dtype: torch.dtype
    context: int

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor) -> Tensor:
        """The final hidden states ``[len(keep), width]`` of tokens laid end to end.

        Args:
            tokens: ``[n]`` ids.
            positions: ``[n]``, each token's place in its own row.
            attend: The attention between the tokens.
            keep: Indices of the tokens whose next token is wanted.
        """

    @property
    @abstractmethod
    def head(self) -> Tensor:
        """The output head's weight, ``[vocabulary, width]``."""

    @abstractmethod
    def named_weights(self) -> dict[str, nn.Parameter]:
        """Every parameter, under the name that Transformers or PEFT gives it."""

    @property
    def device(self) -> torch.device:
        """Where the computation runs."""
        return self.head.device

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """The parameters that training changes."""
        return {name: p for name, p in self.named_weights().items() if p.requires_grad}
