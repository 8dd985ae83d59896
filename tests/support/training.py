"""Short ways to train and evaluate through the library."""

import torch

from kfp_finetune.evaluation import evaluate
from kfp_finetune.records import Evaluation
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, TrainingSettings
from kfp_finetune.training import train
from support import reference
from support.processes import read_jsonl


def _split(group, settings):
    launch = LaunchSettings.from_values(settings)
    return group(
        **{k: v for k, v in settings.items() if k not in LaunchSettings.model_fields}
    ), launch


def run(model, data, store=None, **settings):
    chosen, launch = _split(TrainingSettings, {"learning_rate": 1e-2, "max_steps": 12} | settings)
    return train(model, data.folder, chosen, launch=launch, store=store)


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
