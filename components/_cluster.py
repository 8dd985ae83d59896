"""Giving a task the store's volume and the user's credentials."""

from typing import Any

from kfp_finetune.locations import STORE_MOUNT
from kfp_finetune.logs import HF_SECRETS, S3_KEYS
from kfp_finetune.settings import Settings

Task = Any
"""A ``kfp.dsl.PipelineTask``. KFP hides that class, like the rest of its compiler, in a step."""

_FIELDS = Settings.model_fields


def use_store(task: Task, pvc_name: str = _FIELDS["pvc_name"].default) -> Task:
    """Mount the store in a task, ours or your own, and turn KFP's cache off for it.

    KFP's cache key cannot see inside a volume or a bucket, so a hit could skip a step whose
    input has changed or whose files are gone. The store reuses work by content instead.
    """
    from kfp import kubernetes

    kubernetes.mount_pvc(task, pvc_name=pvc_name, mount_path=str(STORE_MOUNT))
    return task.set_caching_options(False)


def use_secrets(
    task: Task,
    hf_secret: str = _FIELDS["hf_secret"].default,
    s3_secret: str = _FIELDS["s3_secret"].default,
) -> Task:
    """Put the Hub token and the S3 credentials into a task's environment, where they exist."""
    from kfp import kubernetes

    for secret, keys in ((hf_secret, HF_SECRETS), (s3_secret, S3_KEYS)):
        kubernetes.use_secret_as_env(task, secret, {key: key for key in keys}, optional=True)
    return task
