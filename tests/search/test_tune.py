import csv
import errno
import json
import os
import random
import shlex
import signal
import subprocess

import psutil
import pytest
from playwright.sync_api import sync_playwright
from support import tiny
from support.processes import COMMAND, alive, flags, read_jsonl, run_command, wait_until
from support.ranks import ForkedBackend
from support.training import curve, plain_loss, run, scores

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.data import prepare_dataset
from kfp_finetune.engine.optimizer import Optimizer
from kfp_finetune.engine.replica import Replica
from kfp_finetune.errors import SettingsError, StoppedError, TrainingError
from kfp_finetune.records import Trial
from kfp_finetune.search import local, tune
from kfp_finetune.search.advice import best_settings
from kfp_finetune.settings import (
    DataSettings,
    EvaluationSettings,
    LaunchSettings,
    SearchSettings,
    Settings,
    TrainingSettings,
)
from kfp_finetune.storage import open_store
from kfp_finetune.storage.places import Folder
from kfp_finetune.tasks.specs import Assignment
from kfp_finetune.training import train

RATES = {"learning_rate": [1e-4, 1e-2, 1e30]}


def search(model, data, space, *, options=None, store=None, **given):
    chosen = SearchSettings.from_values({"search": space, "algorithm": "grid"} | given)
    settings = TrainingSettings.from_values({"max_steps": 6, "eval_steps": 3} | given)
    return tune(model, data.folder, chosen, settings, store=store, **options or {})


def outcomes(tuned):
    return {trial.label: (trial.status, trial.loss) for trial in tuned.record.trials}


def test_reward_stands_for_the_grader(model, data):
    space, listed = {"learning_rate": [1e-2]}, {"extra_metrics": ["reward"]}

    tuned = search(model, data, space, objective="reward", grader="exact_match", options=listed)

    assert tuned.record.objective == "exact_match"
    with pytest.raises(SettingsError, match="Set grader"):
        search(model, data, space, options=listed)


def test_the_best_trial_is_exported_without_more_training_and_a_diverged_one_fails_alone(
    model, data, store, other_store, messages
):
    tuned = search(model, data, RATES)

    by_rate = {trial.settings["learning_rate"]: trial for trial in tuned.record.trials}
    assert by_rate[1e30].status == "failed"
    assert "diverged" in by_rate[1e30].message
    assert by_rate[1e30].crashes == 0
    assert tuned.record.trials[tuned.record.best] == by_rate[1e-2]
    assert plain_loss(data, tuned.trained.model) == pytest.approx(by_rate[1e-2].loss, rel=1e-4)
    assert sum("(base model)" in line for line in messages) == 3
    assert len(list(store.root.rglob("model.safetensors"))) == 1
    assert not list(store.root.rglob("checkpoints"))
    alone = run(model, data, other_store, max_steps=6, eval_steps=3)
    assert curve(tuned.trained, "loss") == curve(alone, "loss")


def test_the_winner_of_short_trials_is_trained_in_full(model, data):
    tuned = search(model, data, {"learning_rate": [1e-4, 1e-2]}, trial_steps=2)

    assert [trial.steps for trial in tuned.record.trials] == [2, 2]
    assert (tuned.trained.record.steps, tuned.trained.record.settings["learning_rate"]) == (6, 1e-2)


@pytest.mark.parametrize("algorithm", ["random", "tpe", "cmaes", "bayesian"])
@pytest.mark.integration
def test_every_algorithm_tries_distinct_values_within_the_space(model, data, algorithm):
    space = {"learning_rate": "log(1e-4,1e-2)", "lora_rank": "int(1,4)", "method": "lora,full"}

    trials = search(
        model, data, space, algorithm=algorithm, max_trials=5, max_steps=1
    ).record.trials

    assert len({trial.label for trial in trials if trial.status == "completed"}) == 5
    for values in (trial.settings for trial in trials):
        assert 1e-4 <= values["learning_rate"] <= 1e-2
        assert values["lora_rank"] in (1, 2, 3, 4)


def test_a_small_space_is_tried_once_however_many_trials_are_allowed(model, data):
    tuned = search(model, data, {"seed": [0, 1, 2]}, algorithm="tpe", max_trials=50, max_steps=1)

    assert sorted(trial.settings["seed"] for trial in tuned.record.trials) == [0, 1, 2]


def test_too_many_failures_end_the_search_with_the_last_cause(model, data):
    with pytest.raises(TrainingError, match=r"2 trials have failed.*diverged"):
        search(model, data, {"learning_rate": [1e28, 1e29, 1e30]}, max_failed_trials=1)


