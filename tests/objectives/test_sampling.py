import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from support import reference
from support.networks import load_replica

from kfp_finetune.engine.generation import generate
from kfp_finetune.engine.sampling import Sampling, draw
from kfp_finetune.models.network import LMHead

PROMPTS = [np.arange(10, 20 + 7 * (index // 3), dtype=np.int32) for index in range(9)]


def sample(replica, order, temperature=1.0):
    seeds = [(7, index) for index in order]
    answers = generate(
        replica,
        [PROMPTS[index] for index in order],
        max_new_tokens=8,
        stop_tokens=range(40),
        sampling=Sampling(temperature, seeds),
    )
    return dict(zip(order, answers, strict=True))


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_tokens_are_drawn_as_often_as_their_probability_says(temperature):
    logits = torch.randn(600, generator=torch.Generator().manual_seed(0)) / 2
    generators = [np.random.default_rng(0)] * 30_000

    drawn = draw(logits.expand(len(generators), -1), LMHead(None), temperature, generators)

    counts = np.bincount(drawn, minlength=600)
    expected, wrong = ((logits.double() / t).softmax(0) * len(drawn) for t in (temperature, 1))
    assert chisquare(counts, expected).pvalue > 0.01
    assert chisquare(counts, wrong).pvalue < 1e-6


def test_an_answer_follows_from_its_seed_however_the_prompts_are_batched(model):
    together = sample(load_replica(model), range(9))
    padded = load_replica(model, backend="transformers")
    padded.network.padded_reason = "a test"

    assert len({tuple(answer) for answer in together.values()}) == 9
    assert len({len(answer) for answer in together.values()}) > 1
    assert sample(load_replica(model, micro_batch_tokens=2), range(8, -1, -1)) == together
    assert sample(padded, [4, 7]) == {index: together[index] for index in (4, 7)}


def test_at_a_temperature_near_zero_the_answer_is_the_greedy_one(model):
    (answer,) = sample(load_replica(model), [5], temperature=1e-5).values()

    options = {"max_new_tokens": 8, "eos_token_id": list(range(40))}
    assert answer == reference.answer(reference.load(model), PROMPTS[5], **options)
