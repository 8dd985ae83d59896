"""Weights that the store has are exported again, and not trained again."""

import shutil
from types import SimpleNamespace

import pytest
from support.nights import night
from support.training import curve, plain_loss, run

from kfp_finetune.core.hashing import list_files, sha256_of
from kfp_finetune.data import prepare_dataset
from kfp_finetune.engine.progress import Progress
from kfp_finetune.errors import StoppedError
from kfp_finetune.publishing import retention
from kfp_finetune.search import tune
from kfp_finetune.settings import DataSettings, EvaluationSettings, SearchSettings, TrainingSettings
from kfp_finetune.storage import open_store
from kfp_finetune.storage.versions import VersionHistory

SHORT = {"max_steps": 4, "eval_steps": 2}


@pytest.fixture
def steps(monkeypatch):
    """The optimiser steps that this process takes."""
    taken, real = [], Progress.step

    def step(self, number, **measured):
        taken.append(number)
        real(self, number, **measured)

    monkeypatch.setattr(Progress, "step", step)
    return taken


def exported(trained):
    return {
        name: sha256_of(trained.folder / name)
        for name in list_files(trained.folder)
        if name.startswith(("model/", "adapter/"))
    }


@pytest.mark.parametrize(
    ("first", "then", "settings"),
    [
        ("adapter", "both", {"lora_dropout": 0.1}),
        ("merged", "adapter", {"method": "dora", "lora_alpha": 5.5}),
        ("adapter", "merged", {"method": "qlora", "lora_targets": "q_proj", "dtype": "bf16"}),
        ("merged", "both", {"method": "qdora", "backend": "transformers"}),
        ("both", "merged", {"method": "full"}),
    ],
)
def test_another_export_takes_no_step_and_gives_the_files_of_a_direct_one(
    model, data, other_store, steps, first, then, settings
):
    direct = run(model, data, other_store, export=then, **SHORT | settings)
    run(model, data, export=first, **SHORT | settings)
    steps.clear()

    again = run(model, data, export=then, **SHORT | settings)

    assert steps == []
    assert exported(again) == exported(direct) != {}
    assert again.folder.name == direct.folder.name
    assert again.record.settings == direct.record.settings
    assert curve(again, "loss") == curve(direct, "loss")


def test_inputs_that_have_only_moved_and_settings_without_effect_take_no_step(
    model, dataset, data, other_store, steps, tmp_path
):
    run(model, data, **SHORT)
    moved = shutil.copytree(model, tmp_path / "moved")
    rows = shutil.copy(dataset, tmp_path / "2026-01-02.jsonl")
    reading = DataSettings(eval_fraction=0.2, on_bad_row="skip", encoding="utf-8")
    same_tokens = prepare_dataset(rows, moved, reading)
    direct = run(moved, same_tokens, other_store, epochs=9, **SHORT)
    steps.clear()

    again = run(moved, same_tokens, epochs=9, **SHORT)

    assert steps == []
    assert exported(again) == exported(direct)
    assert (again.record.model, again.record.data) == (direct.record.model, direct.record.data)


@pytest.mark.parametrize("change", [{"seed": 1}, {"weight_decay": 0.1}, {"eval_steps": 4}, {}])
def test_whatever_shapes_the_weights_trains_again(model, dataset, data, steps, change):
    run(model, data, **SHORT)
    other_split = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.3))
    steps.clear()

    run(model, data if change else other_split, **SHORT | change)

    assert steps == [1, 2, 3, 4]


def test_other_weights_to_start_from_train_again(model, data, other_store, steps):
    first, second = (run(model, data, other_store, seed=seed, **SHORT) for seed in (1, 2))
    steps.clear()

    for earlier in (first, second):
        run(earlier.model, data, max_steps=1)
        run(model, data, init_adapter=earlier.adapter, max_steps=1)

    assert steps == [1] * 4


