import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfp_finetune.cli import main
from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.components import check_settings
from kfp_finetune.errors import InputError, SettingsError
from kfp_finetune.pipelines import finetune
from kfp_finetune.settings import GROUPS, SearchSettings, Settings, parameters
from kfp_finetune.settings.groups import published_name

REQUIRED = {"model": "hf://org/model", "dataset": "s3://bucket/rows.csv"}


def parse(*arguments):
    required = [f"--{name}={value}" for name, value in REQUIRED.items()]
    parsed = build_parser().parse_args(["run", *required, *map(str, arguments)])
    return Settings(**given_settings(parsed))


def test_each_task_on_a_dataset_has_a_default_name_of_its_own():
    def name(**given):
        return published_name(Settings(model="hf://org/model", dataset="hf://org/rows", **given))

    team = {"prompt_column": "text", "response_column": "team"}
    tasks = [
        {}, team, team | {"response_column": "mood"}, {"text_column": "text"}, {"sheet": "May"},
        {"prompt_column": "team", "response_column": "text"}, {"dataset_subset": "de"},
        {"dataset_subset": "fr"}, {"dataset_split": "more"},
    ]  # fmt: skip

    assert len({name(**task) for task in tasks}) == len(tasks)
    assert name() == name(dataset_split="train", system_prompt="Hi.") == "model-rows-076690a0"
    assert name(prompt_template="Route this: {Text}", response_column="team") == name(**team)


def test_every_setting_is_in_one_group_and_has_help():
    grouped = [name for group in GROUPS for name in group.model_fields]

    assert sorted(grouped) == sorted(Settings.model_fields)
    assert all(field.description.endswith(".") for field in Settings.model_fields.values())


def test_flags_yaml_and_pipeline_parameters_are_the_same_settings(tmp_path):
    defaults = Settings(**REQUIRED)
    form = check_settings.component_spec.inputs
    values = {name: REQUIRED.get(name, spec.default) for name, spec in form.items()}
    config = tmp_path / "all.yaml"
    config.write_text("".join(f"{name}: {value!r}\n" for name, value in values.items()))

    assert set(form) == set(Settings.model_fields)
    assert sorted(finetune.required_inputs) == ["dataset", "model"]
    assert all(Settings.model_fields[n].description in form[n].description for n in form)
    assert parameters.from_parameters(Settings, values) == defaults
    ours = {n: v for n, v in values.items() if n not in SearchSettings.model_fields}
    assert parse(*(f"--{n.replace('_', '-')}={v}" for n, v in ours.items())) == defaults
    assert parse("--config", config) == defaults


