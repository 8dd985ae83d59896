"""Whole runs of each objective, whose figures are computed again by plain Transformers."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from support import objectives, reference, tiny
from support.nights import night

from kfp_finetune.cli.summary import summary
from kfp_finetune.errors import DataError, SettingsError
from kfp_finetune.metrics.preference import accuracies
from kfp_finetune.records import Result
from kfp_finetune.report import shared_page
from kfp_finetune.runs.comparison import evaluate_model

pytestmark = pytest.mark.integration


@pytest.fixture
def whole_run(model, tmp_path):
    def call(objective, rows=None, **given):
        path = tmp_path / f"{objective}.jsonl"
        tiny.write_jsonl(path, rows or objectives.rows_for(objective))
        settings = {"training_objective": objective, "eval_fraction": 0.25, "max_steps": 12}
        settings |= {"generate_samples": None, "max_new_tokens": 6, "output": tmp_path / "out"}
        settings |= {"learning_rate": 2e-3} | objectives.needs(objective, tmp_path)
        return night(model, path, **settings | given)

    return call


@torch.no_grad()
def log_probs(model, row):
    """The log-probabilities of the whole vocabulary at a row's learned tokens."""
    logits = model(torch.tensor(row.ids).long()[None]).logits[0, :-1, : tiny.VOCABULARY]
    return logits[torch.tensor(row.learned[1:])].log_softmax(-1)


def log_prob(model, row):
    return -F.nll_loss(
        log_probs(model, row), torch.tensor(row.ids[row.learned]).long(), reduction="sum"
    ).item()


