"""A run that has been started, wherever that was."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal, Self

from kfp_finetune import logs
from kfp_finetune.errors import FinetuneError, JobError, RejectedError
from kfp_finetune.records import Result
from kfp_finetune.settings import Settings

State = Literal["running", "succeeded", "failed"]


class Run(ABC):
    """``state`` is that of the pipeline, in which a rejected run counts as failed."""

    poll_seconds = 0.5

    def __init__(self, id: str, settings: Settings | None) -> None:
        self.id, self.settings = id, settings

    @property
    @abstractmethod
    def state(self) -> State:
        """As of now."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop the run. The same run again continues from its last checkpoint."""

    @abstractmethod
    def _log(self) -> str:
        """What the steps that decide the outcome have said."""

    def wait(self, timeout: float | None = None) -> Self:
        """Return when the run has a result, which may be a rejection.

        Raises:
            JobError: with the failed step's own message, if it has none.
            TimeoutError: after ``timeout`` seconds. The run goes on.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (state := self.state) == "running":
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run {self.id} has not ended after {timeout} seconds.")
            time.sleep(self.poll_seconds)
        if state == "failed":
            log = self._log()
            status = int(next(iter(_said(log, "exit")), 1))
            if status != RejectedError.exit_status:
                cause = "\n".join(_said(log, "error")) or "See its steps' logs."
                raise JobError(f"The run {self.id} failed. {cause}", status)
        return self

    @property
    def result(self) -> Result:
        """The run's ``result.json``, after :meth:`wait`."""
        if self.state == "running":
            raise FinetuneError(f"The run {self.id} has not ended. Call wait() first.")
        if not (said := _said(self._log(), "result")):
            raise FinetuneError(
                f"No result can be read from the log of the run {self.id}. If it came to its end, "
                "result.json is in its output folder."
            )
        return Result.parse(said[-1].encode(), f"The result of {self.id}")


def _said(log: str, level: str) -> list[str]:
    lines = map(logs.TAGGED_LINE.search, log.split("\n"))
    return [line["text"] for line in lines if line and line["level"] == level]


class LocalRun(Run):
    """``kfp-finetune run`` or ``tune``, in a process of its own."""

    def __init__(self, settings: Settings) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="kfp-finetune-")
        self._log_file = Path(self._scratch.name, "log")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kfp_finetune.cli.run", str(self._log_file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        assert self._process.stdin
        with self._process.stdin as given:
            given.write(json.dumps(settings.model_dump()).encode())
        super().__init__(str(self._process.pid), settings)

    @property
    def state(self) -> State:
        status = self._process.poll()
        return "running" if status is None else "failed" if status else "succeeded"

    def cancel(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _log(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self._log_file.read_text(encoding="utf-8")
        return ""