@pytest.mark.integration
def test_a_vast_range_is_drawn_from_and_never_listed(model, data):
    space = {"seed": "int(0,4000000000)"}

    assert len(search(model, data, space, algorithm="random", max_trials=2).record.trials) == 2
    with pytest.raises(SettingsError, match="4,000,000,001 points"):
        search(model, data, space, algorithm="grid")


@pytest.mark.integration
def test_a_trial_that_keeps_killing_the_step_is_given_up(model, data, interrupt):
    for _ in range(2):
        interrupt(1, SystemExit(137))
        with pytest.raises(SystemExit):
            search(model, data, {"seed": [0, 1]})

    trials = search(model, data, {"seed": [0, 1]}).record.trials

    assert [trial.status for trial in trials] == ["failed", "completed"]


@pytest.mark.integration
def test_a_trial_whose_job_is_always_killed_fails_alone(model, data, forked_ranks, monkeypatch):
    real = ForkedBackend.status

    def status(self):
        folder = self._job.folder
        is_doomed = Assignment.read(folder).task.training.settings.seed == 1
        if is_doomed and self.ranks and any(path.stat().st_size for path in folder.glob("ranks/*")):
            self.ranks[0].kill()
        return real(self)

    monkeypatch.setattr(ForkedBackend, "status", status)
    options = {"launch": LaunchSettings(max_restarts=1)}

    tuned = search(model, data, {"seed": [0, 1]}, options=options, parallel_trials=2)

    by_seed = {trial.settings["seed"]: trial for trial in tuned.record.trials}
    assert (by_seed[0].status, by_seed[1].status) == ("completed", "failed")
    assert by_seed[1].message.startswith("The job lost rank 0")


@pytest.mark.integration
def test_a_full_disk_costs_no_trial(model, data, monkeypatch):
    real = Folder.write

    def write(self, name, content):
        if name == "state.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, name, content)

    with monkeypatch.context() as full:
        full.setattr(Folder, "write", write)
        with pytest.raises(TrainingError, match=r"^Cannot write a checkpoint"):
            search(model, data, {"seed": [0, 1]})

    trials = search(model, data, {"seed": [0, 1]}).record.trials

    assert [trial.status for trial in trials] == ["completed"] * 2


@pytest.mark.integration
def test_trials_of_any_max_length_are_scored_on_the_same_whole_rows(model, tmp_path):
    draw = random.Random(0)
    rows = [  # An answer begins with what is easy to learn, and ends with what cannot be.
        {"prompt": str(n), "completion": "red " * 20 + "".join(draw.choices("abcdefgh", k=30))}
        for n in range(40)
    ]
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    whole = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2))
    given = {"method": "full", "learning_rate": 1e-2, "max_steps": 20, "eval_steps": 10}

    tuned = search(model, whole, {"max_length": [30, 128]}, options={"dataset": dataset}, **given)

    by_length = {trial.settings["max_length"]: trial for trial in tuned.record.trials}
    assert by_length[30].curve[-1][1] < by_length[128].loss, "cutting must flatter the loss"
    assert tuned.record.trials[tuned.record.best] == by_length[128]
    cut = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2, max_length=30))
    short = run(model, cut, **given)
    assert by_length[30].loss == pytest.approx(plain_loss(whole, short.model), rel=1e-4)


def test_losses_over_different_tokens_are_not_compared(model, data, dataset):
    with pytest.raises(SettingsError, match="varies train_on_input, which changes the held-out"):
        search(model, data, {"train_on_input": [False, True]}, options={"dataset": dataset})


@pytest.mark.integration
def test_a_trial_behind_the_median_is_stopped_and_cannot_win(model, data):
    rates = [1e-2, 9e-3, 8e-3, 7e-3, 1e-6]
    random.Random(0).shuffle(order := list(range(5)))  # The order in which a grid is tried.
    listed = [rates[order.index(place)] for place in range(5)]

    trials = search(model, data, {"learning_rate": listed}, eval_steps=2).record.trials

    assert [(trial.status, trial.steps) for trial in trials[:3]] == [("completed", 6)] * 3
    assert (trials[4].settings, trials[4].status, trials[4].steps) == (
        {"learning_rate": 1e-6},
        "stopped",
        4,
    )
    assert (trials[4].crashes, trials[4].best_step) == (0, 4)


