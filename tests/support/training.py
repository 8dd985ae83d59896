"""Short ways to train and evaluate through the library."""

import pytest
import torch

from kfp_finetune.evaluation import evaluate
from kfp_finetune.records import Evaluation
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, TrainingSettings
from kfp_finetune.settings.training import GenerationSettings
from kfp_finetune.training import train
from support import reference
from support.processes import read_jsonl


def _split(group, settings):
    launch = LaunchSettings.from_values(settings)
    return group(
        **{k: v for k, v in settings.items() if k not in LaunchSettings.model_fields}
    ), launch


def run(model, data, store=None, **settings):
    answering = GenerationSettings(max_new_tokens=settings.pop("max_new_tokens", None))
    chosen, launch = _split(TrainingSettings, {"learning_rate": 1e-2, "max_steps": 12} | settings)
    return train(model, data.folder, chosen, answering=answering, launch=launch, store=store)


def scores(model, tuned, data, store=None, **settings):
    chosen, launch = _split(EvaluationSettings, settings)
    return Evaluation.read(evaluate(model, tuned, data.folder, chosen, launch=launch, store=store))


def plain_loss(data, *arguments, **options):
    with torch.no_grad():
        return reference.loss(reference.load(*arguments, **options), data.eval).item()


def curve(trained, name):
    records = [record for record in read_jsonl(trained.folder / "metrics.jsonl") if name in record]
    values = {record["step"]: record[name] for record in records}
    assert len(values) == len(records), "a step is recorded twice"
    return values


def assert_same_training(found, expected, data, tolerance=1e-4):
    assert found.folder != expected.folder, "one run was reused as the other: give it other_store"
    assert (found.record.steps, found.record.best_step) == (
        expected.record.steps,
        expected.record.best_step,
    )
    for name in ("loss", "eval_loss", "grad_norm"):
        assert curve(found, name) == pytest.approx(curve(expected, name), rel=tolerance), name
    assert plain_loss(data, found.model) == pytest.approx(expected.record.best_loss, rel=tolerance)
