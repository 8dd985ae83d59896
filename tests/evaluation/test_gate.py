"""What the gate measures, how it runs the models, and what it stores."""

import itertools
import json
import shutil

import pytest
from support import tiny
from support.nights import night, numbers, up_to_the_report
from support.processes import ROOT

from kfp_finetune.errors import SettingsError, SourceError
from kfp_finetune.evaluation import gate as gating
from kfp_finetune.evaluation.result import Findings, ReportInputs
from kfp_finetune.records import Gate, Result
from kfp_finetune.settings import GateSettings
from kfp_finetune.training import step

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


@pytest.mark.integration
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


@pytest.mark.parametrize("export", ["both", pytest.param("adapter", marks=pytest.mark.integration)])
def test_a_worse_model_is_rejected_each_time_without_training_again(
    model, dataset, data, monkeypatch, export
):
    better = night(model, dataset, export=export)
    worse = night(model, dataset, max_steps=2)
    monkeypatch.setattr(step, "run_task", lambda *_: pytest.fail("it was trained again"))

    again = night(model, dataset, max_steps=2)

    assert (worse.status, again.status, numbers()) == ("rejected", "rejected", ([1], 1))
    assert "worse than the published v1" in again.verdict
    assert again.previous.loss == pytest.approx(better.tuned.loss, rel=1e-4)
    assert night(model, dataset, max_steps=2, compare_published=False).published_version == 2


@pytest.mark.integration
def test_wrong_labels_are_rejected_also_when_the_file_is_read_otherwise(model, dataset, tmp_path):
    rows = [
        a | {"completion": b["completion"]} for a, b in itertools.pairwise(tiny.colour_rows(65))
    ]
    given = {"method": "full", "max_steps": 60, "patience": 0}
    night(model, dataset, **given)

    wrong = night(model, tiny.write_jsonl(tmp_path / "a.jsonl", rows), on_bad_row="skip", **given)

    assert (wrong.status, numbers()) == ("rejected", ([1], 1))
    assert "contradicts" in wrong.verdict


@pytest.mark.integration
def test_forgetting_beyond_the_tolerance_is_rejected(model, dataset, tmp_path):
    skills = [{"text": f"{i} plus {i} is {2 * i}"} for i in range(9)]
    given = {"guard_dataset": tiny.write_jsonl(tmp_path / "guard.jsonl", skills), "method": "full"}

    strict, lenient = (
        night(model, dataset, max_steps=30, max_forgetting=x, **given) for x in (0, 9)
    )

    assert (strict.status, lenient.status) == ("rejected", "succeeded")
    assert f"rose from {strict.guard['base']:.4f} to {strict.guard['tuned']:.4f}" in strict.verdict
    with pytest.raises(SourceError, match="There is no dataset"):
        night(model, dataset, guard_dataset=tmp_path / "none.jsonl")


@pytest.mark.integration
def test_the_gate_can_go_by_the_users_own_metric(model, dataset, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def length(prompts, answers, references):\n"
        "    assert all('colour' in prompt for prompt in prompts) and references[0].isalpha()\n"
        "    return sum(map(len, answers))\n"
    )
    given = {"method": "full", "max_steps": 40, "generate_samples": 3}

    longer, shorter = (
        night(model, dataset, gate_metric=f"{way}{tmp_path}/mine.py:length", **given)
        for way in ("", "min:")
    )

    assert (longer.status, shorter.status) == ("rejected", "succeeded")
    assert shorter.tuned.metrics["length"] < shorter.base.metrics["length"]
    with pytest.raises(SettingsError, match="Cannot load the metric"):
        night(model, dataset, gate_metric="no_such_module:f", **given)


@pytest.mark.integration
def test_a_model_with_another_vocabulary_is_not_compared_by_guesswork(model, dataset, tmp_path):
    night(model, dataset)

    other = night(tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(None)), dataset)

    assert (other.status, numbers()) == ("rejected", ([1], 1))
    assert "cannot be compared with the published v1" in other.verdict
