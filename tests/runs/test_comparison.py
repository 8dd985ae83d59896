"""The command that evaluates an existing model, alone or against another."""

import csv

import pytest
from support import public_templates, tiny
from support.nights import night
from support.processes import flags, read_jsonl
from support.training import plain_loss

from kfp_finetune.cli import main
from kfp_finetune.data import prepare_dataset
from kfp_finetune.records import Result
from kfp_finetune.settings import DataSettings

TASK = {"prompt_column": "text", "response_column": "colour", "system_prompt": "Be brief."}


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "colour"), *(row.values() for row in rows)])
    return path


@pytest.fixture
def evaluate(tmp_path):
    def run(**given):
        given = {"output": tmp_path / "scores", "max_new_tokens": 6} | given
        status = main(["evaluate", *flags(**given)])
        return status, Result.read(given["output"]) if status in (0, 3) else None

    return run


@pytest.mark.integration
@pytest.mark.parametrize("export", ["merged", "adapter"])
def test_a_version_is_compared_with_its_base_as_it_was_prompted_in_training(
    model, evaluate, tmp_path, export
):
    rows = tiny.colour_rows(90)
    learned, fresh = table(tmp_path / "a.csv", rows[:60]), table(tmp_path / "b.csv", rows[60:])
    night(model, learned, export=export, max_steps=12, **TASK)

    status, result = evaluate(model="published:colours", against=model, dataset=fresh)

    data = prepare_dataset(learned, model, DataSettings(**TASK), eval_dataset=fresh)
    lines = read_jsonl(tmp_path / "scores/predictions.jsonl")
    assert (status, result.eval_rows, len(lines)) == (0, 30, 30)
    assert result.base.loss == pytest.approx(plain_loss(data, model), rel=1e-4)
    assert result.verdict.startswith("It is better than the other model: its loss is")
    assert result.inputs["model"].uri == "published:colours@v1"
    assert {"prompt", "reference", "answer", "base_answer", "loss", "scores"} <= lines[0].keys()


@pytest.mark.integration
def test_prompts_that_an_output_folder_has_learned_are_named_and_left_out(
    model, dataset, evaluate, tmp_path
):
    trained = night(model, dataset, output=tmp_path / "out")

    _, result = evaluate(model=tmp_path / "out", against=model, dataset=dataset)

    assert f"{trained.train_rows} of the 64 prompts were trained on" in result.verdict
    assert result.comparisons[0].changes[0].after == pytest.approx(trained.tuned.loss, rel=1e-4)
    assert evaluate(model=model, dataset=dataset, output=tmp_path / "out")[0] == 2
    assert Result.read(tmp_path / "out") == trained


@pytest.mark.integration
def test_so_are_those_of_an_output_in_a_bucket(model, dataset, evaluate, bucket):
    output = f"s3://{bucket.name}/out"
    trained = night(model, dataset, output=output)

    _, result = evaluate(model=output, against=model, dataset=dataset)

    assert f"{trained.train_rows} of the 64 prompts were trained on" in result.verdict


def test_one_model_alone_is_held_to_its_floors(model, dataset, evaluate, tmp_path, capsys):
    status, result = evaluate(model=model, dataset=dataset, require="accuracy>=0.9,loss<99")

    assert (status, [check.outcome for check in result.checks]) == (3, ["failed", "passed"])
    assert "base_answer" not in read_jsonl(tmp_path / "scores/predictions.jsonl")[0]
    assert "Evaluation report" in (tmp_path / "scores/report.html").read_text()
    assert "require demands accuracy>=0.9" in capsys.readouterr().out


@pytest.mark.integration
def test_models_with_different_tokens_are_compared_by_their_answers(
    model, dataset, evaluate, tmp_path
):
    other = tiny.make_model(tmp_path / "other", tokenizer=public_templates.tokenizer_for("qwen2_5"))

    _, result = evaluate(model=model, against=other, dataset=dataset)

    changes = result.comparisons[0].changes
    assert [change.metric for change in changes] == ["exact_match", "accuracy", "macro_f1"]
    assert (changes[0].prompts, "losses do not compare" in result.verdict) == (64, True)
