import itertools
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.families import FAMILIES
from support.training import curve, plain_loss, run, scores
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_finetune.data import prepare_dataset
from kfp_finetune.engine.replica import Replica
from kfp_finetune.engine.stopping import EarlyStopper
from kfp_finetune.errors import DataError, JobError, ModelError, TrainingError
from kfp_finetune.models import export
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.settings import DataSettings, TrainingSettings


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {"lora_rank": 3, "lora_alpha": 2.5, "lora_dropout": 0.1}),
        ({"attention_bias": True}, {"lora_targets": "k_proj,down_proj"}),
        ({"shard_size": "30KB"}, {"method": "full"}),
        ({"tie_word_embeddings": True}, {"method": "full"}),
    ],
)
def test_exports_reproduce_the_reported_loss_in_transformers_and_peft(
    tmp_path, data, shape, settings
):
    model = tiny.make_model(tmp_path, **shape)

    trained = run(model, data, **settings)

    record, found = trained.record, scores(model, trained.model, data, generate_samples=0)
    best = pytest.approx(record.best_loss, rel=1e-4)
    assert record.best_loss < record.base_loss == pytest.approx(plain_loss(data, model), rel=1e-5)
    assert found.base.loss == pytest.approx(record.base_loss, rel=1e-5)
    assert plain_loss(data, trained.model) == best
    assert found.tuned.loss == best
    if "method" in settings:
        assert trained.adapter is None
    else:
        assert plain_loss(data, model, trained.adapter) == best
        assert scores(model, trained.adapter, data, generate_samples=0).tuned.loss == best


def test_overfitting_stops_early_and_exports_the_best_step_not_the_last(model, overfitting):
    data = overfitting

    trained = run(model, data, max_steps=300, eval_steps=4, patience=3)

    record, held_out = trained.record, curve(trained, "eval_loss")
    assert record.stop_reason == "early_stopping"
    assert list(held_out) == list(range(0, record.steps + 1, 4))
    assert 0 < record.best_step == min(held_out, key=held_out.get) == record.steps - 12
    assert plain_loss(data, trained.model) == pytest.approx(held_out[record.best_step], rel=1e-4)
    assert held_out[record.steps] > held_out[record.best_step] * 1.001


@pytest.mark.parametrize(
    ("patience", "min_delta", "losses", "stops_after", "best"),
    [
        (2, 0, [2.0, 1.4, 1.5, 1.6, 1.0], 3, 1),
        (2, 0, [2.0, 2.0, 2.0, 1.0], 2, 0),
        (0, 0, [2.0, 2.1, 2.2, 2.3], None, 0),
        (2, 0.1, [2.0, 1.99, 1.98, 1.0], 2, 2),
        (2, 0.1, [2.0, 1.94, 1.88, 1.82, 1.76], None, 4),
    ],
)
def test_patience_and_min_delta(patience, min_delta, losses, stops_after, best):
    stopper, stopped = EarlyStopper(patience=patience, min_delta=min_delta), None

    for step, loss in enumerate(losses):
        stopper.record(step, loss)
        if stopper.should_stop:
            stopped = step
            break

    assert (stopped, stopper.best_step) == (stops_after, best)


def test_every_epoch_has_every_row_once_in_a_new_order():
    schedule = Schedule(rows=10, batch_size=4, steps=6, eval_steps=4, peak_learning_rate=1, seed=0)

    first, second = (
        [i for s in steps for i in schedule.row_indices(s)] for steps in ((1, 2, 3), (4, 5, 6))
    )

    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [step for step in range(1, 7) if schedule.evaluates_after(step)] == [4, 6]
    assert all(0 < schedule.learning_rate(step) <= 1 for step in range(1, 7))


def test_max_steps_decides_over_epochs(data):
    report = data.report.model_copy(update={"train_rows": 100, "eval_rows": 10})

    by_epochs = resolve(TrainingSettings(epochs=2), report)
    by_steps = resolve(TrainingSettings(epochs=2, max_steps=1000), report)

    assert (by_epochs.max_steps, by_epochs.eval_steps) == (26, 2)
    assert (by_steps.max_steps, by_steps.eval_steps) == (1000, 50)


def test_the_same_inputs_are_trained_once_and_the_seed_decides_the_result(model, data):
    first, again, other = (run(model, data, seed=seed, lora_dropout=0.1) for seed in (1, 1, 2))
    assert again.record == first.record
    shutil.rmtree(first.folder)

    repeated = run(model, data, seed=1, lora_dropout=0.1)

    assert repeated.record.best_loss == again.record.best_loss != other.record.best_loss


