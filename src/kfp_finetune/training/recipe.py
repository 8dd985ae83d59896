"""A whole fine-tune: load, run the loop, export the best checkpoint."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from kfp_finetune.data import PreparedData
from kfp_finetune.logs import log
from kfp_finetune.models import export
from kfp_finetune.models.network import Lora
from kfp_finetune.records import Training
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE
from kfp_finetune.tasks import CHECKPOINTS, TrainTask
from kfp_finetune.training.checkpoints import Checkpoints
from kfp_finetune.training.compute import Compute
from kfp_finetune.training.loop import DivergedError, Loop
from kfp_finetune.training.progress import Progress
from kfp_finetune.training.ranks import Ranks
from kfp_finetune.training.schedule import Schedule
from kfp_finetune.training.stopping import EarlyStopper


def fine_tune(task: TrainTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Train, or go on training, and write the exports and records into a folder."""
    settings, data = task.settings, PreparedData(task.data)
    compute = Compute(settings, ranks, data.report.longest_row)
    schedule = _schedule(settings, len(data.train))
    checkpoints = Checkpoints(store.place(folder / CHECKPOINTS), ranks)
    metrics = [folder / METRICS_FILE, *task.live_metrics] if ranks.leads else []
    kept = None if store.is_folder or not ranks.leads else store.place(folder)

    with compute.explaining_memory():
        replica = compute.load(task.base.path, train=_lora(settings) or True, seed=settings.seed)
        log.info(
            "Training %s of %s parameters (%s, %s, %s). Steps between evaluations: %d.",
            f"{sum(weight.numel() for weight in replica.weights.values()):,}",
            f"{sum(weight.numel() for weight in replica.network.parameters()):,}",
            settings.method,
            compute.dtype_name,
            ranks.device.type,
            schedule.eval_steps,
        )
        loop = Loop(
            replica=replica,
            data=data,
            schedule=schedule,
            stopper=EarlyStopper(patience=settings.patience, min_delta=settings.min_delta),
            progress=Progress(schedule, metrics, kept),
            checkpoints=checkpoints,
            checkpoint_steps=settings.checkpoint_steps,
            dtype=compute.dtype_name,
        )
        diverged = None
        try:
            loop.run()
        except DivergedError as error:
            diverged = error

    best_step = loop.stopper.best_step
    stopped_early = loop.step < schedule.steps and not diverged
    if stopped_early:
        log.info("Stopping early: %d evaluations without progress.", settings.patience)
    if best_step:
        log.info("Exporting the best checkpoint, of step %d.", best_step)
        _export(task, checkpoints.weights(best_step), compute.dtype, folder, ranks)
    if diverged:
        where = folder if store.is_folder else store.address(folder.with_suffix(""))
        best = f" The best checkpoint, of step {best_step}, is in {where}." if best_step else ""
        raise DivergedError(f"{diverged}{best}")
    if ranks.leads:
        Training(
            steps=loop.step,
            planned_steps=schedule.steps,
            best_step=best_step,
            stop_reason="early_stopping" if stopped_early else "completed",
            resumed_from_step=loop.resumed_from_step,
            base_loss=loop.base_loss,
            best_loss=loop.stopper.best_loss,
            seconds=loop.seconds,
            device=ranks.device.type,
            ranks=ranks.size,
            model=task.base.origin,
            data=data.report,
            settings=settings.model_dump() | compute.as_settings(),
        ).write(folder)


def _export(
    task: TrainTask, trained: Mapping[str, Tensor], dtype: torch.dtype, folder: Path, ranks: Ranks
) -> None:
    """The ranks share the merged model's files out; the first writes all that is small."""
    lora = _lora(task.settings)
    model, adapter = folder / "model", folder / "adapter"
    wanted = {
        model: task.settings.export != "adapter",
        adapter: lora and task.settings.export != "merged",
    }
    for path in filter(wanted.get, wanted) if ranks.leads else ():
        shutil.rmtree(path, ignore_errors=True)  # What an interrupted export left.
        path.mkdir()
        export.export_tokenizer(path, task.base, task.tokens)
    ranks.wait()
    if wanted[model]:
        model.mkdir(exist_ok=True)  # This node may have a disk of its own.
        merged = export.MergedModel(task.base.path, trained, lora, dtype)
        for name in list(merged.shards)[ranks.rank :: ranks.size]:
            merged.write_shard(model, name)
            ranks.note_progress()
        if ranks.leads:
            merged.write_description(model)
    if lora and wanted[adapter] and ranks.leads:
        export.export_adapter(adapter, task.base, trained, lora)
    ranks.wait()


def _schedule(settings: TrainingSettings, rows: int) -> Schedule:
    assert settings.max_steps and settings.eval_steps and settings.learning_rate  # noqa: PT018
    return Schedule(
        rows=rows,
        batch_size=settings.batch_size,
        steps=settings.max_steps,
        eval_steps=settings.eval_steps,
        peak_learning_rate=settings.learning_rate,
        seed=settings.seed,
    )


def _lora(settings: TrainingSettings) -> Lora | None:
    if settings.lora_alpha is None:
        return None
    return Lora(
        rank=settings.lora_rank,
        alpha=settings.lora_alpha,
        targets=settings.target_layers,
        dropout=settings.lora_dropout,
    )
