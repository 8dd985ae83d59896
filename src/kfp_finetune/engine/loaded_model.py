"""Loading a model onto its ranks, with the back end, precision and layout that suit them."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from kfp_finetune.core.logs import gigabytes, log
from kfp_finetune.core.machine import keep_freed_memory, return_freed_memory
from kfp_finetune.engine import devices, kernel_probing, probing
from kfp_finetune.engine.footprint import measure_footprint
from kfp_finetune.engine.oom import OomFallback
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.replica import Replica
from kfp_finetune.engine.sharding import Sharding
from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.backend import Backend, choose_backend
from kfp_finetune.models.base_weights import BaseWeights
from kfp_finetune.models.loading import (
    allocate,
    build_network,
    changed_weights,
    load_weights,
    set_trainable,
)
from kfp_finetune.models.network import LoraSpec, Network, RouterLoss, Trainable
from kfp_finetune.planning.layout import choose_layout
from kfp_finetune.planning.memory import Footprint, Workload
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage.places import Place


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model that is ready to run on this rank. It shares no state with any other."""

    replica: Replica
    backend: Backend
    base: BaseWeights
    dtype: torch.dtype
    footprint: Footprint
    work: Workload
    estimated_bytes: float
    """The estimated peak of one rank, which a second model must leave free."""
    oom_fallback: OomFallback
    """Its ``layout`` is the one in use."""

    @property
    def dtype_name(self) -> str:
        """The value of the ``dtype`` setting that means this model's precision."""
        return next(name for name, dtype in devices.DTYPES.items() if dtype == self.dtype)

    def resolved_settings(self) -> dict[str, object]:
        """Return the values that the ``auto`` compute settings have come to."""
        layout = self.oom_fallback.layout.settings()
        return {"dtype": self.dtype_name, "backend": self.backend.name, **layout}


def load_model(
    folder: Path,
    settings: ComputeSettings,
    ranks: Ranks,
    *,
    train: Trainable | None = None,
    adapter: Path | None = None,
    seed: int = 0,
    longest_row: int = 0,
    step_tokens: float = math.inf,
    prefers_one_pass: bool = False,
    moments: int = 2,
    answered_rows: int = 0,
    router_coefficient: float = 0,
    reserved_bytes: float = 0,
    oom_place: Place | None = None,
) -> LoadedModel:
    """Load this rank's part of a model. Under FSDP, a rank never holds more than its shard.

    Args:
        folder: The model's files.
        settings: The back end, precision and layout, each of which may be ``auto``.
        ranks: All of them must make this call.
        train: What will be trained, or None if the model is only evaluated.
        adapter: A PEFT adapter to continue or, if no adapter is trained, to merge in.
        seed: Decides the initial values of a new adapter.
        longest_row: The most tokens in a row that the model will get.
        step_tokens: The most tokens that all ranks together are expected to compute in a step.
        prefers_one_pass: Whether a step is much faster in a single pass.
        moments: How many values the optimiser will keep for each parameter.
        answered_rows: How many rows all ranks together will generate answers to.
        router_coefficient: The weight of a mixture's load-balancing loss in training.
        reserved_bytes: Memory of each rank that is not for this model, such as another model's.
        oom_place: Where a rank that runs out of memory records a layout for the next attempt.
    """
    backend = backend_for(folder, settings, longest_row)

    def load(dtype: torch.dtype) -> LoadedModel:
        network = build_network(folder, backend, dtype)
        base = BaseWeights(folder, network)
        set_trainable(network, train)
        network.eval()  # A new adapter's dropout would be on, and would fail the probes.
        base.require_writable(changed_weights(network))
        footprint = measure_footprint(network, backend)
        work = Workload(
            method=train.method if train else None,
            dtype_bytes=dtype.itemsize,
            ranks=ranks.size,
            nodes=ranks.size // ranks.local_size,
            on_gpu=ranks.device.type == "cuda",
            longest_row=longest_row,
            step_tokens=step_tokens,
            prefers_one_pass=prefers_one_pass,
            moments=moments,
            answered_rows=answered_rows,
        )
        oom_fallback = _plan(settings, footprint, work, ranks, reserved_bytes, oom_place)
        layout = oom_fallback.layout
        network.device = ranks.device
        network.activation_checkpointing = layout.activation_checkpointing
        sharding = None
        if layout.is_sharded:
            sharding = Sharding(network, ranks, layout, layout.shards(work))
        allocate(network, torch.device("cpu") if layout.cpu_offload else ranks.device)
        with ranks.reporting_progress():
            load_weights(network, base, adapter=adapter, seed=seed)
        # On a CPU, FSDP's large gather buffers would fragment the heap if malloc kept them.
        keep_freed_memory(small_only=layout.is_sharded and not work.on_gpu)
        return LoadedModel(
            replica=Replica(network, layout.micro_batch_tokens, ranks, oom_fallback, sharding),
            backend=backend,
            base=base,
            dtype=dtype,
            footprint=footprint,
            work=work,
            estimated_bytes=layout.peak_bytes(footprint, work),
            oom_fallback=oom_fallback,
        )

    # A run loads several models to score them, and would say the same of each.
    (log.info if train else log.debug)("Back end: %s (%s).", backend.name, backend.reason)
    loaded = load(_choose_dtype(settings, ranks))
    is_trying_fp16 = settings.dtype == "auto" and loaded.dtype == torch.float16
    if is_trying_fp16 and not probing.has_room_in_fp16(loaded.replica, backend):
        log.info("The model's activations are too large for fp16, so it is loaded in fp32.")
        del loaded
        return_freed_memory()
        loaded = load(torch.float32)
    if loaded.footprint.experts and isinstance(train, LoraSpec) and not train.targets:
        log.info("The experts get no adapter. For LoRA, lora_targets=all,experts gives them one.")
    if router_coefficient:
        _add_router_loss(loaded.replica.network, router_coefficient)
    if backend.name == "transformers":
        probing.probe_transformers_shortcuts(loaded.replica)
        if (sharding := loaded.replica.sharding) and sharding.keeps_gradients:
            sharding.keeps_gradients = probing.always_uses_every_weight(loaded.replica)
    if loaded.work.on_gpu and settings.compile:
        kernel_probing.probe_gpu_kernels(loaded.replica, backend)
    return loaded


