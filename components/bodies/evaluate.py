from pathlib import Path
from typing import NamedTuple

from kfp import dsl

from kfp_finetune.components._artifacts import log_scores
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, StorageSettings


class Outputs(NamedTuple):
    evaluation: Path


def evaluate(
    model: str,
    tuned_model: str,
    data: str,
    settings: EvaluationSettings,
    launch: LaunchSettings,
    storage: StorageSettings,
    metrics: dsl.Output[dsl.Metrics],
    run_id: str = "",
) -> Outputs:
    """Compare a tuned model with its base on the held-out rows.

    Args:
        model: The base model: the output of download_model, or any model location.
        tuned_model: The output of train, any model location, or the folder of a LoRA adapter.
        data: The output of prepare_dataset.

    Returns:
        evaluation: The folder with evaluation.json: the scores, and both models' answers.
        metrics: Loss, perplexity and exact match of both models.
    """
    from kfp_finetune.evaluation import evaluate
    from kfp_finetune.records import Evaluation
    from kfp_finetune.storage import open_store

    folder = evaluate(
        model, tuned_model, data, settings, launch=launch, run_id=run_id, store=open_store(storage)
    )
    log_scores(metrics, Evaluation.read(folder))
    return Outputs(folder)
