"""``kfp-finetune run``: the pipeline under KFP's local runner, with its log made readable."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from kfp_finetune.cli.summary import summary
from kfp_finetune.core import logs
from kfp_finetune.core.credentials import redact
from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import STORE_VARIABLE
from kfp_finetune.core.processes import on_termination
from kfp_finetune.errors import FinetuneError
from kfp_finetune.records import Outcome
from kfp_finetune.settings import Settings
from kfp_finetune.settings.groups import published_name

if TYPE_CHECKING:
    from kfp_finetune.storage import Store

LOG_FILE = ".run.log"
STEP_FAILED = 4
"""The driver's exit status when the pipeline ran, and one of its steps failed."""


def run_pipeline(
    settings: Settings, *, verbose: bool, run_id: str = "", copy: Path | None = None
) -> int:
    """Run the pipeline, print a summary, and give the exit status. ``copy`` gets the outcome."""
    for package in ("pyarrow", "transformers", "torch", "torchao", "torchtune"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    from kfp_finetune.outcomes.ending import conclude
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import open_store

    store, run_id = open_store(settings), run_id or str(uuid.uuid4())
    record = RunRecord(store, run_id)
    record.update(name=published_name(settings))
    try:
        signal_number = _run_in_output(settings, store, run_id, verbose)
    except Exception as error:
        record.reload()
        if record.outcome.status in ("running", "failed"):
            record.fail(*logs.describe(error))
        raise
    else:
        record.reload()
        if signal_number:
            record.terminate()
    finally:
        conclude(record, settings.notify)
        if copy and copy.is_dir():  # Its client may have let go of the run.
            record.outcome.write(copy)
    outcome = record.outcome
    if outcome.result and outcome.status != "failed":
        from kfp_finetune.storage.output import named_output, open_output

        names = open_output(named_output(outcome.output, store), store).top_names()
        print(summary(outcome.result, outcome.output, names))
    return 128 + signal_number if outcome.status == "terminated" else outcome.exit_status


def _run_in_output(settings: Settings, store: "Store", run_id: str, verbose: bool) -> int:
    """Run the steps with the output folder reserved. Give the signal that ended them, if any."""
    from kfp_finetune.storage.output import claim, output_folder, reserved

    output = output_folder(settings, store)
    claim(output, store=store)
    folder = output if isinstance(output, Path) else store.root / "logs" / digest(str(output))[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with reserved(folder), (folder / LOG_FILE).open("w", buffering=1, encoding="utf-8") as log_file:
        return _drive(settings, str(store), run_id, log_file, verbose)


def _drive(settings: Settings, store: str, run_id: str, log_file: TextIO, verbose: bool) -> int:
    """Run the driver in a process group of its own, which never outlives this call."""
    # PYTHONSAFEPATH: a user's own random.py or datasets/ must not shadow a library.
    python = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="kfp-finetune-") as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "kfp_finetune.cli.driver", run_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            env=os.environ | python | {STORE_VARIABLE: store, "TMPDIR": scratch},
        ) as driver,
    ):
        assert driver.stdin and driver.stdout  # noqa: PT018
        stopper = _Stopper(driver, settings.stop_seconds)
        try:
            with on_termination(stopper.stop):
                print(settings.model_dump_json(), file=driver.stdin, flush=True)
                has_explained, last_lines = _follow(driver.stdout, log_file, verbose)
                driver.wait()
        finally:
            stopper.send(signal.SIGKILL)
    if driver.returncode and not stopper.signal_number and not has_explained:
        cause = (
            "A step ended without giving a reason. Most often the system killed it for want of "
            "memory: lower micro_batch_tokens, or use a smaller model."
        )
        if driver.returncode != STEP_FAILED:
            cause = "KFP's local runner failed."
        raise FinetuneError(f"{cause} The end of {log_file.name}:\n{last_lines}")
    return stopper.signal_number


class _Stopper:
    """Ends the steps gently at the first signal, so that training saves; at the next, at once."""

    def __init__(self, driver: "subprocess.Popen[str]", seconds: float) -> None:
        self.signal_number = 0
        self._driver, self._seconds = driver, seconds

    def stop(self, number: int) -> None:
        if self.signal_number:
            self.send(signal.SIGKILL)
        else:
            self.signal_number = number
            threading.Thread(target=self._insist, daemon=True).start()

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._driver.pid, number)

    def _insist(self) -> None:
        logs.log.info("Stopping. Training saves first; press Ctrl-C again to end at once.")
        patience = time.monotonic() + self._seconds
        # Again and again, because a step may start just after a signal.
        while self._driver.returncode is None:
            self.send(signal.SIGTERM if time.monotonic() < patience else signal.SIGKILL)
            time.sleep(0.2)


def _follow(lines: Iterable[str], log_file: TextIO, verbose: bool) -> tuple[bool, str]:
    """Show the steps' own lines. Say whether one was an error, and give the last lines."""
    has_explained, last_lines = False, deque[str](maxlen=12)
    for line in map(redact, lines):
        log_file.write(line)
        if line.strip(" -\n"):
            last_lines.append(line)
        own = logs.TAGGED_LINE.match(line)
        has_explained |= bool(own and own["level"] == "error")
        if verbose:
            print(line, end="", file=sys.stderr)
        elif own and own["level"] not in ("exit", "debug", "outcome"):
            print(logs.label(own["level"], own["text"]), file=sys.stderr)
    return has_explained, "".join(last_lines).rstrip()


def main(run_id: str, copy: Path) -> int:
    """For ``Client.local``: the settings come as JSON on standard input."""
    logs.configure(sys.stderr, logs.label)
    try:
        settings = Settings(**json.load(sys.stdin))
        return run_pipeline(settings, verbose=False, run_id=run_id, copy=copy)
    except Exception as error:
        if copy.is_dir() and not (copy / Outcome.file_name).exists():  # It has found no store.
            message, status = logs.describe(error)
            cause = {"status": "failed", "message": message, "exit_status": status}
            Outcome(run_id=run_id, started=datetime.now(UTC)).model_copy(update=cause).write(copy)
        return logs.report_failure(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