def test_a_model_altered_in_place_is_trained_anew(model, data, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    before = run(folder, data, max_steps=1).record
    altered = reference.load(model)
    altered.lm_head.weight.data *= 0.5
    altered.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)

    after = run(folder, data, max_steps=1).record

    assert before.base_loss != after.base_loss == pytest.approx(plain_loss(data, folder), rel=1e-5)


def test_data_made_for_another_tokenizer_is_refused(data, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["teal"])

    with pytest.raises(ModelError, match="another vocabulary or chat template"):
        run(tiny.make_model(tmp_path, tokenizer=tokenizer), data)


def test_a_tokenizer_that_splits_words_otherwise_is_refused(model, data, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / "tokenizer.json"
    tiny.edit_json(path, model=json.loads(path.read_text())["model"] | {"merges": []})

    with pytest.raises(ModelError, match="another vocabulary"):
        run(path.parent, data)


def test_a_lone_process_keeps_to_a_deadline_too(model, data):
    with pytest.raises(JobError, match="deadline_hours"):
        run(model, data, max_steps=10**6, deadline_hours=1e-4)


@pytest.mark.parametrize("family", ["Llama 3", "Gemma 2", "Qwen3", "GPT-2"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_diverging_run_fails_with_the_cause(dataset, tmp_path, family, method):
    """Whether an overflow ends in NaN or in zeros depends on the model and on the processor."""
    model = FAMILIES[family].make(tmp_path)
    data = prepare_dataset(dataset, model)

    for rate in (1e6, 1e12, 1e30):
        with pytest.raises(TrainingError, match=r"is (nan|inf|0) at step \d+.*Lower learning_rate"):
            run(model, data, method=method, learning_rate=rate, patience=0)


@pytest.mark.parametrize("family", ["Llama 3", "Qwen3"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_model_that_dies_in_its_last_update_is_not_the_best(dataset, tmp_path, family, method):
    """Its logits are all 0, which scores better than these random models do."""
    model = FAMILIES[family].make(tmp_path)
    data = prepare_dataset(dataset, model)

    with pytest.raises(TrainingError, match=r"at step 1: training has diverged") as failure:
        run(model, data, method=method, learning_rate=1e6, max_steps=1)

    assert "best checkpoint" not in str(failure.value)


def test_a_living_model_that_scores_like_guessing_trains_on_unchanged(
    model, data, other_store, monkeypatch
):
    settings = {"eval_steps": 1, "max_steps": 3, "patience": 0, "lora_dropout": 0.1}
    plain = run(model, data, **settings)
    monkeypatch.setattr(Replica, "mean_loss", lambda self, _: math.log(self.network.vocabulary))

    guessing = run(model, data, other_store, **settings)

    assert guessing.record.best_loss != plain.record.best_loss
    assert curve(guessing, "grad_norm") == curve(plain, "grad_norm")


def scale_from_call(monkeypatch, first, method, factor):
    """Multiply what a method of the replica returns, from one call on."""
    real, calls = getattr(Replica, method), itertools.count(1)
    monkeypatch.setattr(
        Replica, method, lambda *given: real(*given) * (factor if next(calls) >= first else 1)
    )


def test_rows_that_are_known_by_heart_may_have_no_gradient(model, data, monkeypatch):
    scale_from_call(monkeypatch, 2, "backward", 0)
    scale_from_call(monkeypatch, 2, "clip_gradients", 0)

    norms = curve(run(model, data, max_steps=3), "grad_norm")

    assert [norm == 0 for norm in norms.values()] == [False, True, True]


@pytest.mark.parametrize(("method", "factor"), [("backward", torch.nan), ("clip_gradients", 0)])
def test_a_run_that_diverges_late_keeps_its_best_checkpoint(
    model, data, monkeypatch, method, factor
):
    scale_from_call(monkeypatch, 8, method, factor)

    with pytest.raises(TrainingError, match=rf"is {factor} at step 8.*of step 6") as failure:
        run(model, data, eval_steps=3)

    kept = Path(re.search(r"is in (.*)\.$", str(failure.value))[1])
    assert plain_loss(data, kept / "model") < plain_loss(data, model)


@pytest.mark.parametrize("value", [torch.nan, 0.0])
def test_a_damaged_base_model_is_blamed_not_the_learning_rate(model, data, tmp_path, value):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": torch.full((32,), value)}, path)

    with pytest.raises(ModelError, match="before any training"):
        run(path.parent, data)


@pytest.mark.parametrize("method", ["backward", "clip_gradients"])
def test_a_first_step_that_is_not_finite_is_not_the_learning_rates_doing(
    model, data, monkeypatch, method
):
    scale_from_call(monkeypatch, 1, method, torch.nan)

    with pytest.raises(ModelError, match="is nan before any training"):
        run(model, data)


def test_a_score_that_is_not_finite_after_one_update_is_the_learning_rates_doing(
    model, data, monkeypatch
):
    scale_from_call(monkeypatch, 2, "mean_loss", torch.nan)

    with pytest.raises(TrainingError, match=r"held-out loss is nan at step 1.*Lower learning_rate"):
        run(model, data, eval_steps=1)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_bf16_trains_like_fp32_and_exports_bf16(model, data, method):
    exact, mixed = (run(model, data, method=method, dtype=dtype) for dtype in ("fp32", "bf16"))

    assert AutoModelForCausalLM.from_pretrained(exact.model).dtype == torch.float32
    assert AutoModelForCausalLM.from_pretrained(mixed.model).dtype == torch.bfloat16
    assert mixed.record.best_loss == pytest.approx(exact.record.best_loss, rel=0.05)
    reported = scores(model, mixed.model, data, dtype="bf16", generate_samples=2).tuned.loss
    assert plain_loss(data, mixed.model) == pytest.approx(reported, rel=0.02)


def test_export_writes_only_what_is_asked_for_and_shards_a_large_model(model, data, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)

    merged, adapter = (run(model, data, export=what) for what in ("merged", "adapter"))

    assert (merged.adapter, adapter.model) == (None, None)
    assert len(list(merged.model.glob("model-*.safetensors"))) > 2
    assert plain_loss(data, merged.model) == pytest.approx(plain_loss(data, model, adapter.tuned))


@pytest.mark.parametrize(
    "template", [tiny.CHATML, None], ids=["end-of-turn-is-not-eos", "no-template"]
)
def test_the_export_answers_and_stops_in_plain_transformers_as_evaluated(
    dataset, tmp_path, template
):
    model = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(template, eos="</s>"))
    data = prepare_dataset(dataset, model, DataSettings(eval_fraction=0.2))
    trained = run(model, data, method="full", max_steps=80, patience=0)

    found = scores(model, trained.model, data, generate_samples=100)

    tokenizer, plain = AutoTokenizer.from_pretrained(trained.model), reference.load(trained.model)
    assert (found.base.exact_match, found.tuned.exact_match) == (0, 1)
    assert len(found.samples) == len(data.eval)
    for sample in found.samples:
        turns = [{"role": "user", "content": sample.question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = reference.answer(plain, prompt, max_new_tokens=20)
        expected = tiny.COLOURS[sample.question.split()[-1]]
        assert tokenizer.decode(answer[:-1]) == sample.tuned == sample.reference == expected


def test_tool_calls_train_under_the_default_template_which_the_export_then_has(model, tmp_path):
    tools = [{"type": "function", "function": {"name": "paint"}}]
    call = {"role": "assistant", "tool_calls": [{"name": "paint", "arguments": {"coats": 2}}]}
    rows = [
        {"messages": [{"role": "user", "content": f"wall {i}"}, call], "tools": tools}
        for i in range(9)
    ]
    path = tiny.write_jsonl(tmp_path / "a", rows)
    with pytest.raises(DataError, match=r"drops the tools \(chat_template=default"):
        prepare_dataset(path, model)
    data = prepare_dataset(path, model, DataSettings(chat_template="default"))

    trained = run(model, data)

    (sample,) = scores(model, trained.model, data, generate_samples=1).samples
    tokenizer = AutoTokenizer.from_pretrained(trained.model)
    asked = [{"role": "user", "content": sample.question}]
    assert sample.reference == '{"name": "paint", "arguments": {"coats": 2}}'
    assert sample.prompt == tokenizer.apply_chat_template(
        asked, tools=tools, add_generation_prompt=True, tokenize=False
    )


def test_an_adapter_names_the_commit_of_its_base(hub, model, data):
    commit = hub.publish("org/m", model)

    adapter = run("hf://org/m", data, max_steps=2).adapter

    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/m", commit)
