"""The seam of the outside trainers, driven by scripts."""

import json
import shutil
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.nights import night
from support.processes import ROOT, flags, read_jsonl, run_command
from support.training import plain_loss, run

from kfp_finetune.data import prepare_dataset
from kfp_finetune.data.held_out import selection_sequences
from kfp_finetune.errors import JobError, ModelError, SettingsError, SourceError, TrainingError
from kfp_finetune.launch import job as launch_job
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.records import Result
from kfp_finetune.runs.start import check_run
from kfp_finetune.search import tune
from kfp_finetune.settings import DataSettings, LaunchSettings, SearchSettings, Settings
from kfp_finetune.settings.training import TrainingSettings
from kfp_finetune.storage import open_store
from kfp_finetune.trainers.logged import clean_metrics
from kfp_finetune.trainers.prepared_rows import PreparedRows
from kfp_finetune.trainers.weights import require_usable
from kfp_finetune.training import train

PRELUDE = """
import json, os, shutil, sys
from pathlib import Path
output = Path(os.environ["KFP_FINETUNE_OUTPUT"])
with open({starts!r}, "a") as file:
    file.write("x")
def leave(folder, name="model"):
    shutil.copytree(folder, output / name, dirs_exist_ok=True)
def log(*lines):
    (output / "metrics.jsonl").write_text("".join(line + "\\n" for line in lines))
"""


class Scripts:
    """Writes scripts that import no torch, and counts how often they are started."""

    def __init__(self, folder):
        self._path, self._starts = folder / "train.py", folder / "starts"
        self._starts.touch()

    def __call__(self, body):
        self._path.write_text(PRELUDE.format(starts=str(self._starts)) + textwrap.dedent(body))
        return {"backend": "script", "trainer_script": str(self._path)}

    @property
    def starts(self):
        return len(self._starts.read_text())


@pytest.fixture
def script(tmp_path_factory):
    return Scripts(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def ours(model, data, session_store):
    """Trained weights for a script to leave."""
    return run(model, data, session_store, lora_rank=4, lora_targets="q_proj,v_proj", seed=7)


def bare_copy(folder, tmp_path):
    """Copy what `save_pretrained` leaves of a model that samples: no tokenizer, no stop tokens."""
    copy = tmp_path / "bare"
    copy.mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, copy)
    (copy / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    tiny.edit_json(copy / "config.json", use_cache=False)
    return copy


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_the_example_script_trains_a_run_of_the_command(model, dataset, tmp_path):
    given = {"backend": "script", "trainer_script": "examples/own_trainer.py", "name": "colours"}
    given |= {"learning_rate": 1e-2, "max_steps": 12, "eval_fraction": 0.2, "generate_samples": 2}
    output = tmp_path / "out"

    ran = run_command("run", *flags(model=model, dataset=dataset, output=output, **given), cwd=ROOT)

    assert ran.returncode == 0, ran.stderr
    result = Result.read(output)
    data = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2))
    assert (result.status, result.published_version, result.steps) == ("succeeded", 1, 12)
    assert result.tuned.loss < 0.5 * result.base.loss
    assert result.tuned.loss == pytest.approx(plain_loss(data, model, output / "adapter"), rel=1e-4)
    assert [each["step"] for each in read_jsonl(output / "metrics.jsonl")] == list(range(1, 13))
    assert "backend=script" in ran.stdout


def test_a_night_is_published_and_the_next_is_unchanged_until_the_script_changes(
    model, dataset, ours, script, tmp_path
):
    body = f"leave({str(ours.adapter)!r}, 'adapter')"
    given = script(body) | {"output": tmp_path / "out"}

    first, second = night(model, dataset, **given), night(model, dataset, **given)

    assert (first.status, second.status, script.starts) == ("succeeded", "unchanged", 1)
    assert first.tuned.loss == pytest.approx(ours.record.best_loss, rel=1e-4)
    assert first.settings["backend"] == "script"
    (card,) = open_store().root.glob("published/colours/v1/**/README.md")
    assert "trained by backend=script" in card.read_text()
    moved = shutil.copy(given["trainer_script"], tmp_path / "moved.py")
    assert night(model, dataset, **given | {"trainer_script": moved}).status == "unchanged"
    assert script.starts == 1
    night(model, dataset, **given | script(f"{body}  # edited"))
    assert script.starts == 2


