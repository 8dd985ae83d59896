"""All that training and generation know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kfp_finetune.models import matmul


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    """A token sees this many of the latest tokens of its row, itself included."""
    cap: float | None = None
    """Scores become ``cap * tanh(score / cap)``."""


@dataclass(frozen=True)
class Head:
    """From hidden states to logits, outside autograd. Without a weight, they are logits."""

    weight: Tensor | None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.weight is not None:
            bias = None if self.bias is None else self.bias.to(hidden.dtype)
            hidden = matmul.linear(hidden, self.weight.to(hidden.dtype), bias)
        return capped(hidden.float() if self.scale == 1 else hidden.float() * self.scale, self.cap)


def capped(values: Tensor, cap: float | None) -> Tensor:
    """Values kept smoothly within ``cap`` of zero."""
    return torch.tanh(values / cap) * cap if cap else values


Attend = Callable[[int, Tensor, Tensor, Tensor, Rule], Tensor]
"""Attention for one layer: ``(layer, q, k, v, rule)``, each ``[heads, tokens, head width]``, to
``[tokens, heads, head width]``. The caller of a network supplies it, and so decides which token
sees which."""

Finish = Callable[[Tensor, Head], Tensor]
"""From final hidden states ``[kept, width]`` and the head to a result."""


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """An adapter's shape: each target computes ``W x + (alpha / rank) B A x``."""

    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """Names of linear layers, or ends of their paths. Empty: all."""
    dropout: float = 0.0
    dora: bool = False
    """Whether each row of the adapted weight is scaled to a length that is learned."""
    nf4: bool = False
    """Whether the linear layers' own weights are held in 4 bits."""


class Network(nn.Module, ABC):
    """A causal language model whose caller supplies the attention and applies the output head."""

    compute_dtype: torch.dtype
    context: int
    vocabulary: int
    device = torch.device("cpu")
    """Where the computation runs. Under CPU offload the weights are elsewhere."""
    recompute = False
    """Whether each block is run again in the backward pass, in place of keeping its activations."""
    plain_because = ""
    """Why rows cannot be laid end to end, if they cannot."""
    rows_alone = False
    """Whether even padding would change a row's result."""
    may_skip_weights = False
    """Whether a pass may leave a weight without a gradient, as an idle expert's."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend | None, keep: Tensor, finish: Finish
    ) -> Tensor:
        """Run tokens that are laid end to end, or, without ``attend``, padded rows.

        Args:
            tokens: ``[n]`` ids; without ``attend``, ``[rows, length]``, padded on the right.
            positions: Each token's place in its own row.
            attend: The attention between the tokens.
            keep: Flat indices of the tokens whose next token is wanted.
            finish: Makes the result. It runs in here because only here is a sharded head whole.
        """

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are sharded and gathered one at a time."""

    @abstractmethod
    def public_name(self, path: str) -> str:
        """What Transformers or PEFT calls one of this network's modules or parameters."""

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Every parameter once, under its public name."""
        return {self.public_name(path): weight for path, weight in self.named_parameters()}

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """The parameters that training changes."""
        return {name: p for name, p in self.named_weights().items() if p.requires_grad}

    def text_weights(self) -> list[nn.Parameter]:
        """The parameters that text passes through."""
        return list(self.parameters())

    def adaptable(self, path: str) -> bool:
        """Whether a linear layer in a block is called as a module, and is no router."""
        return True

    def autocast(self, device: torch.device) -> torch.autocast:
        """Makes weights that are trained in fp32 compute in bf16."""
        mixed = self.compute_dtype != torch.float32 and device.type != "meta"
        return torch.autocast(device.type if mixed else "cpu", torch.bfloat16, enabled=mixed)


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
