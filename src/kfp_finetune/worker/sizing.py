"""Whether a run fits, from its config, token lengths and settings, before any job starts."""

import dataclasses
import math
from pathlib import Path

import torch

from kfp_finetune.core.logs import gigabytes
from kfp_finetune.core.machine import main_memory
from kfp_finetune.engine.compute import backend_for, memory_of
from kfp_finetune.engine.footprint import measure
from kfp_finetune.errors import SettingsError
from kfp_finetune.models.export import SHARD_BYTES
from kfp_finetune.models.loading import build_network, choose_trained
from kfp_finetune.planning import memory
from kfp_finetune.planning.layout import choose_layout
from kfp_finetune.planning.memory import training_work
from kfp_finetune.planning.sizing import Sizing
from kfp_finetune.records import DataReport
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.worker.train import adapter_shape


def size_run(
    model: Path,
    data: DataReport,
    settings: TrainingSettings,
    launch: LaunchSettings,
    *,
    locally: bool,
    adapter: Path | None = None,
) -> Sizing:
    """Estimate a run under resolved settings. The model's weights are not read.

    Raises:
        SettingsError: if it cannot fit.
    """
    found = torch.cuda.device_count() if locally else 0
    on_gpu = bool(found if launch.gpus_per_node is None else launch.gpus_per_node)
    available = None
    if settings.device_memory:
        available = settings.device_memory * 1e9
    elif locally and (found or not on_gpu):
        available = memory_of(torch.device("cuda" if on_gpu else "cpu"), launch.processes)
    elif launch.memory_bytes and not on_gpu:
        available = launch.memory_bytes / launch.processes
    bf16 = settings.dtype == "bf16" or (settings.dtype == "auto" and on_gpu)
    backend = backend_for(model, settings, data.longest_row)
    network = build_network(model, backend, torch.bfloat16 if bf16 else torch.float32)
    choose_trained(network, adapter_shape(settings, adapter) or True)
    footprint = measure(network)

    scoring = memory.Work(
        method="",
        value_bytes=2 if bf16 else 4,
        ranks=launch.num_nodes * launch.processes,
        on_gpu=on_gpu,
        longest_row=data.longest_row,
    )
    work = training_work(scoring, settings, data)
    layout = choose_layout(settings, footprint, work, available)
    answers = min(32, data.eval_rows) * data.longest_row // scoring.ranks
    scoring = dataclasses.replace(
        scoring, answer_tokens=min(answers, 8 * layout.micro_batch_tokens)
    )
    export = memory.export_bytes(footprint, work, SHARD_BYTES)
    host = memory.host_bytes(footprint, work, offload=layout.cpu_offload)
    writers = (
        1
        if footprint.has_experts
        else math.ceil(footprint.parameters * work.value_bytes / SHARD_BYTES)
    )
    running = host if on_gpu else layout.need(footprint, work)
    node = max(running * launch.processes, export * min(writers, launch.processes))
    has = main_memory() if locally and found else launch.memory_bytes
    if on_gpu and has and node > has:
        raise SettingsError(
            f"A node needs about {gigabytes(node)} of main memory for {layout}, and has "
            f"{gigabytes(has)}. Give it more, or use more nodes or an adapter method."
        )
    return Sizing(
        backend=backend,
        layout=layout,
        parameters=footprint.parameters,
        trained=memory.trained(footprint, work),
        available=available,
        training=layout.need(footprint, work),
        evaluation=choose_layout(settings, footprint, scoring, available).need(footprint, scoring),
        export=export,
        node=node,
        store=memory.store_bytes(footprint, work, settings.export),
    )
