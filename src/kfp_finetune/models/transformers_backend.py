"""The Transformers back end: any causal language model, with its own code.

The model's attention is replaced through Transformers' ``AttentionInterface``, and its output head
is bypassed, wherever that is found to change nothing. Otherwise it runs as it is: the plain path.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
)

from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.backend import Backend, short_context
from kfp_finetune.model_info.config import context_length, read_model_config
from kfp_finetune.models.lora import Adapted
from kfp_finetune.models.network import Attend, Finish, Head, Network, Rule

_OURS = "kfp_finetune"
_NOT_ADAPTED = {"gate", "router", "shared_expert_gate", "dt_proj"}
_HARMLESS_ARGUMENTS = {
    "attention_mask", "cache_position", "dropout", "is_causal", "logits_to_keep", "position_ids",
    "position_embeddings", "sliding_window", "use_cache", "return_dict",
}  # fmt: skip


class NotExact(Exception):
    """Our attention would not be the model's own. The message says why."""


class Pretrained(Network):
    """A Transformers model whose parameters are on the meta device. Its own dropout is off."""

    may_skip_weights = True

    def __init__(self, folder: Path, backend: Backend, dtype: torch.dtype) -> None:
        super().__init__()
        self.model: Any = _build(folder, backend.trust_remote_code)
        self.compute_dtype, self.rows_alone = dtype, backend.rows_alone
        self.folder, self.trust_remote_code = folder, backend.trust_remote_code
        config, text = read_model_config(folder), self.model.config.get_text_config()
        self.vocabulary = text.vocab_size
        short = None if backend.rows_alone else short_context(config)
        self.context = short or context_length(config) or 1 << 30
        self._own_attention = text._attn_implementation
        if getattr(text, "final_logit_softcapping", None) or "softcap" in str(vars(text)):
            self._own_attention = "eager"  # The others leave the cap out.
        self._scale = getattr(text, "logit_scale", None) or 1 / getattr(text, "logits_scaling", 1)
        self._cap = getattr(text, "final_logit_softcapping", None)
        self.bypasses_head = False
        lists = (m for m in self.model.get_decoder().modules() if isinstance(m, nn.ModuleList))
        self._blocks = list(max(lists, key=_size, default=[]))
        for block in self._blocks:
            block.forward = functools.partial(self._run_block, block.forward)
        self.plain_because = self._obstacle()
        self.eval()

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend | None, keep: Tensor, finish: Finish
    ) -> Tensor:
        tokens = tokens[None] if attend else tokens
        options = {"position_ids": positions[None], _OURS: attend} if attend else {}
        self._use_attention(_OURS if attend else self._own_attention)
        if not self.bypasses_head:
            logits = self._logits(tokens, **options).flatten(0, 1)
            return finish(logits.index_select(0, keep), Head(None))
        seen: list[Tensor] = []

        def note(head: nn.Module, given: tuple[Tensor]) -> Tensor:
            seen.append(given[0])
            return given[0][:, :1].detach()

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(note):
            self._logits(tokens, **options)
        hidden = seen[0].flatten(0, 1).index_select(0, keep).to(self.compute_dtype)
        return finish(hidden, Head(head.weight, head.bias, self._scale, self._cap))

    def head_is_understood(self, run: Callable[[], Tensor]) -> bool:
        """Whether the logits that ``run`` gives are the head's output, scaled and capped as the
        config says. The output is swapped for a ramp, on which any other change shows."""
        head = self.model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return False
        ramp = torch.linspace(-200, 200, len(head.weight), device=self.device)
        with head.register_forward_hook(lambda _, given, output: ramp.expand_as(output).clone()):
            found = run()[0]
        expected = Head(None, None, self._scale, self._cap)(ramp)
        return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-3)

    def generate(self, prompt: Tensor, max_new_tokens: int, stop_tokens: list[int]) -> list[int]:
        """One greedy answer with the model's own cache. Its weights must be whole."""
        self._use_attention(self._own_attention)
        with self.autocast(prompt.device):
            ids = self.model.generate(
                prompt[None],
                attention_mask=torch.ones_like(prompt[None]),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                eos_token_id=stop_tokens,
                pad_token_id=stop_tokens[0],
            )
        return list(ids[0, len(prompt) :].tolist())

    @property
    def blocks(self) -> list[nn.Module]:
        return self._blocks

    def public_name(self, path: str) -> str:
        return path.removeprefix("model.")

    def text_weights(self) -> list[nn.Parameter]:
        if self.model.config.get_text_config() is self.model.config:
            return super().text_weights()
        parts = (self.model.get_decoder(), self.model.get_output_embeddings())
        return [weight for part in parts for weight in part.parameters()]

    def adaptable(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        mixer = type(self.get_submodule(parent)).__name__
        # Mamba's fused kernels take these layers' weights, and never call them.
        return name not in _NOT_ADAPTED and not ("Mamba" in mixer and name != "in_proj")

    def train(self, mode: bool = True) -> "Pretrained":
        self.training = mode
        for module in self.model.modules():
            module.training = mode and isinstance(module, Adapted)
        return self

    def _logits(self, tokens: Tensor, **options: object) -> Tensor:
        with self.autocast(tokens.device):
            # With a mask given, positions that start again are not taken for packed rows.
            mask = torch.ones_like(tokens)
            logits: Tensor = self.model(
                input_ids=tokens, attention_mask=mask, use_cache=False, **options
            ).logits
        return logits

    def _run_block(self, forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(functools.partial(forward, **options), *given, use_reentrant=False)
        return forward(*given, **options)

    def _use_attention(self, name: str) -> None:
        if (text := self.model.config.get_text_config())._attn_implementation != name:
            text._attn_implementation = name

    def _obstacle(self) -> str:
        if self.rows_alone:
            return "its RoPE depends on the length of a row"
        if getattr(self.model, "_is_stateful", False) or any(
            isinstance(module, nn.Conv1d) for block in self._blocks for module in block.modules()
        ):
            return "it carries a recurrent or convolutional state along a row"
        if not getattr(self.model, "_supports_attention_backend", False):
            return "its attention cannot be replaced"
        return ""


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _build(folder: Path, trust_remote_code: bool) -> Any:
    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    # Only parameters go to the meta device: buffers, such as RoPE's tables, are in no checkpoint.
    with explaining(folder), register_module_parameter_registration_hook(to_meta):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )


@contextlib.contextmanager
def explaining(folder: Path) -> Iterator[None]:
    """Word what Transformers, or a model's own code, raises over a model."""
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"Transformers cannot load {folder} ({type(error).__name__}: {error}). Check that "
            "AutoModelForCausalLM.from_pretrained loads it, and save it again."
        ) from None


@dataclass(frozen=True)
class _Mask:
    """Travels to the attention in the place of a mask."""

    window: int | None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    size = local_size or 8
    zero, keys = torch.tensor(0), torch.arange(2 * size + 3)
    queries = torch.tensor([[0], [size], [2 * size + 1]])
    expected = (keys <= queries) & (queries - keys < (local_size or len(keys)))
    if not torch.equal(mask_function(zero, zero, queries, keys), expected):
        raise NotExact("its mask is neither causal nor a sliding window")
    return _Mask(local_size)


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    attend = others.pop(_OURS, None)
    if not attend or not isinstance(attention_mask, _Mask):
        raise NotExact("its attention cannot be replaced")
    for name, value in others.items():
        if name not in _HARMLESS_ARGUMENTS and value is not None and value is not False:
            raise NotExact(f"its attention takes {name}")
    rule = Rule(scale=scaling or q.shape[-1] ** -0.5, window=attention_mask.window, cap=softcap)
    # Rotation may have left them in fp32, for autocast to narrow.
    return attend(module.layer_idx, q[0].to(v.dtype), k[0].to(v.dtype), v[0], rule)[None], None


AttentionInterface.register(_OURS, _attention)
AttentionMaskInterface.register(_OURS, _mask)
