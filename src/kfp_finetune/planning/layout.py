"""Choosing the fastest way to fit a model on its ranks, or naming the change that would fit."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from kfp_finetune.core.logs import gigabytes
from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.method import Method
from kfp_finetune.planning.limits import SPARE_TOKENS
from kfp_finetune.planning.memory import Footprint, Workload, device_bytes
from kfp_finetune.settings.training import ComputeSettings

_SAFE_SHARE = 0.85
"""A layout should stay within this share of a device, because the estimate may be low."""
_LAYOUT_SETTINGS = ("micro_batch_tokens", "activation_checkpointing", "parallelism", "cpu_offload")
_SMALLER_METHODS: dict[Method | None, list[Method]] = {
    Method.FULL: [Method.LORA, Method.QLORA],
    Method.LORA: [Method.QLORA],
    Method.DORA: [Method.QDORA],
}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The four settings that trade speed for memory, with every ``auto`` resolved."""

    micro_batch_tokens: int
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    activation_checkpointing: bool = False
    cpu_offload: bool = False

    def peak_bytes(self, network: Footprint, work: Workload) -> float:
        """Estimate the peak memory of one rank."""
        return device_bytes(
            network,
            work,
            self.micro_batch_tokens,
            sharded=self.parallelism == "fsdp",
            checkpointing=self.activation_checkpointing,
            offload=self.cpu_offload and work.on_gpu,
        )

    def __str__(self) -> str:
        extras = [n for n in ("activation_checkpointing", "cpu_offload") if getattr(self, n)]
        chosen = " with ".join([self.parallelism, *extras])
        return f"{chosen}, {self.micro_batch_tokens} tokens a micro-batch"


def choose_layout(
    settings: ComputeSettings, network: Footprint, work: Workload, memory: float | None
) -> Layout:
    """Return the fastest layout that the settings allow and that fits ``memory`` bytes a rank.

    Raises:
        SettingsError: if none fits. The message names the cheapest change with which one would.
    """
    if layout := _fastest_that_fits(
        settings, network, work, math.inf if memory is None else memory
    ):
        return layout
    assert memory is not None

    def first_that_fits(changes: Iterable[_Change]) -> str | None:
        for description, changed_settings, changed_work in changes:
            if _fastest_that_fits(changed_settings, network, changed_work, memory):
                return description
        return None

    least = min(each.peak_bytes(network, work) for each in _allowed_layouts(settings, work))
    fixes = map(first_that_fits, (_cheaper_settings(settings, work), _more_gpus(settings, work)))
    fix = ", or ".join(filter(None, fixes)) or "with a smaller model"
    raise SettingsError(
        f"{'Training' if work.method else 'Evaluation'} needs about {gigabytes(least)} on each "
        f"{'GPU' if work.on_gpu else 'process'}, which has {gigabytes(memory)}. It would fit "
        f"{fix}. If there is more memory than that, set device_memory."
    )


def _fastest_that_fits(
    settings: ComputeSettings, network: Footprint, work: Workload, memory: float
) -> Layout | None:
    peaks = {each: each.peak_bytes(network, work) for each in _allowed_layouts(settings, work)}
    # If no layout leaves the safety margin, take the fastest within 5% of the smallest.
    limits = (_SAFE_SHARE * memory, min(memory, 1.05 * min(peaks.values())))
    return next((each for limit in limits for each, peak in peaks.items() if peak <= limit), None)


def _allowed_layouts(settings: ComputeSettings, work: Workload) -> Iterator[Layout]:
    """Yield every layout that the settings allow, fastest first."""

    def choices(setting: bool | None, *, can_help: bool) -> list[bool]:
        if setting is not None:
            return [setting]
        return [False, True] if can_help else [False]

    if settings.micro_batch_tokens:
        budgets = [settings.micro_batch_tokens]
    else:
        usual = [8192, 4096, 2048, 1024] if work.on_gpu else [512]
        budgets = [max(tokens, work.longest_row + SPARE_TOKENS) for tokens in usual]
    sharding = None if settings.parallelism == "auto" else settings.parallelism == "fsdp"
    for offload, checkpointing, sharded, budget in itertools.product(
        choices(settings.cpu_offload, can_help=work.on_gpu and sharding is not False),
        choices(settings.activation_checkpointing, can_help=True),
        choices(sharding, can_help=work.ranks > 1),
        budgets,
    ):
        yield Layout(
            micro_batch_tokens=budget,
            parallelism="fsdp" if sharded or offload else "ddp",
            activation_checkpointing=checkpointing and work.method is not None,
            cpu_offload=offload,
        )


_Change = tuple[str, ComputeSettings, Workload]
"""A change in words, with the settings and the workload that result from it."""


def _cheaper_settings(settings: ComputeSettings, work: Workload) -> Iterator[_Change]:
    """Yield cumulative changes on the same hardware, those that alter the result least first."""
    words = []
    for name in _LAYOUT_SETTINGS:
        if not settings.is_default(name):
            words.append(f"{name}=auto")
            default = ComputeSettings.model_fields[name].default
            settings = settings.model_copy(update={name: default})
            yield f"with {' and '.join(words)}", settings, work
    if work.dtype_bytes > 2 and work.on_gpu:
        words.append("dtype=bf16")
        work = dataclasses.replace(work, dtype_bytes=2)
        yield f"with {' and '.join(words)}", settings, work
    methods = _SMALLER_METHODS.get(work.method, [])
    lengths = [n for n in (8192, 4096, 2048, 1024, 512, 256) if n < work.longest_row]
    for length, method in itertools.product([None, *lengths], [None, *methods]):
        changed = dataclasses.replace(
            work, method=method or work.method, longest_row=length or work.longest_row
        )
        values = {"method": method, "max_length": length}
        more = [f"{name}={value}" for name, value in values.items() if value]
        yield f"with {' and '.join(words + more)}", settings, changed


def _more_gpus(settings: ComputeSettings, work: Workload) -> Iterator[_Change]:
    for ranks in (2**n for n in range(11)):
        if work.on_gpu and ranks > work.ranks:
            yield f"on {ranks} such GPUs", settings, dataclasses.replace(work, ranks=ranks)
