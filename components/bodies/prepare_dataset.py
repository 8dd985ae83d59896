from pathlib import Path
from typing import Any, NamedTuple

from kfp import dsl

from kfp_finetune.components._artifacts import log_row_counts
from kfp_finetune.settings import DataSettings, ShardSettings, StorageSettings


class Outputs(NamedTuple):
    data: Path | None


def prepare_dataset(
    dataset: str,
    model: str,
    settings: DataSettings,
    shards: ShardSettings,
    storage: StorageSettings,
    metrics: dsl.Output[dsl.Metrics],
    eval_dataset: str = "",
    shard_index: int = -1,  # KFP's local runner fails on an integer that defaults to None.
) -> Outputs:
    """Turn a dataset into Arrow token shards with a model's own chat template.

    Args:
        dataset: The output of download_dataset, or any dataset location.
        model: The output of download_model, or any model location.
        shard_index: Tokenise only this share of shard_count, from 0. -1: all rows, joining
            the shares that exist.

    Returns:
        data: The folder of the training and held-out shards, with report.json. Empty for a share.
        metrics: Counts of rows.
    """
    from kfp_finetune.data import prepare_dataset, prepare_shard
    from kfp_finetune.storage import open_store

    options: dict[str, Any] = {
        "eval_dataset": eval_dataset,
        "store": open_store(storage),
        "shard_count": shards.shard_count,
    }
    if shard_index >= 0:
        prepare_shard(dataset, model, settings, shard_index=int(shard_index), **options)
        return Outputs(None)
    data = prepare_dataset(dataset, model, settings, **options)
    log_row_counts(metrics, data.report)
    return Outputs(data.folder)
