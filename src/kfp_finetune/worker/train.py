"""A whole fine-tune on one rank: load the model, run the loop, and export the best checkpoint."""

from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.core.machine import return_freed_memory
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import selection_sequences
from kfp_finetune.engine.checkpoints import Checkpoints
from kfp_finetune.engine.loaded_model import LoadedModel, load_model
from kfp_finetune.engine.loop import DivergedError, Loop
from kfp_finetune.engine.meter import Meter
from kfp_finetune.engine.oom import advise_on_oom
from kfp_finetune.engine.optimizer import Optimizer
from kfp_finetune.engine.progress import Progress
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.stopping import EarlyStopper
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.model_info.config import read_model_config
from kfp_finetune.model_info.experts import router_coefficient
from kfp_finetune.models.adapting import quantized_layers
from kfp_finetune.models.network import LoraSpec
from kfp_finetune.objectives.grpo import Grpo
from kfp_finetune.planning.memory import estimate_step
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.records import Training
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.settings.objectives import PREFERENCES
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE
from kfp_finetune.tasks.specs import CHECKPOINTS, EXPORT_RECIPE, TrainTask
from kfp_finetune.worker.export import merge_checkpoint, write_export
from kfp_finetune.worker.objective import objective_for
from kfp_finetune.worker.stop_metric import AnswerMetric
from kfp_finetune.worker.trainable import trainable_for
from kfp_finetune.worker.turns import HeldOutTurns


def make_loop(
    task: TrainTask, folder: Path, ranks: Ranks, store: Store
) -> tuple[Loop, LoadedModel]:
    """Load the model, and build a loop that keeps its checkpoints and metrics in a folder."""
    settings = task.settings
    data = PreparedData(task.data)
    place = store.place(folder / CHECKPOINTS)
    schedule = _schedule(settings, len(data.train))
    metrics = [folder / METRICS_FILE, *task.live_metrics] if ranks.is_leader else []
    metrics_backup = None if store.is_folder or not ranks.is_leader else store.place(folder)
    train = trainable_for(settings, task.adapter, task.untrained_tokens)
    selection = None if task.chooses_on_all_rows else selection_sequences(data) or None
    metric, stop_metric = Metric(settings.stop_metric, store), None
    with ranks.reporting_progress():
        objective = objective_for(task, data, schedule, store)
    new_tokens = objective.max_new_tokens if isinstance(objective, Grpo) else None
    longest_row, step_tokens = estimate_step(data.report, settings, ranks.size, new_tokens)
    if metric.spec not in WITHOUT_ANSWERS:
        metric.source_hash()  # Every rank fails alike on a function that cannot be loaded.
        with ranks.reporting_progress():
            turns = HeldOutTurns(
                task.base.path, data, task.answering, task.tokens, only_selection=bool(selection)
            )
        stop_metric = AnswerMetric(metric, turns)
    checkpoints = Checkpoints(place, ranks)
    # Every device has fp32, so a training that began in it can always continue in it.
    keeps_fp32 = settings.dtype == "auto" and checkpoints.dtype() == "fp32"
    config = read_model_config(task.base.path)
    with advise_on_oom():
        model = load_model(
            task.base.path,
            settings.model_copy(update={"dtype": "fp32"}) if keeps_fp32 else settings,
            ranks,
            train=train,
            adapter=task.adapter,
            seed=settings.seed,
            longest_row=longest_row,
            step_tokens=step_tokens,
            prefers_one_pass=data.report.objective in PREFERENCES,
            moments=settings.moments,
            router_coefficient=router_coefficient(config, settings.router_aux_loss_coef),
            oom_place=place,
        )
    replica = model.replica
    log.info(
        "Training %s of %s parameters (%s, %s, %s). Steps between evaluations: %d.",
        f"{sum(weight.numel() for weight in replica.weights.values()):,}",
        f"{sum(shape.numel() for shape in model.base.shapes.values()):,}",
        settings.method
        if data.report.objective == "sft"
        else f"{data.report.objective} with {settings.method}",
        model.dtype_name,
        ranks.device.type,
        schedule.eval_steps,
    )
    if isinstance(train, LoraSpec) and train.tokens:
        log.info(
            "Also training the embedding and output rows of the token ids %s, which no adapter "
            "could tell from the base model's unused tokens.",
            ", ".join(map(str, train.tokens)),
        )
    start = "base model"
    if task.adapter_origin:
        start = f"init_adapter {task.adapter_origin.uri}"
    meter = Meter.of(model.footprint, model.work, model.dtype, ranks)
    loop = Loop(
        replica=replica,
        optimizer=Optimizer(replica.weights, settings),
        objective=objective,
        schedule=schedule,
        stopper=EarlyStopper(
            patience=settings.patience,
            min_delta=settings.min_delta,
            is_continuing=bool(task.adapter),
            sign=metric.sign,
        ),
        progress=Progress(schedule, meter, metrics, metrics_backup, start),
        checkpoints=checkpoints,
        checkpoint_steps=settings.checkpoint_steps,
        dtype=model.dtype_name,
        selection=selection,
        follows=metric.name,
        stop_metric=stop_metric,
    )
    return loop, model


