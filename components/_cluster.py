"""Giving a task the store's volume and the user's credentials."""

from typing import Any

from kfp_finetune.credentials import HF_SECRETS, MLFLOW_SECRETS, S3_KEYS
from kfp_finetune.errors import SettingsError
from kfp_finetune.locations import STORE_MOUNT, STORE_VARIABLE, S3Location, parse_location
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


def use_bucket(task: Task, store: str, s3_secret: str = _FIELDS["s3_secret"].default) -> Task:
    """In place of :func:`use_store`: give a task the store under ``s3://bucket/prefix``."""
    from kfp import kubernetes

    location = parse_location(store, "store")
    if not isinstance(location, S3Location):
        raise SettingsError(f"store is {location}, but it must be s3://bucket/prefix.")
    kubernetes.empty_dir_mount(task, volume_name="store", mount_path=str(STORE_MOUNT))
    task.set_env_variable(STORE_VARIABLE, str(location))
    return use_secrets(task, None, s3_secret).set_caching_options(False)


def use_secrets(
    task: Task,
    hf_secret: str | None = _FIELDS["hf_secret"].default,
    s3_secret: str | None = _FIELDS["s3_secret"].default,
) -> Task:
    """Put the Hub token and the S3 credentials into a task's environment, where they exist."""
    from kfp import kubernetes

    for secret, keys in ((hf_secret, HF_SECRETS), (s3_secret, S3_KEYS)):
        if secret is not None:
            kubernetes.use_secret_as_env(task, secret, {key: key for key in keys}, optional=True)
    return task


def use_tracking(task: Task, mlflow_secret: str = _FIELDS["mlflow_secret"].default) -> Task:
    """Put MLflow's credentials into the environment of train or tune, where they exist."""
    from kfp import kubernetes

    keys = {key: key for key in (*MLFLOW_SECRETS, "MLFLOW_TRACKING_USERNAME")}
    return kubernetes.use_secret_as_env(task, mlflow_secret, keys, optional=True)
