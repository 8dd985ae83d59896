"""The savings are exact: the fast path against Transformers and PEFT, one row at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import networks, reference, tiny, tokens
from support.families import FAMILIES, branching_rows
from support.networks import assert_same_gradients, integration, load_replica
from torch.nn.functional import scaled_dot_product_attention

from kfp_finetune.data import TokenRow
from kfp_finetune.data.trie import build_trie, group_rows, share_rows
from kfp_finetune.engine import loss
from kfp_finetune.engine.attention.onednn import OneDnnTrieAttention
from kfp_finetune.engine.generation import generate
from kfp_finetune.engine.lockstep import lockstep_schedule
from kfp_finetune.engine.passes import trie_passes
from kfp_finetune.models.network import AllWeights, AttentionSpec, LoraSpec

TOKENIZER = tiny.make_tokenizer()
# Few texts, so that rows often agree; long ones, so that rows fill several attention blocks.
TEXT = st.sampled_from(["sky", "sky blue", "sky green", "coal", "x" * 70, "x" * 150 + " sky"])


@st.composite
def conversations(draw):
    """Lists of alternating user and assistant texts, some of which begin as earlier ones do."""
    rows = []
    for _ in range(draw(st.integers(1, 6))):
        earlier = draw(st.sampled_from([[], *rows]))
        kept = earlier[: draw(st.integers(0, len(earlier)))]
        texts = kept + draw(st.lists(TEXT, min_size=max(0, 2 - len(kept)), max_size=3))
        rows.append(texts[: min(6, len(texts) // 2 * 2)])
    return rows


def encode(texts):
    roles = ("user", "assistant")
    turns = [[{"role": roles[i % 2], "content": t} for i, t in enumerate(row)] for row in texts]
    return [tokens.encode(TOKENIZER, row) for row in turns]


@pytest.fixture(scope="module", params=["lora", *map(integration, ["full", "full-tied"])])
def pair(request, tmp_path_factory, either_library):
    tied = "tied" in request.param
    folder = tiny.make_model(tmp_path_factory.mktemp("m"), tie_word_embeddings=tied)
    return networks.pair(folder, request.param.removesuffix("-tied"))


def backward(replica, rows, budget):
    replica.network.zero_grad()
    replica.micro_batch_tokens = budget
    return replica.backward(rows)


@pytest.mark.integration
@settings(max_examples=25)
@given(texts=conversations(), budget=st.sampled_from([1, 100, 10_000]))
@example(texts=[["sky", "coal"]] * 3, budget=10_000).via("equal rows")
@example(texts=[["sky", "coal", "sky", "sky"], ["sky", "coal"]], budget=10_000).via("a prefix")
@example(texts=[["sky", "coal"], ["sky", "sky"], ["sky", "sky blue"]], budget=10_000).via(
    "branches"
)
def test_loss_and_every_gradient_equal_the_plain_computation(pair, texts, budget):
    replica, plain, theirs = pair
    rows = encode(texts)
    plain.zero_grad()
    expected = reference.loss(plain, rows)
    expected.backward()

    value = backward(replica, rows, budget)

    assert value == pytest.approx(expected.item(), rel=1e-5)
    assert replica.mean_loss(rows) == pytest.approx(value, rel=1e-5)
    assert_same_gradients(replica.weights, theirs)


@pytest.mark.parametrize("method", ["full", "lora", "qdora"])
@pytest.mark.parametrize("name", ["Qwen2", "Phi-4", "GPT-2"])
def test_biases_fused_layers_and_packed_weights_under_either_library(
    either_library, name, method, tmp_path
):
    replica, plain, theirs = networks.pair(FAMILIES[name].make(tmp_path), method)
    reference.loss(plain, branching_rows()).backward()

    backward(replica, branching_rows(), 100)

    assert_same_gradients(replica.weights, theirs)


@pytest.mark.parametrize("budget", [1, 40, 150])
def test_gradients_do_not_depend_on_the_micro_batch_or_the_head_chunk(
    pair, data, budget, monkeypatch
):
    rows = [*data.train[:12], *encode([["sky", "x" * 90]])]
    whole = backward(pair[0], rows, 100_000)
    expected = {name: SimpleNamespace(grad=w.grad) for name, w in pair[0].weights.items()}
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)

    value = backward(pair[0], rows, budget)

    assert value == pytest.approx(whole, rel=1e-5)
    assert_same_gradients(pair[0].weights, expected)


@pytest.mark.parametrize(
    ("budget", "parallelism"),
    [(1000, "ddp"), (6, "ddp"), (6, "fsdp")],
    ids=["one-pass", "held", "sharded"],
)
def test_only_distinct_prefixes_are_computed_and_only_learned_positions_reach_the_head(
    model, budget, parallelism
):
    settings, sizes = {"micro_batch_tokens": budget, "parallelism": parallelism}, []
    replica = load_replica(model, train=AllWeights(), **settings)
    for module in (replica.network.tok_embeddings, replica.network.norm):
        module.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    learned = np.arange(103) == 101
    rows = [TokenRow(np.array([*range(100), last, 5, 6], np.int32), learned) for last in range(8)]

    replica.backward(rows)

    assert (sum(sizes[0::2]), sum(sizes[1::2])) == (100 + 8, 8)
    assert len(sizes) == (2 if budget == 1000 else 8)


@pytest.mark.parametrize("train", [AllWeights(), LoraSpec(rank=4, alpha=8)], ids=["full", "lora"])
def test_the_chosen_library_does_the_products_and_the_attention(model, either_library, train):
    replica = load_replica(model, train=train)

    with torch.profiler.profile() as profile:
        replica.backward(encode([["sky", "coal"]]))

    called = {event.key for event in profile.key_averages()}
    fused = {"aten::mm", "aten::scaled_dot_product_attention"}
    assert ("mkldnn::_linear_pointwise" in called) == (either_library == "onednn")
    assert called & fused == (set() if either_library == "onednn" else fused)


@settings(max_examples=40)
@given(
    texts=conversations(),
    past=st.sampled_from([0, 5]),
    window=st.sampled_from([None, 1, 40]),
    key_heads=st.sampled_from([1, 2, 4]),
)
def test_attention_over_a_trie_equals_that_over_each_row(
    either_library, texts, past, window, key_heads
):
    trie = build_trie([row.ids for row in encode(texts)])
    size, random = len(trie.tokens), torch.Generator().manual_seed(0)
    shapes = [(4, size, 8), (key_heads, past + size, 8), (key_heads, past + size, 6)]
    q, k, v = (torch.randn(shape, generator=random, requires_grad=True) for shape in shapes)
    weights = torch.randn(size, 4, 6, generator=random)
    expected = torch.zeros_like(weights)
    for path in trie.paths:
        keys, at = np.r_[:past, past + path], torch.arange(past + len(path))
        seen = (at <= at[past:, None]) & (at > at[past:, None] - (window or len(at)))
        expected[path] = scaled_dot_product_attention(
            q[:, path], k[:, keys], v[:, keys], seen, scale=0.3, enable_gqa=True
        ).transpose(0, 1)

    found = OneDnnTrieAttention(trie, q.device, past)(
        0, q, k, v, AttentionSpec(scale=0.3, sliding_window=window)
    )

    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x, (q, k, v), weights) for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


ROWS = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=6), min_size=1)


@given(rows=ROWS, budget=st.integers(1, 12))
def test_a_trie_has_each_prefix_once_and_groups_keep_to_the_budget(rows, budget):
    arrays = [np.array(row, np.int32) for row in rows]

    trie, groups = build_trie(arrays), group_rows(arrays, budget)

    assert len(trie.tokens) == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    assert [trie.tokens[path].tolist() for path in trie.paths] == rows
    assert sorted(index for group in groups for index in group) == list(range(len(rows)))
    for group in groups:
        assert len(group) == 1 or len(build_trie([arrays[i] for i in group]).tokens) <= budget


@given(shares=st.lists(st.just([]) | conversations(), min_size=1, max_size=3))
def test_ranks_in_lockstep_go_the_same_way_and_each_keeps_its_own_order(shares):
    passes = [trie_passes(encode(texts), 100) for texts in shares]

    moves = lockstep_schedule(passes)

    assert len({tuple(move.is_forward for move in each) for each in moves}) == 1
    for own, each in zip(passes, moves, strict=True):
        assert [move for move in each if not move.is_dummy] == lockstep_schedule([own])[0]
        assert sum(move.is_forward and not move.is_dummy for move in each) == len(own)
        waiting = np.cumsum([0, *(1 if move.is_forward else -1 for move in each if move.is_dummy)])
        assert waiting.min() == waiting[-1] == 0


def test_the_worked_examples_in_the_docstrings_are_right():
    trie = build_trie([np.array(row, np.int32) for row in ([1, 2, 3], [1, 2, 4, 5], [6, 7])])
    assert trie.positions.tolist() == [0, 1, 2, 2, 3, 0, 1]
    assert trie.ends.tolist() == [5, 5, 3, 5, 5, 7, 7]

    rows = [
        TokenRow(np.array([0] * 100 + [n] * 41, np.int32), np.ones(141, bool)) for n in (1, 2, 3, 4)
    ]
    passes = trie_passes(rows, 200)
    found = [(len(each.rows), each.start, each.stop, each.releases) for each in passes]
    assert found == [(4, 0, 100, 0), (2, 100, None, 0), (2, 100, None, 1)]

    schedules = lockstep_schedule([passes, trie_passes(rows[:1], 200)])
    assert [op.is_forward for op in schedules[0]] == [True, True, False, True, False, False]
    assert [op.is_dummy for op in schedules[1]] == [False, True, False, True, True, True]
    assert not any(op.is_dummy for op in schedules[0])


def test_rows_are_shared_among_ranks_by_cost_with_common_prefixes_together():
    long = [np.array([1] * 100 + [last], np.int32) for last in range(6)]
    short = [np.full(35, token, np.int32) for token in (2, 3, 4)]

    assert share_rows([*short, *long], 2) == [[3, 4, 5, 6, 7, 8], [0, 1, 2]]
    assert share_rows(short[:1], 3) == [[0], [], []]


@pytest.mark.integration
@settings(max_examples=15)
@given(texts=conversations(), budget=st.sampled_from([1, 10_000]))
@example(texts=[["sky", "coal"]] * 2, budget=10_000).via("equal prompts")
def test_batched_answers_equal_transformers_greedy_ones(model, texts, budget):
    prompts = [row.ids[: row.answer[0]] for row in encode(texts)] + [np.array([9], np.int32)] * (
        len(texts) % 2
    )
    stops = list(range(0, tiny.VOCABULARY, 6))  # Many, so that rows end at different steps.

    replica = load_replica(model)
    replica.micro_batch_tokens = budget

    answers = generate(replica, prompts, max_new_tokens=9, stop_tokens=stops)

    plain = reference.load(model)
    assert answers == [
        reference.answer(plain, p, max_new_tokens=9, eos_token_id=stops) for p in prompts
    ]