def fine_tune(task: TrainTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Train, or go on training, and write the exports and records into a folder."""
    settings = task.settings
    loop, model = make_loop(task, folder, ranks, store)
    report, diverged = loop.objective.data.report, None
    with advise_on_oom():
        try:
            loop.run()
        except DivergedError as error:
            diverged = str(error)

    speeds = filter(None, ranks.all_gather(loop.progress.speed()))
    speed = max(speeds, key=lambda each: each.peak_bytes, default=None)
    quantized = quantized_layers(model.replica.network)
    base, dtype, resolved_settings = model.base, model.dtype, model.resolved_settings()
    del model, loop.replica, loop.optimizer  # The export needs their memory.
    return_freed_memory()

    best_step = loop.stopper.best_step
    stopped_early = loop.step < loop.schedule.steps and not diverged
    if stopped_early:
        log.info("Stopping early: %d evaluations without progress.", settings.patience)
    if best_step:
        log.info("Exporting the best checkpoint, of step %d.", best_step)
        merged = merge_checkpoint(task, base, loop.checkpoints.weights(best_step), dtype, quantized)
        write_export(task, merged, report, folder, ranks)
    if diverged:
        where = folder if store.is_folder else store.address(folder.with_suffix(""))
        best = f" The best checkpoint, of step {best_step}, is in {where}." if best_step else ""
        raise DivergedError(f"{diverged}{best}")
    if ranks.is_leader:
        Training(
            steps=loop.step,
            planned_steps=loop.schedule.steps,
            best_step=best_step,
            stop_reason="early_stopping" if stopped_early else "completed",
            resumed_from_step=None if task.is_of_trial else loop.resumed_from_step,
            base_loss=loop.base_loss,
            best_loss=loop.stopper.best_loss,
            base_score=loop.stopper.base_score,
            best_score=loop.stopper.best_score,
            chose_on_all_rows=not loop.selection,
            seconds=loop.seconds,
            device=ranks.device.type,
            ranks=ranks.size,
            model=task.base.origin,
            init_adapter=task.adapter_origin,
            data=report,
            settings=settings.values_of(TrainingSettings) | resolved_settings,
            export_recipe=EXPORT_RECIPE,
            speed=speed,
            has_nf4_in_bytes=bool(quantized),
            rewards=loop.objective.rewards,
        ).write(folder)


def _schedule(settings: TrainingSettings, rows: int) -> Schedule:
    assert settings.max_steps and settings.eval_steps and settings.learning_rate  # noqa: PT018
    return Schedule(
        rows=rows,
        batch_size=settings.rows_per_step(),
        steps=settings.max_steps,
        eval_steps=settings.eval_steps,
        peak_learning_rate=settings.learning_rate,
        seed=settings.seed,
        warmup_steps=settings.warmup_steps,
        decay=settings.lr_schedule,
    )
