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

RUNS = "runs"
SAVE_SECONDS = 30.0
"""How much of a killed step's time and GPU-hours the record may lack."""
TERMINATED = "The run was terminated. The same run again continues from its last checkpoint."


class RunRecord:
    """One run's outcome so far. A store that cannot be written costs the record, never the run."""

    def __init__(self, store: Store | None, key: str, run_id: str = "") -> None:
        self._store, self.key, self._lock = store, key, threading.RLock()
        self.outcome = _load(store, key) or Outcome(run_id=run_id or key, started=datetime.now(UTC))

    def reload(self) -> None:
        """Take over what other processes have recorded."""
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
        """End with a result, which may be a rejection."""
        status = RejectedError.exit_status if result.status == "rejected" else 0
        self.update(status=result.status, message=result.verdict, exit_status=status, result=result)

    def fail(self, message: str, exit_status: int = 1, **changes: object) -> None:
        """End without one."""
        self.update(status="failed", message=message, exit_status=exit_status, **changes)

    def terminate(self) -> None:
        """Say that the run was ended on purpose, unless it came to its result first."""
        if self.outcome.status in ("running", "failed"):
            self.update(
                status="terminated", message=TERMINATED, exit_status=StoppedError.exit_status
            )

    @contextlib.contextmanager
    def noting_failure(self, step: str) -> Iterator[None]:
        """Record why a step fails. Steps that run side by side record nothing else."""
        try:
            yield
        except RejectedError:
            raise
        except Exception as error:
            self.fail(*logs.describe(error), step=step)
            raise

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a step's time, GPU-hours and failure. Those of earlier attempts are added to."""
        before, began, gpus_before = self.outcome, time.monotonic(), gpu_seconds()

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
    """The folders of all records, or of one KFP run's: it has one for each nested fine-tune."""
    keys = sorted(store.place(store.root / RUNS).top_names())
    return [key for key in keys if not run_id or run_id in (key, key.rpartition(".")[0])]


def outcomes(store: Store) -> list[Outcome]:
    """Every run, oldest first."""
    found = filter(None, (_load(store, key, logging.WARNING) for key in record_keys(store)))
    return sorted(found, key=lambda outcome: outcome.started)


def _load(store: Store | None, key: str, level: int = logging.DEBUG) -> Outcome | None:
    """A run that cannot reach its store fails with a message of its own, and needs no warning."""
    try:
        return store.place(store.root / RUNS / key).load(Outcome) if store else None
    except (OSError, ValueError, KeyError, FinetuneError) as error:
        logs.log.log(level, "Cannot read the record of the run %s: %s", key, error)
        return None
