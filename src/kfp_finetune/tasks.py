"""The work that runs the model, and handing it to a job. This needs no torch."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Literal

from pydantic import Field

from kfp_finetune.control import Failure
from kfp_finetune.data.tokenizer import TokenFacts
from kfp_finetune.errors import JobError
from kfp_finetune.hashing import digest
from kfp_finetune.launch import run_job, runs_locally
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.records import Evaluation, Record, Subjects, Training, Value
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, TrainingSettings
from kfp_finetune.storage import Source, Store

CHECKPOINTS = "checkpoints"


class TrainTask(Value):
    """Fine-tune ``base`` on ``data``, under resolved settings."""

    kind: Literal["train"] = "train"
    base: Source
    tokens: TokenFacts
    data: Path
    settings: TrainingSettings
    live_metrics: list[Path]


class EvaluateTask(Value):
    """Score ``base``, and ``tuned`` or ``base`` with ``adapter``, on ``data``."""

    kind: Literal["evaluate"] = "evaluate"
    base: Path
    tuned: Path | None
    adapter: Path | None
    tokens: TokenFacts
    data: Path
    subjects: Subjects
    settings: EvaluationSettings


class Assignment(Record):
    """What every rank of a job is to do."""

    file_name = "assignment.json"

    task: TrainTask | EvaluateTask = Field(discriminator="kind")
    folder: Path
    """The store entry under construction."""
    gpus_per_node: int | None
    collective_minutes: float

    @property
    def result(self) -> Path:
        """The record that the task writes last."""
        return self.folder / (Training if self.task.kind == "train" else Evaluation).file_name


def run_task(
    task: TrainTask | EvaluateTask,
    folder: Path,
    settings: LaunchSettings,
    store: Store,
    run_id: str,
) -> None:
    """Fill a store entry's folder: in this process if one rank on this machine will do."""
    assignment = Assignment(
        task=task,
        folder=folder,
        gpus_per_node=settings.gpus_per_node,
        # Longer than a stall, so that a slow rank is judged by its progress and not cut off.
        collective_minutes=max(30, 2 * settings.stall_minutes),
    )
    if runs_locally(settings) and settings.processes == 1 and settings.is_default("launcher"):
        from kfp_finetune.worker import work  # Takes seconds to import.

        work(assignment)
        return
    # Named by content, so that a retried step finds the job of its first attempt.
    name = f"ft-{task.kind}-{digest([store.settings.pvc_name, folder.stem])[:12]}"
    job = worker_job(
        name, settings, store.root, store.settings.pvc_name, locally=runs_locally(settings)
    )
    job = dataclasses.replace(job, run_id=run_id, result=assignment.result)
    job.folder.mkdir(parents=True, exist_ok=True)
    assignment.write(job.folder)
    # KFP retries a step whose pod was lost, and cannot tell that from a job that has failed.
    failed = job.folder / f"failed-in-{digest(run_id)[:12]}"
    if run_id and (failed / Failure.file_name).exists():
        failure = Failure.read(failed)
        raise JobError(f"Not tried again: {failure.message}", failure.exit_status)
    try:
        run_job(job)
    except JobError as error:
        with contextlib.suppress(OSError):
            failed.mkdir()
            Failure(message=str(error), exit_status=error.exit_status).write(failed)
        raise
