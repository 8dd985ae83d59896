"""torchtune's configs, read as our settings."""

import inspect
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from support.tiny import write_jsonl
from torchtune._recipe_registry import get_all_recipes
from torchtune.config._utils import _get_component_from_path, _merge_yaml_and_cli_args
from torchtune.data import AlpacaToMessages, InputOutputToMessages, ShareGPTToMessages

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.data import prepare_dataset
from kfp_finetune.data.rows import RowReader
from kfp_finetune.errors import SettingsError
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.settings import DataSettings, Settings, read_config
from kfp_finetune.settings.keys import training_key
from kfp_finetune.settings.overrides import flatten, overridden
from kfp_finetune.settings.torchtune_config import translate
from kfp_finetune.storage import download_dataset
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
REFUSED_KEYS = {
    "llama2/13B_lora.yaml": "model.apply_lora_to_output",
    "mistral/7B_lora.yaml": "model.apply_lora_to_output",
    "mistral/7B_lora_single_device.yaml": "model.apply_lora_to_output",
    "llama3_3/70B_full_multinode.yaml": "dataset.packed",
}
ALPACA = "dataset=torchtune.datasets.alpaca_dataset"
SMALL = """
model: {_component_: torchtune.models.llama3_2.lora_llama3_2_1b, lora_attn_modules: [q_proj]}
checkpointer: {_component_: torchtune.training.FullModelHFCheckpointer, checkpoint_dir: /m}
dataset: {_component_: torchtune.datasets.instruct_dataset, source: json, data_files: rows.jsonl}
optimizer: {_component_: torch.optim.AdamW}
batch_size: 3
"""
OF_MAIN = """
root: /models
output_dir: ${root}/after-${epochs}
epochs: 1
model: {_component_: torchtune.models.qwen3.lora_qwen3_4b_base, lora_attn_modules: [v_proj]}
tokenizer: {_component_: torchtune.models.qwen3.qwen3_tokenizer, truncation_type: right}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${root}/small
  keep_last_n_checkpoints: 5
loss: {_component_: torchtune.modules.loss.LinearCrossEntropyLoss, num_output_chunks: 2}
dataset: {_component_: torchtune.datasets.grammar_dataset, source: a/b, split: "train[:80%]"}
dataset_val: {_component_: torchtune.datasets.grammar_dataset, source: a/b, split: "train[80%:]"}
run_val_every_n_steps: null
save_every_n_steps: 7
batch_size: 3
batch_size_val: ${batch_size}
data_parallel_shard_dim: -1
compile: {model: true, loss: false}
log_level: DEBUG
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, **flags):
        (tmp_path / "recipe.yaml").write_text(text)
        return Settings(**read_config(tmp_path / "recipe.yaml", overrides, flags))

    return read


def settings_of(*arguments):
    return Settings(**given_settings(build_parser().parse_args(["run", *map(str, arguments)])))


@pytest.mark.integration
def test_every_supervised_text_config_becomes_settings_and_no_key_is_dropped():
    assert len(SUPERVISED) > 100
    for path in SUPERVISED:
        config = overridden(flatten(yaml.safe_load((CONFIGS / path).read_text())), [])
        if key := REFUSED_KEYS.get(path):
            with pytest.raises(SettingsError, match=f"^{key} is True.* Set {key}=False.$"):
                translate(config)
            config[key] = False
        flags = {"lora_targets": "all"} if re.match("phi.*lora", path) else {}
        theirs, found = OmegaConf.load(CONFIGS / path), translate(config, flags=flags)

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
            assert translate(config | {key: other}).settings != found.settings, key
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


def test_overrides_need_no_file_and_a_local_dataset_keeps_its_columns():
    dataset = ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=csv"]
    dataset += ["dataset.data_files=a.csv", "dataset.column_map={input: q, output: a}"]

    alone = settings_of("model=m", "dataset=d", "gradient_accumulation_steps=4", "--batch-size", 3)
    local = settings_of("--config", LORA, *dataset)

    assert (alone.batch_size, alone.lr_schedule, alone.max_grad_norm) == (12, "cosine", 1)
    assert (local.dataset, local.prompt_column, local.response_column) == ("a.csv", "q", "a")


def test_an_override_is_read_together_with_the_other_settings():
    qlora = CONFIGS / "llama3_2/1B_qlora_single_device.yaml"

    assert settings_of("--config", qlora, "model.quantize_base=False").method == "lora"
    assert settings_of("--config", qlora, "model.use_dora=True").method == "qdora"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.lrr=1", r"optimizer\.lrr cannot be honoured\. Did you mean optimizer\.lr"),
        ("optimizer._component_=antigravity.fly", "antigravity.fly, which cannot be honoured"),
        ("model._component_=antigravity.fly", "antigravity.fly, which cannot be honoured"),
        ("dataset.split=train[:5%]", "Name a whole split"),
        ("dataset.conversation_column=chosen", "Rename the column"),
        ("batch_size=many", "whole number"),
        ("output_dir=${oc.env:HOME}", "has no value"),
        ("dataset.split=train[:95%]", "Name a whole split"),
        ("dataset.packed=True", "batch_size would count packs"),
        ("dataset.column_map={instruction: task, output: output}", "instruction is task"),
        ("shuffle=False", "always shuffled"),
        ("resume_from_checkpoint=True", "--init-adapter"),
        ("checkpointer.adapter_checkpoint=epoch_0/adapter_model.pt", "--init-adapter"),
        ("checkpointer.checkpoint_files=[tuned_0.pt]", "Transformers' layout"),
        ("tokenizer.prompt_template=torchtune.data.SummarizeTemplate", "--prompt-template"),
        ("tokenizer.prompt_template={user: [a, b]}", "--prompt-template"),
        ("tokenizer.special_tokens_path=mine.json", "tokenizer in the model's folder"),
        ("tokenizer.truncation_type=left", "loses its end"),
        ("tokenizer._component_=antigravity.fly", "model's own tokenizer"),
        ("model.num_layers=2", "config.json"),
        ("lr_scheduler.num_cycles=2", "one half of a cosine"),
        ("loss.label_smoothing=0.1", "mean cross-entropy"),
        ("clip_grad_norm=0", "clip_grad_norm=null"),
        ("tensor_parallel_dim=4", "need 4 processes, and the run has 1"),
        ("kd_ratio=0.5", "distillation"),
        ("~nothing", "no nothing to remove"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_nothing_is_imported(override, words):
    with pytest.raises(SettingsError, match=words):
        settings_of("--config", LORA, override)

    assert "antigravity" not in sys.modules


def test_all_refusals_come_at_once_and_their_fixes_work(read):
    text = f"{SMALL}shuffle: false\nenable_fp8_training: true\n"

    with pytest.raises(SettingsError) as refusal:
        read(text)

    fixes = [line.rpartition("Set ")[2][:-1] for line in str(refusal.value).splitlines()]
    assert len(fixes) == 2
    assert read(text, *fixes) == read(SMALL)


def test_what_a_config_leaves_out_has_the_default_of_its_builder(read):
    configs = (yaml.load((CONFIGS / path).read_text(), yaml.CSafeLoader) for path in SUPERVISED)
    builders = {config["model"]["_component_"] for config in configs}
    adapters = sorted(builder for builder in builders if re.search("lora_(?!phi)", builder))
    assert len(adapters) > 30

    for builder in adapters:
        theirs = inspect.signature(_get_component_from_path(builder)).parameters
        ours = translate({"model._component_": builder}).settings
        assert ours["lora_rank"] == theirs["lora_rank"].default
        assert ours["lora_alpha"] == theirs["lora_alpha"].default
        assert ("up_proj" in ours["lora_targets"]) == theirs["apply_lora_to_mlp"].default
    for name in ("AdamW", "SGD"):
        theirs = inspect.signature(getattr(torch.optim, name)).parameters
        ours = read(SMALL, f"optimizer=torch.optim.{name}")
        assert ours.learning_rate == theirs["lr"].default
        assert ours.weight_decay == theirs["weight_decay"].default
    assert read(SMALL, "model.lora_rank=32").lora_alpha == 16
    assert read(SMALL, "~checkpointer", model="m").max_grad_norm == 0


def test_our_own_settings_win_over_a_builders_defaults_and_flags_over_what_they_replace(read):
    own = "model: m\ndataset: d\nweight_decay: 0.3\n"

    assert read(own, "optimizer._component_=torch.optim.AdamW").weight_decay == 0.3
    assert read(SMALL, init_adapter="earlier").is_default("lora_rank")
    assert read(SMALL, "save_adapter_weights_only=True", method="full").export == "both"
    assert read(SMALL, text_column="body").prompt_column == ""
    assert read(SMALL, "dataset=torch_rows.csv").dataset == "torch_rows.csv"


@pytest.mark.parametrize(
    ("overrides", "rows"),
    [
        ([], 24),
        (["tensor_parallel_dim=4"], 6),
        (["tensor_parallel_dim=2", "context_parallel_dim=2", "gradient_accumulation_steps=5"], 30),
        (["data_parallel_replicate_dim=2", "data_parallel_shard_dim=4"], 24),
    ],
)
def test_the_ranks_of_a_tensor_or_context_parallel_group_share_a_batch(read, overrides, rows):
    assert read(SMALL, *overrides, num_nodes=2, gpus_per_node=4).batch_size == rows


@pytest.mark.parametrize(("limit", "steps"), [(1000, 20), (10, 20), (4, 8)])
def test_an_epoch_ends_with_its_rows_or_its_limit_and_the_key_holds_only_the_steps(
    read, limit, steps
):
    data = SimpleNamespace(objective="sft", train_rows=30, eval_rows=5)

    limited = resolve(read(f"{SMALL}max_steps_per_epoch: {limit}", epochs=2), data)
    counted = resolve(read(SMALL, epochs=2, max_steps=steps), data)

    assert limited.max_steps == steps
    assert training_key(limited, limited) == training_key(counted, counted)


def test_a_config_of_the_main_branch_is_read(read, messages):
    ours = read(OF_MAIN, "epochs=2")

    expected = {"model": "/models/small", "output": "/models/after-2", "method": "lora"}
    expected |= {"dataset": "hf://a/b", "eval_fraction": 0.2, "eval_dataset": ""}
    expected |= {"batch_size": 3, "checkpoint_steps": 7, "eval_steps": None}
    assert ours.model_dump(include=set(expected)) == expected
    assert any("20 percent of the rows are held out" in line for line in messages)


def test_dataset_val_is_evaluated_on_only_where_torchtune_would(read):
    on, test = "run_val_every_n_steps=9", ["dataset.split=train", "dataset_val.split=test"]

    def evaluation(*overrides, **flags):
        ours = read(OF_MAIN, *overrides, **flags)
        return ours.eval_dataset, ours.eval_split, ours.eval_fraction, ours.eval_steps

    assert evaluation(on) == ("", "", 0.2, 9)
    assert evaluation(*test) == ("", "", 0.05, None)
    assert evaluation(on, *test) == ("hf://a/b", "test", 0.05, 9)
    assert evaluation(on, dataset="mine.csv") == ("", "", 0.05, 9)
    assert evaluation(on, test[0], "dataset_val._component_=null")[:3] == ("", "", 0.05)
    listed = "dataset_val.data_files=[a.json,b.json]"
    assert evaluation(on, *test, listed, eval_dataset="mine.csv")[0] == "mine.csv"
    with pytest.raises(SettingsError, match="key=value"):
        evaluation("epochs")
    with pytest.raises(SettingsError, match=r"dataset\.split is train\[:80%\]"):
        evaluation(on, "dataset_val.split=test")
    with pytest.raises(SettingsError, match=r"dataset_val\.split is train\[90%:\]"):
        evaluation(on, "dataset.split=train", "dataset_val.split=train[90%:]")
    with pytest.raises(SettingsError, match="read in the same way"):
        evaluation(on, "dataset_val.column_map={input: q, output: a}")


@pytest.mark.parametrize(
    ("overrides", "location"),
    [
        (["dataset.data_files={train: a.json, test: b.json}", "dataset.split=test"], "b.json"),
        (["dataset.data_dir=/rows"], "/rows/rows.jsonl"),
        (["dataset.source=a/b", "dataset.revision=v2"], "hf://a/b@v2/rows.jsonl"),
    ],
)
def test_the_arguments_of_load_dataset_become_a_location(read, overrides, location):
    assert read(SMALL, *overrides).dataset == location


def rows_of(settings):
    source, _ = download_dataset(settings)
    return [row.content for row in RowReader(settings).rows(source)]


def test_instruct_rows_are_the_messages_that_torchtune_makes(read, tmp_path):
    row = {"input": "Lamp on?", "output": "Yes.", "prompt": "Tide?", "completion": "Low."}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    overrides = [f"dataset.data_files={tmp_path}/a.jsonl", "dataset.new_system_prompt=Keep watch."]

    (ours,) = rows_of(read(SMALL, *overrides))

    theirs = InputOutputToMessages(new_system_prompt="Keep watch.")(row)["messages"]
    assert [(t.role, t.content) for t in ours.turns] == [(m.role, m.text_content) for m in theirs]


def test_a_text_file_gives_a_row_for_each_line_unless_sample_by_says_otherwise(read, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n\nthree\n")
    overrides = ["dataset=torchtune.datasets.text_completion_dataset", "dataset.source=text"]
    overrides += [f"dataset.data_files={tmp_path}/a.txt"]

    assert rows_of(read(SMALL, *overrides)) == ["one", "two", "three"]
    assert len(rows_of(read(SMALL, *overrides, "dataset.sample_by=document"))) == 1


@pytest.mark.parametrize("given", ["North.", ""])
def test_alpaca_rows_are_the_messages_that_torchtune_makes(read, tmp_path, given):
    row = {"instruction": "Which {way}?", "input": given, "said": "Up.", "system": "Unread."}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    overrides = [ALPACA, f"dataset.data_files={tmp_path}/a.jsonl", "dataset.column_map.output=said"]

    (ours,) = rows_of(read(SMALL, *overrides))

    theirs = AlpacaToMessages(column_map={"output": "said"})(row)["messages"]
    assert [(t.role, t.content) for t in ours.turns] == [(m.role, m.text_content) for m in theirs]


def test_only_the_alpaca_builders_learn_prompts_unless_told_otherwise(read):
    replaced = read(SMALL, ALPACA, dataset="mine.csv")

    assert read(SMALL, ALPACA).train_on_input
    assert read(SMALL, "dataset.train_on_input=True").train_on_input
    assert not read(SMALL, ALPACA, "dataset.train_on_input=False").train_on_input
    assert not read(SMALL).train_on_input
    assert (replaced.train_on_input, replaced.prompt_template) == (False, "")


def test_train_on_input_learns_every_token_but_the_first(model, tmp_path):
    rows = [{"prompt": f"Lamp {n} on?", "completion": "Yes."} for n in range(20)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)

    usual, whole = (
        prepare_dataset(path, model, settings=DataSettings(train_on_input=on)).train[0]
        for on in (False, True)
    )

    assert (whole.ids.tolist(), whole.answer) == (usual.ids.tolist(), usual.answer)
    assert whole.learned.tolist() == [False] + [True] * (len(whole.ids) - 1)
    assert usual.learned.sum() < whole.learned.sum()


@pytest.mark.parametrize("builder", ["chat_dataset", "slimorca_dataset"])
def test_new_system_prompt_replaces_a_rows_own(read, tmp_path, builder):
    turns = {"system": "Be terse.", "human": "Lamp on?", "gpt": "Yes."}
    row = {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    overrides = [f"dataset=torchtune.datasets.{builder}", f"dataset.data_files={tmp_path}/a.jsonl"]

    (ours,) = rows_of(read(SMALL, *overrides, "dataset.new_system_prompt=Keep watch."))

    theirs = ShareGPTToMessages(new_system_prompt="Keep watch.")(row)["messages"]
    assert [(t.role, t.content) for t in ours.turns] == [(m.role, m.text_content) for m in theirs]


@pytest.mark.parametrize(
    ("overrides", "words", "flags"),
    [
        (
            ["model=torchtune.models.phi3.lora_phi3_mini"],
            "fused layers.*--lora-targets q_proj",
            {"lora_targets": "q_proj"},
        ),
        (
            ["model.use_dora=True", "optimizer.weight_decay=0.5"],
            "only matrices decay.*--weight-decay 0.5",
            {"weight_decay": 0.5},
        ),
        (
            ["dataset.train_on_input=True", "dataset.new_system_prompt=Watch."],
            "torchtune masks it.*--train-on-input",
            {"train_on_input": True},
        ),
    ],
)
def test_a_key_that_would_be_followed_only_roughly_is_refused_until_a_flag_accepts_that(
    read, overrides, words, flags
):
    with pytest.raises(SettingsError, match=words):
        read(SMALL, *overrides)

    assert read(SMALL, *overrides, **flags).model_dump(include=set(flags)) == flags


def test_metas_checkpointer_stands_only_for_the_published_weights(read):
    meta = ["checkpointer=torchtune.training.FullModelMetaCheckpointer"]
    meta += ["checkpointer.checkpoint_dir=/m/original/"]

    assert read(SMALL, *meta, "checkpointer.checkpoint_files=[consolidated.00.pth]").model == "/m"
    with pytest.raises(SettingsError, match="Transformers' layout"):
        read(SMALL, *meta, "checkpointer.checkpoint_files=[meta_model_0.pt]")


def test_overrides_merge_and_refer_as_they_do_in_torchtune():
    config = {"rate": 0.5, "part": {"_component_": "a.b", "names": {"x": 1, "y": 2}, "all": [1]}}
    overrides = ["part.names={x: 3}", "part.all=[2, '${rate}', 1e-3]", "part=c.d", "more=None"]

    theirs = _merge_yaml_and_cli_args(SimpleNamespace(**config), overrides)

    assert overridden(flatten(config), overrides) == flatten(OmegaConf.to_object(theirs))
