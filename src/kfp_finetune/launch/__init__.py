"""Running a command on one or many nodes, and supervising it. Nothing here knows of models."""

from kfp_finetune.launch.follow import run_job
from kfp_finetune.launch.job import Job, runs_locally

__all__ = ["Job", "run_job", "runs_locally"]
