"""The Llama family, assembled from torchtune's modules.

Queries and keys are rotated in halves, as Transformers does, and not in neighbouring pairs, as
torchtune does. Weights and adapters then differ from the checkpoint's in name only, so they load
and merge one tensor at a time with nothing to permute.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchtune.models.llama3_1._position_embeddings import Llama3ScaledRoPE
from torchtune.modules import (
    FeedForward,
    MultiHeadAttention,
    RMSNorm,
    RotaryPositionalEmbeddings,
    TransformerSelfAttentionLayer,
)
from torchtune.modules.peft import LoRALinear

from kfp_finetune.models.architecture import Architecture
from kfp_finetune.models.network import Attend, Finish, Lora, Network

_TRANSFORMERS_WORDS = {
    "tok_embeddings": "embed_tokens",
    "attn": "self_attn",
    "output_proj": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "scale": "weight",
    "lora_a": "lora_A",
    "lora_b": "lora_B",
}


class _Context:
    """Travels through torchtune's layer in the place of its mask."""

    def __init__(self, angles: Tensor, attend: Attend, *, recompute: bool) -> None:
        self.cos, self.sin = angles.cos(), angles.sin()
        self.attend, self.recompute = attend, recompute

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, dim=-1)
        halves = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat(halves, dim=-1).to(x.dtype)


class _Attention(MultiHeadAttention):
    """torchtune's projections round the caller's attention, without repeating the keys."""

    layer: int

    def forward(self, x: Tensor, y: Tensor, *, mask: _Context, input_pos: None = None) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim)).transpose(0, 1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = mask.attend(self.layer, mask.rotate(q), mask.rotate(k), v)
        output: Tensor = self.output_proj(mixed.transpose(0, 1).flatten(1))
        return output


class _Layer(TransformerSelfAttentionLayer):
    def forward(self, x: Tensor, *, mask: _Context) -> Tensor:
        run = partial(super().forward, mask=mask)
        output: Tensor = checkpoint(run, x, use_reentrant=False) if mask.recompute else run(x)
        return output


class _Norm(RMSNorm):
    """torchtune's norm computes in fp32, and so needs its scale in fp32 too."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.scale.float(), self.eps).to(
            x.dtype
        )


class Llama(Network):
    """A Llama decoder on the meta device: every parameter has yet to be given a value."""

    def __init__(self, shape: Architecture, lora: Lora | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.compute_dtype = shape, dtype
        self._frequencies = _rope_frequencies(shape)
        with torch.device("meta"):
            self.tok_embeddings = nn.Embedding(
                shape.vocabulary, shape.width, _weight=torch.empty(shape.vocabulary, shape.width)
            )
            self.layers = nn.ModuleList(_layer(shape, lora, i) for i in range(shape.layers))
            self.norm = _Norm(shape.width, eps=shape.norm_eps)
            tied = shape.tied_embeddings
            self.lm_head = None if tied else nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor, finish: Finish
    ) -> Tensor:
        self._frequencies = self._frequencies.to(tokens.device)
        angles = positions[:, None].float() * self._frequencies
        context = _Context(angles, attend, recompute=self.recompute and torch.is_grad_enabled())
        mixed = self.compute_dtype != torch.float32
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=mixed):
            hidden = self.tok_embeddings(tokens)
            for layer in self.layers:
                hidden = layer(hidden, mask=context)
            hidden = self.norm(hidden[keep])
        head = (self.lm_head or self.tok_embeddings).weight
        return finish(hidden.to(self.compute_dtype), head)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def named_weights(self) -> dict[str, nn.Parameter]:
        return {_transformers_name(name): weight for name, weight in self.named_parameters()}


def _transformers_name(name: str) -> str:
    renamed = ".".join(_TRANSFORMERS_WORDS.get(word, word) for word in name.split("."))
    return renamed if renamed.startswith("lm_head") else f"model.{renamed}"


def _layer(shape: Architecture, lora: Lora | None, index: int) -> nn.Module:
    def linear(name: str, inputs: int, outputs: int, *, bias: bool) -> nn.Module:
        if lora is None or name not in lora.targets:
            return nn.Linear(inputs, outputs, bias=bias)
        adapted: nn.Module = LoRALinear(inputs, outputs, lora.rank, lora.alpha, lora.dropout, bias)
        return adapted

    projection = partial(linear, bias=shape.attention_bias)
    feed = partial(linear, bias=shape.mlp_bias)
    queries, keys = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    attention = _Attention(
        embed_dim=queries,
        num_heads=shape.heads,
        num_kv_heads=shape.kv_heads,
        head_dim=shape.head_width,
        q_proj=projection("q_proj", shape.width, queries),
        k_proj=projection("k_proj", shape.width, keys),
        v_proj=projection("v_proj", shape.width, keys),
        output_proj=projection("o_proj", queries, shape.width),
    )
    attention.layer = index
    layer: nn.Module = _Layer(
        attention,
        FeedForward(
            gate_proj=feed("gate_proj", shape.width, shape.mlp_width),
            up_proj=feed("up_proj", shape.width, shape.mlp_width),
            down_proj=feed("down_proj", shape.mlp_width, shape.width),
        ),
        sa_norm=_Norm(shape.width, eps=shape.norm_eps),
        mlp_norm=_Norm(shape.width, eps=shape.norm_eps),
    )
    return layer


def _rope_frequencies(shape: Architecture) -> Tensor:
    """Radians per position, for each of the ``head_width / 2`` planes of rotation."""
    scaling = shape.rope_scaling
    frequencies: Tensor
    if shape.rope_type == "llama3":
        frequencies = Llama3ScaledRoPE(
            shape.head_width,
            max_seq_len=1,
            base=shape.rope_theta,
            scale_factor=scaling["factor"],
            low_freq_factor=scaling["low_freq_factor"],
            high_freq_factor=scaling["high_freq_factor"],
            old_context_len=scaling["original_max_position_embeddings"],
        ).theta
    else:
        plain = RotaryPositionalEmbeddings(shape.head_width, max_seq_len=1, base=shape.rope_theta)
        frequencies = plain.theta / scaling.get("factor", 1)
    return frequencies
