"""Every family and method in docs/models.md, against Transformers and PEFT."""

import re

import pytest
import torch
from support import reference, tiny
from support.families import FAMILIES, LONG_ROPE, branching_rows
from support.networks import (
    assert_logits_equal_transformers,
    assert_same_gradients,
    integration,
    load_replica,
    pair,
)
from support.processes import ROOT
from support.training import plain_loss, run, scores

from kfp_finetune.data import prepare_dataset
from kfp_finetune.engine.generation import generate
from kfp_finetune.models import transformers_backend

OTHER_METHODS = ["full", "qlora", "dora", "qdora"]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    family = FAMILIES[request.param]
    return family, family.make(tmp_path_factory.mktemp("family"))


def test_logits_and_greedy_answers_equal_transformers(family, messages, details):
    family, folder = family

    replica = assert_logits_equal_transformers(folder, 2e-4)

    assert any(line.startswith(f"Back end: {family.backend} (") for line in details)
    assert any("Taking the padded path" in line for line in messages) == family.is_padded
    prompts, plain = [row.ids[:90] for row in branching_rows()[1:]], reference.load(folder)
    assert generate(replica, prompts, max_new_tokens=12, stop_tokens=[1]) == [
        reference.answer(plain, prompt, max_new_tokens=12, eos_token_id=[1]) for prompt in prompts
    ]


@pytest.mark.parametrize("method", ["lora", *map(integration, OTHER_METHODS)])
def test_gradients_equal_the_plain_ones(family, method):
    _, folder = family
    replica, plain, theirs = pair(folder, method)
    rows = branching_rows()
    expected = reference.loss(plain, rows)
    expected.backward()

    for replica.micro_batch_tokens, replica.network.activation_checkpointing in (
        (1000, False),
        (40, True),
    ):
        replica.network.zero_grad()
        assert replica.backward(rows) == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(replica.weights, theirs)


@pytest.mark.integration
@pytest.mark.parametrize("method", ["lora", *OTHER_METHODS])
def test_the_export_has_the_reported_loss(family, dataset, method):
    _, folder = family
    data = prepare_dataset(dataset, folder)

    trained = run(folder, data, method=method, max_steps=3, eval_steps=3, learning_rate=3e-3)

    best = pytest.approx(trained.record.best_loss, rel=1e-4)
    assert plain_loss(data, trained.model) == best
    if method in ("lora", "dora"):
        assert plain_loss(data, folder, trained.adapter) == best
    if method == "dora":
        assert scores(folder, trained.adapter, data, generate_samples=0).tuned.loss == best


def test_the_docs_list_exactly_the_families_that_are_tested():
    table = re.findall(
        r"^\| ([^|]+) \| (torchtune|Transformers) \| (Fast|Padded)",
        (ROOT / "docs/models.md").read_text(),
        re.M,
    )

    listed = {
        name: (backend.lower(), path == "Padded")
        for names, backend, path in table
        for name in names.split(", ")
    }

    assert listed == {name: (each.backend, each.is_padded) for name, each in FAMILIES.items()}


@pytest.mark.parametrize("name", ["Llama 3", "Gemma 2", "Phi-4"])
def test_the_transformers_back_end_takes_a_torchtune_family_too(name, tmp_path, details):
    assert_logits_equal_transformers(FAMILIES[name].make(tmp_path), 2e-4, backend="transformers")

    assert "Back end: transformers (as set)." in details
    assert not any("padded path" in line for line in details)


def test_rows_on_both_sides_of_a_long_rope_each_get_their_own_factors(tmp_path):
    shape = {"rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": 100}
    folder, rows = FAMILIES["Phi-4"].make(tmp_path, **shape), branching_rows()

    loss = load_replica(folder, longest_row=161).mean_loss(rows)

    assert loss == pytest.approx(reference.loss(reference.load(folder), rows).item(), rel=1e-5)


def test_a_leak_that_no_flag_announces_is_found_by_trying(tmp_path, monkeypatch, messages):
    monkeypatch.setattr(
        transformers_backend.TransformersNetwork, "_known_padded_reason", lambda self: ""
    )

    assert_logits_equal_transformers(FAMILIES["LFM2"].make(tmp_path), 2e-4)

    assert any("padded path" in line for line in messages)


def test_a_model_that_attends_twice_in_a_layer_takes_the_padded_path(tmp_path, messages):
    assert_logits_equal_transformers(tiny.make_model(tmp_path, model_type="diffllama"), 2e-4)

    assert any("attends more than once" in line for line in messages)


def test_a_head_whose_result_is_changed_in_an_unknown_way_is_not_bypassed(tmp_path, messages):
    folder = tiny.make_model(
        tmp_path,
        model_type="falcon_h1",
        lm_head_multiplier=0.5,
        mamba_d_ssm=32,
        mamba_n_heads=4,
        mamba_d_state=4,
        mamba_chunk_size=16,
    )

    assert_logits_equal_transformers(folder, 2e-4)

    assert any("output head runs on every token" in line for line in messages)


@pytest.mark.integration
def test_a_model_that_also_takes_images_trains_only_its_text_part(tmp_path, data):
    from transformers import AutoConfig, AutoModelForCausalLM

    text = AutoConfig.from_pretrained(FAMILIES["Gemma 3"].make(tmp_path)).to_dict()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    adapted, whole = (
        run(tmp_path, data, method=method, max_steps=3) for method in ("lora", "full")
    )

    assert plain_loss(data, tmp_path, adapted.adapter) == pytest.approx(
        adapted.record.best_loss, rel=1e-4
    )
    assert plain_loss(data, whole.model) == pytest.approx(whole.record.best_loss, rel=1e-4)
    before, after = (
        reference.load(f).model.vision_tower.state_dict() for f in (tmp_path, whole.model)
    )
    torch.testing.assert_close(before, after, atol=0, rtol=0)
