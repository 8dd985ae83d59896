from pathlib import Path
from typing import NamedTuple

from kfp import dsl

from kfp_finetune.components._artifacts import refer_to_model
from kfp_finetune.settings import (
    EvaluationSettings,
    LaunchSettings,
    SearchSettings,
    StorageSettings,
    TrackingSettings,
    TrainingSettings,
)
from kfp_finetune.settings.publishing import ReportedSettings


class Outputs(NamedTuple):
    search: Path
    training: Path
    tuned_model: Path | None
    data: Path


def tune(
    model: str,
    data: str,
    space: SearchSettings,
    settings: TrainingSettings,
    answering: EvaluationSettings,
    launch: LaunchSettings,
    tracking: TrackingSettings,
    storage: StorageSettings,
    tuned_model_artifact: dsl.Output[dsl.Model],
    extra_metrics: str = "",
    dataset: str = "",
    eval_dataset: str = "",
    output: str = "",
    run_id: str = "",
) -> Outputs:
    """Search for the best settings with Katib or Optuna, and export their model.

    Args:
        model: The output of download_model, or any model location.
        data: The output of prepare_dataset.
        dataset: What data was made from. Needed only to vary a setting of the data.
        eval_dataset: The same for its evaluation set.
        output: A folder for the best trial's metrics.jsonl. Empty: none.

    Returns:
        search: The folder with search.json, for report.
        training: As from train.
        tuned_model: As from train.
        tuned_model_artifact: As from train.
        data: The best trial's prepared data, for evaluate.
    """
    from kfp_finetune.search import tune
    from kfp_finetune.storage import open_store

    store = open_store(storage)
    tuned = tune(
        model,
        data,
        space,
        settings,
        answering=answering,
        extra_metrics=ReportedSettings.from_values({"extra_metrics": extra_metrics}).extra_metrics,
        dataset=dataset,
        eval_dataset=eval_dataset,
        output=output,
        launch=launch,
        tracking=tracking,
        run_id=run_id,
        store=store,
    )
    refer_to_model(tuned_model_artifact, tuned.trained.folder, model, store)
    return Outputs(tuned.folder, tuned.trained.folder, tuned.trained.tuned, tuned.data)
