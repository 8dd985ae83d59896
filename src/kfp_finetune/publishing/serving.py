"""Pointing a KServe InferenceService at the current version."""

import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from kfp_finetune.core.locations import STORE_MOUNT
from kfp_finetune.core.logs import log
from kfp_finetune.errors import ClusterError, SettingsError
from kfp_finetune.launch.api import PODS, Api, Object
from kfp_finetune.launch.checks import require_rights
from kfp_finetune.model_info.config import context_length, read_model_config, serving_context
from kfp_finetune.publishing.destination import other_model_advice
from kfp_finetune.publishing.rollout import REPLACES_ANNOTATION, SERVICES, Rollout
from kfp_finetune.records import DataReport, Result
from kfp_finetune.settings import ServeSettings
from kfp_finetune.storage import Store
from kfp_finetune.storage.versions import HELD_OUT, PUBLISHED, Version, VersionHistory

NAME_ANNOTATION = "kfp-finetune/name"
_CONTEXT = "max_model_len"
_ADDED_ANNOTATION = "kfp-finetune/added-arguments"
"""Tells the arguments that follow from the version from those that someone has chosen."""
POLL_SECONDS = 5.0


def check_serving(store: Store, api: Api | None = None) -> Api:
    """Refuse a store that KServe cannot read, or a cluster that cannot serve."""
    if store.is_folder and store.root != STORE_MOUNT and not api:
        raise SettingsError(
            f"serve_as is set, but KServe cannot read the store {store}. Run on a cluster, or with "
            "the store in a bucket."
        )
    api = api or Api()
    if not api.serves(SERVICES):
        raise SettingsError("serve_as is set, but this cluster has no KServe. Install it.")
    require_rights(api, {SERVICES: ("create", "get", "patch"), PODS: ("list",)})
    return api


def check_service(
    history: VersionHistory,
    settings: ServeSettings,
    api: Api | None = None,
    *,
    replace: bool = False,
) -> None:
    """Refuse, before anything is trained, a ``serve_as`` that :func:`serve` would."""
    api = check_serving(history.store, api)
    _require_ours(history, Rollout.read(api, settings.serve_as), replace)


def serve(
    name: str,
    settings: ServeSettings,
    store: Store | None = None,
    api: Api | None = None,
    *,
    replace: bool = False,
) -> str:
    """Create or update the service ``serve_as``, and return its URL if ``serve_minutes`` is set.

    Only with ``replace`` may it have been serving the model of another name or another store.
    """
    history = VersionHistory(name, store)
    service = settings.serve_as
    if not service:
        raise SettingsError("serve_as is empty. Name the InferenceService.")
    api = check_serving(history.store, api)
    with history.locked():
        before = Rollout.read(api, service)
        _require_ours(history, before, replace)
        version = history.require_current()
        if not version.has_model:
            raise SettingsError(f"{name} v{version.number} is only an adapter. Use export=both.")
        history.pin(service, version.number, *_versions_in_use(history, service, before))
        uri = f"{history.serving_uri}/v{version.number}/model"
        manifest = _manifest(name, uri, settings, _arguments_for(history, version), before)
        if before:
            api.patch(SERVICES, service, manifest)
        else:  # Another name's run may have created it since it was read.
            api.create_once(SERVICES, manifest)
            _require_ours(history, Rollout.read(api, service), replace=False)
    log.info("The InferenceService %s now points at %s v%d.", service, name, version.number)
    if not settings.serve_minutes:
        return ""
    url = _wait(api, settings, uri, f"{name} v{version.number}")
    with history.locked():  # Read the service again, since another run may have changed it.
        history.pin(service, *_versions_in_use(history, service, Rollout.read(api, service)))
    return url


def _require_ours(history: VersionHistory, rollout: Rollout | None, replace: bool) -> None:
    if not rollout:
        return
    metadata = rollout.service["metadata"]
    service = f"The InferenceService {metadata['name']}"
    if (theirs := metadata.get("annotations", {}).get(NAME_ANNOTATION)) is None:
        raise SettingsError(f"{service} was not made by kfp-finetune. Choose another serve_as.")
    if not replace and not rollout.uri.startswith(f"{history.serving_uri}/"):
        raise SettingsError(f"{service} {other_model_advice(theirs, history.name, 'serve_as')}")


def _versions_in_use(history: VersionHistory, service: str, rollout: Rollout | None) -> set[int]:
    """Return the versions that a service reads, or may read again."""
    if not rollout:
        return history.pinned(service)
    pattern = rf"/{PUBLISHED}/{re.escape(history.name)}/v(\d+)/model$"
    numbers = {int(found[1]) for uri in rollout.uris_in_use if (found := re.search(pattern, uri))}
    # Until the roll-out is complete, an earlier revision that has no pod now may get one again.
    return numbers if rollout.is_complete else numbers | history.pinned(service)


