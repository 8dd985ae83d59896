import errno
import json
import os
import signal
import socket
import struct
import subprocess
import threading

import httpx2
import pytest
from support.processes import ROOT, free_port, wait_until
from support.training import curve
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from kfp_finetune.errors import StoppedError
from kfp_finetune.settings import TrackingSettings, TrainingSettings
from kfp_finetune.storage import open_store
from kfp_finetune.training import mlflow as client
from kfp_finetune.training import tracking, train

SETTINGS = TrainingSettings(learning_rate=1e-2, max_steps=6, eval_steps=3)
API = "/api/2.0/mlflow"


def scalars(folder, tag):
    (path,) = folder.iterdir()
    content, found = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        found.update((event.step, v.simple_value) for v in event.summary.value if v.tag == tag)
    return found


def following(read, events):
    return tracking.follow(read, TrackingSettings(), events=events, key="", parameters={})


@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_each_line_is_read_once_and_a_restart_repeats_and_loses_no_step(
    tmp_path, monkeypatch, request, messages, in_bucket
):
    location = f"s3://{request.getfixturevalue('bucket').name}/s" if in_bucket else tmp_path / "s"
    monkeypatch.setenv("KFP_FINETUNE_STORE", str(location))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    place = (store := open_store()).place(store.root / "training")

    def lines(steps, loss):
        return "".join(f"{json.dumps({'step': step, 'loss': loss})}\n" for step in steps).encode()

    first = lines(range(1, 201), 2.0)
    restarted = lines(range(1, 191), 2.0) + lines(range(191, 211), 1.25)
    # The file grows by parts of lines, is cut back, and is longer than before when next read.
    states = [first[:end] for end in range(0, len(first), 500)] + [first, restarted]
    states += [restarted[:100], restarted + lines([211], 1.25)]
    sizes = []

    def read(start):
        if sizes and states and (start or not sizes[-1]):
            place.write("metrics.jsonl", states.pop(0))
        sizes.append(len(content := place.read_from("metrics.jsonl", start)))
        return content

    monkeypatch.setattr(tracking, "POLL_SECONDS", 0.001)
    with following(read, tmp_path / "events"):
        wait_until(lambda: not states or messages)

    expected = dict.fromkeys(range(1, 201), 2.0) | dict.fromkeys(range(201, 212), 1.25)
    assert (scalars(tmp_path / "events", "loss"), messages) == (expected, [])
    assert sum(size for size in sizes if size > 30) < 4 * len(restarted)


def test_tensorboard_gets_both_curves(model, data, tmp_path):
    trained = train(model, data.folder, SETTINGS, output=tmp_path)

    for name in ("loss", "eval_loss"):
        assert scalars(tmp_path / "tensorboard", name) == pytest.approx(curve(trained, name))


def test_every_metric_of_an_evaluation_is_sent_but_not_its_seconds(tmp_path):
    records = [
        {"step": 1, "loss": 2.0, "seconds": 0.5},
        {"step": 1, "eval_loss": 3.0, "eval_accuracy": 0.25, "seconds": 9.0},
        {"step": 1, "reward": 0.75},
    ]
    lines = "".join(f"{json.dumps(record)}\n" for record in records).encode()

    with following(lambda start: lines[start:], tmp_path):
        pass

    expected = {
        "loss": 2.0,
        "seconds": 0.5,
        "eval_loss": 3.0,
        "eval_accuracy": 0.25,
        "reward": 0.75,
    }
    assert {name: scalars(tmp_path, name)[1] for name in expected} == expected


