"""No release may move a store key: every user's nightly model would be trained again."""

import os
import shutil
import subprocess
import sys

import pytest
from support.keys import entry_names, publish_inputs
from support.processes import ROOT

from kfp_finetune.data import PreparedData, prepare_dataset
from kfp_finetune.data.held_out import held_out_rows
from kfp_finetune.data.identity import data_hashes
from kfp_finetune.settings import (
    DataSettings,
    EvaluationSettings,
    LaunchSettings,
    SearchSettings,
    TrainingSettings,
)
from kfp_finetune.settings.keys import ALWAYS_IN_KEYS, NEVER_IN_KEYS, evaluation_key, training_key
from kfp_finetune.storage.manifests import Manifest

AS_RELEASED = [
    "models/f3e3a95573b225b6d6c5abe3",
    "datasets/d9bf9be742d66056b1ed6fe5",
    "tokenizers/94ef5033ba4b016dc38d2457",
    "prepared/85b1d67abd59bc725bb066af",
    "prepared/257849eab5041046a0bdbcb4",
    "trainings/7a67ac317161fa4a7b44a785",
    "trainings/ef6948cabda8ec51bb306133",
    "trainings/af771ae0789b53c635df7c63",
    "evaluations/2639abe2a5376579c9c3fe3e",
    "searches/744cdf8e69b67c89ba826fcf",
    "searches/1f4912b116a46fb897fbfac2",
    "recipes/e0ce45544461a86ae280a1c3",
]
"""Computed by commit ede44a4. Never edit these."""
CORRECTED = {
    "prepared/85b1d67abd59bc725bb066af": "prepared/3a3430e72bdfaa4903a63d53",
    "prepared/257849eab5041046a0bdbcb4": "prepared/3add3eb20a899b91826af083",
    "evaluations/2639abe2a5376579c9c3fe3e": "evaluations/36c5611bcc92e183c223e891",
}
"""Data is prepared anew after a correction. Its tokens are the same here, so no later key moves.
An evaluation is made anew because it keeps every turn, which costs no training."""
EXPECTED = [CORRECTED.get(name, name) for name in AS_RELEASED]


def test_keys_are_those_of_the_first_release(hub):
    publish_inputs(hub)

    assert entry_names() == EXPECTED


