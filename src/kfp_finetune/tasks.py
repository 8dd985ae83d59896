"""The work that runs the model, and handing it to a job. This needs no torch."""

import contextlib
import dataclasses
import os
import threading
from pathlib import Path
from typing import Literal

from pydantic import Field

from kfp_finetune.control import Control, Failure
from kfp_finetune.data.tokenizer import TokenFacts
from kfp_finetune.errors import FinetuneError, JobError
from kfp_finetune.hashing import digest
from kfp_finetune.launch import Job, run_job, runs_locally
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.launch.meter import using_local_gpus
from kfp_finetune.locations import POD_UID
from kfp_finetune.records import Evaluation, Record, Subjects, Training, Value
from kfp_finetune.settings import (
    EvaluationSettings,
    LaunchSettings,
    StorageSettings,
    TrainingSettings,
)
from kfp_finetune.storage import Source, Store
from kfp_finetune.storage.manifests import Uploads
from kfp_finetune.storage.places import Place
from kfp_finetune.storage.store import open_store

CHECKPOINTS, TRIAL_DONE = "checkpoints", "done"
_POD_FILE = "pod"
_NEED_A_JOB = ("launcher", "env", "stall_minutes", "deadline_hours")


class TrainTask(Value):
    """Fine-tune ``base`` on ``data``, under resolved settings."""

    kind: Literal["train"] = "train"
    base: Source
    tokens: TokenFacts
    data: Path
    settings: TrainingSettings
    live_metrics: list[Path]
    adapter: Path | None = None
    """One to start from."""
    is_of_trial: bool = False
    """Whether a trial has done the training, and only the export is left."""

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(filter(None, (self.base.path, self.adapter, self.data)))


class TrialTask(Value):
    """Train, and measure the best checkpoint in place of exporting it."""

    kind: Literal["trial"] = "trial"
    training: TrainTask
    metrics: list[str]
    """The objective first."""
    answering: EvaluationSettings
    stops_itself: bool

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return self.training.inputs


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

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(filter(None, (self.base, self.tuned, self.adapter, self.data)))


Task = TrainTask | TrialTask | EvaluateTask


class Assignment(Record):
    """What every rank of a job is to do."""

    file_name = "assignment.json"

    task: Task = Field(discriminator="kind")
    folder: Path
    """The store entry under construction."""
    gpus_per_node: int | None
    collective_minutes: float
    store: str
    """A folder, or an ``s3://`` prefix."""
    store_root: Path
    storage: StorageSettings
    shares_disk: bool
    """False if what a node writes into ``folder`` must be uploaded."""

    def open_store(self) -> Store:
        """The step's store."""
        return open_store(self.store, self.storage, self.store_root)

    @property
    def result(self) -> Path:
        """The record that the task writes last."""
        if self.task.kind == "trial":
            return self.folder / TRIAL_DONE
        if not self.shares_disk:
            return self.folder / Uploads.file_name
        return self.folder / (Training if self.task.kind == "train" else Evaluation).file_name


def job_on(store: Store, name: str, settings: LaunchSettings) -> Job:
    """The job that starts the worker on every rank, with the way to a store."""
    locally = runs_locally(settings)
    job = worker_job(name, settings, store.root, store.settings.pvc_name, locally=locally)
    if locally or store.is_folder:
        return job
    return dataclasses.replace(job, claim="", env=store.environment)


def assign(task: Task, folder: Path, settings: LaunchSettings, store: Store) -> Assignment:
    """A task as the ranks of a job get it."""
    return Assignment(
        task=task,
        folder=folder,
        gpus_per_node=settings.gpus_per_node,
        # Longer than a stall, so that a slow rank is judged by its progress and not cut off.
        collective_minutes=max(30, 2 * settings.stall_minutes),
        store=str(store),
        store_root=store.root,
        storage=StorageSettings.taken_from(store.settings),
        shares_disk=store.is_folder or runs_locally(settings),
    )


def run_task(
    task: Task,
    folder: Path,
    settings: LaunchSettings,
    store: Store,
    run_id: str,
    cancel: threading.Event | None = None,
) -> None:
    """Fill a folder in the store: in this process if one rank on this machine will do.

    ``cancel`` is for a thread, which no signal reaches. It always gets a job.
    """
    # Named by content, so that a retried step finds the job of its first attempt.
    where = store.settings.pvc_name if store.is_folder else str(store)
    job = job_on(store, f"ft-{task.kind}-{digest([where, folder.stem])[:12]}", settings)
    assignment = assign(task, folder, settings, store)
    is_simple = settings.processes == 1 and all(map(settings.is_default, _NEED_A_JOB))
    if runs_locally(settings) and is_simple and not cancel:
        from kfp_finetune.worker import work  # Takes seconds to import.

        with using_local_gpus(settings):
            work(assignment)
        return
    job = dataclasses.replace(job, run_id=run_id, result=assignment.result)
    control = Control(job.folder) if job.claim else _bucket_control(job, store)
    control.place.save(assignment)
    # KFP retries a step whose pod was lost, and cannot tell that from a job that has failed.
    failed = control.place / f"failed-in-{digest(run_id)[:12]}"
    if run_id and (failure := failed.load(Failure)) and _is_automatic_retry(failed):
        raise JobError(f"Not tried again: {failure.message}", failure.exit_status)
    try:
        run_job(job, control=control, cancel=cancel)
    except JobError as error:
        with contextlib.suppress(OSError, FinetuneError):
            failed.write(_POD_FILE, os.environ.get(POD_UID, "").encode())
            failed.save(Failure(message=str(error), exit_status=error.exit_status))
        raise


def _is_automatic_retry(failed: Place) -> bool:
    """Argo keeps the pod of a failed attempt, and the Retry button of KFP's UI deletes it."""
    if not (uid := failed.read(_POD_FILE)):
        return True
    from kfp_finetune.launch.workflow import Workflow  # Slow to import.

    return Workflow().has_pod(uid.decode())


def _bucket_control(job: Job, store: Store) -> Control:
    from kfp_finetune.launch.relay import BucketControl  # Slow to import.
    from kfp_finetune.storage.bucket_store import BucketStore

    assert isinstance(store, BucketStore)
    return BucketControl(job.folder, store)
