"""Having an outside trainer train, and making one of our exports from the weights that it leaves.

The trainer works under the entry's ``checkpoints/``, which outlasts an interruption and is removed
when the training is stored. The result has the same files as one of our own loop.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from kfp_finetune.core.credentials import without_secrets
from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import selection_sequences
from kfp_finetune.data.shards import ShardWriter, to_batch
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.dispatch.retries import failing_once
from kfp_finetune.errors import JobError, ModelError, SettingsError, TrainingError
from kfp_finetune.launch import Job, run_job
from kfp_finetune.launch.job import runs_locally
from kfp_finetune.model_info.adapters import read_adapter
from kfp_finetune.model_info.method import Method
from kfp_finetune.records import DataReport, Record, Training, replace_file
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.settings.training import LINEAR_LAYERS, MethodSettings
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import METRICS_FILE
from kfp_finetune.tasks.specs import CHECKPOINTS, EXPORT_RECIPE, ExportTask, TrainTask
from kfp_finetune.trainers import prepared_rows
from kfp_finetune.trainers.logged import as_lines, clean_metrics
from kfp_finetune.trainers.trainer import Program, Request, Trainer
from kfp_finetune.trainers.weights import is_adapter, require_usable

Track = Callable[[Callable[[int], bytes]], AbstractContextManager[None]]
"""Sends metrics to the trackers during a ``with`` block, given a function that reads them."""


class _Finished(Record):
    """The trainer has left usable weights, so a later failure does not make it train again."""

    file_name = "finished.json"

    weights: Path
    """Relative to this record's folder."""
    step: int | None
    seconds: float


def train_outside(
    trainer: Trainer,
    task: TrainTask,
    folder: Path,
    launch: LaunchSettings,
    store: Store,
    run_id: str,
    track: Track,
) -> None:
    """Fill a store entry with what ``task`` would, from the weights of an outside trainer."""
    work, prepared = folder / CHECKPOINTS, PreparedData(task.data)
    selection = selection_sequences(prepared) if trainer.validates else None
    request = Request(
        model=task.base.path,
        data=_with_only(selection, prepared, work / "data", store) if selection else prepared,
        settings=trainer.resolve(task.settings),
        untrained_tokens=task.untrained_tokens,
        folder=work,
        output=work / "output",
    )
    if not (work / _Finished.file_name).exists():
        program = trainer.program(request)
        with (
            failing_once(store.place(work), run_id, JobError, TrainingError, ModelError),
            track(lambda start: as_lines(clean_metrics(trainer.metrics(request.output)))[start:]),
        ):
            _run(trainer, program, request, run_id)
    finished = _Finished.read(work)
    weights = work / finished.weights
    settings = _as_trained(request.settings, weights, trainer)
    logged = list(trainer.metrics(request.output))
    if any(
        isinstance(loss := each.get("loss"), float) and not math.isfinite(loss) for each in logged
    ):
        log.warning("The loss was not finite at some steps, though the weights that were kept are.")
    metrics = clean_metrics(logged)
    replace_file(work / METRICS_FILE, as_lines(metrics))

    assert settings.max_steps
    last = max([finished.step or 0, *(int(record["step"]) for record in metrics)])
    steps = last or settings.max_steps
    losses = {record["step"]: record["eval_loss"] for record in metrics if "eval_loss" in record}
    record = Training(
        steps=steps,
        planned_steps=max(steps, settings.max_steps),
        best_step=finished.step or steps,
        stop_reason="completed",
        base_loss=losses.get(0),
        best_loss=losses.get(finished.step or steps),
        chose_on_all_rows=not selection,
        seconds=finished.seconds,
        device="cuda" if trainer.on_gpu else "cpu",
        ranks=trainer.ranks,
        model=task.base.origin,
        data=prepared.report,
        settings=without_secrets(settings.values_of(TrainingSettings)),
        export_recipe=EXPORT_RECIPE,
    )
    log.info("Exporting the weights that %s has left.", trainer.title)
    as_trained = task.model_copy(update={"settings": settings})
    export = ExportTask(train_task=as_trained, training=work, weights=weights, record=record)
    run_task(export, folder, launch.model_copy(update={"num_nodes": 1}), store, run_id)


