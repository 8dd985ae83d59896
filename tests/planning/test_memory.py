"""Choosing a layout that fits, refusing what cannot, and running out of memory all the same."""

import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.families import FAMILIES
from support.training import curve, run, scores

from kfp_finetune.cli import main
from kfp_finetune.errors import SettingsError, TrainingError
from kfp_finetune.models import kernels
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.training import step
from kfp_finetune.worker.sizing import size_run

LLAMAS = {8: (4096, 14336, 32, 32), 70: (8192, 28672, 80, 64)}


@pytest.fixture
def size(model, data, tmp_path):
    def estimate(billions, gpus, memory=80, longest_row=2048, **settings):
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        shape = dict(zip(names, LLAMAS[billions], strict=True))
        shutil.copy(model / "config.json", tmp_path)
        tiny.edit_json(
            tmp_path / "config.json",
            **shape,
            head_dim=128,
            num_key_value_heads=8,
            vocab_size=128256,
        )
        report = data.report.model_copy(update={"longest_row": longest_row, "train_tokens": 10**9})
        resolved = step.resolve(TrainingSettings(device_memory=memory, **settings), report)
        launch = LaunchSettings(gpus_per_node=min(gpus, 8), num_nodes=max(1, gpus // 8))
        return size_run(tmp_path, report, resolved, launch, locally=False)

    return estimate


@pytest.mark.parametrize(
    ("billions", "method", "gpus", "expected"),
    [
        (8, "lora", 8, ("ddp", False, False)),
        (8, "full", 8, ("fsdp", False, False)),
        (70, "qlora", 8, ("ddp", True, False)),
        (70, "lora", 8, ("fsdp", True, False)),
        (70, "full", 8, ("fsdp", True, True)),
        (70, "full", 64, ("fsdp", True, False)),
    ],
)
def test_auto_takes_the_fastest_layout_that_fits_80_gb_gpus(size, billions, method, gpus, expected):
    found = size(billions, gpus, method=method)

    layout = found.layout
    assert (layout.parallelism, layout.activation_checkpointing, layout.cpu_offload) == expected
    assert found.parameters == {8: 8_030_261_248, 70: 70_553_706_496}[billions]
    assert max(found.training, found.evaluation) < 80e9


@pytest.mark.parametrize(
    ("options", "words", "change"),
    [
        (
            {"memory": 24, "activation_checkpointing": False},
            "with activation_checkpointing=auto",
            {"activation_checkpointing": None},
        ),
        (
            {"memory": 40, "method": "full"},
            r"with cpu_offload=auto, or on 8 such GPUs",
            {"gpus": 8},
        ),
    ],
)
def test_a_refusal_names_a_change_with_which_the_run_does_fit(size, options, words, change):
    given = {"billions": 8, "gpus": 1} | options
    given |= {"cpu_offload": False} if "method" in options else {"longest_row": 8192}

    with pytest.raises(SettingsError, match=words):
        size(**given)

    assert size(**given | change).training <= options["memory"] * 1e9


def test_a_run_that_cannot_fit_or_be_stored_starts_no_job(model, data, monkeypatch):
    monkeypatch.setattr(step, "run_task", lambda *_: pytest.fail("a job was started"))

    with pytest.raises(
        SettingsError, match=r"needs about 0\.\d+ GB on each process, which has 0\.1"
    ):
        run(model, data, device_memory=0.1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(SettingsError, match="Checkpoints and the export need"):
        run(model, data)


def test_plan_needs_no_weights_and_no_gpu(hub, dataset, tmp_path, store, capsys):
    hub.publish("org/m", FAMILIES["Mixtral"].make(tmp_path))
    scale = ["--gpus-per-node", "8", "--num-nodes", "2", "--device-memory", "80"]

    assert main(["plan", "--model", "hf://org/m", "--dataset", str(dataset), *scale]) == 0

    lines = {line[:12].strip(): line[12:] for line in capsys.readouterr().out.splitlines()}
    assert lines["back end"].startswith("transformers")
    assert all(" GB" in lines[name] for name in ("training", "evaluation", "export", "store"))
    assert list(store.root.rglob("*.safetensors")) == []


@pytest.fixture
def room(monkeypatch):
    """A device on which the second layer fails for more than so many tokens."""

    def limit(tokens):
        real, calls = kernels.gated, iter(range(1 << 30))

        def gated(gate, *others):
            if not gate.is_meta and len(gate) > tokens and next(calls) % 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return real(gate, *others)

        monkeypatch.setattr(kernels, "gated", gated)

    return limit


def test_out_of_memory_shrinks_the_micro_batch_and_changes_no_result(
    model, data, other_store, room, messages
):
    settings = {"batch_size": 40, "max_steps": 4, "learning_rate": 1e-3}
    roomy = run(model, data, other_store, **settings)
    answers = scores(model, roomy.model, data, other_store, max_new_tokens=3)
    room(60)

    cramped = run(model, data, **settings)

    assert any(line.startswith("Out of memory; doing it again") for line in messages)
    assert (
        cramped.record.settings["micro_batch_tokens"] < roomy.record.settings["micro_batch_tokens"]
    )
    for name in ("loss", "grad_norm", "eval_loss"):
        assert curve(cramped, name) == pytest.approx(curve(roomy, name), rel=1e-5)
    assert scores(model, roomy.model, data, max_new_tokens=3).samples == answers.samples


def test_out_of_memory_on_a_single_row_ends_with_advice(model, data, room):
    room(1)

    with pytest.raises(TrainingError, match="a smaller micro-batch is no help"):
        run(model, data)


def test_a_job_that_runs_out_of_memory_restarts_smaller_and_ends_the_same(
    model, data, other_store, tmp_path, monkeypatch, messages
):
    (tmp_path / "sitecustomize.py").write_text("""
import os
if os.environ.get("RANK") == "1":
    import torch
    from kfp_finetune.models import kernels
    real = kernels.gated
    def gated(gate, *others):
        if torch.is_grad_enabled() and not gate.is_meta and len(gate) > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(gate, *others)
    kernels.gated = gated
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    settings = {"batch_size": 50, "max_steps": 3, "learning_rate": 1e-3}

    two = run(model, data, **settings, procs_per_node=2, micro_batch_tokens=400)

    assert any("The next attempt uses" in line for line in messages)
    one = run(model, data, other_store, **settings)
    assert curve(two, "loss") == pytest.approx(curve(one, "loss"), rel=1e-4)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It asks glibc.")
def test_on_a_cpu_fsdp_returns_large_buffers_to_the_system_and_ddp_keeps_them(model, tmp_path):
    script = f"""
import ctypes
from pathlib import Path
import torch
from kfp_finetune.launch.control import Control
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.engine.compute import Compute
from kfp_finetune.engine.ranks import join

class Counts(ctypes.Structure):
    _fields_ = [("heap", ctypes.c_size_t), ("rest", ctypes.c_size_t * 9)]

counts = ctypes.CDLL("libc.so.6").mallinfo2
counts.restype = Counts
with join(Control(Path()), 0, 5) as ranks:
    for parallelism in ("fsdp", "ddp"):
        Compute(ComputeSettings(parallelism=parallelism), ranks, 0).load(Path("{model}"))
        before = counts().heap
        buffers = [torch.empty(1 << 20) for _ in range(50)]
        Path(parallelism).write_text(str((counts().heap - before) / (50 * 4 << 20)))
        del buffers
"""

    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    on_the_heap = {name: float((tmp_path / name).read_text()) for name in ("fsdp", "ddp")}
    assert on_the_heap == pytest.approx({"fsdp": 0, "ddp": 1}, abs=0.2)
