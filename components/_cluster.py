"""Giving a task the store's volume, the user's credentials and a site's pod settings."""

from typing import Any

from kfp_finetune.components._component import is_constant
from kfp_finetune.core.credentials import HF_SECRETS, MLFLOW_SECRETS, PUBLISH_SECRETS, S3_KEYS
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
    "publish": (*PUBLISH_SECRETS, "OCI_USERNAME"),
}
_SECRET_FILES = " ".join(f"{role}/{key}" for role, keys in _SECRET_KEYS.items() for key in keys)
# Kubernetes expands $(NAME) in a container's arguments, which is where KFP puts parameters. So a
# Secret is never in the container's environment: it is mounted as files, and this shell wrapper
# exports them. KFP's launcher runs before the wrapper, so it bypasses a site's proxy too.
_EXPORT_SECRETS = [
    "sh",
    "-c",
    f"for key in {_SECRET_FILES}; do file={SECRETS_MOUNT}/$key; "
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

    kubernetes.mount_pvc(task, _checked_volume_name(task, pvc_name, "pvc_name"), str(STORE_MOUNT))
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


def use_publishing(task: Task, publish_secret: str = _FIELDS["publish_secret"].default) -> Task:
    """Put the registries' credentials into the environment of publish, where they exist."""
    return _use_secret(task, "publish", publish_secret)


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
        name = _checked_volume_name(task, site.ca_bundle, "ca_bundle")
        kubernetes.use_config_map_as_volume(task, name, str(CA_BUNDLE.parent), optional=True)
        if not _wrap_command(task):
            variables |= dict.fromkeys(CA_VARIABLES, str(CA_BUNDLE))
    if site.model_cache:
        folder = str(OTHER_CLAIMS / site.model_cache)
        claim = _checked_volume_name(task, site.model_cache, "model_cache")
        kubernetes.mount_pvc(task, claim, folder)
        task.set_env_variable(MODEL_CACHE_VARIABLE, folder)
    if variables and _wrap_command(task):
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

    if _wrap_command(task):
        return _mount_secret(task, role, secret)
    keys = {key: key for key in _SECRET_KEYS[role]}
    return kubernetes.use_secret_as_env(task, secret, keys, optional=True)


def _mount_secret(task: Task, role: str, secret: str) -> Task:
    """Mount a Secret in its role's folder, in place of an earlier one.

    A default name replaces nothing, so ``use_secrets(task)`` keeps the Secret of ``use_bucket``.
    """
    from kfp import kubernetes

    folder = str(SECRETS_MOUNT / role)
    setting = f"{role}_secret" if role in _SECRET_KEYS else role
    folders = [mount["mountPath"] for mount in _mounts(task, "secretAsVolume")]
    if folder in folders and is_constant(secret) and secret == _FIELDS[setting].default:
        return task
    name = _checked_volume_name(task, secret, setting)
    kubernetes.use_secret_as_volume(task, name, folder, optional=True)
    if folder in folders:
        mounts = _mounts(task, "secretAsVolume")
        mounts[folders.index(folder)] = mounts[-1]
        del mounts[-1]
    return task


def _wrap_command(task: Task) -> bool:
    """Put ``_EXPORT_SECRETS`` before a task's command, and return whether it is there now.

    This needs ``sh``, which an image is known to have only if the command starts with a shell.
    KFP starts every Python component that way.
    """
    command = (task.container_spec and task.container_spec.command) or [""]
    if command[0] in ("sh", "bash", "/bin/sh", "/bin/bash") and _EXPORT_SECRETS[2] not in command:
        task.container_spec.command = command = [*_EXPORT_SECRETS, *command]
    return _EXPORT_SECRETS[2] in command


def _checked_volume_name(task: Task, name: str, setting: str) -> str:
    """Refuse a name that another kind of volume has: KFP names a volume after its source."""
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
    """Return the task's own list of the volumes of one kind, which may be changed in place."""
    mounts: list[dict[str, Any]] = task.platform_config.get("kubernetes", {}).get(kind, [])
    return mounts
