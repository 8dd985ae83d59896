"""Files to rows to tokens."""

from kfp_finetune.data.prepare import prepare_dataset
from kfp_finetune.data.shards import PreparedData, TokenRow, TokenRows

__all__ = ["PreparedData", "TokenRow", "TokenRows", "prepare_dataset"]
