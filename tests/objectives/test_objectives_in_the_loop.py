"""Each objective keeps what supervised training has."""

import math

import pytest
import torch
from safetensors.torch import load_file
from support import objectives, tiny
from support.networks import pair
from support.training import curve, run

from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import MetricError, ModelError, SettingsError, StoppedError
from kfp_finetune.objectives.preference import PreferenceLoss, example
from kfp_finetune.search import tune
from kfp_finetune.settings import SearchSettings, Settings, TrainingSettings

ONE_OF_EACH = ["dpo", "kto", "distill", "grpo"]
SHORT = {"max_steps": 5, "eval_steps": 2, "learning_rate": 3e-3, "patience": 0}


@pytest.fixture
def train(model, tmp_path, session_store):
    def call(objective, store=None, rows=None, **settings):
        data = objectives.prepared(objective, model, tmp_path, session_store, rows)
        return run(model, data, store, **SHORT | objectives.needs(objective, tmp_path) | settings)

    return call


def assert_same_curves(found, expected, tolerance):
    assert found.folder != expected.folder
    assert found.record.rewards == expected.record.rewards
    for name in ("loss", "eval_loss", "grad_norm"):
        wanted = pytest.approx(curve(expected, name), rel=tolerance, abs=0)
        assert curve(found, name) == wanted, name


@pytest.mark.integration
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("objective", "tokens"), [("dpo", 50), ("kto", 4096), ("distill", 50), ("grpo", 50)]
)
def test_two_ranks_train_as_one_rank_does_in_passes_of_any_size(
    train, other_store, forked_ranks, objective, tokens, parallelism
):
    layout = {"procs_per_node": 2, "parallelism": parallelism, "micro_batch_tokens": tokens}
    backend = {"ddp": "transformers", "fsdp": "torchtune"}[parallelism]

    two = train(objective, batch_size=5, backend=backend, **layout)

    assert two.record.ranks == 2
    assert_same_curves(two, train(objective, other_store, batch_size=5), 1e-3)


@pytest.mark.parametrize("objective", ONE_OF_EACH)
def test_a_killed_training_ends_as_if_undisturbed(train, other_store, interrupt, objective):
    interrupt(3, RuntimeError("power cut"))
    with pytest.raises(RuntimeError, match="power cut"):
        train(objective)

    resumed, plain = train(objective), train(objective, other_store)

    assert resumed.record.resumed_from_step == 2
    assert_same_curves(resumed, plain, 0)
    weights = (load_file(each.adapter / "adapter_model.safetensors") for each in (resumed, plain))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_stop_within_a_step_loses_no_step(train, other_store, monkeypatch, objective):
    real = Replica.backward
    steps = []

    def backward(self, *arguments, **options):
        steps.append(real(self, *arguments, **options))
        if len(steps) == 3:  # The loop's own poll is skipped, so the next step's passes see it.
            poll = self.ranks.poll
            self.ranks.poll = lambda *_: setattr(self.ranks, "poll", poll)
            self.ranks.request_stop(15)
        return steps[-1]

    monkeypatch.setattr(Replica, "backward", backward)
    with pytest.raises(StoppedError):
        train(objective, micro_batch_tokens=50)

    resumed = train(objective, micro_batch_tokens=50)

    assert resumed.record.resumed_from_step == 3
    assert_same_curves(resumed, train(objective, other_store, micro_batch_tokens=50), 0)


@pytest.mark.parametrize("method", ["lora", "qlora", "dora", "qdora", "full"])
def test_the_reference_is_the_model_that_training_starts_from(train, method):
    earlier = train("sft", method="lora" if method == "full" else method, learning_rate=1e-2)

    for start in ("", str(earlier.adapter)):
        trained = train("dpo", method=method, init_adapter=start)

        assert curve(trained, "loss")[1] == pytest.approx(math.log(2), abs=1e-5)
        assert curve(trained, "eval_preference_accuracy")[0] == 0.5
        assert trained.record.best_loss < 0.65


def test_a_step_of_pairs_that_fits_one_pass_runs_the_network_once(model, tmp_path):
    data = objectives.prepared("dpo", model, tmp_path)
    examples = [example(data, data.train, index) for index in range(4)]
    replica, calls = pair(model, "lora")[0], []
    replica.micro_batch_tokens = 4096
    replica.network.register_forward_hook(lambda *_: calls.append(1))

    PreferenceLoss(name="dpo", beta=0.1).backward(replica, examples, torch.zeros(4, 2))

    assert len(calls) == 1


def test_reference_scores_are_made_once_for_all_trainings_on_the_same_pairs(train, store):
    trainings = [train("dpo"), train("dpo", beta=0.5, lora_rank=4), train("ipo"), train("simpo")]

    assert len({each.folder for each in trainings}) == 4
    assert len({each.record.best_loss for each in trainings}) == 4
    assert len(store.keys("scores")) == 1


def test_early_stopping_follows_the_objectives_own_loss(train):
    swapped = {"chosen": "rejected", "rejected": "chosen"}
    noise = [
        {swapped.get(name, name) if i % 8 < 4 else name: cell for name, cell in row.items()}
        for i, row in enumerate(objectives.pair_rows())
    ]

    trained = train("dpo", rows=noise, max_steps=100, patience=2, learning_rate=1e-2)

    held_out = curve(trained, "eval_loss")
    assert trained.record.stop_reason == "early_stopping"
    assert trained.record.best_step == min(held_out, key=held_out.get)


