"""Starting, following and scheduling runs from Python, on a cluster or on this machine."""

from kfp_finetune.client.client import Client
from kfp_finetune.client.runs import Run

__all__ = ["Client", "Run"]
