"""``kfp-finetune run``: the pipeline under KFP's local runner, with its log made readable."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from kfp_finetune import logs
from kfp_finetune.cli.summary import summary
from kfp_finetune.credentials import redact
from kfp_finetune.errors import FinetuneError, RejectedError
from kfp_finetune.hashing import digest
from kfp_finetune.locations import STORE_VARIABLE
from kfp_finetune.processes import on_termination
from kfp_finetune.records import Result
from kfp_finetune.settings import Settings
from kfp_finetune.settings.parameters import to_parameters

LOG_FILE = ".run.log"
STEP_FAILED = 4
"""The driver's exit status when the pipeline ran, and one of its steps failed."""


def run_pipeline(settings: Settings, *, verbose: bool, copy: Path | None = None) -> int:
    """Run the pipeline, print a summary, and give the exit status. ``copy`` gets the log too."""
    for package in ("pyarrow", "transformers", "torch", "torchao", "torchtune"):
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    from kfp_finetune.storage import Store
    from kfp_finetune.storage.output import claim, open_output, output_folder, reserved

    store = Store(settings)
    output = output_folder(settings, store)
    claim(output, store=store)
    folder = output if isinstance(output, Path) else store.root / "logs" / digest(str(output))[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with reserved(folder), (folder / LOG_FILE).open("w", buffering=1, encoding="utf-8") as log_file:
        status = _drive(settings, str(store), log_file, verbose)
        if copy:
            with contextlib.suppress(FileNotFoundError):  # Its client may have let go of the run.
                shutil.copyfile(log_file.name, copy)
        place = open_output(output, store)
        if status in (0, RejectedError.exit_status) and (result := place.load(Result)):
            print(summary(result, output, place.top_names()))
    return status


def _drive(settings: Settings, store: str, log_file: TextIO, verbose: bool) -> int:
    """Run the driver in a process group of its own, which never outlives this call."""
    # PYTHONSAFEPATH: a user's own random.py or datasets/ must not shadow a library.
    python = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with (
        tempfile.TemporaryDirectory(prefix="kfp-finetune-") as scratch,
        subprocess.Popen(
            [sys.executable, "-m", "kfp_finetune.cli.driver"],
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
                print(json.dumps(to_parameters(settings)), file=driver.stdin, flush=True)
                status, last_lines = _follow(driver.stdout, log_file, verbose)
                driver.wait()
        finally:
            stopper.send(signal.SIGKILL)
    if stopper.signal_number and driver.returncode:
        return 128 + stopper.signal_number
    if driver.returncode and not status:
        cause = (
            "A step ended without giving a reason. Most often the system killed it for want of "
            "memory: lower micro_batch_tokens, or use a smaller model."
        )
        if driver.returncode != STEP_FAILED:
            cause = "KFP's local runner failed."
        raise FinetuneError(f"{cause} The end of {log_file.name}:\n{last_lines}")
    return status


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


def _follow(lines: Iterable[str], log_file: TextIO, verbose: bool) -> tuple[int, str]:
    """Show the steps' own lines. Give the exit status that one reported, and the last lines."""
    status, last_lines = 0, deque[str](maxlen=12)
    for raw in lines:
        line = raw if "[kfp-finetune result]" in raw else redact(raw)
        log_file.write(line)
        if line.strip(" -\n"):
            last_lines.append(line)
        own = logs.TAGGED_LINE.match(line)
        if own and own["level"] == "exit":
            status = int(own["text"])
        if verbose:
            print(line, end="", file=sys.stderr)
        elif own and own["level"] not in ("exit", "debug", "result"):
            print(logs.label(own["level"], own["text"]), file=sys.stderr)
    return status, "".join(last_lines).rstrip()


def main(log_file: Path) -> int:
    """For ``Client.local``: the settings come as JSON on standard input."""
    logs.configure(sys.stderr, logs.label)
    try:
        return run_pipeline(Settings(**json.load(sys.stdin)), verbose=False, copy=log_file)
    except Exception as error:
        message, status = logs.explain(error) or (repr(error), 1)
        with contextlib.suppress(FileNotFoundError):
            log_file.write_text(f"{logs.tag('error', message)}\n{logs.tag('exit', str(status))}\n")
        return logs.report_failure(error)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