def test_a_whole_model_becomes_the_export_that_our_own_loop_would_write(
    model, data, ours, script, tmp_path, messages
):
    trained = run(model, data, **script(f"leave({str(bare_copy(ours.model, tmp_path))!r})"))

    assert files(trained.model) == files(ours.model)
    assert (trained.adapter, trained.record.settings["method"]) == (None, "full")
    assert any("method=full, and are recorded so" in line for line in messages)
    assert not (trained.folder / "checkpoints").exists()


def test_an_adapter_is_merged_in_its_own_shape_and_exported_again_without_training(
    model, data, ours, script
):
    given = script(f"leave({str(ours.adapter)!r}, 'adapter')")

    alone, both = run(model, data, export="adapter", **given), run(model, data, **given)

    assert (alone.model, script.starts) == (None, 1)
    assert files(both.model) == files(ours.model)
    assert files(alone.adapter) == files(both.adapter) == files(ours.adapter)
    shape = [both.record.settings[f"lora_{name}"] for name in ("rank", "alpha", "targets")]
    assert shape == [4, 8, "q_proj,v_proj"]


@pytest.mark.parametrize(
    ("lines", "story", "has_best"),
    [
        ([], "It logged no loss.", False),
        (['{"step": 0, "loss": 2}', "Epoch 1", "[1]", '{"loss": 3}'], "It logged no loss.", False),
        (['{"step": 3, "loss": -2.5, "note": "<b>"}', '{"step": 4, "lo'], "step 3 of 3", False),
        (['{"step": 1, "loss": NaN}', '{"step": 5, "eval_loss": 1.5}'], "step 5 of 5", True),
        (['{"step": 2, "eval_loss": 1}', '{"step": 9, "loss": 1, "best_step": 2}'], "2 of 9", True),
    ],
)
def test_the_page_shows_whatever_was_logged(
    model, dataset, ours, script, tmp_path, lines, story, has_best
):
    given = script(f"leave({str(ours.adapter)!r}, 'adapter'); log(*{lines!r})")

    result = night(model, dataset, output=tmp_path / "out", **given)

    page = (tmp_path / "out/report.html").read_text()
    assert result.status == "succeeded"
    assert story in page
    assert ('<g id="best">' in page) == has_best


def test_a_scripts_metrics_reach_the_trackers_and_the_output(model, data, script, tmp_path):
    line = '{"step": 1, "my_figure": 2}'
    settings = TrainingSettings(**script(f"leave({str(model)!r}); log({line!r})"))

    train(model, data.folder, settings, output=tmp_path / "out")

    (events,) = (tmp_path / "out/tensorboard").iterdir()
    assert b"my_figure" in events.read_bytes()
    assert read_jsonl(tmp_path / "out/metrics.jsonl") == [json.loads(line)]


