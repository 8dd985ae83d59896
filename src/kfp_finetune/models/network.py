"""The interface between a model and the engine that trains it or generates with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kfp_finetune.model_info.method import Method
from kfp_finetune.models import matmul
from kfp_finetune.models.conversion import Conversion


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The parameters of one layer's attention."""

    scale: float
    """The factor by which ``q @ k.T`` is multiplied."""
    sliding_window: int | None = None
    """A token attends to this many of the latest tokens of its row, itself included."""
    softcap: float | None = None
    """Scores become ``softcap * tanh(score / softcap)``."""


@dataclass(frozen=True)
class LMHead:
    """The output projection of a language model.

    If ``weight`` is None, the model has applied its own head, and the input is already logits.
    """

    weight: Tensor | None
    """``[vocab_size, hidden_size]``."""
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    compiled: bool = False
    """Whether the loss over these logits goes through ``torch.compile``."""
    token_rows: tuple[Tensor, Tensor] | None = None
    """Token ids ``[k]``, and rows ``[k, hidden_size]`` that replace theirs in ``weight``."""
    router_logits: tuple[Tensor, ...] = ()
    """If ``Network.router_loss`` is set: ``[all tokens of the pass, experts]`` for each router."""

    def __call__(self, hidden: Tensor) -> Tensor:
        """Map ``[n, hidden_size]`` to fp32 logits ``[n, vocab_size]``, outside autograd."""
        if self.weight is not None:
            hidden = self.project(hidden, self.weight.to(hidden.dtype))
        logits = hidden.float() if self.scale == 1 else hidden.float() * self.scale
        return apply_softcap(logits, self.softcap)

    def at_temperature(self, temperature: float) -> "LMHead":
        """Return a head whose logits are this one's divided by a temperature."""
        softcap = self.softcap and self.softcap / temperature
        return replace(self, scale=self.scale / temperature, softcap=softcap)

    def project(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Apply the linear layer alone. ``weight`` is the head's, in the dtype of ``hidden``."""
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        output = matmul.linear(hidden, weight, bias)
        if self.token_rows:
            ids, rows = self.token_rows
            replaced = hidden @ rows.to(hidden.dtype).T
            output[:, ids] = replaced if bias is None else replaced + bias[ids]
        return output


def apply_softcap(values: Tensor, softcap: float | None) -> Tensor:
    """Squash values smoothly into ``(-softcap, softcap)``, as Gemma 2 does."""
    return torch.tanh(values / softcap) * softcap if softcap else values


AttentionFn = Callable[[int, Tensor, Tensor, Tensor, AttentionSpec], Tensor]
"""Computes one layer's attention from ``(layer index, q, k, v, spec)``.

``q`` is ``[heads, tokens, head_dim]``, ``k`` and ``v`` are ``[kv_heads, tokens, head_dim]``, and
the result is ``[tokens, heads, head_dim]``. The caller of a network supplies this function, and so
decides which token attends to which.
"""

HeadFn = Callable[[Tensor, LMHead], Tensor]
"""Turns final hidden states ``[kept tokens, hidden_size]`` and the head into a loss or tokens."""


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """The shape of an adapter. Each target layer computes ``W x + (alpha / rank) B A x``."""

    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """The names of the linear layers to adapt or the ends of their paths, ``all`` or ``experts``.

    Empty means ``all``.
    """
    dropout: float = 0.0
    dora: bool = False
    """Whether each row of the adapted weight is rescaled to a learned magnitude."""
    nf4: bool = False
    """Whether the frozen weights of the linear layers are quantised to 4 bits."""
    tokens: tuple[int, ...] = ()
    """The tokens whose rows of the embeddings and of the output head are trained too."""
    is_continued: bool = False
    """Whether ``targets`` are the full names of an earlier adapter's layers."""

    @property
    def method(self) -> Method:
        """The method that trains such an adapter."""
        if self.dora:
            return Method.QDORA if self.nf4 else Method.DORA
        return Method.QLORA if self.nf4 else Method.LORA


@dataclass(frozen=True)
class AllWeights:
    """Stands for a full fine-tune, where a :class:`LoraSpec` stands for training an adapter."""

    method = Method.FULL


Trainable = LoraSpec | AllWeights
"""What a training changes."""


@dataclass(frozen=True)
class RouterLoss:
    """The load-balancing loss of a mixture of experts."""

    coefficient: float
    top_k: int
    """How many experts each token is sent to."""


@dataclass(frozen=True)
class StackedExperts:
    """Describes a module whose weights are ``[experts, outputs, inputs]``."""

    weights: tuple[str, ...]
    """The names of those parameters within the module."""
    transposed: bool
    """Whether they are ``[experts, inputs, outputs]`` instead."""
    top_k: int
    """How many experts each token is sent to."""


class Compilable(nn.Module):
    """A module that has a kernel which can go through ``torch.compile``."""

    compiled = False


class Network(nn.Module, ABC):
    """A causal language model whose caller supplies the attention and applies the output head."""

    compute_dtype: torch.dtype
    context_length: int
    vocab_size: int
    device = torch.device("cpu")
    """Where the computation runs. Under CPU offload the weights are elsewhere."""
    activation_checkpointing = False
    """Whether each block is run again in the backward pass, in place of keeping its activations."""
    compiled = False
    """Whether the elementwise kernels and the loss go through ``torch.compile``."""
    router_loss: RouterLoss | None = None
    """If set, a forward pass gives its routers' logits to ``head_fn``."""
    padded_reason = ""
    """Why rows must be padded and cannot be packed into a trie. It is empty if they can."""
    one_row_per_pass = False
    """Whether even padding would change a row's result, so that each row must run alone."""
    may_have_unused_weights = False
    """Whether a pass may leave a weight without a gradient, such as an expert with no tokens."""

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: AttentionFn | None,
        keep: Tensor,
        head_fn: HeadFn,
    ) -> Tensor:
        """Run packed tokens or, if ``attention`` is None, padded rows.

        Args:
            tokens: Token ids: ``[n]`` if packed, or ``[rows, length]`` padded on the right.
            positions: Each token's position in its own row: ``[n]`` if packed.
            attention: Computes the attention between packed tokens.
            keep: The flat indices ``[kept]`` of the tokens whose next-token prediction is wanted.
            head_fn: Computes the result. It is called from here because FSDP gathers the head's
                weight only for the duration of this call.
        """

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The transformer layers, which FSDP shards and gathers one at a time."""

    @property
    @abstractmethod
    def vocabulary_layers(self) -> tuple[nn.Module, nn.Module]:
        """The embeddings and the output head. Tied ones may be one module."""

    @abstractmethod
    def match_keys(self, keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
        """Return the names of the checkpoint keys that are read as they are, and conversions.

        A name need not be that of a weight. The network must not have an adapter yet.
        """

    @abstractmethod
    def hf_name(self, path: str) -> str:
        """Return the name that Transformers or PEFT gives to a module or parameter of ours."""

    def generate(self, prompt: Tensor, max_new_tokens: int, stop_tokens: list[int]) -> list[int]:
        """Greedily continue ``prompt [length]`` with the model's own cache and unsharded weights.

        Only a network that can have a ``padded_reason`` needs to implement this.
        """
        raise NotImplementedError

    def compile_kernels(self) -> None:
        """Send the elementwise kernels, NF4's unpacking and the loss through ``torch.compile``."""
        self.compiled = True
        for module in self.modules():
            if isinstance(module, Compilable):
                module.compiled = True

    def stacked_experts(self) -> dict[str, StackedExperts]:
        """Return the modules that hold a layer's experts in 3-D weights, by their paths."""
        return {}

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Return every parameter once, under its :meth:`hf_name`."""
        return {self.hf_name(path): weight for path, weight in self.named_parameters()}

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters that training changes."""
        return {name: p for name, p in self.named_weights().items() if p.requires_grad}

    def text_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the language model, without those of any vision tower."""
        return self.named_weights()

    def has_default(self, name: str) -> bool:
        """Return whether a checkpoint may lack a buffer, which then keeps its initial value."""
        return False

    def ignores(self, name: str) -> bool:
        """Return whether a checkpoint is known to hold a tensor that the network has no use for."""
        return name.endswith(".inv_freq")  # Old checkpoints store RoPE's table, which we compute.

    def would_need(self, name: str) -> bool:
        """Return whether a tensor that the network lacks shows that it was built wrongly."""
        return False

    def is_linear(self, module: nn.Module) -> bool:
        """Return whether a module computes ``x W + b`` and nothing else."""
        return isinstance(module, nn.Linear)

    def is_transposed(self, module: nn.Module) -> bool:
        """Return whether a linear layer stores its weight as ``[inputs, outputs]``, like GPT-2."""
        return False

    def can_adapt(self, path: str) -> bool:
        """Return whether an adapter may replace a linear layer of a block."""
        return True

    def peft_can_adapt(self, path: str) -> bool:
        """Return whether PEFT would load an adapter on a layer that :meth:`can_adapt` allows."""
        return True

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the context in which fp32 trainable weights compute in ``compute_dtype``."""
        mixed = self.compute_dtype != torch.float32 and device.type != "meta"
        if not mixed:
            return torch.autocast("cpu", enabled=False)
        return torch.autocast(device.type, self.compute_dtype)


def local_shard(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds, which is all of it unless it is sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: Tensor) -> slice:
    """Return which rows of a tensor this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh
    axis = mesh.ndim - 1  # Under HSDP, the first axis counts the nodes, which hold equal copies.
    count, index = -(-len(tensor) // mesh.size(axis)), mesh.get_local_rank(axis)
    return slice(count * index, count * (index + 1))
