"""All that training and generation know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kfp_finetune.models.architecture import Architecture

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Attention for one layer: ``(layer, q, k, v)``, each ``[heads, tokens, head width]``, to the same
shape as ``q``. The caller of a network supplies it, and so decides which token sees which."""

Finish = Callable[[Tensor, Tensor], Tensor]
"""From final hidden states ``[kept, width]`` and the head ``[vocabulary, width]`` to a result."""


@dataclass(frozen=True, kw_only=True)
class Lora:
    """An adapter's shape: each target computes ``W x + (alpha / rank) B A x``."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    dropout: float = 0.0


class Network(nn.Module, ABC):
    """A causal language model whose caller supplies the attention and applies the output head."""

    shape: Architecture
    compute_dtype: torch.dtype
    device = torch.device("cpu")
    """Where the computation runs. Under CPU offload the weights are elsewhere."""
    recompute = False
    """Whether each block is run again in the backward pass, in place of keeping its activations."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor, finish: Finish
    ) -> Tensor:
        """Run tokens that are laid end to end.

        Args:
            tokens: ``[n]`` ids.
            positions: ``[n]``, each token's place in its own row.
            attend: The attention between the tokens.
            keep: Indices of the tokens whose next token is wanted.
            finish: Makes the result. It runs in here because only here is a sharded head whole.
        """

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are sharded and gathered one at a time."""

    @abstractmethod
    def named_weights(self) -> dict[str, nn.Parameter]:
        """Every parameter, under the name that Transformers or PEFT gives it."""

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """The parameters that training changes."""
        return {name: p for name, p in self.named_weights().items() if p.requires_grad}


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> slice:
    """Which rows of a tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh
    count = -(-len(tensor) // mesh.size())
    return slice(count * mesh.get_local_rank(), count * (mesh.get_local_rank() + 1))
