"""Putting a model on its ranks: back end, precision and layout."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path

import torch

from kfp_finetune.core.logs import gigabytes, log
from kfp_finetune.core.machine import keep_freed_memory, main_memory
from kfp_finetune.engine import probing
from kfp_finetune.engine.footprint import measure
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.replica import Replica, is_out_of_memory, shard
from kfp_finetune.errors import OutOfRoomError, SettingsError, TrainingError
from kfp_finetune.model_info.backend import Backend, choose_backend
from kfp_finetune.models import kernels
from kfp_finetune.models.base_weights import BaseWeights
from kfp_finetune.models.loading import allocate, build_network, choose_trained, fill_network
from kfp_finetune.models.network import LoraSpec
from kfp_finetune.planning.layout import Layout, choose_layout
from kfp_finetune.planning.memory import Work
from kfp_finetune.records import Record
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage.places import Place


class Squeeze(Record):
    """What a job that ran out of memory leaves for its next attempt on the same hardware."""

    file_name = "squeeze.json"

    hardware: tuple[int, float]
    micro_batch_tokens: int
    activation_checkpointing: bool


class Compute:
    """``ComputeSettings`` worked out for the ranks at hand."""

    backend: Backend
    layout: Layout
    base: BaseWeights

    def __init__(
        self, settings: ComputeSettings, ranks: Ranks, longest_row: int, notes: Place | None = None
    ) -> None:
        """``notes`` is a place that outlasts a restart of the job."""
        self._settings, self._ranks, self._notes = settings, ranks, notes
        gpu = ranks.device.type == "cuda"
        has_bf16 = not ranks.any(
            not gpu or not torch.cuda.is_bf16_supported(including_emulation=False)
        )
        if settings.dtype == "bf16" and gpu and not has_bf16:
            raise SettingsError("dtype is bf16, which this GPU lacks. Use auto or fp32.")
        bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and has_bf16)
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.dtype_name = "bf16" if bf16 else "fp32"
        self.work = Work(
            method="",
            value_bytes=self.dtype.itemsize,
            ranks=ranks.size,
            on_gpu=gpu,
            longest_row=longest_row,
        )
        found = min(ranks.all_gather(memory_of(ranks.device, ranks.on_this_node)))
        self._memory = settings.device_memory * 1e9 if settings.device_memory else found

    def load(
        self,
        folder: Path,
        *,
        train: LoraSpec | bool = False,
        adapter: Path | None = None,
        seed: int = 0,
    ) -> Replica:
        """This rank's part of a model. Under FSDP it never holds more than that part."""
        ranks, settings = self._ranks, self._settings
        self.backend = backend = backend_for(folder, settings, self.work.longest_row)
        network = build_network(folder, backend, self.dtype)
        self.base = BaseWeights(folder, network)
        choose_trained(network, train)
        if train and not self.work.method:
            self.work = dataclasses.replace(self.work, method="full" if train is True else "lora")
        footprint = measure(network)
        self.layout = layout = self._squeezed(
            choose_layout(settings, footprint, self.work, self._memory)
        )
        log.info("Back end: %s (%s).", backend.name, backend.reason)
        log.info(
            "Using %s, on %d ranks. Each needs about %s, and has %s.",
            layout,
            ranks.size,
            gigabytes(layout.need(footprint, self.work)),
            gigabytes(self._memory),
        )

        if footprint.has_experts and isinstance(train, LoraSpec):
            log.info("The experts get no adapter, and stay unquantised; method=full trains them.")
        network.device, network.recompute = ranks.device, layout.activation_checkpointing
        if sharded := layout.parallelism == "fsdp":
            shard(network, ranks, offload=layout.cpu_offload)
        allocate(network, torch.device("cpu") if layout.cpu_offload else ranks.device)
        with ranks.heartbeat():
            fill_network(network, self.base, adapter=adapter, seed=seed)
        replica = Replica(network, layout.micro_batch_tokens, ranks, sharded=sharded)
        kernels.use_compiler(False)
        # Gathering block after block among the activations leaves holes that outgrow the saving.
        keep_freed_memory(small_only=sharded and ranks.device.type == "cpu")
        if backend.name == "transformers":
            probing.settle_transformers(replica)
        if ranks.device.type == "cuda" and settings.compile:
            probing.settle_gpu(replica)
        replica.make_room = lambda: self._make_room(replica)
        return replica

    def as_settings(self) -> dict[str, object]:
        """The settings that would choose the same again."""
        return {"dtype": self.dtype_name, "backend": self.backend.name, **vars(self.layout)}

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turn running out of memory, where a smaller micro-batch is no help, into advice."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise self._no_room() from None

    def _make_room(self, replica: Replica) -> None:
        """Halve the micro-batch, down to the longest row; then keep no activations; then go on."""
        layout, work = self.layout, self.work
        used = min(layout.micro_batch_tokens, work.step_tokens / work.ranks)
        if work.method and used <= work.longest_row and not layout.activation_checkpointing:
            layout = dataclasses.replace(layout, activation_checkpointing=True)
        elif used > max(1, work.longest_row // 4):
            layout = dataclasses.replace(layout, micro_batch_tokens=max(1, int(used) // 2))
        else:
            raise self._no_room()
        self.layout = layout
        if self._notes:
            self._notes.save(Squeeze(hardware=(work.ranks, self._memory), **vars(layout)))
        if replica.ranks.size > 1 or replica.is_sharded:  # A collective is left half done.
            raise OutOfRoomError(f"A rank ran out of memory. The next attempt uses {layout}.")
        log.warning("Out of memory; doing it again with %s.", layout)
        replica.budget = layout.micro_batch_tokens
        replica.network.recompute = layout.activation_checkpointing
        gc.collect()
        torch.cuda.empty_cache()

    def _squeezed(self, layout: Layout) -> Layout:
        note = self._ranks.all_gather(self._notes.load(Squeeze) if self._notes else None)[0]
        if not note or note.hardware != (self.work.ranks, self._memory):
            return layout
        return dataclasses.replace(
            layout,
            micro_batch_tokens=min(layout.micro_batch_tokens, note.micro_batch_tokens),
            activation_checkpointing=layout.activation_checkpointing
            or note.activation_checkpointing,
        )

    def _no_room(self) -> TrainingError:
        return TrainingError(
            "The device ran out of memory, and a smaller micro-batch is no help. Use "
            "parallelism=fsdp on more GPUs, or cpu_offload, and the run continues from its last "
            "checkpoint; or start anew with method=qlora or a lower max_length."
        )


def backend_for(folder: Path, settings: ComputeSettings, longest_row: int) -> Backend:
    """The back end that some settings give a model."""
    return choose_backend(
        folder,
        settings.backend,
        trust_remote_code=settings.trust_remote_code,
        longest_row=longest_row,
    )


def memory_of(device: torch.device, processes: int) -> float:
    """Bytes that each of a machine's processes can have."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    return main_memory() / processes
