import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import reference, tiny
from support.networks import load_replica

from kfp_finetune.data.trie import build_trie
from kfp_finetune.errors import ModelError
from kfp_finetune.training.attention import TrieAttention

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@torch.no_grad()
def assert_logits_equal_transformers(folder, tolerance):
    ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 200, dtype=np.int32)
    network, trie = load_replica(folder).network, build_trie([ids])
    tokens, positions = torch.tensor(trie.tokens), torch.tensor(trie.positions)

    logits = network(tokens, positions, TrieAttention(trie, network.device), positions, F.linear)

    expected = reference.load(folder)(tokens[None]).logits[0]
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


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
        {"shard_size": "30KB"},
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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "only the Llama family"),
        ({"sliding_window": 8}, r"not understood \(sliding_window\)"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"num_hidden_layers": 1}, "has the weight model.layers.1"),
        ({"vocab_size": 400}, r"calls for \[400, 32\]"),
        ({"tie_word_embeddings": True}, "differs from its embeddings"),
    ],
)
def test_a_model_that_would_be_built_wrongly_is_refused(model, tmp_path, change, words):
    folder = shutil.copytree(model, tmp_path / "model")
    tiny.edit_json(folder / "config.json", **change)

    with pytest.raises(ModelError, match=words):
        load_replica(folder)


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
