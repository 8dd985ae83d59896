"""Control files for a job whose store is a bucket, so that its nodes share no disk.

The step reads and writes them in the bucket, through :class:`BucketControl`. The ranks and
``supervise.sh`` use local files as usual. On each node, ``python -m kfp_finetune.launch.relay
FOLDER COMMAND...`` runs the command, and copies the files between that folder and the bucket.
"""

import contextlib
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from kfp_finetune.core import logs
from kfp_finetune.core.processes import on_termination
from kfp_finetune.errors import FinetuneError
from kfp_finetune.launch.control import Control, Failure
from kfp_finetune.storage import open_store
from kfp_finetune.storage.bucket_store import BucketStore

PULL_SECONDS = 2.0
_PUSH_SECONDS = 0.2


class BucketControl(Control):
    """The control files of one job, as its step sees them in the bucket."""

    def __init__(self, folder: Path, store: BucketStore) -> None:
        super().__init__(folder)
        self._store = store
        self._bucket = store.place(folder)
        self.place = self._bucket

    def reset(self) -> None:
        with contextlib.suppress(FinetuneError):
            self._bucket.delete(self.PER_ATTEMPT_FILES)

    def exists(self, path: Path) -> bool:
        return self._store.place(path.parent).read(path.name) is not None

    def _read(self, name: str) -> str | None:
        with contextlib.suppress(FinetuneError):
            if (content := self._bucket.read(name)) is not None:
                return content.decode().strip()
        return None

    def _write_new_token(self, name: str) -> None:
        with contextlib.suppress(FinetuneError):
            self._bucket.write(name, uuid.uuid4().hex.encode())

    def _write_first(self, name: str, text: str) -> None:
        with contextlib.suppress(FinetuneError):
            self._bucket.write_if(name, text.encode())


class _Relay:
    def __init__(self, folder: Path) -> None:
        store = open_store()
        assert isinstance(store, BucketStore)
        self._bucket = store.place(folder)
        self._local = Control(folder)
        self._pushed: dict[str, bytes] = {}

    def begin(self) -> None:
        """Fetch the job's input files, such as its assignment."""
        for name in self._bucket.names():
            if "/" not in name and name not in Control.PER_ATTEMPT_FILES:
                self._local.place.write(name, self._bucket.read(name) or b"")
        self._local.reset()

    def pull(self) -> None:
        with contextlib.suppress(FinetuneError):
            if beat := self._bucket.read("heartbeat"):
                self._local.place.write("heartbeat", beat)
            if reason := self._bucket.read("stop"):
                self._local.request_stop(reason.decode())

    def push(self, *, ended: bool = False) -> None:
        # A transient failure may only be the result of a peer's death. It is held back until the
        # command ends, so that the peer's own error reaches the bucket first.
        failure = self._local.failure()
        first = [Failure.file_name] if failure and (ended or not failure.may_pass) else []
        with contextlib.suppress(FinetuneError):
            for name in (*first, "watching", "progress", "stop"):
                content = self._local.place.read(name)
                if content and content != self._pushed.get(name):
                    write = self._bucket.write if name == "progress" else self._bucket.write_if
                    write(name, content)
                    self._pushed[name] = content


def main(folder: str, *command: str) -> int:
    """Run a supervised command while relaying its control files, and return its exit status."""
    logs.configure(sys.stdout, logs.tag)
    try:
        relay = _Relay(Path(folder))
        relay.begin()
    except FinetuneError as error:
        return logs.report_failure(error)

    def keep_pulling() -> None:
        while True:
            relay.pull()
            time.sleep(PULL_SECONDS)

    threading.Thread(target=keep_pulling, daemon=True).start()
    # supervise.sh signals its whole process group, which must not include the relay.
    child = subprocess.Popen(command, start_new_session=True)
    with on_termination(child.send_signal):
        while child.poll() is None:
            relay.push()
            time.sleep(_PUSH_SECONDS)
        relay.push(ended=True)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