@pytest.fixture
def steps(monkeypatch):
    """Gains an item for each training step."""
    real, taken = Optimizer.step, []
    monkeypatch.setattr(Optimizer, "step", lambda *given: taken.append(1) or real(*given))
    return taken


@pytest.mark.parametrize("algorithm", ["random", "tpe"])
@pytest.mark.integration
def test_one_more_trial_is_one_more_training_and_one_fewer_is_none(
    model, data, steps, monkeypatch, algorithm
):
    monkeypatch.setattr(local, "_MAX_REPEATS", 2)  # As when there are more known trials than asks.

    def search_of(count):
        space, given = {"learning_rate": "log(1e-4,1e-2)"}, {"max_steps": 2, "eval_steps": 2}
        return search(model, data, space, algorithm=algorithm, max_trials=count, **given)

    five, six = search_of(5), search_of(6)

    assert len(steps) == 6 * 2
    assert list(outcomes(six).items())[:5] == list(outcomes(five).items())
    assert len(outcomes(six)) == 6
    lowest = min(trial.loss for trial in six.record.trials)
    assert plain_loss(data, six.trained.model) == pytest.approx(lowest, rel=1e-4)
    assert list(outcomes(search_of(4)).items()) == list(outcomes(five).items())[:4]
    assert len(steps) <= 7 * 2  # Its winner may have no export yet.


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.integration
def test_an_earlier_winner_keeps_its_export_or_is_trained_again_if_that_is_gone(
    model, data, steps, tmp_path, monkeypatch, request, in_bucket
):
    if in_bucket:
        monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{request.getfixturevalue('bucket').name}/s")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    random.Random(0).shuffle(order := list(range(3)))  # The order in which a grid is tried.
    space = {"learning_rate": [[1e-2, 1e-4, 1e-5][order.index(place)] for place in range(3)]}
    first = search(model, data, space, max_trials=1).trained
    weights = (first.model / "model.safetensors").read_bytes()

    assert (search(model, data, space, max_trials=2).trained.folder, len(steps)) == (
        first.folder,
        2 * 6,
    )

    open_store().remove(first.folder)
    again = search(model, data, space, max_trials=3).trained
    assert (again.folder, len(steps)) == (first.folder, 4 * 6)
    assert (again.model / "model.safetensors").read_bytes() == weights


@pytest.mark.integration
def test_trials_under_other_settings_are_not_reused(model, data, steps):
    search(model, data, {"seed": [0, 1]}, max_trials=1, max_steps=1)
    search(model, data, {"seed": [0, 1]}, max_trials=2, max_steps=1, lora_rank=2)

    assert len(steps) == 3


def test_the_log_names_a_winner_at_an_edge_and_gives_flags_that_train_it(model, data, messages):
    space = {"learning_rate": [1e-4, 1e-3, 1e-2], "lora_targets": ["q_proj, v_proj"]}

    tuned = search(model, data, space, trial_steps=2, retrain=False)

    assert tuned.trained.record.steps == 2
    assert "The best learning_rate, 0.01, lies at the upper edge" in messages[-2]
    pasted = shlex.split(messages[-1].partition(": ")[2])
    command = ["schedule", "--cron=0 2 * * *", "--model=m", "--dataset=d", "--eval-steps=3"]
    given = given_settings(build_parser().parse_args([*command, *pasted]))
    assert train(model, data.folder, Settings(**given)).folder == tuned.trained.folder


def test_the_best_settings_as_a_config_train_the_winner(model, data, dataset, tmp_path):
    given = {"model": model, "dataset": dataset, "max_steps": 4, "trial_steps": 2}
    settings = Settings(**given, search="learning_rate=1e-4,1e-2", algorithm="grid")
    tuned = tune(model, data.folder, settings, settings)

    (config := tmp_path / "best.yaml").write_text(
        best_settings(tuned.record, settings.model_dump())
    )

    read = Settings(**given_settings(build_parser().parse_args(["run", f"--config={config}"])))
    assert train(model, data.folder, read).folder == tuned.trained.folder


@pytest.mark.integration
def test_an_interrupted_search_continues_and_ends_as_an_undisturbed_one(
    model, data, other_store, monkeypatch
):
    space, given = {"learning_rate": "log(1e-4,1e-2)"}, {"algorithm": "random", "max_trials": 3}
    real, steps = Replica.backward, []

    def backward(*arguments):
        steps.append(1)
        if len(steps) == 8:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(Replica, "backward", backward)
    with pytest.raises(StoppedError):
        search(model, data, space, **given)

    resumed = search(model, data, space, **given)

    assert len(steps) == 3 * 6
    assert outcomes(resumed) == outcomes(search(model, data, space, store=other_store, **given))


