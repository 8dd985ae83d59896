"""Running the pipeline under KFP's local runner, and making its log readable."""

import contextlib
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
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from kfp_finetune.core import logs
from kfp_finetune.core.credentials import hide_variables, redact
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
    settings: Settings,
    *,
    verbose: bool = False,
    run_id: str = "",
    copy_outcome_to: Path | None = None,
) -> tuple[Outcome, int]:
    """Run the pipeline to its end, and return its outcome and the command's exit status."""
    for package in ("pyarrow", "transformers", "torch", "torchao", "torchtune"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    from kfp_finetune.outcomes.ending import conclude
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import open_store

    hide_variables(settings.model_dump())
    store = open_store(settings)
    run_id = run_id or str(uuid.uuid4())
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
        # The folder is deleted when the client drops its LocalRun.
        if copy_outcome_to and copy_outcome_to.is_dir():
            record.outcome.write(copy_outcome_to)
    outcome = record.outcome
    return outcome, 128 + signal_number if outcome.status == "terminated" else outcome.exit_status


def _run_in_output(settings: Settings, store: "Store", run_id: str, verbose: bool) -> int:
    """Run the steps with the output folder locked. Return the signal that ended them, or 0."""
    from kfp_finetune.storage.output import claim, output_folder, reserved

    output = output_folder(settings, store)
    claim(output, store=store)
    folder = output if isinstance(output, Path) else store.root / "logs" / digest(str(output))[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with reserved(folder), (folder / LOG_FILE).open("w", buffering=1, encoding="utf-8") as log_file:
        return _run_driver(settings, str(store), run_id, log_file, verbose)


def _run_driver(
    settings: Settings, store: str, run_id: str, log_file: TextIO, verbose: bool
) -> int:
    """Run the driver in a process group of its own, which never outlives this call."""
    # PYTHONSAFEPATH: a user's own random.py or datasets/ must not shadow a library.
    python = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="kfp-finetune-") as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "kfp_finetune.client.local.driver", run_id],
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
                saw_error, last_lines = _forward_log(driver.stdout, log_file, verbose)
                driver.wait()
        finally:
            stopper.send(signal.SIGKILL)
    if driver.returncode and not stopper.signal_number and not saw_error:
        cause = (
            "A step ended without giving a reason. Most often the system killed it for want of "
            "memory: lower micro_batch_tokens, or use a smaller model."
        )
        if driver.returncode != STEP_FAILED:
            cause = "KFP's local runner failed."
        raise FinetuneError(f"{cause} The end of {log_file.name}:\n{last_lines}")
    return stopper.signal_number


class _Stopper:
    """Sends the steps SIGTERM at the first signal, so that training saves, and then SIGKILL."""

    def __init__(self, driver: "subprocess.Popen[str]", seconds: float) -> None:
        self.signal_number = 0
        self._driver = driver
        self._seconds = seconds

    def stop(self, number: int) -> None:
        if self.signal_number:
            self.send(signal.SIGKILL)
        else:
            self.signal_number = number
            threading.Thread(target=self._signal_until_ended, daemon=True).start()

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._driver.pid, number)

    def _signal_until_ended(self) -> None:
        logs.log.info("Stopping. Training saves first; press Ctrl-C again to end at once.")
        deadline = time.monotonic() + self._seconds
        # Repeat the signal, because a step may start just after a signal.
        while self._driver.returncode is None:
            self.send(signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(0.2)


def _forward_log(lines: Iterable[str], log_file: TextIO, verbose: bool) -> tuple[bool, str]:
    """Log all lines, and show ours once. Return whether one was an error, and the last lines."""
    saw_error, shown = False, set[str]()
    last_lines = deque[str](maxlen=12)
    for line in map(redact, lines):
        log_file.write(line)
        if line.strip(" -\n"):
            last_lines.append(line)
        tagged = logs.TAGGED_LINE.match(line)
        if tagged and tagged["level"] == "error":
            saw_error = True
        if verbose:
            print(line, end="", file=sys.stderr)
        elif tagged and tagged["level"] not in ("exit", "debug", "outcome"):
            text = logs.label(tagged["level"], tagged["text"])
            if text not in shown or tagged["level"] == "error":
                print(text, file=sys.stderr)
            shown.add(text)
    return saw_error, "".join(last_lines).rstrip()
