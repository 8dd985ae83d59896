"""A whole fine-tune: load, run the loop, export the best checkpoint."""

import time
from pathlib import Path

import torch

from kfp_finetune.data import PreparedData
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.logs import log
from kfp_finetune.models import export
from kfp_finetune.models.loading import load_network
from kfp_finetune.models.network import Lora
from kfp_finetune.models.weights import TensorFiles
from kfp_finetune.records import Training
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.storage import Source
from kfp_finetune.storage.output import METRICS_FILE
from kfp_finetune.training.compute import Compute
from kfp_finetune.training.loop import DivergedError, Loop
from kfp_finetune.training.progress import Progress
from kfp_finetune.training.schedule import Schedule
from kfp_finetune.training.stopping import EarlyStopper


def fine_tune(
    folder: Path,
    base: Source,
    tokenizer: Tokenizer,
    data: PreparedData,
    settings: TrainingSettings,
    live_metrics: list[Path],
) -> None:
    """Train under resolved settings, and write the exports and records into a folder."""
    assert settings.max_steps and settings.eval_steps and settings.learning_rate  # noqa: PT018
    started = time.perf_counter()
    compute = Compute.choose(settings, data.report.longest_row)
    lora = _lora(settings)
    best = folder / "best.safetensors"
    schedule = Schedule(
        rows=len(data.train),
        batch_size=settings.batch_size,
        steps=settings.max_steps,
        eval_steps=settings.eval_steps,
        peak_learning_rate=settings.learning_rate,
        seed=settings.seed,
    )

    def export_best() -> None:
        trained = TensorFiles([best])
        if settings.export != "adapter":
            export.export_model(folder / "model", base, trained, lora, compute.dtype)
        if lora and settings.export != "merged":
            export.export_adapter(folder / "adapter", base, trained, lora)
        stops = export.stop_tokens(base.path, tokenizer, data.report.end_of_turn_ids)
        for exported in filter(Path.is_dir, (folder / "model", folder / "adapter")):
            export.export_tokenizer(exported, base, tokenizer, stops)
        best.unlink()

    with compute.explaining_memory():
        network = load_network(
            base.path,
            train=lora or True,
            dtype=compute.dtype,
            device=compute.device,
            seed=settings.seed,
        )
        log.info(
            "Training %s of %s parameters (%s, %s, %s), evaluating every %d steps.",
            f"{sum(p.numel() for p in network.trainable_weights().values()):,}",
            f"{sum(p.numel() for p in network.parameters()):,}",
            settings.method,
            compute.as_settings()["dtype"],
            compute.device.type,
            schedule.eval_steps,
        )
        torch.manual_seed(settings.seed)
        loop = Loop(
            network=network,
            data=data,
            schedule=schedule,
            stopper=EarlyStopper(patience=settings.patience, min_delta=settings.min_delta),
            progress=Progress(schedule, [folder / METRICS_FILE, *live_metrics]),
            budget=compute.budget,
            keep_best=lambda: export.save_tensors(network.trainable_weights(), best),
        )
        try:
            loop.run()
        except DivergedError as error:
            if not best.exists():
                raise
            export_best()
            raise DivergedError(
                f"{error} The best checkpoint, of step {loop.stopper.best_step}, is in {folder}."
            ) from None

    stopped_early = loop.step < schedule.steps
    if stopped_early:
        log.info("Stopping early: %d evaluations without progress.", settings.patience)
    if best.exists():
        log.info("Exporting the best checkpoint, of step %d.", loop.stopper.best_step)
        export_best()
    Training(
        steps=loop.step,
        planned_steps=schedule.steps,
        best_step=loop.stopper.best_step,
        stop_reason="early_stopping" if stopped_early else "completed",
        base_loss=loop.base_loss,
        best_loss=loop.stopper.best_loss,
        seconds=time.perf_counter() - started,
        device=compute.device.type,
        model=base.origin,
        data=data.report,
        settings=settings.model_dump() | compute.as_settings(),
    ).write(folder)


def _lora(settings: TrainingSettings) -> Lora | None:
    if settings.lora_alpha is None:
        return None
    return Lora(
        rank=settings.lora_rank,
        alpha=settings.lora_alpha,
        targets=settings.target_layers,
        dropout=settings.lora_dropout,
    )
