"""Estimating whether a run fits, from its config, data and settings, before any job starts."""

import dataclasses
import math
from pathlib import Path

import torch

from kfp_finetune.core.logs import gigabytes, log
from kfp_finetune.core.machine import main_memory
from kfp_finetune.engine import devices
from kfp_finetune.engine.footprint import measure_footprint
from kfp_finetune.engine.loaded_model import backend_for
from kfp_finetune.errors import SettingsError
from kfp_finetune.model_info.config import read_model_config
from kfp_finetune.model_info.experts import router_coefficient
from kfp_finetune.models.export import SHARD_BYTES
from kfp_finetune.models.loading import build_network, set_trainable
from kfp_finetune.planning import memory
from kfp_finetune.planning.layout import choose_layout
from kfp_finetune.planning.sizing import Sizing
from kfp_finetune.records import DataReport
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.settings.objectives import PREFERENCES
from kfp_finetune.worker.trainable import trainable_for

_BUSY_TOKENS = 2048
"""With fewer tokens in a step, a GPU spends most of its time moving weights and gradients."""


def size_run(
    model: Path,
    data: DataReport,
    settings: TrainingSettings,
    launch: LaunchSettings,
    *,
    locally: bool,
    adapter: Path | None = None,
    new_tokens: int | None = None,
) -> Sizing:
    """Estimate a run under resolved settings. The model's weights are not read.

    Raises:
        SettingsError: if it cannot fit.
    """
    local_gpus = torch.cuda.device_count() if locally else 0
    on_gpu = bool(local_gpus if launch.gpus_per_node is None else launch.gpus_per_node)
    device = torch.device("cuda" if on_gpu else "cpu")
    is_here = locally and (local_gpus or not on_gpu)
    available = None
    if settings.device_memory:
        available = settings.device_memory * 1e9
    elif is_here:
        available = devices.total_memory(device, launch.processes)
    elif launch.memory_bytes and not on_gpu:
        available = launch.memory_bytes / launch.processes
    # An unknown GPU is taken to have bf16 or fp16, which need the same memory.
    automatic = devices.automatic_dtype(device) if is_here or not on_gpu else "bf16"
    dtype = devices.DTYPES[automatic if settings.dtype == "auto" else settings.dtype]
    ranks = launch.num_nodes * launch.processes
    longest_row, step_tokens = memory.estimate_step(data, settings, ranks, new_tokens)
    backend = backend_for(model, settings, longest_row)
    router_coefficient(read_model_config(model), settings.router_aux_loss_coef)
    network = build_network(model, backend, dtype)
    train = trainable_for(settings, adapter)
    set_trainable(network, train)
    footprint = measure_footprint(network, backend)

    scoring = memory.Workload(
        method=None,
        dtype_bytes=dtype.itemsize,
        ranks=ranks,
        nodes=launch.num_nodes,
        on_gpu=on_gpu,
        longest_row=data.longest_row,
        answered_rows=data.eval_rows,
    )
    work = dataclasses.replace(
        scoring,
        method=train.method,
        moments=settings.moments,
        longest_row=longest_row,
        step_tokens=step_tokens,
        prefers_one_pass=data.objective in PREFERENCES,
    )
    layout = choose_layout(settings, footprint, work, available)
    # Both models are scored unquantised, so a 4-bit method may need more for that than to train.
    scoring_layout = choose_layout(settings, footprint, scoring, available)
    export = memory.export_bytes(footprint, work, SHARD_BYTES)
    writers = math.ceil(footprint.parameters * work.dtype_bytes / SHARD_BYTES)
    needs = {
        f"train ({layout})": layout.host_bytes(footprint, work) * launch.processes,
        f"evaluate ({scoring_layout})": scoring_layout.host_bytes(footprint, scoring)
        * launch.processes,
        "export": export * min(writers, launch.processes),
    }
    task, node = max(needs.items(), key=lambda item: item[1])
    node_memory = main_memory() if locally and local_gpus else launch.memory_bytes
    if on_gpu and node_memory and node > node_memory:
        raise SettingsError(
            f"A node needs about {gigabytes(node)} of main memory to {task}, and has "
            f"{gigabytes(node_memory)}. Give it more memory, or use more or larger GPUs."
        )
    if on_gpu and data.objective != "grpo":  # Its rows are the answers that it has yet to sample.
        _warn_of_idle_gpus(data, settings.rows_per_step(), work.ranks)
    return Sizing(
        backend=backend,
        layout=layout,
        scoring_layout=scoring_layout,
        parameters=footprint.parameters,
        trained=memory.trained_parameters(footprint, work),
        available=available,
        training=layout.peak_bytes(footprint, work),
        evaluation=scoring_layout.peak_bytes(footprint, scoring),
        export=export,
        node=node,
        store=memory.store_bytes(footprint, work, settings.export),
    )


def _warn_of_idle_gpus(data: DataReport, batch_size: int, gpus: int) -> None:
    row_tokens = data.train_tokens / data.train_rows
    if gpus > 1 and (batch_size < gpus or batch_size * row_tokens < gpus * _BUSY_TOKENS):
        idle = f", and {gpus - batch_size} get no rows" if batch_size < gpus else ""
        log.warning(
            "With batch_size=%d, each of the %d GPUs gets about %d tokens a step%s. Use fewer "
            "GPUs, or raise batch_size: about %d rows would keep them busy.",
            batch_size,
            gpus,
            batch_size * row_tokens / gpus,
            idle,
            gpus * math.ceil(_BUSY_TOKENS / row_tokens),
        )
