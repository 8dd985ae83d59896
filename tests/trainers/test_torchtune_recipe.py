"""torchtune's own recipes, run through our launcher."""

import pytest
import torch
from omegaconf import OmegaConf
from support import reference, tiny
from support.families import FAMILIES, LLAMA3_ROPE
from support.training import plain_loss, scores
from torchtune import config as tune_config

from kfp_finetune.errors import ModelError, SettingsError
from kfp_finetune.settings import JobSettings
from kfp_finetune.trainers.torchtune.config import stock_run
from kfp_finetune.trainers.torchtune.recipe import run_torchtune_recipe


def plan(model, method="lora", overrides=(), longest_row=8, **scale):
    job = JobSettings(**scale)
    options = {"longest_row": longest_row, "method": method, "overrides": overrides}
    return stock_run(
        model, model, model.parent / "out", job=job, on_gpu=bool(job.gpus_per_node), **options
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Llama 2", {}),
        (
            "Llama 3",
            {
                "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 8192},
                "max_position_embeddings": 16384,
            },
        ),
        ("Qwen2", {}),
        ("Mistral", {"head_dim": 8}),
        ("Phi-3", {"num_key_value_heads": 4}),
        ("Phi-3", {}),
    ],
)
def test_the_network_of_a_stock_recipe_has_transformers_logits(tmp_path, name, shape):
    folder = FAMILIES[name].make(tmp_path / "model", **shape)
    config = OmegaConf.create(plan(folder, "full").config)
    network, ids = tune_config.instantiate(config.model), torch.arange(20, 28)[None]

    network.load_state_dict(tune_config.instantiate(config.checkpointer).load_checkpoint()["model"])

    torch.testing.assert_close(network(ids), reference.load(folder)(ids).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "scale", "recipe", "config"),
    [
        ("qlora", {}, "lora_finetune_single_device", "llama3_1/8B_qlora_single_device"),
        ("lora", {"gpus_per_node": 8}, "lora_finetune_distributed", "llama3_1/70B_lora"),
        ("full", {"gpus_per_node": 8}, "full_finetune_distributed", "llama3_1/70B_full"),
        (
            "full",
            {"gpus_per_node": 8, "num_nodes": 2},
            "full_finetune_distributed",
            "llama3_3/70B_full_multinode",
        ),
    ],
)
def test_recipe_and_config_follow_the_model_the_method_and_the_scale(
    tmp_path, method, scale, recipe, config
):
    folder = FAMILIES["Llama 2"].make(tmp_path / "model")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    tiny.edit_json(folder / "config.json", **sizes, num_attention_heads=64, head_dim=128)

    chosen = plan(folder, method, **scale)

    assert (chosen.recipe, chosen.config_name) == (recipe, config)
    assert "/tmp/torchtune" not in str(chosen.config)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"overrides": ["epochz=2"]}, "Did you mean epochs"),
        ({"overrides": ["optimizer.lrr=2"]}, "lrr"),
        ({"overrides": ["epochs=two"]}, "must be a number"),
        ({"overrides": ["output_dir=/x"]}, "set from the store"),
        ({"overrides": ["loss=antigravity.fly"]}, "must come from torchtune"),
        ({"overrides": ["epochs=2"]}, "into the live weights"),
        ({"procs_per_node": 2}, "refuse CPUs"),
    ],
)
def test_a_stock_recipe_is_validated_before_its_launch(model, options, words):
    with pytest.raises(SettingsError, match=words):
        plan(model, **options)


@pytest.mark.parametrize("name", ["Mistral", "Qwen3", "Phi-4", "Gemma 2"])
def test_a_model_that_torchtune_would_build_wrongly_gets_no_stock_recipe(tmp_path, name):
    with pytest.raises(ModelError, match="Use train"):
        plan(FAMILIES[name].make(tmp_path), longest_row=50)


@pytest.mark.integration
def test_a_stock_recipe_runs_and_its_model_is_evaluated(model, data, messages):
    overrides = ["optimizer.lr=1e-2", "batch_size=2", "gradient_accumulation_steps=1", "seed=0"]
    overrides += ["lr_scheduler.num_warmup_steps=1", "model.lora_rank=4", "model.lora_alpha=8"]

    tuned = run_torchtune_recipe(model, data.folder, overrides=overrides)

    found = scores(model, tuned, data, generate_samples=0)
    assert tuned.name == "epoch_0"
    assert found.tuned.loss == pytest.approx(plain_loss(data, tuned), rel=1e-4)
    assert found.tuned.loss == pytest.approx(plain_loss(data, model, tuned / "adapter"), rel=1e-4)
    assert found.tuned.loss < 0.8 * found.base.loss
    assert any("lora_finetune_single_device" in line for line in messages)
