"""Early stopping that follows a metric of the answers."""

import pytest
import torch
from support import nights, reference
from support.training import assert_same_training, curve, run

from kfp_finetune.data.tokenizer import load_tokenizer
from kfp_finetune.engine.checkpoints import LoopState
from kfp_finetune.engine.stopping import EarlyStopper
from kfp_finetune.errors import JobError, MetricError, SettingsError, StoppedError
from kfp_finetune.runs.start import start_run
from kfp_finetune.settings import EvaluationSettings, Settings, TrainingSettings
from kfp_finetune.training import train

FALLING = [5.0, 4.0, 3.0, 2.0, 1.0, 0.5]
RUN = {"stop_metric": "chrf", "max_steps": 12, "eval_steps": 3, "patience": 0}
MISSES = "def misses(prompt, answer, reference, row):\n    return float(answer != reference)\n"


@pytest.mark.parametrize(
    ("options", "scores", "losses", "stops_after", "best"),
    [
        ({}, [0, 0.6, 0.5, 0.4, 0.9], FALLING, 3, 1),
        ({}, [0, 0, 0, 0, 0, 0.5], FALLING, None, 5),
        ({}, [0, 0, 0, 0, 0, 0], FALLING, None, 5),
        ({}, [0, 0, 0, 0, 0.5], [5, 4, 4.5, 4.6, 1], 3, 1),
        ({}, [0.02, 0, 0, 0, 0, 0.5], FALLING, None, 5),
        ({}, [0.5, 0.4, 0.3, 0.9], FALLING, 2, 0),
        ({}, [0, 1, 1, 1, 1], FALLING, 3, 3),
        ({}, [0, 0.3, 0.1 + 0.2, 0.3], [5, 1, 2, 3], 3, 1),
        ({"sign": 1}, [9, 4, 5, 6, 1], FALLING, 3, 1),
        ({"min_delta": 0.1}, [0, 0.5, 0.52, 0.54, 0.9], FALLING, 3, 3),
        ({"min_delta": 0.1}, [0, 0.5, 0.56, 0.62, 0.68, 0.74], FALLING, None, 5),
        ({"is_continuing": True}, [0.8, 0.5, 0.6, 0.7, 0.9], [1, 5, 4, 3, 2], None, 4),
    ],
    ids=[
        "the metric overrules the loss", "it moves late", "it never moves", "nor does the loss",
        "a lucky base", "it only falls", "it is at its top", "rounding is a tie", "lower is better",
        "gains below min_delta", "small gains add up", "a continued adapter",
    ],
)  # fmt: skip
def test_patience_and_the_best_step(options, scores, losses, stops_after, best):
    stopper, stopped = EarlyStopper(**{"patience": 2, "sign": -1} | options), None

    for step, score in enumerate(scores):
        stopper.record(step, losses[step], score)
        if stopper.should_stop:
            stopped = step
            break

    assert (stopped, stopper.best_step) == (stops_after, best)
    assert (stopper.best_loss, stopper.best_score) == pytest.approx((losses[best], scores[best]))


def test_a_continued_adapters_checkpoint_from_before_its_first_evaluation_opens():
    stopper = EarlyStopper(patience=2, is_continuing=True)
    stopper.record(0, 1.0)
    numbers = {"step": 1, "evaluated_step": 0, "base_loss": 1, "seconds": 1, "metrics_bytes": 0}
    state = LoopState(stopper=stopper, dtype="fp32", **numbers)

    assert LoopState.parse(state.as_bytes(), "state.json") == state


def plain_exact_match(model, data):
    plain, eos, right = reference.load(model), load_tokenizer(model).eos_token_id, 0
    for row in data.eval:
        start, end = row.answer
        prompt = torch.tensor(row.ids[None, :start], dtype=torch.int64)
        said = plain.generate(prompt, max_new_tokens=8, eos_token_id=eos)[0, start:]
        right += said.tolist() == row.ids[start:end].tolist()
    return right / len(data.eval)


@pytest.mark.integration
def test_a_run_goes_on_while_no_answer_is_right_and_exports_the_best_by_the_metric(
    model, data, messages
):
    settings = {"method": "full", "learning_rate": 3e-3, "max_steps": 40, "eval_steps": 2}

    trained = run(model, data, stop_metric="exact_match", patience=2, **settings)

    record, losses = trained.record, curve(trained, "eval_loss")
    scores = curve(trained, "eval_exact_match")
    assert list(scores.values())[:3] == [0, 0, 0]
    assert record.best_step == min(scores, key=lambda step: (-scores[step], losses[step]))
    assert record.best_score == pytest.approx(plain_exact_match(trained.model, data))
    assert record.best_score > record.base_score == 0
    assert record.stop_reason == "early_stopping"
    assert any(line.endswith("exact_match 0.0000  (base model)") for line in messages)


