"""How a job and the step that follows it talk: small files in one folder of the store.

``heartbeat`` changes while a step follows the job, and ``progress`` while the job gets on. ``stop``
asks every rank to save and end, and ``watching`` says that the ranks will see that request.
``failure.json`` is the first failing rank's own error. ``launch/supervise.sh`` reads them too.
Only changes of content count, never times, so the nodes' clocks need not agree.
"""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from kfp_finetune.core.processes import in_background
from kfp_finetune.records import Record
from kfp_finetune.storage.places import Folder, Place


class Failure(Record):
    """Why a job ended early."""

    file_name = "failure.json"

    message: str
    exit_status: int = 1
    may_pass: bool = False
    """Whether starting again from the checkpoint could help."""
    is_planned: bool = False
    """Whether the next attempt is sure to differ, and so does not count as a restart."""


class Control:
    """One job's folder."""

    OF_ONE_ATTEMPT = ("stop", "watching", "progress", Failure.file_name)

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.place: Place = Folder(folder)
        self._last_progress = -float("inf")

    def reset(self) -> None:
        """Forget the last attempt."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in self.OF_ONE_ATTEMPT:
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "reserve").write_bytes(bytes(1 << 16))

    def exists(self, path: Path) -> bool:
        """Whether the job has left a file in the store."""
        return path.exists()

    @contextlib.contextmanager
    def beating(self, seconds: float) -> Iterator[None]:
        """Keep the heartbeat going, also while the caller waits for something."""
        self.folder.mkdir(parents=True, exist_ok=True)

        def beat(done: threading.Event) -> None:
            while True:
                self._change("heartbeat")
                if done.wait(seconds):
                    return

        with in_background(beat):
            yield

    def note_progress(self) -> None:
        """Say that the job is getting on. Cheap enough to call at every turn."""
        if time.monotonic() - self._last_progress > 1:
            self._last_progress = time.monotonic()
            self._change("progress")

    def progress(self) -> str | None:
        """A value that differs whenever progress has been noted."""
        return self._read("progress")

    def announce_watching(self) -> None:
        """Promise to look for stop requests, so that no signal is needed."""
        self._change("watching")

    def is_watched(self) -> bool:
        """Whether the job's processes will see a stop request."""
        return self._read("watching") is not None

    def request_stop(self, reason: str) -> None:
        """Ask the job to save and end. The first reason given is the one that stays."""
        self._write_first("stop", reason)

    def stop_reason(self) -> str | None:
        """``terminated``, ``abandoned``, ``exit STATUS HOST``, the step's own, or None."""
        return self._read("stop")

    def record_failure(self, failure: Failure) -> None:
        """Leave an error, unless another rank was first."""
        with contextlib.suppress(OSError):  # Makes room to say that the disk is full.
            (self.folder / "reserve").unlink()
        self._write_first(Failure.file_name, failure.model_dump_json())

    def failure(self) -> Failure | None:
        """The first error that a rank left."""
        try:
            return Failure.model_validate_json(self._read(Failure.file_name) or "")
        except ValueError:
            return None

    def _read(self, name: str) -> str | None:
        try:
            # Listing makes an NFS client look again for a file that it remembers as missing.
            return (
                (self.folder / name).read_text().strip()
                if name in os.listdir(self.folder)
                else None
            )
        except OSError:
            return None

    def _change(self, name: str) -> None:
        # Overwritten in place at one length, which also works on a full disk.
        with contextlib.suppress(OSError):
            (self.folder / name).touch()
            with (self.folder / name).open("r+") as file:
                file.write(uuid.uuid4().hex)

    def _write_first(self, name: str, text: str) -> None:
        with contextlib.suppress(OSError), (self.folder / name).open("x") as file:
            file.write(text)