def test_looking_at_a_training_keeps_the_note_of_what_it_is_made_from(model, dataset, store):
    data = prepare_dataset(dataset, model)
    first = run(model, data, export="adapter", **SHORT)

    run(model, data, **SHORT)

    assert store.last_use(first.folder).needs == [store.entry_name(data.folder)]


def test_a_search_is_continued_and_then_reused_under_another_export(model, data, steps, interrupt):
    def search(export):
        space = SearchSettings(search="seed=1,2", algorithm="grid")
        return tune(model, data.folder, space, TrainingSettings(export=export, **SHORT))

    interrupt(2)
    with pytest.raises(StoppedError):
        search("both")

    adapter_only, merged_only = search("adapter").trained, search("merged").trained

    assert steps == [1, 2, 3, 4] * 2
    assert (adapter_only.model, merged_only.adapter) == (None, None)
    assert adapter_only.adapter and merged_only.model  # noqa: PT018


def test_a_search_is_not_reused_for_another_function_of_the_same_file(model, data, tmp_path):
    (tmp_path / "m.py").write_text("f = lambda *_: 1.0\ng = lambda *_: 2.0\n")
    space = SearchSettings(search="seed=1,2", max_trials=1)
    answering = EvaluationSettings(generate_samples=1, max_new_tokens=1)

    def metrics(name):
        options = {"answering": answering, "extra_metrics": [f"{tmp_path}/m.py:{name}"]}
        tuned = tune(model, data.folder, space, TrainingSettings(max_steps=1), **options)
        return tuned.record.trials[0].metrics

    assert (metrics("f")["f"], metrics("g")["g"]) == (1, 2)


def test_an_interrupted_training_continues_under_another_export(
    model, data, other_store, steps, interrupt
):
    direct = run(model, data, other_store, **SHORT)
    interrupt(2)
    with pytest.raises(StoppedError):
        run(model, data, **SHORT)
    steps.clear()

    adapter_only = run(model, data, export="adapter", **SHORT)
    both = run(model, data, **SHORT)

    assert steps == [3, 4]
    assert adapter_only.model is None
    assert exported(both) == exported(direct)


def test_a_training_without_a_better_checkpoint_has_nothing_to_export_in_any_form(
    model, data, steps
):
    run(model, data, learning_rate=1e-30, **SHORT)
    steps.clear()

    again = run(model, data, learning_rate=1e-30, export="adapter", **SHORT)

    assert (steps, again.tuned, again.record.best_step) == ([], None, 0)


def test_a_night_with_another_export_is_published_kept_and_then_unchanged(
    model, dataset, store, steps, monkeypatch
):
    night(model, dataset, export="adapter")
    steps.clear()

    second = night(model, dataset)
    unused = run(model, prepare_dataset(dataset, model), max_steps=1).folder
    with monkeypatch.context() as later:
        later.setattr(retention, "time", SimpleNamespace(time=lambda: 4e9))
        assert store.entry_name(unused) in retention.prune(store, days=30)
    assert [len(store.keys(kind)) for kind in ("trainings", "exports")] == [1, 1]
    shutil.rmtree(store.root / "trainings")  # The export alone must be enough.
    third = night(model, dataset)

    assert steps == [1]
    assert (second.status, third.status) == ("succeeded", "unchanged")
    assert VersionHistory("colours").current().has_model


def test_in_a_bucket_another_machine_exports_again(
    model, dataset, bucket, steps, tmp_path, monkeypatch
):
    def on_machine(name, **settings):
        monkeypatch.setenv("KFP_FINETUNE_STORE", f"s3://{bucket.name}/store")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        data = prepare_dataset(dataset, model)
        return data, run(model, data, open_store(), **SHORT | settings)

    _, first = on_machine("first", export="merged")
    steps.clear()

    data, second = on_machine("second", export="adapter")

    assert steps == []
    assert plain_loss(data, model, second.adapter) == pytest.approx(first.record.best_loss, 1e-5)
