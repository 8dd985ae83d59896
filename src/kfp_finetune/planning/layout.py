"""How a model is spread over its ranks: the fastest way that fits, or the change that would."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kfp_finetune.core.logs import gigabytes
from kfp_finetune.errors import SettingsError
from kfp_finetune.planning.limits import SPARE_TOKENS
from kfp_finetune.planning.memory import Footprint, Work, device_bytes
from kfp_finetune.settings.training import ComputeSettings

_COMFORTABLE = 0.85
"""The share of a device that a layout should stay within, since the estimate may be low."""
_PINNED = ("micro_batch_tokens", "activation_checkpointing", "parallelism", "cpu_offload")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The settings of the same names, worked out."""

    micro_batch_tokens: int
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    cpu_offload: bool = False

    def need(self, network: Footprint, work: Work) -> float:
        """Bytes at the peak of one rank."""
        return device_bytes(
            network,
            work,
            self.micro_batch_tokens,
            sharded=self.parallelism == "fsdp",
            recompute=self.activation_checkpointing,
            offload=self.cpu_offload and work.on_gpu,
        )

    def __str__(self) -> str:
        extras = [n for n in ("activation_checkpointing", "cpu_offload") if getattr(self, n)]
        chosen = " with ".join([self.parallelism, *extras])
        return f"{chosen}, {self.micro_batch_tokens} tokens a micro-batch"


def choose_layout(
    settings: ComputeSettings, network: Footprint, work: Work, memory: float | None
) -> Layout:
    """Take the fastest layout that fits ``memory`` bytes a rank. What is not ``auto`` is obeyed.

    Raises:
        SettingsError: if none fits, naming the cheapest change with which one would.
    """
    if layout := _fitting(settings, network, work, memory or math.inf):
        return layout
    assert memory
    least = min(each.need(network, work) for each in _layouts(settings, work))
    fixes = [
        next(
            (
                words
                for words, chosen, changed in changes
                if _fitting(chosen, network, changed, memory)
            ),
            None,
        )
        for changes in (_cheaper(settings, work), _larger(settings, work))
    ]
    fix = ", or ".join(filter(None, fixes)) or "with a smaller model"
    raise SettingsError(
        f"{'Training' if work.method else 'Evaluation'} needs about {gigabytes(least)} on each "
        f"{'GPU' if work.on_gpu else 'process'}, which has {gigabytes(memory)}. It would fit "
        f"{fix}. If there is more memory than that, set device_memory."
    )


def _fitting(
    settings: ComputeSettings, network: Footprint, work: Work, memory: float
) -> Layout | None:
    needs = {layout: layout.need(network, work) for layout in _layouts(settings, work)}
    limits = (_COMFORTABLE * memory, min(memory, 1.05 * min(needs.values())))
    return next((each for limit in limits for each, need in needs.items() if need <= limit), None)


def _layouts(settings: ComputeSettings, work: Work) -> Iterator[Layout]:
    """All that the settings allow, fastest first."""

    def allowed(chosen: bool | None, useful: bool) -> list[bool]:
        return [False, True][: 1 + useful] if chosen is None else [chosen]

    least, most = work.longest_row + SPARE_TOKENS, 8192 if work.on_gpu else 512
    halved = [max(least, most >> times) for times in range(4 if work.on_gpu else 1)]
    budgets = [settings.micro_batch_tokens] if settings.micro_batch_tokens else halved
    sharding = None if settings.parallelism == "auto" else settings.parallelism == "fsdp"
    for offload, recompute, sharded, budget in itertools.product(
        allowed(settings.cpu_offload, work.on_gpu and sharding is not False),
        allowed(settings.activation_checkpointing, True),
        allowed(sharding, work.ranks > 1),
        budgets,
    ):
        yield Layout(
            micro_batch_tokens=budget,
            parallelism="fsdp" if sharded or offload else "ddp",
            activation_checkpointing=recompute and bool(work.method),
            cpu_offload=offload,
        )


_Change = tuple[str, ComputeSettings, Work]


def _cheaper(settings: ComputeSettings, work: Work) -> Iterator[_Change]:
    """Changes on the same hardware, those that alter the result least first. They add up."""
    words = []
    for name in (name for name in _PINNED if not settings.is_default(name)):
        words.append(f"{name}=auto")
        settings = settings.model_copy(update={name: ComputeSettings.model_fields[name].default})
        yield f"with {' and '.join(words)}", settings, work
    if work.value_bytes > 2 and work.on_gpu:
        words.append("dtype=bf16")
        work = dataclasses.replace(work, value_bytes=2)
        yield f"with {' and '.join(words)}", settings, work
    smaller = {"full": ["lora", "qlora"], "lora": ["qlora"], "dora": ["qdora"]}.get(work.method, [])
    shorter = [n for n in (8192, 4096, 2048, 1024, 512, 256) if n < work.longest_row]
    for length, method in itertools.product([None, *shorter], [None, *smaller]):
        changed = dataclasses.replace(
            work, method=method or work.method, longest_row=length or work.longest_row
        )
        more = [f"method={method}"] * bool(method) + [f"max_length={length}"] * bool(length)
        yield f"with {' and '.join(words + more)}", settings, changed


def _larger(settings: ComputeSettings, work: Work) -> Iterator[_Change]:
    for ranks in (1 << n for n in range(11) if 1 << n > work.ranks and work.on_gpu):
        yield f"on {ranks} such GPUs", settings, dataclasses.replace(work, ranks=ranks)