def test_a_full_disk_under_tensorboard_is_reported_and_holds_nothing_up(
    tmp_path, monkeypatch, messages
):
    real, written = RecordWriter.write, []

    def fills_up(self, content):
        if len(written) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.append(real(self, content))

    monkeypatch.setattr(RecordWriter, "write", fills_up)
    records, before = [{"step": step, "loss": 1.0} for step in range(50)], threading.enumerate()
    lines = "".join(f"{json.dumps(record)}\n" for record in records).encode()

    with following(lambda start: lines[start:], tmp_path):
        pass

    assert set(threading.enumerate()) <= set(before)
    (warning,) = messages
    assert "TensorBoard ([Errno 28] No space left" in warning
    with pytest.raises(OSError, match="No space left"):
        tracking.write_events(records, tmp_path)


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never-answers"])
def test_a_tracker_that_is_down_does_not_fail_the_training(
    model, data, messages, monkeypatch, listens
):
    monkeypatch.setattr(client, "REQUEST_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1] if listens else free_port()}"

        trained = train(model, data.folder, SETTINGS, tracking=TrackingSettings(mlflow_uri=uri))

    assert trained.record.steps == 6
    assert sum(line.startswith(f"Cannot send metrics to MLflow at {uri}") for line in messages) == 1


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("mlflow")
    program = ROOT / ".tools/mlflow/bin/mlflow"
    if not program.exists():
        pytest.skip("`make test-full` installs MLflow")
    port = free_port()
    command = [
        program,
        "server",
        f"--port={port}",
        "--workers=1",
        f"--allowed-hosts=127.0.0.1:{port}",
        f"--backend-store-uri=sqlite:///{tmp_path}/db",
    ]
    env = {
        "PATH": f"{program.parent}:/usr/bin:/bin",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HOME": str(tmp_path),
    }
    env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as server:
        try:
            wait_until(is_up)
            with httpx2.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
            ) as client:
                client.get("/health")
                yield client
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def only_run(mlflow, experiment):
    named = mlflow.get(f"{API}/experiments/get-by-name", params={"experiment_name": experiment})
    wanted = {"experiment_ids": [named.json()["experiment"]["experiment_id"]]}
    (run,) = mlflow.post(f"{API}/runs/search", json=wanted).json()["runs"]
    return run


def track_one_step(uri, experiment, parameters):
    where = TrackingSettings(mlflow_uri=str(uri), mlflow_experiment=experiment)
    line = b'{"step": 1, "loss": 2.0}\n'
    return tracking.follow(
        lambda start: line[start:], where, events=None, key="k", parameters=parameters
    )


def logged(mlflow, experiment, kind):
    return {
        each["key"]: each["value"] for each in only_run(mlflow, experiment)["data"].get(kind, [])
    }


@pytest.mark.slow
def test_a_server_that_refuses_its_host_name_is_quoted_with_the_fix(mlflow, messages):
    host = f"localhost:{mlflow.base_url.port}"

    with track_one_step(f"http://{host}", "refused", {}):
        pass

    (warning,) = messages
    assert "HTTP 403: Invalid Host header" in warning
    assert f"Add {host} to the server's --allowed-hosts" in warning


@pytest.mark.slow
def test_parameters_that_were_lost_are_sent_again_and_hold_up_no_metric(mlflow, monkeypatch):
    monkeypatch.setattr(tracking, "POLL_SECONDS", 0.05)
    real, is_down = client.MLflow._call, threading.Event()

    def call(self, path, **body):
        if "params" in body and is_down.is_set():
            lost.append(path)
            raise TimeoutError
        return real(self, path, **body)

    monkeypatch.setattr(client.MLflow, "_call", call)
    lost = []
    is_down.set()
    with track_one_step(mlflow.base_url, "lost", {"rank": 8}):
        wait_until(lambda: lost)
        assert wait_until(lambda: logged(mlflow, "lost", "metrics")) == {"loss": 2.0}
        is_down.clear()
    assert logged(mlflow, "lost", "params") == {"rank": "8"}

    # A resumed training adds what its run lacks, though MLflow lets it change nothing.
    with track_one_step(mlflow.base_url, "lost", {"rank": 16, "seed": 1}):
        pass
    assert logged(mlflow, "lost", "params") == {"rank": "8", "seed": "1"}


@pytest.mark.slow
def test_a_real_mlflow_server_gets_one_run_across_a_restart(model, data, mlflow, interrupt):
    where = TrackingSettings(mlflow_uri=str(mlflow.base_url), mlflow_experiment="night & day")
    interrupt(4)
    with pytest.raises(StoppedError):
        train(model, data.folder, SETTINGS, tracking=where)

    trained = train(model, data.folder, SETTINGS, tracking=where)

    run = only_run(mlflow, "night & day")
    assert run["info"]["status"] == "FINISHED"
    assert {"key": "learning_rate", "value": "0.01"} in run["data"]["params"]
    for name in ("loss", "eval_loss"):
        query = {"run_id": run["info"]["run_id"], "metric_key": name, "max_results": 100}
        history = mlflow.get(f"{API}/metrics/get-history", params=query).json()["metrics"]
        assert {point["step"]: point["value"] for point in history} == pytest.approx(
            curve(trained, name)
        )