def backend_for(folder: Path, settings: ComputeSettings, longest_row: int) -> Backend:
    """Return the back end that builds a model under some settings."""
    return choose_backend(
        folder,
        settings.backend,
        trust_remote_code=settings.trust_remote_code,
        longest_row=longest_row,
    )


def _plan(
    settings: ComputeSettings,
    footprint: Footprint,
    work: Workload,
    ranks: Ranks,
    reserved_bytes: float,
    oom_place: Place | None,
) -> OomFallback:
    """Choose the layout for the rank that has the least memory."""
    if settings.device_memory:
        total = usable = settings.device_memory * 1e9
    else:
        total, usable = (
            min(ranks.all_gather(ask(ranks.device, ranks.local_size)))
            for ask in (devices.total_memory, devices.usable_memory)
        )
    usable = max(0, usable - reserved_bytes)
    planned = choose_layout(settings, footprint, work, usable)
    oom_fallback = OomFallback(planned, work, total, ranks, oom_place)
    log.log(
        logging.INFO if work.method else logging.DEBUG,  # A run loads several models only to score.
        "Using %s, on %s. Each needs about %s, and has %s.",
        oom_fallback.layout,
        f"{ranks.size} ranks" if ranks.size > 1 else "1 rank",
        gigabytes(oom_fallback.layout.peak_bytes(footprint, work)),
        gigabytes(usable),
    )
    return oom_fallback


def _choose_dtype(settings: ComputeSettings, ranks: Ranks) -> torch.dtype:
    found = set(ranks.all_gather(devices.automatic_dtype(ranks.device)))
    common = next(name for name in ("fp32", "fp16", "bf16") if name in found)
    if settings.dtype == "bf16" and ranks.device.type == "cuda" and common != "bf16":
        raise SettingsError("dtype is bf16, which this GPU lacks. Use auto, fp16 or fp32.")
    return devices.DTYPES[common if settings.dtype == "auto" else settings.dtype]


def _add_router_loss(network: Network, coefficient: float) -> None:
    if not (stacks := list(network.stacked_experts().values())):
        raise SettingsError(
            "The routers' loss is not implemented for this family's experts. "
            "Set router_aux_loss_coef=0."
        )
    network.router_loss = RouterLoss(coefficient, stacks[0].top_k)
