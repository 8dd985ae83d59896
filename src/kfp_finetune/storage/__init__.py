"""Models and datasets from ``hf://``, ``s3://``, ``pvc://`` or a path, and the store."""

from kfp_finetune.storage.datasets import download_dataset, fetch_dataset
from kfp_finetune.storage.models import download_model
from kfp_finetune.storage.sources import Source
from kfp_finetune.storage.store import Store

__all__ = ["Source", "Store", "download_dataset", "download_model", "fetch_dataset"]
