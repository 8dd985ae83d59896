"""The KFP components. Each is usable alone, in any pipeline that gives it the store."""

from kfp_finetune.components._cluster import use_bucket, use_secrets, use_store, use_tracking
from kfp_finetune.components._running import run_step
from kfp_finetune.components.check_settings import check_settings
from kfp_finetune.components.clean_up import clean_up
from kfp_finetune.components.deliver import deliver
from kfp_finetune.components.download_dataset import download_dataset
from kfp_finetune.components.download_model import download_model
from kfp_finetune.components.evaluate import evaluate
from kfp_finetune.components.gate import gate
from kfp_finetune.components.launch_job import launch_job
from kfp_finetune.components.list_shards import list_shards
from kfp_finetune.components.prepare_dataset import prepare_dataset
from kfp_finetune.components.publish import publish
from kfp_finetune.components.report import report
from kfp_finetune.components.run_torchtune_recipe import run_torchtune_recipe
from kfp_finetune.components.serve import serve
from kfp_finetune.components.train import train
from kfp_finetune.components.tune import tune

__all__ = [
    "check_settings",
    "clean_up",
    "deliver",
    "download_dataset",
    "download_model",
    "evaluate",
    "gate",
    "launch_job",
    "list_shards",
    "prepare_dataset",
    "publish",
    "report",
    "run_step",
    "run_torchtune_recipe",
    "serve",
    "train",
    "tune",
    "use_bucket",
    "use_secrets",
    "use_store",
    "use_tracking",
]