def _arguments_for(history: VersionHistory, version: Version) -> list[str]:
    """Return the arguments that the model server needs to start with a version."""
    folder = history.open(version.number)
    config, rows = read_model_config(folder / "model"), folder / HELD_OUT
    arguments = []
    if context := context_length(config) or _default_context(folder / "model"):
        has_rows = (rows / DataReport.file_name).is_file()
        longest_row = DataReport.read(rows).longest_row if has_rows else 0
        arguments.append(f"--{_CONTEXT}={serving_context(context, longest_row)}")
    if Result.read(folder).settings.get("trust_remote_code") and "auto_map" in config:
        arguments.append("--trust_remote_code")
    return arguments


def _default_context(model: Path) -> int | None:
    """Ask Transformers, for a config that leaves the context to its family, as Gemma 3's does."""
    from transformers import AutoConfig  # Slow to import.

    with suppress(ValueError):  # It does not know the family.
        return context_length(AutoConfig.from_pretrained(model, trust_remote_code=False).to_dict())
    return None


def _merged_arguments(
    settings: ServeSettings, needed: list[str], before: Rollout | None
) -> tuple[list[str], list[str]]:
    """Return the user's arguments, and those of ours that do not contradict them."""
    given = [word.replace("$", "$$") for word in shlex.split(settings.serve_args)]
    chosen = set[str]()
    if before:
        added = before.service["metadata"].get("annotations", {}).get(_ADDED_ANNOTATION, "").split()
        present = before.service["spec"]["predictor"].get("model", {}).get("args", [])
        given = given or [word for word in present if word not in added]
        # A service that has started with its whole context may get requests that need it.
        if before.is_ready and _CONTEXT not in map(_flag, present):
            chosen.add(_CONTEXT)
    chosen.update(map(_flag, given))
    return given, [word for word in needed if _flag(word) not in chosen]


def _flag(argument: str) -> str:
    name = argument.partition("=")[0].lstrip("-").replace("-", "_")
    return _CONTEXT if name == "max_length" else name


def _manifest(
    name: str, uri: str, settings: ServeSettings, needed: list[str], before: Rollout | None
) -> Object:
    given, added = _merged_arguments(settings, needed, before)
    resources: Object = {"memory": settings.serve_memory}
    if settings.serve_gpus or before:
        # KServe treats even a count of 0 as a GPU request. In a patch, null removes the key.
        resources["nvidia.com/gpu"] = str(settings.serve_gpus) if settings.serve_gpus else None
    if settings.serve_cpu:
        resources["cpu"] = settings.serve_cpu
    model = {
        "modelFormat": {"name": "huggingface"},
        "storageUri": uri,
        "args": [*given, *added] or None,
        # Each request is also a limit, or the runtime's own limits (1 CPU, 2Gi) would lie below it.
        "resources": {"requests": resources, "limits": resources},
    }
    account = {"serviceAccountName": settings.serve_account} if settings.serve_account else {}
    annotations: Object = {NAME_ANNOTATION: name}
    if added or before:
        annotations[_ADDED_ANNOTATION] = " ".join(added) or None
    # KServe copies annotations to the pods, so changing this one at any other time restarts them.
    if before and before.uri != uri:
        annotations[REPLACES_ANNOTATION] = before.revision
    return {
        "apiVersion": SERVICES.api_version,
        "kind": "InferenceService",
        "metadata": {"name": settings.serve_as, "annotations": annotations},
        "spec": {"predictor": {"model": model, **account}},
    }


def _wait(api: Api, settings: ServeSettings, uri: str, version: str) -> str:
    service = settings.serve_as
    deadline = time.monotonic() + settings.serve_minutes * 60
    while True:
        time.sleep(POLL_SECONDS)  # Sleep first, so that the controller has seen the change.
        rollout = Rollout.read(api, service)
        if not rollout or rollout.uri != uri:
            what = f"pointed at {rollout.uri}" if rollout else "deleted"
            raise ClusterError(
                f"The InferenceService {service} was {what} before {version} answered. The model "
                "is published; serve it again if that was not meant."
            )
        if rollout.answers:
            log.info("The InferenceService %s answers with %s.", service, version)
            return rollout.url
        if rollout.is_scaled_to_zero:
            log.warning(
                "The InferenceService %s is scaled to zero, so no pod was seen to answer. Its next "
                "request loads %s.",
                service,
                version,
            )
            return rollout.url
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The InferenceService {service} is not ready after {settings.serve_minutes:g} "
                f"minutes with {version}: {rollout.why_not_ready(api).rstrip('. ')}. The model is "
                f"published; see kubectl describe inferenceservice {service}."
            )
