from pathlib import Path
from typing import NamedTuple

from kfp import dsl

from kfp_finetune.components._step import step
from kfp_finetune.settings import DataSettings, StorageSettings


class Outputs(NamedTuple):
    data: Path


@step
def prepare_dataset(
    dataset: str,
    model: str,
    settings: DataSettings,
    storage: StorageSettings,
    metrics: dsl.Output[dsl.Metrics],
    eval_dataset: str = "",
) -> Outputs:
    """Turn a dataset into Arrow token shards with a model's own chat template.

    Args:
        dataset: The output of download_dataset, or any dataset location.
        model: The output of download_model, or any model location.

    Returns:
        data: The folder of the training and held-out shards, with report.json.
        metrics: Counts of rows.
    """
    from kfp_finetune.data import prepare_dataset
    from kfp_finetune.storage import Store

    data = prepare_dataset(
        dataset, model, settings, eval_dataset=eval_dataset, store=Store(storage)
    )
    for name in ("rows_read", "train_rows", "eval_rows", "bad_rows", "cut_rows", "too_long_rows"):
        metrics.log_metric(name, getattr(data.report, name))
    return Outputs(data.folder)