def predictions(folder):
    return list(map(json.loads, (folder / "predictions.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("objective", ["dpo", "ipo", "orpo", "simpo"])
def test_pairs_are_gated_by_their_margins(whole_run, model, tmp_path, objective):
    result = whole_run(objective)

    base, tuned = reference.load(model), reference.load(tmp_path / "out/model")

    def figure(row):
        if objective in ("orpo", "simpo"):
            return log_prob(tuned, row) / row.learned.sum()
        return log_prob(tuned, row) - log_prob(base, row)

    held_out = objectives.prepared(objective, model, tmp_path).eval
    margins = np.array([figure(row) - figure(row.rejected) for row in held_out])
    lines = predictions(tmp_path / "out")
    assert [line["margin"] for line in lines] == pytest.approx(margins, abs=1e-3)
    assert all(line["rejected"].startswith("no") for line in lines)
    assert result.tuned.metrics["preference_accuracy"] == (margins > 0).mean() > 0.85
    assert result.base.metrics["preference_accuracy"] == 0.5 or objective in ("orpo", "simpo")
    assert result.status == "succeeded"
    assert result.comparisons[0].changes[0].metric == "preference_accuracy"
    assert result.settings["gate_metric"] == "preference_accuracy"
    assert 'id="curve-preference_accuracy"' in (tmp_path / "out/report.html").read_text()
    assert whole_run(objective).status == "unchanged"


def test_kto_is_gated_by_how_it_ranks_good_against_bad_answers(whole_run, model, tmp_path):
    noisy = [
        row | {"label": row["label"] != (i % 7 == 0)}
        for i, row in enumerate(objectives.labelled_rows(96))
    ]

    result = whole_run("kto", noisy)

    base, tuned = reference.load(model), reference.load(tmp_path / "out/model")
    rows = objectives.prepared("kto", model, tmp_path, rows=noisy).eval[:]
    gains = [log_prob(tuned, row) - log_prob(base, row) for row in rows]
    area = roc_auc_score([row.is_good for row in rows], gains)
    assert result.status == "succeeded"
    assert result.tuned.metrics["preference_accuracy"] == pytest.approx(area)
    assert 0.6 < area < 1
    good = [row for row in rows if row.is_good]
    assert result.tuned.loss == pytest.approx(reference.loss(tuned, good).item(), rel=1e-4)


def test_resampling_the_scores_of_labelled_answers_gives_the_spread_of_the_area():
    generator = np.random.default_rng(0)
    is_good = np.arange(300) < 60
    draws = [generator.normal(size=300) + is_good for _ in range(400)]

    estimated = np.mean([accuracies(each, is_good).std() / 300**0.5 for each in draws])

    assert estimated == pytest.approx(np.std([roc_auc_score(is_good, d) for d in draws]), rel=0.1)


def test_a_model_of_the_opposite_taste_does_not_replace_the_published_one(whole_run):
    swapped = [
        r | {"chosen": r["rejected"], "rejected": r["chosen"]} for r in objectives.pair_rows(96)
    ]
    whole_run("dpo")

    result = whole_run("dpo", swapped)

    today, own = (each.changes[0] for each in result.comparisons[:2])
    assert (today.metric, today.outcome) == ("preference_accuracy", "better")
    assert (own.metric, own.before, own.after) == ("preference_accuracy", 1, 0)
    assert result.status == "rejected"


def test_a_model_that_ranks_well_but_has_unlearned_the_good_answers_is_rejected(model, tmp_path):
    colours = tiny.write_jsonl(tmp_path / "colours.jsonl", tiny.colour_rows())
    night(model, colours, name="start", max_steps=60, method="full")
    alike = [row | {"rejected": f"{row['chosen']}!"} for row in objectives.pair_rows()]
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", alike)

    result = night("published:start", pairs, learning_rate=0.02, max_steps=30, beta=0.01)

    assert result.tuned.metrics["preference_accuracy"] > 0.9
    failed = [check.name for check in result.checks if check.outcome == "failed"]
    assert (result.status, failed) == ("rejected", ["Still writes good answers"])


def test_a_collapse_is_measured_from_the_adapter_that_was_continued(model, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", objectives.pair_rows(80))
    night(model, pairs, name="start", training_objective="sft", max_steps=20)

    result = night(model, pairs, init_adapter="published:start", learning_rate=0.05, max_steps=10)

    assert result.tuned.loss < result.base.loss
    (failed,) = (check for check in result.checks if check.outcome == "failed")
    assert "against the initial adapter's" in failed.finding


def test_dpo_may_follow_an_imitation_unless_it_moves_far_from_its_answers(model, tmp_path):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", objectives.pair_rows(80))
    night(model, pairs, training_objective="sft", max_steps=20)

    def own_rows_check(rate):
        result = night(model, pairs, init_adapter="published", learning_rate=rate, publish=False)
        change = result.comparisons[1].changes[0]
        assert (change.metric, change.outcome) == ("loss", "worse")
        return next(check for check in result.checks if check.name.startswith("Not worse on"))

    assert own_rows_check(2e-3).outcome == "passed"
    far = own_rows_check(1e-2)
    assert (far.outcome, "sft_weight" in far.advice) == ("failed", True)


def test_other_data_cannot_replace_a_rewarded_model_unseen(whole_run, model, tmp_path):
    whole_run("grpo", max_steps=4, learning_rate=1e-2)
    rows = [{"prompt": f"{i} count", "completion": "1 2 3"} for i in range(48)]

    result = whole_run("sft", rows)

    assert (result.status, "gate_metric=reward" in result.verdict) == ("rejected", True)
    with pytest.raises(SettingsError, match=r"without references\. Set grader"):
        evaluate_model("published:colours", tmp_path / "grpo.jsonl")


def test_a_guard_without_readable_answers_is_refused_before_training(whole_run, tmp_path, store):
    rows = [{"message": f"{i} hello", "reply": "hi"} for i in range(48)]
    guard = tiny.write_jsonl(tmp_path / "guard.jsonl", rows)

    with pytest.raises(DataError, match=r"guard\.jsonl"):
        whole_run("grpo", rows, prompt_column="message", guard_dataset=str(guard))

    assert not store.keys("trainings")


def test_a_student_is_gated_by_its_divergence_from_the_teacher(whole_run, model, tmp_path):
    first = whole_run("distill", teacher_top_k=10_000, max_steps=3)
    result = whole_run("distill", teacher_top_k=10_000, max_steps=30)

    teacher, rows = (
        reference.load(tmp_path / "teacher"),
        objectives.prepared("distill", model, tmp_path).eval,
    )
    for scores, folder in ((result.base, model), (result.tuned, tmp_path / "out/model")):
        student = reference.load(folder)
        q, p = (torch.cat([log_probs(each, row) for row in rows]) for each in (student, teacher))
        exact = F.kl_div(q, p, reduction="batchmean", log_target=True).item()
        assert scores.metrics["teacher_kl"] == pytest.approx(exact, rel=1e-4)
    change = result.comparisons[0].changes[0]
    assert (change.metric, change.outcome, result.published_version) == ("teacher_kl", "better", 2)
    assert change.before == pytest.approx(first.tuned.metrics["teacher_kl"], rel=1e-4)


def test_grpo_raises_the_reward_of_prompts_that_have_no_answers(whole_run, model, tmp_path, store):
    first = whole_run("grpo", max_steps=4, learning_rate=1e-2)
    result = whole_run("grpo", max_steps=40, learning_rate=1e-2, confidence=0)

    lines = predictions(tmp_path / "out")
    rewards = [sum(map(str.isalpha, each["answer"])) / len(each["answer"]) for each in lines]
    assert (first.published_version, result.published_version) == (1, 2)
    assert result.tuned.metrics == {"reward": pytest.approx(np.mean(rewards))}
    assert result.tuned.metrics["reward"] > result.base.metrics["reward"] + 0.2
    assert "Held-out reward rose from the base's" in result.verdict
    assert result.tuned.loss is None
    assert {line["reference"] for line in lines} == {None}
    assert "reward" in summary(result, "out", [])
    page = (tmp_path / "out/report.html").read_text()
    assert all(
        f'id="{name}"' in page for name in ("curve-reward", "curve-answer_tokens", "samples")
    )
    for report in (store.root / "reports").glob("*/result.json"):
        assert b"what colour" not in shared_page(report.parent, share_rows=False, store=store)
    assert not any(
        b"what colour" in path.read_bytes() for path in store.root.rglob("provenance.json")
    )


def test_evaluate_compares_two_models_on_pairs(whole_run, model, tmp_path):
    whole_run("dpo", max_steps=30, sft_weight=1)
    rows = [row | {"prompt": f"so {row['prompt']}"} for row in objectives.pair_rows(12)]
    path = tiny.write_jsonl(tmp_path / "new.jsonl", rows)

    result = Result.read(evaluate_model(tmp_path / "out", path, against=model, generate_samples=0))

    change = result.comparisons[0].changes[0]
    assert change.metric == "preference_accuracy"
    pairs = objectives.prepared("dpo", model, tmp_path, rows=rows)
    for found, folder in ((change.before, model), (change.after, tmp_path / "out/model")):
        plain = reference.load(folder)
        means = [
            [log_prob(plain, side) / side.learned.sum() for side in (row, row.rejected)]
            for row in (*pairs.train, *pairs.eval)
        ]
        assert found == pytest.approx(np.mean([chosen > other for chosen, other in means]))
    assert change.after > change.before
