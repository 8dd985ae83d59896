"""A whole fine-tune exports what it has measured, as Transformers and PEFT load it."""

import json

import pytest
import torch
from support import reference, tiny
from support.training import plain_loss, run, scores
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_finetune.data import prepare_dataset
from kfp_finetune.errors import DataError
from kfp_finetune.models import export
from kfp_finetune.settings import DataSettings


@pytest.mark.integration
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


@pytest.mark.integration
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


@pytest.mark.integration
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


@pytest.mark.integration
def test_tool_calls_train_under_the_default_template_which_the_export_then_has(model, tmp_path):
    tools = [{"type": "function", "function": {"name": "paint"}}]
    call = {"role": "assistant", "tool_calls": [{"name": "paint", "arguments": {"coats": 2}}]}
    rows = [
        {"messages": [{"role": "user", "content": f"wall {i}"}, call], "tools": tools}
        for i in range(9)
    ]
    path = tiny.write_jsonl(tmp_path / "a", rows)
    with pytest.raises(DataError, match=r"drops the tools \(chat_template=default [^)]*\)\.$"):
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