def _with_only(
    selection: list[int], data: PreparedData, folder: Path, store: Store
) -> PreparedData:
    """Return the data with only some held-out rows, so that the others stay unseen for the gate."""
    if not (folder / DataReport.file_name).exists():
        store.remove(folder)
        folder.mkdir(parents=True)
        store.readers_of(data.folder).restrict(folder)
        store.link(folder / "train", {each.name: each for each in data.folder.glob("train/*")})
        with ShardWriter(folder / "eval") as shards:
            for index in selection:
                shards.extend(to_batch([data.eval[index]]))
        data.report.model_copy(update={"eval_rows": len(selection), "mix": []}).write(folder)
    return PreparedData(folder)


def _run(trainer: Trainer, program: Program, request: Request, run_id: str) -> None:
    """Run the trainer's job to its end, and check what it has left."""
    request.output.mkdir(parents=True, exist_ok=True)
    rows_module = Path(prepared_rows.__file__)
    for name, content in (program.files | {rows_module.name: rows_module.read_bytes()}).items():
        replace_file(request.folder / name, content)
    store, launch, settings = trainer.store, trainer.launch, request.settings
    # The job is named after its inputs, so that a retried step finds it again.
    name = f"ft-trainer-{digest([store.settings.pvc_name, request.folder.parent.stem])[:12]}"
    # One process needs no launcher, whose TCP store would listen on every interface.
    torchrun = ["-m", "torch.distributed.run"] if trainer.ranks > 1 else []
    job = Job(
        name=name,
        run_id=run_id,
        folder=store.root / "jobs" / name,
        store_root=store.root,
        claim=store.settings.pvc_name,
        command=[trainer.python, *torchrun, *program.arguments],
        settings=launch.model_copy(update={"image": settings.trainer_image or launch.image}),
        env={
            "KFP_FINETUNE_MODEL": str(request.model),
            "KFP_FINETUNE_DATA": str(request.data.folder),
            "KFP_FINETUNE_OUTPUT": str(request.output),
            **({} if trainer.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
            **program.env,
        },
    )
    if settings.trainer_image and runs_locally(launch):
        log.warning("The job runs on this machine, so trainer_image is not used.")
    log.info("Training with %s.", trainer.title)
    started = time.monotonic()
    run_job(job)
    seconds = time.monotonic() - started
    checkpoint = trainer.checkpoint(request)
    require_usable(checkpoint.folder, request.model, trainer.title)
    if is_adapter(checkpoint.folder):
        try:
            read_adapter(checkpoint.folder)
        except ModelError:
            raise ModelError(
                f"{checkpoint.folder} is not a plain LoRA or DoRA adapter of linear layers and "
                f"experts. Have {trainer.title} call PEFT's merge_and_unload, and save to model/."
            ) from None
    weights = checkpoint.folder.relative_to(request.folder)
    _Finished(weights=weights, step=checkpoint.step, seconds=seconds).write(request.folder)


def _as_trained(settings: TrainingSettings, weights: Path, trainer: Trainer) -> TrainingSettings:
    """Describe the weights as they are, since a script need not have followed the settings."""
    fields = MethodSettings.model_fields
    found = {name: field.default for name, field in fields.items() if name.startswith("lora_")}
    found["method"] = "full"
    if is_adapter(weights):
        adapter = read_adapter(weights)
        prefix = "q" if trainer.has_our_nf4 and Method(settings.method).is_quantized else ""
        found = {
            "method": prefix + ("dora" if adapter.dora else "lora"),
            "lora_rank": adapter.rank,
            "lora_alpha": float(adapter.alpha),
        }
        adapted = {layer.rpartition(".")[2] for layer in adapter.layers}
        if adapted <= set(LINEAR_LAYERS) and adapted != set(
            settings.chosen_layers or LINEAR_LAYERS
        ):
            found["lora_targets"] = ",".join(name for name in LINEAR_LAYERS if name in adapted)
    elif settings.export == "adapter":
        raise SettingsError(
            f"export is adapter, but {trainer.title} has left a whole model. Remove export, and "
            "the next run exports that model without training again."
        )
    if changed := [f"{n}={v}" for n, v in found.items() if v and v != getattr(settings, n)]:
        log.warning(
            "The weights that %s has left are those of %s, and are recorded so.",
            trainer.title,
            ", ".join(changed),
        )
    return settings.model_copy(update=found)