def test_zero_and_empty_flags_override_the_config_file(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("patience: 5\nseed: 7\nsystem_prompt: Be brief.\ngenerate_samples: 9\n")

    settings = parse("--config", config, "--patience", 0, "--seed", 0, "--system-prompt", "")
    carried = parameters.from_parameters(Settings, parameters.to_parameters(settings))

    assert (carried.patience, carried.seed, carried.system_prompt) == (0, 0, "")
    assert carried.generate_samples == 9


def test_yaml_values_stay_as_typed(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "prompt_column: no\nresponse_column: 010\nlearning_rate: 5e-4\nmax_steps: null\n"
        "system_prompt: auto\nlora_targets: [v_proj, q_proj]\n"
    )

    settings = parse("--config", config)

    assert (settings.prompt_column, settings.response_column) == ("no", "010")
    assert (settings.learning_rate, settings.max_steps) == (5e-4, None)
    assert settings.system_prompt == "auto"
    assert settings.chosen_layers == ("q_proj", "v_proj")


def test_lists_mappings_and_switches_read_alike_from_flags_yaml_and_the_form(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "env:\n  NCCL_IB_HCA: mlx5_0,mlx5_1\n  MODE: 010\nimage_pull_secrets: [a, b]\n"
        "pod_patch:\n  spec: {hostIPC: true}\nactivation_checkpointing: true\ncpu_offload: false\n"
    )

    from_flags = parse(
        "--env=NCCL_IB_HCA=mlx5_0,mlx5_1,MODE=010",
        "--image-pull-secrets=a,b",
        '--pod-patch={"spec": {"hostIPC": true}}',
        "--activation-checkpointing",
        "--cpu-offload=false",
    )

    assert from_flags.env == {"NCCL_IB_HCA": "mlx5_0,mlx5_1", "MODE": "010"}
    assert from_flags.pod_patch == {"spec": {"hostIPC": True}}
    assert (from_flags.activation_checkpointing, from_flags.cpu_offload) == (True, False)
    assert parse("--config", config) == from_flags
    assert parameters.from_parameters(Settings, parameters.to_parameters(from_flags)) == from_flags


@given(st.lists(st.sampled_from(["python3", "{", "{{$}}", "%41", "%", "/kfp-workspace", "é", " "])))
def test_text_travels_without_anything_that_kfp_would_replace(parts):
    text = "".join(parts)

    carried = parameters.protect(text)

    assert parameters.restore(parameters.protect(carried)) == text
    assert not any(edited in carried for edited in ("python3", "{{", "/kfp-workspace"))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate?"),
        ({"learning_rate": -1}, "learning_rate is -1, but it must be greater than 0"),
        ({"learning_rate": "nan"}, "finite"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"max_steps": ""}, "or auto"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"batch_size": True}, "batch_size is True"),
        ({"lora_targets": "all,q_proj"}, "it must be all, or names"),
        ({"epochs": None}, "epochs is None"),
        ({"method": "lorra"}, "Did you mean lora?"),
        ({"lora_targets": "q_prj"}, "Did you mean q_proj?"),
        ({"lora_targets": ""}, "lora_targets is ''"),
        ({"eval_fraction": 1}, "less than 1"),
        ({"eval_fraction": 0}, "no eval_dataset"),
        ({"method": "full", "export": "adapter"}, "trains no adapter"),
        ({"method": "full", "lora_rank": 8}, "Remove lora_rank"),
        ({"prompt_column": "a"}, "go together"),
        ({"prompt_column": "a", "response_column": "a"}, "two different columns"),
        ({"dataset_split": "test"}, "only to a whole hf:// dataset"),
        ({"system_prompt": "caf\udce9"}, "UTF-8"),
        ({"model": ""}, "model is empty"),
        ({"model": "hf://org/name/sub"}, "whole repository"),
        ({"dataset": "gs://bucket/rows"}, "gs://, which is not supported"),
        ({"dataset": "pvc://claim/../etc"}, "without '..'"),
        ({"procs_per_node": 3, "gpus_per_node": 2}, "exactly one GPU"),
        ({"num_nodes": 2, "job_kind": "local"}, "has only one"),
        ({"num_nodes": 0}, "num_nodes is 0"),
        ({"job_kind": "mpijob"}, "cannot start torchrun"),
        ({"launcher": "mpirun", "num_nodes": 2, "job_kind": "job"}, "through an MPIJob"),
        ({"cpu_offload": True, "parallelism": "ddp"}, "only on shards"),
        ({"env": "PET_NNODES=3"}, "launcher sets itself"),
        ({"memory": "64"}, "like 64Gi"),
        ({"node_selector": "gpu"}, "node_selector cannot be read"),
        ({"pod_patch": {"hostNetwork": True}}, "under metadata or spec"),
        ({"output": "hf://org/out"}, "a folder, pvc:// or s3://"),
        ({"momentum": 0.9}, "adamw has none"),
    ],
)
def test_a_wrong_value_or_a_contradiction_is_refused(values, words):
    with pytest.raises(InputError) as refusal:
        Settings(**REQUIRED | values)

    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "values",
    [
        {"hf_secret": "hf_AbHunter2"},
        {"dataset": "s3://key:Hunter2@bucket/rows.csv"},
        {"dataset": "https://host/rows.csv?signature=Hunter2"},
        {"env": "WANDB_API_KEY=Hunter2"},
        {"env": "{A: [Hunter2"},
        {"s3_endpoint": "https://key:Hunter2@host"},
    ],
)
def test_a_secret_given_as_a_setting_is_refused_and_not_repeated(values):
    with pytest.raises(InputError) as refusal:
        Settings(**REQUIRED | values)

    assert "Hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nlora_rnk: 4\n", "line 2: There is no setting lora_rnk. Did you mean lora_rank?"),
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("- seed\n", "name: value"),
        ("seed: [1\n", "not valid YAML"),
        ("system_prompt: {a: b}\n", "put quotes"),
    ],
)
def test_a_wrong_config_file_is_refused(tmp_path, text, words):
    (tmp_path / "run.yaml").write_text(text)

    with pytest.raises(SettingsError) as refusal:
        parse("--config", tmp_path / "run.yaml")

    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--learning-rat", "1"], "Did you mean --learning-rate?"),
        (["--learning-rate", "-1e-4"], "greater than 0"),
        (["--config", "absent.yaml"], "Cannot read the config file"),
    ],
)
def test_the_command_refuses_before_it_downloads_or_writes(hub, store, capsys, arguments, words):
    hub.publish("org/model", {"config.json": b"{}", "model.safetensors": b""})

    status = main(["run", "--model=hf://org/model", "--dataset=hf://org/rows", *arguments])

    assert status == 2
    assert words in capsys.readouterr().err
    assert hub.downloads == list(store.root.iterdir()) == []


def test_compiling_imports_nothing_from_the_extras(tmp_path):
    program = (
        "import sys; from kfp_finetune.cli import main; assert main(['compile']) == 0; "
        "print(*{'torch', 'transformers', 'pyarrow', 'numpy', 's3fs'} & set(sys.modules), end='')"
    )

    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    assert printed == "finetune.yaml\n"


def test_no_group_hides_a_validator_of_another_by_its_name():
    names = [
        name
        for group in Settings.__mro__
        for name in vars(group)
        if name in Settings.__pydantic_decorators__.field_validators
        or name in Settings.__pydantic_decorators__.model_validators
    ]

    with pytest.raises(SettingsError, match="serve_memory"):
        Settings(model="m", dataset="d", serve_memory="much")
    assert len(names) > 20
    assert [name for name in names if names.count(name) > 1] == []