@pytest.mark.integration
def test_the_users_own_metric_decides_and_is_that_of_the_exported_model(
    model, data, tmp_path, monkeypatch
):
    (tmp_path / "my_metrics.py").write_text(
        "def length(p, answers, r): return sum(map(len, answers))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {
        "answering": EvaluationSettings(generate_samples=4),
        "extra_metrics": ["exact_match"],
    }
    given = {"objective": "my_metrics:length", "method": "full", "max_steps": 30, "eval_steps": 10}

    tuned = search(model, data, {"learning_rate": [1e-5, 1e-2]}, options=options, **given)

    best = tuned.record.trials[tuned.record.best]
    assert best.loss == max(trial.loss for trial in tuned.record.trials)
    found = scores(model, tuned.trained.model, data, generate_samples=4)
    length = sum(len(sample.tuned) for sample in found.samples)
    assert best.metrics == {
        "loss": best.loss,
        "length": length,
        "exact_match": found.tuned.exact_match,
    }


@pytest.mark.integration
def test_a_setting_of_the_data_is_prepared_once_for_each_value(model, data, dataset, store):
    space = {"system_prompt": ["", "Be brief, please."], "seed": [0, 1]}

    tuned = search(model, data, space, options={"dataset": dataset}, max_steps=1)

    best = tuned.record.trials[tuned.record.best].settings
    assert (len(tuned.record.trials), len(list(store.root.glob("prepared/*/")))) == (4, 2)
    assert tuned.trained.record.data.settings["system_prompt"] == best["system_prompt"]


@pytest.mark.slow
def test_the_command_runs_trials_side_by_side_stops_them_all_and_reports_them(
    model, dataset, store, tmp_path, chromium
):
    given = flags(model=model, dataset=dataset, output=tmp_path, max_steps=150, eval_steps=50)
    given += [
        "--search",
        "learning_rate=1e-4,1e-2",
        "--search",
        "lora_rank=2",
        "--parallel-trials=2",
    ]

    def count_training():
        return sum('"loss"' in p.read_text() for p in store.root.glob("trials/*/*/metrics.jsonl"))

    with subprocess.Popen([*COMMAND, "tune", *given], stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: count_training() == 2 or first.poll())
        family = psutil.Process(first.pid).children(recursive=True)
        first.terminate()
        errors = first.communicate(timeout=120)[1]
    assert first.returncode == 143, errors
    wait_until(lambda: not any(map(alive, family)), 30)
    for metrics in store.root.glob("trials/*/*/metrics.jsonl"):
        assert (metrics.parent / f"checkpoints/step-{read_jsonl(metrics)[-1]['step']}").is_dir()
        assert Trial.read(metrics.parent).crashes == 0

    done = run_command("tune", *given, "--parallel-trials=1")

    result = json.loads((tmp_path / "result.json").read_text())
    assert (done.returncode, result["settings"]["learning_rate"]) == (0, 1e-2)
    assert "learning_rate=0.01, lora_rank=2" in done.stdout
    assert min(trial["loss"] for trial in result["trials"]) == pytest.approx(
        result["tuned"]["loss"], rel=1e-4
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("#trial-plot circle").count() == 2
        assert "1e-2" in page.locator("#trials tr", has_text="best").inner_text()


@pytest.mark.slow
def test_a_search_on_banking77_exports_a_better_setting_than_its_worst(shared, smollm, tmp_path):
    with (shared / "data/banking77/train.csv").open(newline="") as source:
        header, *rows = csv.reader(source)
    with (tmp_path / "slice.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows[::160]])
    given = flags(
        model=smollm, dataset=tmp_path / "slice.csv", output=tmp_path / "out", max_steps=3
    )
    given += flags(
        prompt_column="text",
        response_column="category",
        generate_samples=0,
        eval_steps=3,
        batch_size=4,
    )

    done = run_command(
        "tune",
        *given,
        "--search=learning_rate=log(1e-5,3e-3)",
        "--max-trials=2",
        "--eval-fraction=0.1",
    )

    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    losses = [trial["loss"] for trial in result["trials"]]
    print(
        [(trial["settings"], trial["loss"]) for trial in result["trials"]],
        result["base"],
        result["tuned"],
    )
    assert result["tuned"]["loss"] == pytest.approx(min(losses), rel=1e-4)
    assert min(losses) < max(losses)
    assert (tmp_path / "out/model/model.safetensors").exists()
