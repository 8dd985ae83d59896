"""A run that has been started, wherever that was."""

import subprocess
import sys
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from kfp_finetune.errors import FinetuneError, JobError, StoppedError, TerminatedError
from kfp_finetune.records import Outcome, Result
from kfp_finetune.settings import Settings

State = Literal["running", "succeeded", "rejected", "failed", "terminated"]


class Run(ABC):
    """A run, whose outcome is asked for once, when it has ended."""

    poll_seconds = 0.5

    def __init__(self, id: str, settings: Settings | None) -> None:
        self.id, self.settings = id, settings
        self._outcome: Outcome | None = None
        self._started = datetime.now(UTC)

    @abstractmethod
    def cancel(self) -> None:
        """Stop the run. The same run again continues from its last checkpoint."""

    @abstractmethod
    def _look(self) -> Outcome | None:
        """The outcome, if the run has ended."""

    @property
    def state(self) -> State:
        """As of now. A run that found nothing changed has succeeded."""
        self._outcome = self._outcome or self._look()
        status = self._outcome.status if self._outcome else "running"
        return "succeeded" if status == "unchanged" else status

    def wait(self, timeout: float | None = None) -> Self:
        """Return when the run has a result, which may be a rejection.

        Raises:
            JobError: with the failed step's own message, if it has none.
            TerminatedError: a kind of ``JobError``, if someone ended the run.
            TimeoutError: after ``timeout`` seconds. The run goes on.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.state == "running":
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run {self.id} has not ended after {timeout} seconds.")
            time.sleep(self.poll_seconds)
        outcome = self.outcome
        if outcome.status == "terminated":
            raise TerminatedError(f"The run {self.id} was terminated.")
        if outcome.status == "failed":
            raise JobError(f"The run {self.id} failed. {outcome.message}", outcome.exit_status)
        return self

    @property
    def outcome(self) -> Outcome:
        """How the run ended, whichever way that was, with its time and GPU-hours."""
        if self.state == "running":
            raise FinetuneError(f"The run {self.id} has not ended. Call wait() first.")
        assert self._outcome
        return self._outcome

    @property
    def result(self) -> Result:
        """The run's ``result.json``, after :meth:`wait`."""
        if not (outcome := self.outcome).result:
            raise FinetuneError(f"The run {self.id} has no result. {outcome.message}".strip())
        return outcome.result

    def _unrecorded(self, status: State, message: str = "", exit_status: int = 1) -> Outcome:
        """The outcome of a run whose own record is not to be had."""
        code = {"succeeded": 0, "terminated": StoppedError.exit_status}.get(status, exit_status)
        return Outcome(
            run_id=self.id, started=self._started, status=status, message=message, exit_status=code
        )


class LocalRun(Run):
    """``kfp-finetune run`` or ``tune``, in a process of its own."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(str(uuid.uuid4()), settings)
        self._scratch = tempfile.TemporaryDirectory(prefix="kfp-finetune-")
        self._is_cancelled = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kfp_finetune.cli.run", self.id, self._scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        assert self._process.stdin
        with self._process.stdin as given:
            given.write(settings.model_dump_json().encode())

    def cancel(self) -> None:
        self._is_cancelled = True
        self._process.terminate()
        self._process.wait()

    def _look(self) -> Outcome | None:
        if (status := self._process.poll()) is None:
            return None
        if (folder := Path(self._scratch.name)).joinpath(Outcome.file_name).exists():
            return Outcome.read(folder)
        if self._is_cancelled:
            return self._unrecorded("terminated")
        return self._unrecorded("failed", f"Its process ended with status {status}.")
