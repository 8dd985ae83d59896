"""Giving a task the store's volume, the user's credentials and a site's own needs."""

from typing import Any

from kfp_finetune.components._component import is_constant
from kfp_finetune.core.credentials import HF_SECRETS, MLFLOW_SECRETS, S3_KEYS
from kfp_finetune.core.locations import (
    CA_BUNDLE,
    CA_VARIABLES,
    MODEL_CACHE_VARIABLE,
    OTHER_CLAIMS,
    SECRETS_MOUNT,
    STORE_MOUNT,
    STORE_VARIABLE,
    S3Location,
    parse_location,
)
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import NotifySettings, Settings, StepSettings
from kfp_finetune.settings.site import volume_name

Task = Any
"""A ``kfp.dsl.PipelineTask``. KFP hides that class, like the rest of its compiler, in a step."""

_FIELDS = Settings.model_fields
_SECRET_KEYS = {
    "hf": (*HF_SECRETS, "HTTPS_PROXY"),
    "s3": S3_KEYS,
    "mlflow": (*MLFLOW_SECRETS, "MLFLOW_TRACKING_USERNAME"),
}
_FILES = " ".join(f"{role}/{key}" for role, keys in _SECRET_KEYS.items() for key in keys)
# Kubernetes expands $(NAME) in a container's arguments, which is where KFP puts parameters. So a
# Secret is never in the container's environment: it is mounted, and this exports it afterwards.
# KFP's launcher, which runs before, is thus not sent through a site's proxy either.
_PRELUDE = [
    "sh",
    "-c",
    f"for key in {_FILES}; do file={SECRETS_MOUNT}/$key; "
    '[ -f $file ] && export "${key#*/}=$(cat $file)"; done; '
    f"file={CA_BUNDLE}; [ -f $file ] && export {' '.join(f'{v}=$file' for v in CA_VARIABLES)}; "
    'exec "$@"',
    "sh",
]


def use_store(task: Task, pvc_name: str = _FIELDS["pvc_name"].default) -> Task:
    """Mount the store in a task, ours or your own, and turn KFP's cache off for it.

    KFP's cache key cannot see inside a volume or a bucket, so a hit could skip a step whose
    input has changed or whose files are gone. The store reuses work by content instead.
    """
    from kfp import kubernetes

    kubernetes.mount_pvc(task, _volume(task, pvc_name, "pvc_name"), str(STORE_MOUNT))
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
    for role, secret in (("hf", hf_secret), ("s3", s3_secret)):
        if secret is not None:
            _use_secret(task, role, secret)
    return task


def use_tracking(task: Task, mlflow_secret: str = _FIELDS["mlflow_secret"].default) -> Task:
    """Put MLflow's credentials into the environment of train or tune, where they exist."""
    return _use_secret(task, "mlflow", mlflow_secret)


def use_notify(task: Task, notify: str) -> Task:
    """Give clean_up the Secret that its input ``notify`` names."""
    is_secret = NotifySettings(notify=notify).notify_names_a_secret
    return _mount_secret(task, "notify", notify) if is_secret else task


def use_site(task: Task, **settings: Any) -> Task:
    """Give a task's pod the settings of the group ``StepSettings``, such as ``step_env``."""
    from kfp import kubernetes

    site = StepSettings(**settings)
    # Without requests, a pod is the first that its node evicts.
    task.set_cpu_request("250m").set_memory_request(site.step_memory)
    variables = dict(site.step_env)
    if site.ca_bundle:
        name = _volume(task, site.ca_bundle, "ca_bundle")
        kubernetes.use_config_map_as_volume(task, name, str(CA_BUNDLE.parent), optional=True)
        if not _ensure_prelude(task):
            variables |= dict.fromkeys(CA_VARIABLES, str(CA_BUNDLE))
    if site.model_cache:
        folder = str(OTHER_CLAIMS / site.model_cache)
        kubernetes.mount_pvc(task, _volume(task, site.model_cache, "model_cache"), folder)
        task.set_env_variable(MODEL_CACHE_VARIABLE, folder)
    if variables and _ensure_prelude(task):
        words = ["env", *(f"{name}={value}" for name, value in variables.items())]
        task.container_spec.command[:0] = words  # First, so that a Secret's own value wins.
    else:
        for name, value in variables.items():
            task.set_env_variable(name, value)
    for key, value in site.step_labels.items():
        kubernetes.add_pod_label(task, key, value)
    for key, value in site.step_node_selector.items():
        kubernetes.add_node_selector(task, key, value)
    for toleration in site.step_tolerations:
        named = {key.replace("Seconds", "_seconds"): value for key, value in toleration.items()}
        kubernetes.add_toleration(task, **named)
    return task


def _use_secret(task: Task, role: str, secret: str) -> Task:
    from kfp import kubernetes

    if _ensure_prelude(task):
        return _mount_secret(task, role, secret)
    keys = {key: key for key in _SECRET_KEYS[role]}
    return kubernetes.use_secret_as_env(task, secret, keys, optional=True)


def _mount_secret(task: Task, role: str, secret: str) -> Task:
    from kfp import kubernetes

    folder = str(SECRETS_MOUNT / role)
    if any(each["mountPath"] == folder for each in _mounts(task, "secretAsVolume")):
        return task
    name = _volume(task, secret, f"{role}_secret" if role in _SECRET_KEYS else role)
    return kubernetes.use_secret_as_volume(task, name, folder, optional=True)


def _ensure_prelude(task: Task) -> bool:
    """Put the prelude before a task's command, if its image is known to have ``sh``.

    Say whether the task has it now. Every Python component does: KFP starts those through ``sh``.
    """
    command = (task.container_spec and task.container_spec.command) or [""]
    if command[0] in ("sh", "bash", "/bin/sh", "/bin/bash") and _PRELUDE[2] not in command:
        task.container_spec.command = command = [*_PRELUDE, *command]
    return _PRELUDE[2] in command


def _volume(task: Task, name: str, setting: str) -> str:
    """KFP names a volume after its claim, Secret or ConfigMap, so two kinds cannot share a name."""
    if not is_constant(name):
        return name
    kinds = {"pvc_name": "pvcMount", "model_cache": "pvcMount", "ca_bundle": "configMapAsVolume"}
    for kind in {*kinds.values(), "secretAsVolume"} - {kinds.get(setting, "secretAsVolume")}:
        for mount in _mounts(task, kind):
            if {"runtimeValue": {"constant": name}} in mount.values():
                raise SettingsError(
                    f"{setting} is {name}, and so is another claim, Secret or ConfigMap of the "
                    "same step. KFP cannot mount both: give one another name."
                )
    return volume_name(name, setting)


def _mounts(task: Task, kind: str) -> list[dict[str, Any]]:
    return list(task.platform_config.get("kubernetes", {}).get(kind, []))