@pytest.mark.integration
def test_a_resumed_run_ends_as_if_undisturbed_and_generating_changes_no_step(
    model, data, other_store, interrupt
):
    settings = RUN | {"lora_dropout": 0.2}
    plain = run(model, data, other_store, **settings)
    interrupt(6)
    with pytest.raises(StoppedError):
        run(model, data, **settings)

    resumed = run(model, data, **settings)

    assert resumed.record.resumed_from_step == 6
    assert_same_training(resumed, plain, data, tolerance=1e-5)
    assert curve(resumed, "eval_chrf") == curve(plain, "eval_chrf")
    assert resumed.record.best_score == plain.record.best_score > 0
    by_loss = run(model, data, **settings | {"stop_metric": "loss"})
    assert curve(by_loss, "loss") == curve(resumed, "loss")


@pytest.mark.integration
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_two_ranks_follow_it_as_one_does(model, data, session_store, forked_ranks, parallelism):
    two = run(model, data, **RUN, procs_per_node=2, parallelism=parallelism)

    one = run(model, data, session_store, **RUN)
    assert_same_training(two, one, data)
    assert curve(two, "eval_chrf") == pytest.approx(curve(one, "eval_chrf"))


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_function_that_raises_names_the_row(model, data, tmp_path, forked_ranks, ranks):
    (tmp_path / "own.py").write_text("def score(**given):\n    return 1 / 0\n")

    with pytest.raises((MetricError, JobError), match=r"stop_metric.*held-out row \w+") as failure:
        run(model, data, stop_metric=f"{tmp_path}/own.py:score", procs_per_node=ranks)

    assert failure.value.exit_status == 2


@pytest.mark.integration
def test_a_function_counts_by_its_content_and_the_answers_only_under_a_metric(
    model, data, tmp_path, messages
):
    def trains(file, source=MISSES, **answering):
        (tmp_path / file).write_text(source)
        metric = f"min:{tmp_path / file}:misses" if source else "loss"
        messages.clear()
        settings = TrainingSettings(stop_metric=metric, max_steps=1)
        train(model, data.folder, settings, answering=EvaluationSettings(**answering))
        return any("(base model)" in line for line in messages)

    assert trains("own.py")
    assert not trains("moved.py")
    assert trains("own.py", MISSES.replace("!=", "<"))
    assert trains("own.py", max_new_tokens=2)
    assert trains("none.py", "")
    assert not trains("none.py", "", max_new_tokens=2)


@pytest.mark.integration
def test_the_result_has_the_metric_and_a_verdict_names_it(model, dataset, tmp_path):
    (tmp_path / "own.py").write_text("def unfinished(answer, **_):\n    return len(answer)\n")
    given = {"generate_samples": 4, "max_steps": 30, "method": "full", "eval_steps": 30}

    result = nights.night(model, dataset, stop_metric=f"{tmp_path}/own.py:unfinished", **given)

    longest = result.base.metrics["unfinished"]
    assert (result.status, result.best_step) == ("rejected", 0)
    assert f"beat the base model's held-out unfinished of {longest:.4f}" in result.verdict


def test_reward_is_the_runs_grader():
    settings = Settings(model="m", dataset="d", stop_metric="reward", grader="own.py:score")

    assert settings.stop_metric == "own.py:score"
    assert settings.named_metrics == {"reward": "own.py:score"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stop_metric": "reward"}, "Set grader"),
        ({"stop_metric": "macro_f"}, "did you mean macro_f1"),
        ({"stop_metric": "own.py:loss"}, "cannot be called loss"),
        ({"stop_metric": "chrf", "generate_samples": 0}, "chrf needs answers"),
        ({"stop_metric": "absent.py:score"}, "Cannot load the metric absent.py:score"),
        ({"search": "stop_metric=loss|chrf"}, "all trials must share"),
    ],
)
def test_a_metric_that_cannot_be_followed_is_refused_at_the_start(
    model, dataset, tmp_path, given, message
):
    with pytest.raises(SettingsError, match=message):
        start_run(Settings(model=model, dataset=dataset, output=tmp_path / "out", **given))
