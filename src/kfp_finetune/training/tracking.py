"""Passing ``metrics.jsonl`` on to TensorBoard and MLflow.

A thread of the step reads the file while the job writes it. The job therefore needs no
credentials, and no tracker can hold up or fail a training.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.settings import TrackingSettings
from kfp_finetune.training.mlflow import MLflow

Records = list[dict[str, float]]

POLL_SECONDS = 2.0
_FINAL_WAIT_SECONDS = 15
_RECORDS_AT_ONCE = 1000


def write_events(records: Records, folder: Path) -> None:
    """Write a TensorBoard file."""
    with contextlib.closing(_TensorBoard(folder)) as board:
        board.send(_scalars(records))


def read_records(content: bytes | None) -> Records:
    """Parse a ``metrics.jsonl``, without a last line that is still being written."""
    return [json.loads(line) for line in (content or b"").split(b"\n")[:-1]]


@contextlib.contextmanager
def follow(
    read: Callable[[int], bytes],
    settings: TrackingSettings,
    *,
    events: Path | None,
    key: str,
    parameters: Mapping[str, object],
) -> Iterator[None]:
    """Send a training's metrics to the trackers while the ``with`` block runs.

    Args:
        read: Returns its ``metrics.jsonl`` as it is now, from a byte on.
        settings: Where MLflow is.
        events: A folder for TensorBoard.
        key: Identifies the training, so that a resumed one continues its MLflow run.
        parameters: Its settings.
    """
    trackers: list[_TensorBoard | MLflow] = [_TensorBoard(events)] if events else []
    if uri := settings.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        trackers.append(MLflow(uri, settings.mlflow_experiment, key, parameters))
    ended = threading.Event()
    outcome = "FAILED"

    def feed(tracker: _TensorBoard | MLflow) -> None:
        reader = _NewRecords(read)
        unsent: Records = []
        has_warned = is_last = False
        while not is_last:
            is_last = ended.wait(POLL_SECONDS)
            try:
                unsent += reader.read()
                while True:  # In batches, so that a failure costs the same whatever the backlog.
                    tracker.send(_scalars(unsent[:_RECORDS_AT_ONCE]))
                    del unsent[:_RECORDS_AT_ONCE]
                    if not unsent:
                        break
                if is_last:
                    tracker.close(outcome)
                if isinstance(tracker, MLflow):  # Last, so that a refusal holds up no metric.
                    tracker.send_parameters()
            except Exception as error:  # Whatever it is, the training goes on.
                if not has_warned:
                    log.warning("Cannot send metrics to %s (%s); training goes on.", tracker, error)
                has_warned = True

    threads = [threading.Thread(target=feed, args=(each,), daemon=True) for each in trackers]
    for thread in threads:
        thread.start()
    try:
        yield
        outcome = "FINISHED"
    finally:
        ended.set()
        for thread in threads:
            thread.join(_FINAL_WAIT_SECONDS)


class _NewRecords:
    """Reads each line of a growing ``metrics.jsonl`` once.

    A restarted job cuts the file back to its checkpoint, and repeats the later steps. The file is
    then read again from its start, and the steps that were given already are left out.
    """

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._end = 0
        self._last_line = b""
        self._last_steps: dict[frozenset[str], float] = {}
        """The last step of each kind of record, such as an evaluation, by its keys."""

    def read(self) -> Records:
        start = self._end - len(self._last_line)
        if not (content := self._read(start)).startswith(self._last_line):
            start, content = 0, self._read(0)
        content = content[: content.rfind(b"\n") + 1]
        records = []
        for record in read_records(content):
            if record["step"] > self._last_steps.get(kind := frozenset(record), -1):
                self._last_steps[kind] = record["step"]
                records.append(record)
        self._end = start + len(content)
        self._last_line = content[content.rfind(b"\n", 0, -1) + 1 :]
        return records


def _scalars(records: Records) -> Iterator[tuple[str, float, int]]:
    """Yield the name, value and step of each metric."""
    for record in records:
        # An evaluation's seconds would be mixed into the curve of the training steps' seconds.
        skipped = ("step",) if "loss" in record else ("step", "seconds")
        for name, value in record.items():
            if name not in skipped:
                yield name, value, int(record["step"])


class _TensorBoard:
    """Writes events directly, since ``SummaryWriter`` blocks for ever after a full disk."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import event_file_writer, summary  # Slow to import.

        self._folder = folder
        self._events = event_file_writer
        self._scalar = summary.scalar
        self._writer: Any = None

    def __str__(self) -> str:
        return "TensorBoard"

    def send(self, scalars: Iterable[tuple[str, float, int]]) -> None:
        if not self._writer:
            self._folder.mkdir(parents=True, exist_ok=True)
            for earlier in self._folder.glob("events.out.tfevents.*"):
                earlier.unlink()
            self._writer = self._events.EventsWriter(str(self._folder.absolute() / "events"))
        for name, value, step in scalars:
            scalar = self._scalar(name, value)
            self._writer.write_event(
                self._events.event_pb2.Event(wall_time=time.time(), step=step, summary=scalar)
            )
        self._writer.flush()

    def close(self, outcome: str = "") -> None:
        if self._writer:
            self._writer.close()