def test_metrics_that_a_restart_repeats_count_once_and_evaluations_have_their_own_records():
    logged = [
        {"step": 1, "loss": 4.0},
        {"step": 2, "loss": 9.0},
        {"step": 2.0, "loss": 3.0, "eval_loss": 3.5, "grad_norm": float("inf"), "done": True},
    ]

    assert clean_metrics(logged) == [
        {"step": 1, "loss": 4.0},
        {"step": 2, "loss": 3.0},
        {"step": 2, "eval_loss": 3.5},
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_weights_that_are_not_finite_are_refused(model, data, ours, script, tmp_path, dtype, value):
    copy = bare_copy(ours.model, tmp_path)
    tensors = {k: each.to(dtype) for k, each in load_file(copy / "model.safetensors").items()}
    tensors["lm_head.weight"][0, 0] = torch.finfo(dtype).max
    tensors["model.norm.weight"][-1] = float(value)
    save_file(tensors, copy / "model.safetensors")

    with pytest.raises(TrainingError, match=r"model\.norm\.weight in .* holds NaN or infinity"):
        run(model, data, **script(f"leave({str(copy)!r})"))


def test_weights_that_are_missing_cut_off_or_resized_are_refused(model, data, script, tmp_path):
    larger = tiny.make_model(tmp_path / "larger", vocab_size=tiny.VOCABULARY + 8)
    cut = f"leave({str(model)!r}); os.truncate(output / 'model/model.safetensors', 9000)"

    with pytest.raises(TrainingError, match="left no model"):
        run(model, data, **script("pass"))
    with pytest.raises(ModelError, match="cut off"):
        run(model, data, **script(cut))
    with pytest.raises(ModelError, match=r"has the shape \[328, 32\], and \[320, 32\] in the base"):
        run(model, data, **script(f"leave({str(larger)!r})"))
    assert open_store().keys("trainings") == []


def test_a_failed_script_is_not_retried_by_its_run_and_the_next_run_finds_what_it_saved(
    model, data, ours, script
):
    body = f"""
        if not (output / "saved").exists():
            (output / "saved").touch()
            sys.exit("The disk is on fire.")
        leave({str(ours.model)!r})
    """
    settings = TrainingSettings(**script(body))

    for words in ("(?s)status 1.*on fire", "(?s)Not tried again.*on fire"):
        with pytest.raises(JobError, match=words):
            train(model, data.folder, settings, run_id="first")

    assert train(model, data.folder, settings, run_id="second").model
    assert script.starts == 2


def test_an_adapter_is_merged_into_the_weights_that_a_script_was_given(model, data, ours, script):
    trained = run(model, data, method="qlora", **script(f"leave({str(ours.adapter)!r}, 'adapter')"))

    assert trained.record.settings["method"] == "lora"
    assert files(trained.model) == files(ours.model)


def test_a_failed_starts_adapter_does_not_win_over_the_next_ones_model(model, data, ours, script):
    given = script(f"""
        if not (output / "adapter").exists():
            leave({str(ours.adapter)!r}, "adapter")
            sys.exit(1)
        leave({str(ours.model)!r})
        (output / "model/model.safetensors").touch()
    """)
    with pytest.raises(JobError):
        run(model, data, **given)

    assert run(model, data, **given).record.settings["method"] == "full"


def test_a_scripts_variables_count_and_no_password_of_its_arguments_is_stored(
    model, dataset, ours, script, store
):
    given = script(f"leave({str(ours.model)!r})") | {"trainer_args": "--db x://u:PASSW0RD@h/db"}
    night(model, dataset, **given)
    folder = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2)).folder

    for value in "aab":
        train(model, folder, TrainingSettings(**given), launch=LaunchSettings(env={"RATE": value}))

    assert script.starts == 3
    stored = (path for path in store.root.rglob("*") if path.is_file())
    assert [path for path in stored if b"PASSW0RD" in path.read_bytes()] == []


def test_weights_that_the_base_has_no_place_for_are_refused(ours, tmp_path):
    tied, untied = (
        tiny.make_model(tmp_path / str(flag), tie_word_embeddings=flag) for flag in (True, False)
    )

    require_usable(tied, tied, "it")
    require_usable(untied, untied, "it")
    with pytest.raises(ModelError, match="an output head of its own"):
        require_usable(untied, tied, "it")
    with pytest.raises(ModelError, match="does not fit the base model"):
        require_usable(ours.adapter, tiny.make_model(tmp_path / "wide", hidden_size=48), "it")


def test_a_failed_export_costs_no_second_training(model, data, ours, script):
    given = script(f"leave({str(ours.model)!r})")

    with pytest.raises(SettingsError, match="has left a whole model"):
        run(model, data, export="adapter", **given)

    assert run(model, data, **given).model
    assert script.starts == 1


def test_a_script_gets_its_arguments_the_settings_and_only_the_rows_that_choose_a_checkpoint(
    model, script, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")  # As in a run of the command.
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.colour_rows(800))
    data = prepare_dataset(rows, model, DataSettings(eval_fraction=0.5))
    body = f"""
        from prepared_rows import PreparedRows
        data = Path(os.environ["KFP_FINETUNE_DATA"])
        sides = [list(PreparedRows(data / side)) for side in ("train", "eval")]
        settings = json.loads(Path(os.environ["KFP_FINETUNE_SETTINGS"]).read_text())
        Path(sys.argv[1]).write_text(json.dumps([sys.argv[2:], settings, *sides]))
        leave({str(model)!r})
    """
    seen = tmp_path / "seen.json"

    trained = run(model, data, trainer_args=f"{seen} --note '$(id) ; x'", **script(body))

    arguments, settings, training, held_out = json.loads(seen.read_text())
    assert arguments == ["--note", "$(id) ; x"]
    worked_out = {"batch_size": 8, "lora_alpha": 32, "warmup_steps": 1, "dtype": "fp32"}
    assert worked_out.items() <= settings.items()
    assert len(training) == len(data.train)
    chosen = [data.eval[index].ids.tolist() for index in selection_sequences(data)]
    assert [row["input_ids"] for row in held_out] == chosen
    assert 0 < len(chosen) < len(data.eval) / 2
    assert not trained.record.chose_on_all_rows


