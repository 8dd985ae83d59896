"""The activations of a block are measured. A failed measurement would silently become a guess."""

import pytest

from kfp_finetune.engine.footprint import measure_footprint
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.models.loading import build_network, set_trainable
from kfp_finetune.models.network import AllWeights, LoraSpec


@pytest.mark.parametrize(
    ("backend", "train", "expected"),
    [
        ("torchtune", AllWeights(), 404),
        ("torchtune", LoraSpec(rank=4, alpha=8), 432),
        ("transformers", AllWeights(), 530),
        ("transformers", LoraSpec(rank=4, alpha=8), 494),
    ],
)
def test_what_a_block_saves_is_counted_once_for_each_storage(model, backend, train, expected):
    chosen = choose_backend(model, backend)
    network = build_network(model, chosen)
    set_trainable(network, train)

    footprint = measure_footprint(network, chosen)

    # The guess would be 32 times the hidden size of 32. The margin is for other library versions.
    assert footprint.activations_per_token == pytest.approx(expected, rel=0.1)
    assert footprint.kv_per_token == 2 * 2 * 8
