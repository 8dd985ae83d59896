"""Files to rows to tokens."""

from kfp_finetune.data.prepare import prepare_dataset, prepare_shard
from kfp_finetune.data.shards import PreparedData, TokenRow, TokenRows

__all__ = ["PreparedData", "TokenRow", "TokenRows", "prepare_dataset", "prepare_shard"]
