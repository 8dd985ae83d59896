"""What an earlier release stored opens in this one. The files in formats/ are never rewritten."""

import shutil
from types import SimpleNamespace

import pytest
from support.nights import night, up_to_the_report
from support.processes import ROOT
from support.training import curve, plain_loss, run

from kfp_finetune.data import PreparedData
from kfp_finetune.publishing import retention
from kfp_finetune.records import Evaluation, Gate, Result, Search
from kfp_finetune.report import write_report
from kfp_finetune.storage import FolderStore
from kfp_finetune.storage.manifests import Manifest
from kfp_finetune.storage.versions import VersionHistory
from kfp_finetune.training import TrainedModel, step

FIRST = ROOT / "tests/formats/1"
SETTINGS = {"max_steps": 8, "eval_steps": 4, "lora_rank": 2, "lora_targets": "q_proj,down_proj"}
NIGHTLY = {"lora_rank": 2, "lora_targets": "q_proj,down_proj", "export": "adapter"}
INPUTS = {"model": FIRST / "model", "dataset": FIRST / "rows.jsonl"}


def entry(kind):
    (folder,) = (FIRST / "store" / kind).iterdir()
    return folder


def test_entries_and_records_of_version_1_open_whole(tmp_path):
    old = FolderStore(root=shutil.copytree(FIRST / "store", tmp_path / "store"))
    for kind in ("prepared", "trainings", "evaluations", "reports"):
        assert old.find(kind, *old.keys(kind)).name == entry(kind).name

    data, trained = PreparedData(entry("prepared")), TrainedModel(entry("trainings"))
    loss = plain_loss(data, FIRST / "model", trained.adapter)
    assert Evaluation.read(entry("evaluations")).tuned.loss == pytest.approx(loss)
    again = Result.read(write_report(trained.folder, entry("evaluations")))
    assert again.tuned == Result.read(entry("reports")).tuned


def test_a_checkpoint_of_version_1_continues_to_the_same_end(monkeypatch):
    real = step.run_task

    def from_the_old_checkpoint(task, folder, *others):
        shutil.copytree(FIRST / "unfinished", folder, dirs_exist_ok=True)
        real(task, folder, *others)

    monkeypatch.setattr(step, "run_task", from_the_old_checkpoint)

    resumed = run(FIRST / "model", PreparedData(entry("prepared")), **SETTINGS)

    assert resumed.record.resumed_from_step == 4
    assert curve(resumed, "loss") == pytest.approx(curve(TrainedModel(entry("trainings")), "loss"))


@pytest.fixture
def nightly(store):
    """After nights of 2 and 4 steps, a search, and a service that pinned v1."""
    shutil.copytree(FIRST / "nightly", store.root, symlinks=True, dirs_exist_ok=True)
    return VersionHistory("colours")


def test_a_line_of_version_1_is_compared_with_continued_and_rolled_back(nightly, store):
    first, second = nightly.versions()
    assert nightly.current() == second
    assert {Gate.read(store.find("gates", key)).current for key in store.keys("gates")} == {None, 1}

    result = night(**INPUTS, **NIGHTLY, max_steps=8, keep_versions=1)

    assert result.previous.loss == pytest.approx(second.tuned.loss)
    assert [version.number for version in nightly.versions()] == [1, 3]
    assert nightly.roll_back() == first
    assert Result.read(nightly.open(1)).tuned == first.tuned


def test_a_night_of_version_1_would_be_recognised_where_its_inputs_have_not_moved(nightly, store):
    old = Manifest.read(store.root / "trainings" / nightly.current().training).key

    _, trained, _ = up_to_the_report(**INPUTS, **NIGHTLY, max_steps=4)

    new = Manifest.read(trained.folder).key
    for key in (old, new):  # These hold the inputs' paths.
        del key["model"]["uri"], key["data"][".manifest.json"], key["data"]["report.json"]
    assert new == old


def test_a_search_of_version_1_opens_and_its_notes_decide_what_is_pruned(
    nightly, store, monkeypatch
):
    (key,) = store.keys("searches")
    search = Search.read(folder := store.find("searches", key))
    assert search.trials[search.best].settings == {"learning_rate": 1e-2}
    monkeypatch.setattr(retention, "time", SimpleNamespace(time=lambda: 4e9))

    assert retention.prune(store, days=30) == [f"searches/{folder.name}"]
