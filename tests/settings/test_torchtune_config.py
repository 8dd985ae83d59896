"""torchtune's configs, read as our settings."""

import sys

import pytest
import yaml
from omegaconf import OmegaConf
from torchtune._recipe_registry import get_all_recipes

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import Settings, read_config
from kfp_finetune.settings.overrides import flatten, overridden
from kfp_finetune.settings.torchtune_config import translate
from kfp_finetune.trainers.torchtune.config import CONFIGS

LORA = CONFIGS / "llama3_2/1B_lora_single_device.yaml"
SHIPPED = {
    each.file_path: recipe.name
    for recipe in get_all_recipes()
    for each in recipe.configs
    if (CONFIGS / each.file_path).exists()
}
SUPERVISED = sorted(
    path
    for path, recipe in SHIPPED.items()
    if recipe.startswith(("full_finetune", "lora_finetune")) and "vision" not in path
)


def settings_of(*arguments):
    return Settings(**given_settings(build_parser().parse_args(["run", *map(str, arguments)])))


@pytest.mark.integration
def test_every_supervised_text_config_becomes_settings_and_no_key_is_dropped():
    assert len(SUPERVISED) > 100
    for path in SUPERVISED:
        config = overridden(flatten(yaml.safe_load((CONFIGS / path).read_text())), [])
        theirs, found = OmegaConf.load(CONFIGS / path), translate(config)

        ours = Settings(**found.settings)

        named = next((m for m in ("qlora", "qdora", "dora", "lora", "full") if m in path), None)
        assert ours.method == named, path
        assert ours.learning_rate == theirs.optimizer.lr
        assert ours.batch_size == theirs.batch_size * theirs.gradient_accumulation_steps
        assert ours.method == "full" or ours.lora_rank == theirs.model.lora_rank


def test_a_key_that_is_not_named_in_the_log_changes_what_is_done():
    config = overridden(flatten(yaml.safe_load(LORA.read_text())), [])
    found = translate(config)

    for key in config.keys() - {*found.not_needed, *found.differences}:
        value = config[key]
        other = not value if isinstance(value, bool) else value * 2 if value else 7
        other = value[:1] if isinstance(value, list) else other
        try:
            assert translate(config | {key: other}) != found, key
        except SettingsError as error:
            assert key in str(error)  # noqa: PT017


def test_every_other_shipped_config_is_refused_by_name():
    for path in sorted(SHIPPED.keys() - SUPERVISED):
        with pytest.raises(SettingsError, match=r"cannot be honoured|which has no value"):
            read_config(CONFIGS / path)


def test_overrides_beat_the_file_and_flags_beat_both(messages):
    overrides = ["optimizer.lr=1e-5", "model.lora_rank=4", "gradient_accumulation_steps=3"]
    overrides += ["model.use_dora=True", "dtype=fp32", "epochs=2", "output_dir=/o", "~lr_scheduler"]

    ours = settings_of("--config", LORA, *overrides, "--epochs", 5, "--procs-per-node", 2, "seed=4")

    expected = {"learning_rate": 1e-5, "lora_rank": 4, "lora_alpha": 128, "method": "dora"}
    expected |= {"batch_size": 4 * 3 * 2, "epochs": 5, "dtype": "fp32", "output": "/o", "seed": 4}
    expected |= {"lr_schedule": "constant", "max_grad_norm": 0, "weight_decay": 0.01}
    expected |= {"model": "/tmp/Llama-3.2-1B-Instruct/", "dataset": "hf://yahma/alpaca-cleaned"}
    assert ours.model_dump(include=set(expected)) == expected
    assert ours.lora_targets == "q_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
    assert any("profiler" in line and "tokenizer.path" in line for line in messages)
    assert any(line.startswith("dataset.train_on_input is not honoured") for line in messages)


def test_overrides_need_no_file_and_a_local_dataset_keeps_its_columns():
    dataset = ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=csv"]
    dataset += ["dataset.data_files=a.csv", "dataset.column_map={input: q, output: a}"]

    alone = settings_of("model=m", "dataset=d", "gradient_accumulation_steps=4", "--batch-size", 3)
    local = settings_of("--config", LORA, *dataset)

    assert (alone.batch_size, alone.lr_schedule, alone.max_grad_norm) == (12, "cosine", 1)
    assert (local.dataset, local.prompt_column, local.response_column) == ("a.csv", "q", "a")


def test_an_override_is_read_together_with_the_other_settings():
    qlora = CONFIGS / "llama3_2/1B_qlora_single_device.yaml"

    assert settings_of("--config", LORA, "epochs=3", "max_steps_per_epoch=100").max_steps == 300
    assert settings_of("--config", qlora, "model.quantize_base=False").method == "lora"
    assert settings_of("--config", qlora, "model.use_dora=True").method == "qdora"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.lrr=1", r"optimizer\.lrr cannot be honoured\. Did you mean optimizer\.lr"),
        ("optimizer._component_=antigravity.fly", "antigravity.fly, which cannot be honoured"),
        ("model._component_=antigravity.fly", "antigravity.fly, which cannot be honoured"),
        ("dataset.split=train[:5%]", "name a whole split"),
        ("dataset.conversation_column=chosen", "Rename the column"),
        ("batch_size=many", "whole number"),
        ("output_dir=${oc.env:HOME}", "has no value"),
        ("~nothing", "no nothing to remove"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_nothing_is_imported(override, words):
    with pytest.raises(SettingsError, match=words):
        settings_of("--config", LORA, override)

    assert "antigravity" not in sys.modules
