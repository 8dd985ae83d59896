"""The train step: what it reuses, and what it refuses."""

import json
import shutil

import pytest
from support import reference, tiny
from support.training import plain_loss, run
from transformers import AutoTokenizer

from kfp_finetune.errors import JobError, ModelError


@pytest.mark.integration
def test_the_same_inputs_are_trained_once_and_the_seed_decides_the_result(model, data):
    first, again, other = (run(model, data, seed=seed, lora_dropout=0.1) for seed in (1, 1, 2))
    assert again.record == first.record
    shutil.rmtree(first.folder)

    repeated = run(model, data, seed=1, lora_dropout=0.1)

    assert repeated.record.best_loss == again.record.best_loss != other.record.best_loss


def test_a_model_altered_in_place_is_trained_anew(model, data, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    before = run(folder, data, max_steps=1).record
    altered = reference.load(model)
    altered.lm_head.weight.data *= 0.5
    altered.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)

    after = run(folder, data, max_steps=1).record

    assert before.base_loss != after.base_loss == pytest.approx(plain_loss(data, folder), rel=1e-5)


def test_data_made_for_another_tokenizer_is_refused(data, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["teal"])

    with pytest.raises(ModelError, match="another vocabulary or chat template"):
        run(tiny.make_model(tmp_path, tokenizer=tokenizer), data)


def test_a_tokenizer_that_splits_words_otherwise_is_refused(model, data, tmp_path):
    path = shutil.copytree(model, tmp_path / "model") / "tokenizer.json"
    tiny.edit_json(path, model=json.loads(path.read_text())["model"] | {"merges": []})

    with pytest.raises(ModelError, match="another vocabulary"):
        run(path.parent, data)


def test_a_lone_process_keeps_to_a_deadline_too(model, data):
    with pytest.raises(JobError, match="deadline_hours"):
        run(model, data, max_steps=10**6, deadline_hours=1e-4)
