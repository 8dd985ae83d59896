"""Data preparation: a dataset's files become token shards.

``files`` reads records, ``parsing`` turns them into rows by their ``layouts``, ``templating``
renders each row as text, ``tokenization`` makes token ids and a loss mask, ``prompts`` and
``sides`` choose what is held out, and ``split`` writes the shards. ``blocks`` runs the middle steps
in parallel. ``held_out`` gives the held-out rows to later steps.
"""

from kfp_finetune.data.prepare import prepare_dataset, prepare_shard
from kfp_finetune.data.shards import PreparedData, TokenRow, TokenRows

__all__ = ["PreparedData", "TokenRow", "TokenRows", "prepare_dataset", "prepare_shard"]
