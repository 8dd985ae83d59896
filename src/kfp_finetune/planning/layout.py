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
from kfp_finetune.planning.memory import Footprint, Workload, device_bytes, host_bytes
from kfp_finetune.settings.training import ComputeSettings

Parallelism = Literal["ddp", "hsdp", "fsdp"]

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
    parallelism: Parallelism = "ddp"
    activation_checkpointing: bool = False
    cpu_offload: bool = False
    keeps_weights: bool = False
    """Whether FSDP keeps the weights gathered from a step's first pass to its last."""
    keeps_gradients: bool = False
    """Whether it adds up whole gradients, and reduces them only in a step's last pass."""

    @property
    def is_sharded(self) -> bool:
        """Whether the network is under FSDP."""
        return self.parallelism != "ddp"

    def shards(self, work: Workload) -> int:
        """Return how many ranks share one copy of the model."""
        return {"ddp": 1, "hsdp": work.ranks // work.nodes, "fsdp": work.ranks}[self.parallelism]

    def settings(self) -> dict[str, object]:
        """Return the values of the four settings."""
        return {name: getattr(self, name) for name in _LAYOUT_SETTINGS}

    def keeping_less(self, work: Workload) -> "Layout":
        """Return this layout with FSDP keeping nothing whole but an adapter's small gradients."""
        has_adapter = work.method not in (None, Method.FULL)
        return dataclasses.replace(
            self, keeps_weights=False, keeps_gradients=self.is_sharded and has_adapter
        )

    def host_bytes(self, network: Footprint, work: Workload) -> float:
        """Estimate the main memory of one rank."""
        if not work.on_gpu:
            return self.peak_bytes(network, work)
        shards = self.shards(work) if self.cpu_offload else None
        return host_bytes(network, work, offloaded_shards=shards)

    def peak_bytes(self, network: Footprint, work: Workload) -> float:
        """Estimate the peak memory of one rank."""
        return device_bytes(
            network,
            work,
            self.micro_batch_tokens,
            shards=self.shards(work) if self.is_sharded else None,
            checkpointing=self.activation_checkpointing,
            offload=self.cpu_offload and work.on_gpu,
            keeps_weights=self.keeps_weights,
            keeps_gradients=self.keeps_gradients,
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
        return _keeping_what_fits(layout, network, work, memory) if memory else layout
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


def _keeping_what_fits(layout: Layout, network: Footprint, work: Workload, memory: float) -> Layout:
    """Spend a GPU's spare memory on sending less. On a CPU, other programs have a use for it."""
    if layout.is_sharded and work.on_gpu and not layout.cpu_offload:
        for change in ({"keeps_gradients": bool(work.method)}, {"keeps_weights": True}):
            roomier = dataclasses.replace(layout, **change)  # type: ignore[arg-type]
            if roomier.peak_bytes(network, work) <= _SAFE_SHARE * memory:
                layout = roomier
    return layout


def _allowed_layouts(settings: ComputeSettings, work: Workload) -> Iterator[Layout]:
    """Yield every layout that the settings allow, fastest first."""

    def choices(setting: bool | None, *, can_help: bool) -> list[bool]:
        if setting is not None:
            return [setting]
        return [False, True] if can_help else [False]

    if settings.micro_batch_tokens:
        budgets = [settings.micro_batch_tokens]
    else:
        on_cpu = [2048, 512] if work.prefers_one_pass else [512]
        usual = [8192, 4096, 2048, 1024] if work.on_gpu else on_cpu
        budgets = [max(tokens, work.longest_row + SPARE_TOKENS) for tokens in usual]
    parallelisms: list[Parallelism] = ["ddp"]
    if settings.parallelism != "auto":
        parallelisms = [settings.parallelism]
    elif work.ranks > 1:
        parallelisms += ["hsdp", "fsdp"] if 1 < work.nodes < work.ranks else ["fsdp"]
    for offload, checkpointing, parallelism, budget in itertools.product(
        choices(settings.cpu_offload, can_help=work.on_gpu and settings.parallelism != "ddp"),
        choices(settings.activation_checkpointing, can_help=True),
        parallelisms,
        budgets,
    ):
        yield Layout(
            micro_batch_tokens=budget,
            parallelism="fsdp" if offload and parallelism == "ddp" else parallelism,
            activation_checkpointing=checkpointing and work.method is not None,
            cpu_offload=offload,
        ).keeping_less(work)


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
        words.append("dtype=bf16 (fp16 on a T4 or V100)")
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
            yield f"on {ranks} such GPUs", settings, dataclasses.replace(work, ranks=ranks, nodes=1)
