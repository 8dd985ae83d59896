"""What an earlier release stored opens in this one. The files in formats/ are never rewritten."""

import shutil

import pytest
from support.processes import ROOT
from support.training import curve, plain_loss, run

from kfp_finetune.data import PreparedData
from kfp_finetune.records import Evaluation, Result
from kfp_finetune.report import write_report
from kfp_finetune.storage import Store
from kfp_finetune.training import TrainedModel, plan

FIRST = ROOT / "tests/formats/1"
SETTINGS = {"max_steps": 8, "eval_steps": 4, "lora_rank": 2, "lora_targets": "q_proj,down_proj"}


def entry(kind):
    (folder,) = (FIRST / "store" / kind).iterdir()
    return folder


def test_entries_and_records_of_version_1_open_whole(tmp_path):
    old = Store(root=shutil.copytree(FIRST / "store", tmp_path / "store"))
    for kind in ("prepared", "trainings", "evaluations", "reports"):
        assert old.find(kind, *old.keys(kind)).name == entry(kind).name

    data, trained = PreparedData(entry("prepared")), TrainedModel(entry("trainings"))
    loss = plain_loss(data, FIRST / "model", trained.adapter)
    assert Evaluation.read(entry("evaluations")).tuned.loss == pytest.approx(loss)
    again = Result.read(write_report(trained.folder, entry("evaluations")))
    assert again.tuned == Result.read(entry("reports")).tuned


def test_a_checkpoint_of_version_1_continues_to_the_same_end(monkeypatch):
    real = plan.run_task

    def from_the_old_checkpoint(task, folder, *others):
        shutil.copytree(FIRST / "unfinished", folder, dirs_exist_ok=True)
        real(task, folder, *others)

    monkeypatch.setattr(plan, "run_task", from_the_old_checkpoint)

    resumed = run(FIRST / "model", PreparedData(entry("prepared")), **SETTINGS)

    assert resumed.record.resumed_from_step == 4
    assert curve(resumed, "loss") == pytest.approx(curve(TrainedModel(entry("trainings")), "loss"))
