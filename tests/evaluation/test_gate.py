"""What the gate measures, how it runs the models, and what it stores."""

import json
import shutil

import pytest
from support import tiny
from support.nights import night, up_to_the_report
from support.processes import ROOT

from kfp_finetune.evaluation import gate as gating
from kfp_finetune.evaluation.result import Findings, ReportInputs
from kfp_finetune.records import Gate, Result
from kfp_finetune.settings import GateSettings

COMPUTE = {
    "backend": "transformers",
    "compile": False,
    "micro_batch_tokens": 48,
    "parallelism": "ddp",
    "cpu_offload": False,
    "activation_checkpointing": False,
}


@pytest.fixture
def used(monkeypatch):
    """The settings of each evaluation that a gate asks for."""
    calls, real = [], gating.evaluate

    def evaluate(model, tuned, data, settings, **options):
        calls.append(settings.model_dump(include=set(COMPUTE)))
        return real(model, tuned, data, settings, **options)

    monkeypatch.setattr(gating, "evaluate", evaluate)
    return calls


def gate_of(report, store):
    return Findings.load(ReportInputs.read(report), store).gate


def test_the_gate_runs_its_models_with_the_users_compute_settings(model, dataset, used):
    night(model, dataset, max_steps=1)

    night(model, dataset, max_steps=2, guard_dataset=dataset, **COMPUTE)

    assert used == [COMPUTE, COMPUTE]


def test_given_no_compute_settings_it_takes_from_the_evaluation_what_suits_any_model(
    model, dataset, store, used
):
    *_, report = up_to_the_report(model, dataset, max_steps=1, **COMPUTE)

    gating.gate(
        **gate_of(report, store).inputs, name="a", settings=GateSettings(guard_dataset=dataset)
    )

    (settings,) = used
    assert (settings["backend"], settings["compile"]) == ("transformers", False)
    assert (settings["micro_batch_tokens"], settings["parallelism"]) == (None, "auto")


def test_a_published_model_that_torchtune_cannot_build_is_still_compared(model, dataset, tmp_path):
    first = night(tiny.make_model(tmp_path, model_type="olmo2"), dataset, max_steps=1)

    second = night(model, dataset, max_steps=1, backend="torchtune")

    assert first.settings["backend"] == "transformers"
    assert second.previous.loss == pytest.approx(first.tuned.loss)


def test_a_new_gate_setting_is_stored_only_when_it_is_set(model, dataset, store, monkeypatch):
    class Later(GateSettings):
        confidence: float = 0.95

    *_, report = up_to_the_report(model, dataset, max_steps=1)
    (before,) = store.root.glob("gates/*/")
    monkeypatch.setattr(gating, "GateSettings", Later)

    default, changed = (
        gating.gate(**gate_of(report, store).inputs, name="colours", settings=settings)
        for settings in (Later(), Later(confidence=0.5))
    )

    assert default == before
    assert [path.name for path in default.glob("[!.]*")] == ["gate.json"]
    assert Gate.read(changed).settings["confidence"] == 0.5


def test_the_reports_of_the_first_release_get_the_same_result_again(store):
    old = ROOT / "tests/formats/1/nightly"
    shutil.copytree(old, store.root, symlinks=True, dirs_exist_ok=True)
    reports = list(store.root.glob("reports/*/"))
    assert reports

    for report in reports:
        text = (report / "subject.json").read_text().replace("/tmp/freeze/store", str(store.root))
        again = Findings.load(ReportInputs(**json.loads(text)), store).result()

        moved = {"published", "version"}
        assert again.model_dump(exclude=moved) == Result.read(report).model_dump(exclude=moved)