def test_the_dataset_has_our_loss_mask_and_our_order(data):
    size = len(data.train)
    schedule = Schedule(
        rows=size, batch_size=size, steps=2, eval_steps=2, peak_learning_rate=1, seed=5
    )
    expected = [data.train[index] for step in (1, 2) for index in schedule.row_indices(step)]

    found = list(PreparedRows(data.folder / "train", count=2 * size, seed=5))

    assert [row["input_ids"] for row in found] == [row.ids.tolist() for row in expected]
    for row, own in zip(found, expected, strict=True):
        assert row["labels"] == [
            i if on else -100 for i, on in zip(own.ids, own.learned, strict=True)
        ]


def test_only_the_trainers_job_has_its_image_and_several_ranks_start_under_torchrun(
    model, data, script, monkeypatch
):
    started = []

    def record(job):
        started.append(job)
        raise JobError("This test has no cluster.")

    monkeypatch.setattr(launch_job, "in_step_pod", lambda: True)
    monkeypatch.setattr("kfp_finetune.training.outside.run_job", record)
    launch = LaunchSettings(image="ours:1", num_nodes=2, gpus_per_node=4)
    settings = TrainingSettings(trainer_image="theirs:1", **script("pass"))

    with pytest.raises(JobError, match="no cluster"):
        train(model, data.folder, settings, launch=launch)

    (job,) = started
    assert job.settings == launch.model_copy(update={"image": "theirs:1"})
    assert job.command[:3] == ["python3", "-m", "torch.distributed.run"]
    assert job.command[3].startswith(str(open_store().root))
    assert job.secret_env == {}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"backend": "script"}, "trainer_script is empty"),
        ({"trainer_image": "nemo:1"}, "backend=auto does not use it"),
        ({"backend": "nemo", "trainer_script": "a.py"}, "set backend to script"),
        ({"backend": "nemo", "trainer_args": "a='b"}, "never closed"),
        ({"backend": "nemo", "search": "seed=1,2"}, "backend=nemo cannot be searched"),
        ({"search": "backend=auto,nemo"}, "backend=nemo cannot be searched"),
        ({"backend": "nemo", "stop_metric": "exact_match"}, "stop_metric is set, but NeMo"),
        ({"backend": "nemo", "init_adapter": "published"}, "starts from the base model"),
        ({"backend": "nemo", "launcher": "accelerate"}, "started by torchrun"),
        ({"backend": "nemo", "method": "qlora"}, "4-bit"),
        ({"backend": "nemo", "method": "dora"}, "magnitudes uninitialised"),
        ({"backend": "nemo", "router_aux_loss_coef": 0.1}, "router_aux_loss_coef is set"),
        ({"backend": "nemo", "dtype": "fp16"}, "no loss scaling"),
        ({"backend": "nemo", "patience": 5, "min_delta": 0.1}, "(?s)min_delta.*patience"),
        ({"backend": "nemo", "checkpoint_steps": 5}, "saves at every evaluation"),
        ({"backend": "nemo", "trainer_args": "optimiser.fused=true"}, "Did you mean optimizer"),
        ({"backend": "nemo", "trainer_python": "/no/python"}, "no such program"),
        ({"backend": "nemo", "gpus_per_node": 0}, "needs an NVIDIA GPU"),
        ({"backend": "nemo", "gpus_per_node": 1}, "set trainer_python"),
        ({"backend": "torchtune_recipe", "eval_steps": 5}, "has no validation"),
        ({"backend": "torchtune_recipe", "lora_targets": "q_proj,up_proj"}, "the whole MLP"),
        ({"backend": "torchtune_recipe", "method": "full", "weight_decay": 0.1}, "decay norms"),
        ({"backend": "torchtune_recipe", "procs_per_node": 2}, "only with GPUs"),
    ],
)
def test_what_a_trainer_cannot_honour_is_refused_by_a_runs_first_step(store, given, words):
    with pytest.raises(SettingsError, match=words):
        check_run(Settings(model="hf://org/model", dataset="hf://org/rows", **given), store)


def test_the_librarys_functions_refuse_too(model, data, script):
    given = script("pass")

    with pytest.raises(SettingsError, match="cannot be searched"):
        tune(model, data.folder, SearchSettings(search="seed=1,2"), TrainingSettings(**given))
    with pytest.raises(SettingsError, match="stop_metric is set, but the script"):
        run(model, data, stop_metric="exact_match", **given)
    with pytest.raises(SourceError, match="Cannot read the trainer_script"):
        run(model, data, **given | {"trainer_script": "absent.py"})
    assert script.starts == 0
