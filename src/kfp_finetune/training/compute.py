"""Putting a model on its ranks: precision, micro-batch size and layout."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from kfp_finetune.errors import SettingsError, TrainingError
from kfp_finetune.logs import log
from kfp_finetune.models.loading import build_network, fill_network
from kfp_finetune.models.network import Lora
from kfp_finetune.settings.groups import ComputeSettings
from kfp_finetune.training.layout import Layout, choose_layout
from kfp_finetune.training.ranks import Ranks
from kfp_finetune.training.replica import Replica, shard

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Compute:
    """``ComputeSettings`` worked out for the ranks at hand."""

    def __init__(self, settings: ComputeSettings, ranks: Ranks, longest_row: int) -> None:
        self._settings, self._ranks = settings, ranks
        gpu = ranks.device.type == "cuda"
        has_bf16 = not ranks.any(
            not gpu or not torch.cuda.is_bf16_supported(including_emulation=False)
        )
        if settings.dtype == "bf16" and gpu and not has_bf16:
            raise SettingsError("dtype is bf16, which this GPU lacks. Use auto or fp32.")
        bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and has_bf16)
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.dtype_name = "bf16" if bf16 else "fp32"
        # Room beyond the longest row, so that rows still share a prefix that fills most of it.
        self.budget = settings.micro_batch_tokens or max(4096 if gpu else 1024, longest_row + 256)
        self.layout = Layout()

    def load(
        self,
        folder: Path,
        *,
        train: Lora | bool = False,
        adapter: Path | None = None,
        seed: int = 0,
    ) -> Replica:
        """This rank's part of a model. Under FSDP it never holds more than that part."""
        ranks = self._ranks
        network = build_network(folder, train=train, dtype=self.dtype)
        trained = sum(weight.numel() for weight in network.trainable_weights().values())
        self.layout = layout = choose_layout(
            self._settings,
            network.shape,
            trained=trained,
            frozen=sum(weight.numel() for weight in network.parameters()) - trained,
            value_bytes=self.dtype.itemsize,
            budget=self.budget,
            ranks=ranks.size,
            memory=min(ranks.gather(self._memory())),
            on_gpu=ranks.device.type == "cuda",
        )
        if ranks.size > 1 or layout.cpu_offload or layout.activation_checkpointing:
            extras = [
                name
                for name in ("activation_checkpointing", "cpu_offload")
                if getattr(layout, name)
            ]
            chosen = " with ".join([layout.parallelism, *extras])
            log.info("Using %s on %d ranks: %s.", chosen, ranks.size, layout.reason)

        network.device, network.recompute = ranks.device, layout.activation_checkpointing
        if sharded := layout.parallelism == "fsdp":
            shard(network, ranks, offload=layout.cpu_offload)
        network.to_empty(device="cpu" if layout.cpu_offload else ranks.device)
        fill_network(network, folder, adapter=adapter, seed=seed, on_weight=ranks.note_progress)
        return Replica(network, self.budget, ranks, sharded=sharded)

    def as_settings(self) -> dict[str, object]:
        """The settings that would choose the same again."""
        layout = {name: value for name, value in vars(self.layout).items() if name != "reason"}
        return {"dtype": self.dtype_name, "micro_batch_tokens": self.budget, **layout}

    @contextlib.contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turn running out of device memory into advice."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise TrainingError(
                f"The GPU ran out of memory at {self.budget} tokens a micro-batch. Lower "
                "micro_batch_tokens, set activation_checkpointing, or use parallelism=fsdp on "
                "more GPUs. The run then continues from its last checkpoint."
            ) from None

    def _memory(self) -> int:
        if self._ranks.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self._ranks.device).total_memory)
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        for path in _MEMORY_LIMITS:
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(path).read_text()))
        return min(limits) // self._ranks.on_this_node
