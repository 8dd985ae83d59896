"""Counting GPUs and their time, on a machine whose torch and nvidia-smi are stand-ins."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.processes import wait_until

from kfp_finetune.launch import meter
from kfp_finetune.launch.checks import plan_job
from kfp_finetune.launch.custom import launch_job
from kfp_finetune.launch.inherited import Inherited
from kfp_finetune.launch.kinds import Unusable
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.settings import JobSettings, LaunchSettings


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Give this machine three GPUs, and a torch that was built for some version of CUDA."""

    def arrange(cuda):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch/__init__.py").touch()
        (tmp_path / "torch/version.py").write_text(f"__version__ = '2.13.0'\ncuda = {cuda!r}\n")
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU %s: H100\\n' 0 1 2\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return arrange


@pytest.fixture
def clock(monkeypatch):
    """The meter's time, which passes only when a test adds to `clock[0]`."""
    now = [time.monotonic()]
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest.mark.parametrize(
    ("cuda", "visible", "settings", "used"),
    [
        ("13.0", None, {}, 1),
        ("13.0", None, {"procs_per_node": 3}, 3),
        ("13.0", None, {"gpus_per_node": 2}, 2),
        ("13.0", None, {"gpus_per_node": 0}, 0),
        ("13.0", "2,0", {"procs_per_node": 3}, 2),
        ("13.0", "", {}, 0),
        ("13.0", "-1", {}, 0),
        (None, None, {}, 0),
    ],
)
def test_work_in_this_process_is_charged_for_the_gpus_that_it_takes(
    machine, clock, monkeypatch, cuda, visible, settings, used
):
    machine(cuda)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    before = meter.gpu_seconds()

    with contextlib.suppress(KeyError), meter.using_local_gpus(JobSettings(**settings)):
        clock[0] += 10
        during = meter.gpu_seconds() - before
        raise KeyError("the work fails")
    clock[0] += 1000

    assert during == meter.gpu_seconds() - before == pytest.approx(10 * used)


def test_local_jobs_are_charged_together_while_they_run_and_not_afterwards(tmp_path, clock):
    def gpus_charged():
        before = meter.gpu_seconds()
        clock[0] += 1
        return round(meter.gpu_seconds() - before)

    def job(gpus):
        script = f"touch {tmp_path}/{gpus}; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
        launch_job(["sh", "-c", script], JobSettings(gpus_per_node=gpus))

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(job, gpus) for gpus in (2, 3)]
        try:
            wait_until(lambda: len(list(tmp_path.glob("[23]"))) == 2)
            wait_until(lambda: gpus_charged() == 5, 30)
        finally:
            (tmp_path / "go").touch()

    assert [each.result() for each in jobs] == [None, None]
    assert gpus_charged() == 0


def test_the_meter_imports_neither_torch_nor_the_kubernetes_client():
    program = (
        "import sys; from kfp_finetune.launch import meter; "
        "from kfp_finetune.settings import JobSettings; meter.local_gpus(JobSettings()); "
        "assert not {'torch', 'kubernetes'} & sys.modules.keys()"
    )

    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("cuda", "words"), [(None, "has no CUDA"), ("13.0", "has no Job")])
def test_gpus_are_refused_in_an_image_whose_torch_has_no_cuda_and_no_suffix(machine, cuda, words):
    machine(cuda)
    job = worker_job("ft-train", LaunchSettings(gpus_per_node=1), Path("/store"), "")
    api = SimpleNamespace(may=lambda *_: True, serves=lambda _: False)

    with pytest.raises(Unusable, match=words):
        plan_job(job, api, Inherited(image="the-steps"))