@pytest.mark.integration
def test_a_search_over_beta_is_decided_by_the_preference_accuracy(model, tmp_path, store):
    data = objectives.prepared("dpo", model, tmp_path)
    space = {"search": "beta=0.05,0.5", "algorithm": "grid"}
    with pytest.raises(SettingsError, match="a part of the loss"):
        tune(model, data.folder, SearchSettings(**space))

    with pytest.raises(SettingsError, match="cannot vary lora_dropout"):
        tune(model, data.folder, SearchSettings(search="lora_dropout=0,0.1"))

    search = SearchSettings(**space, objective="preference_accuracy")
    tuned = tune(model, data.folder, search, TrainingSettings(**SHORT))

    trials, record = tuned.record.trials, tuned.trained.record
    best = curve(tuned.trained, "eval_preference_accuracy")[record.best_step]
    assert [trial.status for trial in trials] == ["completed"] * 2
    assert best == max(trial.metrics["preference_accuracy"] for trial in trials)
    assert len(store.keys("scores")) == 1


def test_a_teacher_with_another_tokenizer_of_the_same_size_is_refused(train, tmp_path):
    teacher = tiny.make_model(tmp_path / "other")
    path = teacher / "tokenizer.json"
    path.write_text(path.read_text().replace("<|eot|>", "<|other|>"))

    with pytest.raises(ModelError, match=r"another tokenizer.*kfp-finetune predict"):
        train("distill", teacher=str(teacher))


@pytest.fixture
def graded_by(train, tmp_path):
    def call(body, **settings):
        source = f"import time\ndef grade(prompt, answer, reference, row):\n    {body}\n"
        (tmp_path / "mine.py").write_text(source)
        return train("grpo", grader=f"{tmp_path}/mine.py:grade", **settings)

    return call


def test_the_grader_gets_the_prompt_the_reference_and_the_columns(graded_by):
    rows = [
        row | {"number": i, "completion": row["completion"] if i % 2 else ""}
        for i, row in enumerate(tiny.colour_rows(24))
    ]
    check = "prompt == row['prompt'] and reference == (row['completion'] or None)"

    trained = graded_by(f"assert {check} and row['number'] >= 0; return len(answer)", rows=rows)

    assert trained.record.rewards.failed_groups == 0


def test_a_run_in_which_no_group_has_two_rewards_ends_with_that_diagnosis(graded_by):
    with pytest.raises(MetricError, match=r"all 4 answers got the same reward"):
        graded_by("return len(prompt)")


@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "time.sleep(60)"])
def test_a_failing_grader_costs_its_row_and_equal_rewards_are_skipped(graded_by, fault, messages):
    rows = [{"prompt": f"{i} say something", "kind": i} for i in range(16)]
    body = f"return {fault} if row['kind'] == 1 else 1 if row['kind'] > 9 else sum(answer.encode())"

    trained = graded_by(body, rows=rows, batch_size=16, max_steps=2, grader_seconds=0.2)

    assert curve(trained, "failed_groups") == {1: 1, 2: 1}
    assert min(curve(trained, "skipped_groups").values()) >= 1
    assert trained.record.rewards.failed_groups == 2
    assert min(curve(trained, "grad_norm").values()) > 0
    assert sum("A prompt is left out" in line for line in messages) == 1


def test_a_grader_that_fails_too_often_ends_the_run(graded_by):
    with pytest.raises(MetricError, match=r"failed on \d+ of \d+ prompts.*ZeroDivisionError"):
        graded_by("return 1 / 0 if int(prompt.split()[0]) % 2 else len(answer)")


def test_another_grader_or_other_columns_train_again(graded_by):
    def trained(body, offset=0):
        rows = [{"prompt": f"{i} say something", "offset": offset} for i in range(16)]
        return graded_by(body, rows=rows, max_steps=1).folder

    first = trained("return len(answer)")

    assert first == trained("return len(answer)")
    assert len({first, trained("return -len(answer)"), trained("return len(answer)", 1)}) == 3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"teacher": "t"}, "teacher is given.*training_objective to distill"),
        ({"gate_metric": "teacher_kl"}, "teacher_kl is given"),
        ({"training_objective": "distill"}, "Set teacher"),
        ({"training_objective": "grpo"}, "Set grader"),
        ({"training_objective": "sft", "beta": 0.2}, "beta is given"),
        ({"training_objective": "dpo", "group_size": 4}, "group_size is given"),
        ({"training_objective": "dpo", "lora_dropout": 0.1}, "Remove lora_dropout"),
        ({"training_objective": "kto", "backend": "nemo"}, "only imitates"),
        ({"training_objective": "dpo", "stop_metric": "teacher_kl"}, "teacher_kl is given"),
    ],
)
def test_settings_that_do_not_fit_the_objective_are_refused_at_once(given, cause):
    with pytest.raises(SettingsError, match=cause):
        Settings(model="m", dataset="d", **given)


def test_what_auto_cannot_know_is_refused_before_training(model, data):
    with pytest.raises(SettingsError, match="beta is given, but training_objective=sft"):
        run(model, data, beta=0.2)
    with pytest.raises(SettingsError, match="the data was prepared for sft"):
        run(model, data, training_objective="dpo")
