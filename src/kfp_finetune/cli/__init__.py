"""The ``kfp-finetune`` command."""

from kfp_finetune.cli.commands import main

__all__ = ["main"]
