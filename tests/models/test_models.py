import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.families import LLAMA3_ROPE
from support.networks import assert_logits_equal_transformers, load_replica
from support.training import run
from transformers import AutoModelForCausalLM

from kfp_finetune.errors import ModelError
from kfp_finetune.models.network import AllWeights
from kfp_finetune.storage import download_model


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 4, "rms_norm_eps": 1e-2},
        {"head_dim": 16},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    ],
    ids=lambda shape: "-".join(shape) or "plain",
)
def test_logits_equal_transformers(tmp_path, shape):
    assert_logits_equal_transformers(tiny.make_model(tmp_path, **shape), 1e-4)


def test_logits_equal_transformers_with_a_config_from_transformers_4(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}
    (folder / "config.json").write_text(json.dumps(config))

    assert_logits_equal_transformers(folder, 1e-4)


def test_logits_equal_transformers_on_real_weights(smollm):
    assert_logits_equal_transformers(smollm, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-360M-Instruct", "distilbert/distilgpt2"])
def test_logits_equal_transformers_on_more_real_weights(session_store, name):
    replica = assert_logits_equal_transformers(
        download_model(f"hf://{name}", session_store).path, 1e-3
    )

    assert not replica.network.padded_reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "is an encoder"),
        ({"model_type": "t5"}, "is an encoder-decoder"),
        ({"model_type": "vit"}, "no causal language model of the model_type 'vit'"),
        ({"is_causal": False}, "see those after it"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantised \(awq\)"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "has the weight model.layers.1"),
        ({"vocab_size": 400}, r"calls for \[400, 32\]"),
        ({"tie_word_embeddings": True}, "differs from its embeddings"),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_model_that_would_be_built_wrongly_is_refused(model, tmp_path, change, words, backend):
    folder = shutil.copytree(model, tmp_path / "model")
    tiny.edit_json(folder / "config.json", **change)

    with pytest.raises(ModelError, match=words):
        load_replica(folder, backend=backend)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"novelty": 8}, "keys that are not understood (novelty)"),
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "'yarn'"),
    ],
)
def test_what_torchtune_would_build_wrongly_goes_to_transformers(tmp_path, details, change, words):
    assert_logits_equal_transformers(tiny.make_model(tmp_path, **change), 1e-4)

    assert any(line.startswith("Back end: transformers") and words in line for line in details)
    with pytest.raises(ModelError, match="Use backend=auto"):
        load_replica(tmp_path, backend="torchtune")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["config.json", "m.Q4_K_M.gguf"], "is in GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "and this as init_adapter"),
    ],
)
def test_a_repository_of_another_kind_is_told_what_it_is(tmp_path, names, words):
    for name in names:
        (tmp_path / name).write_text("{}")

    with pytest.raises(ModelError, match=words):
        download_model(tmp_path)


def test_a_models_own_code_runs_only_when_it_is_trusted(hub, model, data, tmp_path, monkeypatch):
    folder, sign = shutil.copytree(model, tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"""
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path("{sign}").touch()
class Config(LlamaConfig):
    model_type = "own"
class Model(LlamaForCausalLM):
    config_class = Config
""")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(folder / "config.json", model_type="own", auto_map=code)
    hub.publish("org/own", folder)
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )

    with pytest.raises(ModelError, match="set trust_remote_code"):
        run("hf://org/own", data)
    assert not sign.exists()
    trained = run("hf://org/own", data, trust_remote_code=True, max_steps=2)

    exported = AutoModelForCausalLM.from_pretrained(trained.model, trust_remote_code=True)
    assert type(exported).__name__ == "Model"
    assert reference.loss(exported, data.eval).item() == pytest.approx(trained.record.best_loss)


def test_a_tied_head_that_is_stored_twice_is_accepted(tmp_path):
    path = tiny.make_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path)

    assert_logits_equal_transformers(tmp_path, 1e-4)


def test_cut_off_weights_are_refused(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])

    with pytest.raises(ModelError, match="cut off"):
        load_replica(path.parent)


def test_only_a_training_names_its_back_end(model, messages):
    load_replica(model)
    load_replica(model, train=AllWeights())

    assert sum(line.startswith("Back end") for line in messages) == 1
