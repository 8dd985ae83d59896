"""The kernels of the GPU's path, as far as a CPU can run or trace them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.families import FAMILIES, branching_rows
from support.networks import assert_same_gradients, load_replica, pair
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention
from torch.nn.attention.flex_attention import create_mask

from kfp_finetune.data.trie import build_trie
from kfp_finetune.engine import kernel_probing
from kfp_finetune.engine.attention import flex
from kfp_finetune.engine.attention.sdpa import SdpaTrieAttention
from kfp_finetune.engine.replica import Replica
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.models import compiler
from kfp_finetune.models.network import AllWeights, AttentionSpec

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiler, "compile_once", lambda function: function)


@pytest.fixture
def traced(monkeypatch):
    """Have torch.compile trace both passes, as on any device, but generate no code."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, dynamic=True, backend="aot_eager"))
    # FlexAttention refuses gradients on a CPU, for which it has no kernel.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiler.compile_once.cache_clear()
    yield
    compiler.compile_once.cache_clear()
    torch.compiler.reset()


def graphs():
    return counters["stats"]["unique_graphs"]


RUNS = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 50, 140, 300])), min_size=1, max_size=3
)


@settings(max_examples=25)
@given(
    st.lists(RUNS, min_size=1, max_size=4),
    st.sampled_from([0, 200]),
    st.sampled_from([None, 90, 300]),
)
def test_the_block_mask_lists_every_visible_pair_and_calls_no_tile_whole_that_is_not(
    runs, past, window
):
    rows = [np.concatenate([np.full(n, token, np.int32) for token, n in row]) for row in runs]
    trie = build_trie(rows)
    expected = np.zeros((len(trie.tokens), past + len(trie.tokens)), bool)
    for path in trie.paths:
        ancestors = np.concatenate([np.arange(past), past + path])
        for place, token in enumerate(path, past + 1):
            expected[token, ancestors[max(0, place - (window or place)) : place]] = True

    mask = flex.FlexTrieAttention(trie, CPU, past).block_mask(window)

    def pairs(counts, indices):
        tiles = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            tiles[row, indices[0, 0, row, :count]] = True
        return tiles.repeat_interleave(flex.TILE, 0).repeat_interleave(flex.TILE, 1)

    by_rule = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device="cpu")[0, 0]
    seen = pairs(mask.full_kv_num_blocks, mask.full_kv_indices)
    seen |= pairs(mask.kv_num_blocks, mask.kv_indices) & by_rule
    assert np.array_equal(seen[: len(expected), : expected.shape[1]], expected)
    assert not seen[:, expected.shape[1] :].any()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["Llama 3", "Gemma 2", "Gemma 3"])
def test_the_loss_through_flexattention_equals_the_plain_one(tmp_path, uncompiled, name):
    folder, rows = FAMILIES[name].make(tmp_path), branching_rows()
    replica = load_replica(folder, micro_batch_tokens=40)

    kernel_probing.probe_gpu_kernels(replica, choose_backend(folder))

    assert replica.attention is flex.FlexTrieAttention
    assert replica.mean_loss(rows) == pytest.approx(
        reference.loss(reference.load(folder), rows).item(), rel=1e-5
    )


def test_a_kernel_that_fails_or_is_wrong_is_left_out_with_a_warning(
    model, uncompiled, messages, monkeypatch
):
    training = load_replica(
        model, train=AllWeights()
    )  # On a CPU, FlexAttention has no backward pass.
    kernel_probing.probe_gpu_kernels(training, choose_backend(model))
    monkeypatch.setattr(flex, "flex_attention", lambda q, *_, **__: q)
    scoring = load_replica(model)
    kernel_probing.probe_gpu_kernels(scoring, choose_backend(model))

    assert training.attention is scoring.attention is Replica.attention
    first, second = (line for line in messages if line.startswith("Not using FlexAttention"))
    assert "NotImplementedError" in first
    assert "its results differ" in second


@pytest.mark.slow
def test_compiled_kernels_match_the_plain_ones_and_new_sizes_compile_nothing(model, data, messages):
    replica, rows = load_replica(model, train=AllWeights()), data.train
    expected = replica.backward(rows[:9]), replica.clip_gradients(1e9)
    replica.network.compile_kernels()
    for count in (3, 5):
        replica.backward(rows[:count])
    compiled = counters["stats"]["unique_graphs"]
    replica.network.zero_grad()

    found = replica.backward(rows[:9]), replica.clip_gradients(1e9)

    assert found == pytest.approx(expected, rel=1e-4)
    assert counters["stats"]["unique_graphs"] == compiled > 0


@pytest.mark.slow
def test_the_compiled_flexattention_kernel_equals_the_plain_attention():
    draw, rule = np.random.default_rng(0), AttentionSpec(scale=0.2, sliding_window=200)
    shared = draw.integers(0, 9, 260)
    trie = build_trie(
        [np.append(shared, draw.integers(0, 9, n)).astype(np.int32) for n in (5, 300, 90)]
    )
    q, k, v = (torch.randn(heads, len(trie.tokens), 16) for heads in (4, 2, 2))

    found = flex.FlexTrieAttention(trie, CPU)(0, q, k, v, rule)

    torch.testing.assert_close(found, SdpaTrieAttention(trie, CPU)(0, q, k, v, rule))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gemma 2", "Qwen3"])
def test_a_step_is_traced_whole_and_later_steps_compile_nothing(tmp_path, traced, messages, name):
    """Gemma 2 has a soft cap in FlexAttention. Qwen3 has its blocks compiled."""
    folder, rows = FAMILIES[name].make(tmp_path), branching_rows()
    replica, plain, theirs = pair(folder, "qlora", micro_batch_tokens=100)
    reference.loss(plain, rows).backward()

    kernel_probing.probe_gpu_kernels(replica, choose_backend(folder))
    replica.backward(rows)

    assert [line for line in messages if line.startswith("Not using")] == []
    assert getattr(replica.network, "compiles_blocks", False) == (name == "Qwen3")
    assert_same_gradients(replica.weights, theirs)
    compiled = graphs()
    replica.backward([type(row)(row.ids[3:], np.append(False, row.learned[4:])) for row in rows])
    assert graphs() == compiled


@pytest.mark.integration
def test_a_compiled_layer_keeps_its_nf4_weight_packed_for_the_backward_pass(model, traced):
    layer = pair(model, "qlora")[0].network.layers[0].mlp.w1
    saved = []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiler.compile_once(type(layer).forward)(layer, torch.randn(7, 32, requires_grad=True))

    assert any(x.dtype == torch.uint8 for x in saved)
    assert max(x.numel() for x in saved if x.is_floating_point()) < 32 * 48


@pytest.mark.integration
def test_a_variant_that_fails_to_compile_runs_eagerly_unless_it_is_on_trial(monkeypatch, traced):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda f, **_: torch._dynamo.optimize(broken)(f))
    double = compiler.compile_once(lambda x: 2 * x)

    with compiler.on_trial(), pytest.raises(RuntimeError, match="no compiler"):
        double(torch.ones(2))
    assert double(torch.ones(2)).tolist() == [2, 2]
