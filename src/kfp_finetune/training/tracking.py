"""Passing ``metrics.jsonl`` on to TensorBoard and MLflow.

The step does it, in a thread, by reading what the job writes. So a job needs no credentials, and
no tracker can hold up or fail a training.
"""

import base64
import contextlib
import json
import os
import shutil
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.settings import TrackingSettings

Records = list[dict[str, float]]

POLL_SECONDS = 2.0
_LAST_CALL_SECONDS = 15
_BATCH = 900


def write_events(records: Records, folder: Path) -> None:
    """Write a TensorBoard file."""
    with contextlib.closing(_TensorBoard(folder)) as board:
        board.send(records)


def read_records(content: bytes | None) -> Records:
    """The whole lines of a ``metrics.jsonl``."""
    return [json.loads(line) for line in (content or b"").split(b"\n")[:-1]]


@contextlib.contextmanager
def follow(
    read: Callable[[], bytes | None],
    settings: TrackingSettings,
    *,
    events: Path | None,
    key: str,
    parameters: Mapping[str, object],
) -> Iterator[None]:
    """Follow a training.

    Args:
        read: Gives its ``metrics.jsonl`` as it is now.
        settings: Where MLflow is.
        events: A folder for TensorBoard.
        key: Names the training, so that a resumed one continues its MLflow run.
        parameters: Its settings.
    """
    trackers: list[_TensorBoard | _MLflow] = [_TensorBoard(events)] if events else []
    if uri := settings.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        trackers.append(_MLflow(uri, settings.mlflow_experiment, key, parameters))
    ended, outcome = threading.Event(), ["FAILED"]

    def feed(tracker: _TensorBoard | _MLflow) -> None:
        sent, has_warned, is_last = set[tuple[float, bool]](), False, False
        while not is_last:
            is_last = ended.wait(POLL_SECONDS)
            try:
                new = {(r["step"], "loss" in r): r for r in read_records(read())}
                tracker.send([record for place, record in new.items() if place not in sent])
                sent |= new.keys()
                if is_last:
                    tracker.close(outcome[0])
            except Exception as error:  # Whatever it is, the training goes on.
                if not has_warned:
                    log.warning("Cannot send metrics to %s (%s); training goes on.", tracker, error)
                has_warned = True

    threads = [threading.Thread(target=feed, args=(each,), daemon=True) for each in trackers]
    for thread in threads:
        thread.start()
    try:
        yield
        outcome[0] = "FINISHED"
    finally:
        ended.set()
        for thread in threads:
            thread.join(_LAST_CALL_SECONDS)


def _scalars(records: Records) -> Iterator[tuple[str, float, int]]:
    for record in records:
        for name, value in record.items():
            if name != "step" and ("loss" in record or name == "eval_loss"):
                yield name, value, int(record["step"])


class _TensorBoard:
    """Not through ``SummaryWriter``, which blocks for ever once its thread has met a full disk."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import event_file_writer, summary  # Slow to import.

        self._folder, self._events, self._scalar = folder, event_file_writer, summary.scalar
        self._writer: Any = None

    def __str__(self) -> str:
        return "TensorBoard"

    def send(self, records: Records) -> None:
        if not self._writer:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir(parents=True)
            self._writer = self._events.EventsWriter(str(self._folder.absolute() / "events"))
        for name, value, step in _scalars(records):
            scalar = self._scalar(name, value)
            self._writer.write_event(
                self._events.event_pb2.Event(wall_time=time.time(), step=step, summary=scalar)
            )
        self._writer.flush()

    def close(self, outcome: str = "") -> None:
        if self._writer:
            self._writer.close()


class _MLflow:
    """Over its REST API, since its client retries for minutes and brings many packages."""

    def __init__(
        self, uri: str, experiment: str, key: str, parameters: Mapping[str, object]
    ) -> None:
        self._uri, self._experiment, self._key = uri.rstrip("/"), experiment, key
        self._parameters, self._run = parameters, ""

    def __str__(self) -> str:
        return f"MLflow at {self._uri}"

    def send(self, records: Records) -> None:
        self._run = self._run or self._start()
        now = int(time.time() * 1000)
        metrics = [
            {"key": name, "value": value, "step": step, "timestamp": now}
            for name, value, step in _scalars(records)
        ]
        for start in range(0, len(metrics), _BATCH):
            self._call("runs/log-batch", run_id=self._run, metrics=metrics[start : start + _BATCH])

    def close(self, outcome: str) -> None:
        self._call(
            "runs/update", run_id=self._run, status=outcome, end_time=int(time.time() * 1000)
        )

    def _start(self) -> str:
        try:
            query = urllib.parse.urlencode({"experiment_name": self._experiment})
            experiment = self._call(f"experiments/get-by-name?{query}")["experiment"][
                "experiment_id"
            ]
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            experiment = self._call("experiments/create", name=self._experiment)["experiment_id"]
        ours = f"tags.kfp_finetune_training = '{self._key}'"
        if found := self._call("runs/search", experiment_ids=[experiment], filter=ours).get("runs"):
            return str(found[0]["info"]["run_id"])
        run = self._call(
            "runs/create",
            experiment_id=experiment,
            start_time=int(time.time() * 1000),
            tags=[{"key": "kfp_finetune_training", "value": self._key}],
        )["run"]["info"]["run_id"]
        params = [
            {"key": name, "value": str(value)[:500]} for name, value in self._parameters.items()
        ]
        self._call("runs/log-batch", run_id=run, params=params)
        return str(run)

    def _call(self, path: str, **body: object) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"{self._uri}/api/2.0/mlflow/{path}", data)
        request.add_header("Content-Type", "application/json")
        token, user, password = (
            os.environ.get(f"MLFLOW_TRACKING_{name}", "").strip()
            for name in ("TOKEN", "USERNAME", "PASSWORD")
        )
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        if token or user:
            request.add_unredirected_header(
                "Authorization", f"Bearer {token}" if token else f"Basic {basic}"
            )
        with urllib.request.urlopen(request, timeout=5) as answer:
            return json.load(answer)
