"""The store keys that fixed requests get. The inputs come from a Hub, so no path is in a key."""

from unittest import mock

import pytest

from kfp_finetune.core.hashing import digest
from kfp_finetune.data import prepare_dataset
from kfp_finetune.evaluation import evaluate
from kfp_finetune.search import tune
from kfp_finetune.settings import DataSettings, LaunchSettings, SearchSettings, TrainingSettings
from kfp_finetune.storage import Store, download_model
from kfp_finetune.trainers.torchtune.recipe import run_torchtune_recipe
from kfp_finetune.training import train
from support.processes import ROOT

FIRST = ROOT / "tests/formats/1"
MODEL, DATASET = "hf://org/model", "hf://org/colours"


def publish_inputs(hub):
    hub.publish("org/model", FIRST / "model")
    hub.publish("datasets/org/colours", {"train.jsonl": (FIRST / "rows.jsonl").read_bytes()})


class _Asked(Exception):
    pass


def _key(kind, function, *arguments, **options):
    """Call a function until it asks the store for an entry of a kind, and name that entry."""
    real = Store.entry

    def entry(store, asked, key, *others, **more):
        if asked == kind:
            raise _Asked(f"{kind}/{digest(key)[:24]}")
        return real(store, asked, key, *others, **more)

    with mock.patch.object(Store, "entry", entry), pytest.raises(_Asked) as raised:
        function(*arguments, **options)
    return str(raised.value)


def entry_names():
    brief = DataSettings(system_prompt="Be brief.", max_length=48)
    names = [
        _key("models", download_model, MODEL),
        _key("datasets", prepare_dataset, DATASET, MODEL),
        _key("tokenizers", prepare_dataset, DATASET, MODEL),
        _key("prepared", prepare_dataset, DATASET, MODEL),
        _key("prepared", prepare_dataset, DATASET, MODEL, brief, eval_dataset=DATASET),
    ]
    data = prepare_dataset(DATASET, MODEL).folder
    (adapter,) = FIRST.glob("store/trainings/*/adapter")
    full = TrainingSettings(
        method="full", optimizer="sgd", momentum=0.9, dtype="bf16", export="merged"
    )
    continued = TrainingSettings(init_adapter=adapter, trust_remote_code=True)
    by_answers = SearchSettings(search="lora_rank=2,4", objective="exact_match")
    return [
        *names,
        _key("trainings", train, MODEL, data),
        _key("trainings", train, MODEL, data, full),
        _key("trainings", train, MODEL, data, continued, launch=LaunchSettings(gpus_per_node=1)),
        _key("evaluations", evaluate, MODEL, adapter, data),
        _key("searches", tune, MODEL, data, SearchSettings(search="learning_rate=log(1e-5,1e-3)")),
        _key("searches", tune, MODEL, data, by_answers),
        _key("recipes", run_torchtune_recipe, MODEL, data),
    ]