@pytest.mark.integration
def test_new_settings_new_report_fields_and_a_new_tokenizer_file_move_no_key(hub, tmp_path):
    publish_inputs(hub)
    package = shutil.copytree(ROOT / "src/kfp_finetune", tmp_path / "kfp_finetune")

    def insert(file, after, line):
        text = (package / file).read_text()
        start = text.index("\n", text.index(after)) + 1
        (package / file).write_text(f"{text[:start]}    {line}\n{text[start:]}")

    insert("settings/data.py", "class RowSettings(", "chosen_column: str = ''")
    insert("settings/training.py", "class MethodSettings(", "gamma: float = 0.1")
    insert("settings/training.py", "class ComputeSettings(", "loss_scale: int = 1")
    insert("settings/training.py", "class GenerationSettings(", "top_p: float = 1")
    insert("settings/search.py", "class SearchSettings(", "restarts: int = 0")
    insert("records.py", "class DataReport(", "image_rows: int = 7")
    insert("records.py", "class Origin(", "license: str = 'unknown'")
    insert("storage/sources/models.py", "TOKENIZER_FILES = (", "'new.json',")
    program = (
        "from kfp_finetune.settings import Settings; assert 'gamma' in Settings.model_fields\n"
        "from support.keys import entry_names; print(*entry_names())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT / "tests"]))}

    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert printed.split() == EXPECTED


@pytest.mark.parametrize("seed", "1234")
def test_the_order_of_a_key_does_not_follow_the_hash_seed(seed):
    """A manifest holds its key, and the hash of the manifest is in the next step's key."""
    program = (
        "from kfp_finetune.records import Origin\n"
        "from kfp_finetune.settings import DataSettings, keys\n"
        "print(*Origin(uri='', fingerprint='').identity(), *keys.data_key(DataSettings()))"
    )
    environment = os.environ | {"PYTHONHASHSEED": seed}

    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert printed.split()[:5] == [
        "uri", "revision", "fingerprint", "prompt_column", "response_column",
    ]  # fmt: skip


@pytest.mark.parametrize("has_same_tokens", [True, False])
def test_data_of_the_first_recipe_stays_in_use_unless_its_tokens_were_wrong(
    model, dataset, store, other_store, has_same_tokens
):
    now = prepare_dataset(dataset, model, store=other_store)
    tokens = (
        now
        if has_same_tokens
        else prepare_dataset(dataset, model, DataSettings(system_prompt="Hi."))
    )
    key = Manifest.read(now.folder).key | {"recipe": 2}
    del key["model"]

    def build(folder):
        for side in ("train", "eval"):
            shutil.copytree(tokens.folder / side, folder / side)
        tokens.report.model_copy(update={"control_token_rows": 60}).write(folder)

    earlier = store.entry("prepared", key, build)

    data = prepare_dataset(dataset, model)

    is_named_alike = data_hashes(data, store) == data_hashes(PreparedData(earlier), store)
    assert is_named_alike == has_same_tokens
    assert held_out_rows(data) == held_out_rows(now)
    assert data.report.files == now.report.files
    store.remove(earlier)
    assert prepare_dataset(dataset, model).folder == data.folder


def test_an_outside_trainer_counts_in_a_trainings_key_and_our_back_ends_do_not():
    def key(processes=1, **given):
        return training_key(TrainingSettings(**given), LaunchSettings(procs_per_node=processes))

    outside = [
        key(backend="nemo"),
        key(2, backend="nemo"),
        key(backend="nemo", trainer_args="neftune=5"),
        key(backend="torchtune_recipe"),
        key(backend="script", trainer_script="train.py"),
    ]

    assert key(backend="torchtune") == key(2, backend="transformers") == key()
    assert len({str(each) for each in [key(), *outside]}) == 6
    assert key(backend="nemo", trainer_image="nemo:2", trainer_python="python") == outside[0]
    assert key(backend="script", trainer_script="moved.py") == outside[-1]
    evaluations = (EvaluationSettings(backend=backend) for backend in ("auto", "nemo"))
    assert len({str(evaluation_key(each, LaunchSettings())) for each in evaluations}) == 1


def test_a_setting_that_a_key_leaves_out_at_its_default_keeps_that_default():
    """Add a new setting here. With another default, an old result would pass for a new one."""
    groups = (DataSettings, TrainingSettings, EvaluationSettings, SearchSettings)
    defaults = {
        name: field.default
        for group in groups
        for name, field in group.model_fields.items()
        if name not in ALWAYS_IN_KEYS | NEVER_IN_KEYS
    }

    assert defaults == {
        "generate_tokens": 100_000,
        "extra_columns": {},
        "template_args": {},
        "special_tokens": "text",
        "mix": [],
        "row_system_prompt": "keep",
        "train_on_input": False,
        "init_adapter": "",
        "router_aux_loss_coef": None,
        "trust_remote_code": False,
        "max_steps_per_epoch": None,
        "optimizer": "adamw",
        "lr_schedule": "cosine",
        "warmup_steps": None,
        "max_grad_norm": 1.0,
        "weight_decay": 0.0,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        "adam_epsilon": 1e-8,
        "momentum": 0.0,
        "stop_metric": "loss",
        "trainer_args": "",
        "training_objective": "auto",
        "good_label": "",
        "beta": None,
        "sft_weight": 0.0,
        "group_size": 8,
        "temperature": 1.0,
        "teacher_top_k": 64,
    }


@pytest.mark.parametrize(
    ("encoding", "answer", "in_key"),
    [
        ("utf-8", "čaj je dobar, a piće još bolje", None),
        ("utf-16", "čaj je dobar, a piće još bolje", None),
        ("cp1252", "très bien, à bientôt", None),
        ("cp1250", "čaj je dobar, a piće još bolje", ["cp1250"]),
    ],
)
def test_only_an_encoding_that_the_first_release_misread_is_in_a_key(
    model, tmp_path, encoding, answer, in_key
):
    rows = ["prompt\tcompletion", *(f"{number}\t{answer}" for number in range(20))]
    (tmp_path / "rows.tsv").write_bytes("\n".join(rows).encode(encoding))

    prepared = prepare_dataset(tmp_path / "rows.tsv", model)

    assert Manifest.read(prepared.folder).key.get("encodings") == in_key
