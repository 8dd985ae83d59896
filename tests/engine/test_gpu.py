"""The GPU's path: as far as a CPU can run it, and whole under `make test-gpu`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.families import FAMILIES, branching_rows
from support.networks import load_replica
from support.training import curve, plain_loss, run, scores
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_mask

from kfp_finetune.data.trie import build_trie
from kfp_finetune.engine import probing
from kfp_finetune.engine.attention import flex
from kfp_finetune.engine.attention.sdpa import SdpaTrieAttention
from kfp_finetune.engine.replica import Replica
from kfp_finetune.models import kernels
from kfp_finetune.models.network import AllWeights, AttentionSpec

CPU = torch.device("cpu")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def uncompiled(monkeypatch):
    for module in (flex, kernels):
        monkeypatch.setattr(module, "compile_once", lambda function: function)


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

    probing.probe_gpu_kernels(replica)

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
    probing.probe_gpu_kernels(training)
    monkeypatch.setattr(flex, "compile_once", lambda _: lambda q, *_, **__: q)
    scoring = load_replica(model)
    probing.probe_gpu_kernels(scoring)

    assert training.attention is scoring.attention is Replica.attention
    first, second = (line for line in messages if line.startswith("Not using FlexAttention"))
    assert "NotImplementedError" in first
    assert "its results differ" in second


@pytest.mark.slow
def test_compiled_kernels_match_the_plain_ones_and_new_sizes_compile_nothing(model, data, messages):
    replica, rows = load_replica(model, train=AllWeights()), data.train
    expected = replica.backward(rows[:9]), replica.clip_gradients(1e9)
    replica.network.compile_kernels = True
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


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("name", ["Llama 3", "Gemma 2", "Qwen3"])
@pytest.mark.parametrize("method", ["lora", "qdora", "full"])
def test_a_gpu_trains_as_a_cpu_does(tmp_path, data, other_store, messages, name, method):
    model, given = (
        FAMILIES[name].make(tmp_path, head_dim=16),
        {"method": method, "learning_rate": 1e-3},
    )
    on_cpu = run(model, data, other_store, gpus_per_node=0, **given)

    exact, mixed = (run(model, data, dtype=dtype, **given) for dtype in ("fp32", "bf16"))

    assert (exact.record.device, [m for m in messages if m.startswith("Not using")]) == ("cuda", [])
    assert curve(exact, "loss") == pytest.approx(curve(on_cpu, "loss"), rel=1e-3)
    assert curve(mixed, "loss") == pytest.approx(curve(on_cpu, "loss"), rel=0.05)
    reported = scores(model, exact.model, data, dtype="fp32").tuned.loss
    assert reported == pytest.approx(plain_loss(data, exact.model), rel=1e-3)
