"""``runs/<run id>/outcome.json`` in the store, which every step of a run keeps up to date."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from kfp_finetune.core import logs
from kfp_finetune.core.processes import in_background
from kfp_finetune.errors import FinetuneError, RejectedError, StoppedError
from kfp_finetune.launch.meter import gpu_seconds
from kfp_finetune.records import Outcome, Result
from kfp_finetune.storage import Store
from kfp_finetune.storage.output import named_output, open_output
from kfp_finetune.storage.usage import RUNS

SAVE_SECONDS = 30.0
"""How often a running step saves its time and GPU-hours, in case it is killed."""
TERMINATED = "The run was terminated. Run again to continue from its last checkpoint."


class RunRecord:
    """One run's outcome so far. A failure to save it never fails the run."""

    def __init__(self, store: Store | None, key: str, run_id: str = "") -> None:
        self.key = key
        self._store = store
        self._lock = threading.RLock()
        self.outcome = _load(store, key) or Outcome(run_id=run_id or key, started=datetime.now(UTC))

    def reload(self) -> None:
        """Read what other processes have recorded."""
        self.outcome = _load(self._store, self.key) or self.outcome

    def update(self, **changes: object) -> None:
        """Change the record, and its copy in the output folder."""
        with self._lock:
            seconds = (datetime.now(UTC) - self.outcome.started).total_seconds()
            self.outcome = self.outcome.model_copy(update={"seconds": round(seconds, 1), **changes})
            if not (store := self._store):
                return
            try:
                store.place(store.root / RUNS / self.key).save(self.outcome)
                if self.outcome.output:
                    open_output(named_output(self.outcome.output, store), store).save(self.outcome)
            except (OSError, FinetuneError) as error:
                logs.log.debug("Could not save the run's outcome: %s", error)

    def succeed(self, result: Result) -> None:
        """Record the run's result, which may be a rejection."""
        status = RejectedError.exit_status if result.status == "rejected" else 0
        self.update(status=result.status, message=result.verdict, exit_status=status, result=result)

    def fail(self, message: str, exit_status: int = 1, **changes: object) -> None:
        """Record that the run has failed without a result."""
        self.update(status="failed", message=message, exit_status=exit_status, **changes)

    def terminate(self) -> None:
        """Record that the run was terminated, unless it already has a result."""
        if self.outcome.status in ("running", "failed"):
            self.update(
                status="terminated", message=TERMINATED, exit_status=StoppedError.exit_status
            )

    @contextlib.contextmanager
    def noting_failure(self, step: str) -> Iterator[None]:
        """Record why a step fails. Steps that run in parallel record only this."""
        try:
            yield
        except RejectedError:
            raise
        except Exception as error:
            self.fail(*logs.describe(error), step=step)
            raise

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a step's time, GPU-hours and failure, adding to those of earlier attempts."""
        before = self.outcome
        began = time.monotonic()
        gpus_before = gpu_seconds()

        def save() -> None:
            seconds = before.step_seconds.get(name, 0) + time.monotonic() - began
            self.update(
                step_seconds=before.step_seconds | {name: round(seconds, 1)},
                gpu_hours=round(before.gpu_hours + (gpu_seconds() - gpus_before) / 3600, 4),
            )

        def keep_saving(done: threading.Event) -> None:
            while not done.wait(SAVE_SECONDS):
                save()
            save()

        self.update(status="running", step=name, message="", exit_status=0)
        with self.noting_failure(name), in_background(keep_saving):
            yield


def record_keys(store: Store, run_id: str = "") -> list[str]:
    """List the folders of all records, or those of one KFP run, which has one per fine-tune."""
    keys = sorted(store.place(store.root / RUNS).top_names())
    return [key for key in keys if not run_id or run_id in (key, key.rpartition(".")[0])]


def outcomes(store: Store) -> list[Outcome]:
    """Return the outcome of every run, oldest first."""
    found = filter(None, (_load(store, key, logging.WARNING) for key in record_keys(store)))
    return sorted(found, key=lambda outcome: outcome.started)


def _load(store: Store | None, key: str, level: int = logging.DEBUG) -> Outcome | None:
    """Read a record. Errors are quiet by default, as a run reports a broken store itself."""
    try:
        return store.place(store.root / RUNS / key).load(Outcome) if store else None
    except (OSError, FinetuneError) as error:
        logs.log.log(level, "Cannot read the record of the run %s: %s", key, error)
        return None
