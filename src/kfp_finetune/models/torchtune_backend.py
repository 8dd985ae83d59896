"""The torchtune back end: Llama, Qwen2, Mistral, Gemma 2 and Phi-3 from torchtune's modules.

Queries and keys are rotated in halves, as Transformers does, and not in neighbouring pairs, as
torchtune does. Weights and adapters then differ from the checkpoint's in name only, so they load
and merge one tensor at a time with nothing to permute.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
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

from kfp_finetune.model_info.architecture import Architecture
from kfp_finetune.models import kernels, matmul
from kfp_finetune.models.lora import project_together
from kfp_finetune.models.network import Attend, Finish, Head, Network, Rule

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
}
_FAMILY_WORDS = {
    "gemma2": {
        "sa_scale": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_scale": "post_feedforward_layernorm",
    },
    "phi3": {"q_proj": "qkv_proj", "w1": "gate_up_proj"},
}


@dataclass(frozen=True)
class _Pass:
    """What every layer needs beside its input."""

    cos: Tensor
    sin: Tensor
    attend: Attend
    recompute: bool


class _Attention(MultiHeadAttention):
    """torchtune's projections round the caller's attention, without repeating the keys."""

    layer: int
    rule: Rule

    def forward(self, x: Tensor, given: _Pass, keep: Tensor | None) -> Tensor:
        if isinstance(self.k_proj, nn.Identity):
            keys = self.num_kv_heads * self.head_dim
            parts = self.q_proj(x).split([self.embed_dim, keys, keys], dim=-1)
        else:
            parts = project_together(x, (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        q, k = (kernels.rotate(part, given.cos, given.sin) for part in (q, k))
        q, k, v = (part.transpose(0, 1) for part in (q, k, v))
        mixed = given.attend(self.layer, q, k, v, self.rule).flatten(1)
        output: Tensor = self.output_proj(mixed if keep is None else mixed.index_select(0, keep))
        return output


class _FeedForward(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        fused = self.w3 is None
        gate, up = self.w1(x).chunk(2, -1) if fused else project_together(x, (self.w1, self.w3))
        output: Tensor = self.w2(kernels.gated(gate, up, isinstance(self.activation, nn.GELU)))
        return output


class _Layer(TransformerSelfAttentionLayer):
    def forward(self, x: Tensor, given: _Pass, keep: Tensor | None) -> Tensor:
        run = partial(checkpoint, self._run, use_reentrant=False) if given.recompute else self._run
        output: Tensor = run(x, given, keep)
        return output

    def _run(self, x: Tensor, given: _Pass, keep: Tensor | None) -> Tensor:
        mixed = self.sa_scale(self.attn(self.sa_norm(x), given, keep))
        x = mixed + (x if keep is None else x.index_select(0, keep))
        output: Tensor = x + self.mlp_scale(self.mlp(self.mlp_norm(x)))
        return output


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        y: Tensor = matmul.Linear.apply(x, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return y


class _Norm(RMSNorm):
    def __init__(self, shape: Architecture) -> None:
        super().__init__(shape.hidden_size, eps=shape.norm_eps)
        self._round_one = shape.family == "gemma2"

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale.float() + 1 if self._round_one else self.scale
        return kernels.rms_norm(x, scale, self.eps)


class Decoder(Network):
    """A decoder on the meta device: every parameter has yet to be given a value."""

    def __init__(self, shape: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.compute_dtype = shape, dtype
        self.vocabulary, self.context = shape.vocab_size, shape.context_length
        self._frequencies, self._amplitude = _rope_frequencies(shape), 1.0
        if shape.rope_type == "longrope":
            self.context = shape.rope_scaling["original_max_position_embeddings"]
            stretch = max(1, shape.context_length / self.context)
            self._amplitude = math.sqrt(1 + math.log(stretch, self.context))
        with torch.device("meta"):
            self.tok_embeddings = nn.Embedding(
                shape.vocab_size,
                shape.hidden_size,
                _weight=torch.empty(shape.vocab_size, shape.hidden_size),
            )
            self.layers = nn.ModuleList(_layer(shape, index) for index in range(shape.num_layers))
            self.norm = _Norm(shape)
            tied = shape.tied_embeddings
            self.lm_head = (
                None if tied else nn.Linear(shape.hidden_size, shape.vocab_size, bias=False)
            )

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend | None, keep: Tensor, finish: Finish
    ) -> Tensor:
        assert attend
        if self._frequencies.device != tokens.device and not tokens.is_meta:
            self._frequencies = self._frequencies.to(tokens.device)
        angles = positions[:, None, None].float() * self._frequencies.to(tokens.device)
        given = _Pass(
            angles.cos() * self._amplitude,
            angles.sin() * self._amplitude,
            attend,
            self.recompute and torch.is_grad_enabled(),
        )
        with self.autocast(tokens.device):
            hidden = self.tok_embeddings(tokens)
            if self.shape.family == "gemma2":  # By a factor that Transformers rounds first.
                hidden = hidden * torch.tensor(
                    self.shape.hidden_size**0.5, dtype=self.compute_dtype
                )
            # Of the last layer, the other tokens give only their keys and values.
            for layer in self.layers:
                hidden = layer(hidden, given, keep if layer is self.layers[-1] else None)
            hidden = self.norm(hidden)
        head = Head((self.lm_head or self.tok_embeddings).weight, cap=self.shape.logit_softcap)
        return finish(hidden.to(self.compute_dtype), head)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def public_name(self, path: str) -> str:
        words = _TRANSFORMERS_WORDS | _FAMILY_WORDS.get(self.shape.family, {})
        renamed = ".".join(words.get(word, word) for word in path.split("."))
        return renamed if renamed.startswith("lm_head") else f"model.{renamed}"


def _layer(shape: Architecture, index: int) -> nn.Module:
    fused, is_gemma = shape.family == "phi3", shape.family == "gemma2"
    project = partial(
        _Linear, shape.hidden_size, bias=shape.attention_bias or shape.family == "qwen2"
    )
    feed = partial(_Linear, bias=shape.mlp_bias)
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    attention = _Attention(
        embed_dim=queries,
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        q_proj=project(queries + 2 * keys * fused),
        k_proj=nn.Identity() if fused else project(keys),
        v_proj=nn.Identity() if fused else project(keys),
        output_proj=_Linear(queries, shape.hidden_size, bias=shape.attention_bias),
    )
    attention.layer = index
    attention.rule = Rule(
        scale=shape.attention_scale,
        window=shape.sliding_windows[index],
        cap=shape.attention_softcap,
    )
    layer: nn.Module = _Layer(
        attention,
        _FeedForward(
            gate_proj=feed(shape.hidden_size, shape.intermediate_size * (1 + fused)),
            up_proj=None if fused else feed(shape.hidden_size, shape.intermediate_size),
            down_proj=feed(shape.intermediate_size, shape.hidden_size),
            activation=nn.GELU("tanh") if is_gemma else nn.SiLU(),
        ),
        sa_norm=_Norm(shape),
        mlp_norm=_Norm(shape),
        sa_scale=_Norm(shape) if is_gemma else None,
        mlp_scale=_Norm(shape) if is_gemma else None,
    )
    return layer


def _rope_frequencies(shape: Architecture) -> Tensor:
    """Radians per position, for each plane of rotation."""
    scaling, options = shape.rope_scaling, {"max_seq_len": 1, "base": shape.rope_theta}
    frequencies: Tensor = RotaryPositionalEmbeddings(shape.rotary_dim, **options).theta
    if shape.rope_type == "llama3":
        frequencies = Llama3ScaledRoPE(
            shape.rotary_dim,
            scale_factor=scaling["factor"],
            low_freq_factor=scaling["low_freq_factor"],
            high_freq_factor=scaling["high_freq_factor"],
            old_context_len=scaling["original_max_position_embeddings"],
            **options,
        ).theta
    elif shape.rope_type in ("linear", "longrope"):  # A dynamic one acts only beyond the context.
        frequencies = frequencies / torch.tensor(scaling.get("short_factor") or scaling["factor"])
    return frequencies
