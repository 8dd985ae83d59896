"""The handle of a run on this machine."""

import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from kfp_finetune.client.runs import Run
from kfp_finetune.records import Outcome
from kfp_finetune.settings import Settings


class LocalRun(Run):
    """Runs the pipeline in a background process."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(str(uuid.uuid4()), settings)
        self._scratch = tempfile.TemporaryDirectory(prefix="kfp-finetune-")
        self._is_cancelled = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kfp_finetune.client.local", self.id, self._scratch.name],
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

    def _poll(self) -> Outcome | None:
        if (status := self._process.poll()) is None:
            return None
        if (folder := Path(self._scratch.name)).joinpath(Outcome.file_name).exists():
            return Outcome.read(folder)
        if self._is_cancelled:
            return self._fallback_outcome("terminated")
        return self._fallback_outcome("failed", f"Its process ended with status {status}.")
