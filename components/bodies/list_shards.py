from typing import NamedTuple

from kfp_finetune.settings import ShardSettings


class Outputs(NamedTuple):
    Output: list[int]  # KFP's local runner can loop only over an output of this name.


def list_shards(settings: ShardSettings) -> Outputs:
    """Give the values of shard_index, for a dsl.ParallelFor over prepare_dataset.

    Returns:
        Output: From 0 to below shard_count.
    """
    return Outputs(list(range(settings.shard_count)))
