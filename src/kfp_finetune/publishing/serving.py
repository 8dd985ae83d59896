"""Pointing a KServe InferenceService at the current version."""

import re
import time

from kfp_finetune.errors import ClusterError, SettingsError
from kfp_finetune.launch.api import Api, Object, Resource
from kfp_finetune.launch.checks import require_rights
from kfp_finetune.locations import STORE_MOUNT
from kfp_finetune.logs import log
from kfp_finetune.publishing.versions import Line
from kfp_finetune.settings import ServeSettings
from kfp_finetune.storage import Store

SERVICES = Resource("serving.kserve.io/v1beta1", "inferenceservices")
NAME_ANNOTATION = "kfp-finetune/name"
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
    require_rights(api, {SERVICES: ("create", "get", "patch")})
    return api


def serve(
    name: str, settings: ServeSettings, store: Store | None = None, api: Api | None = None
) -> str:
    """Create or update the service ``serve_as``, and give its URL if it is waited for."""
    line, service = Line(name, store), settings.serve_as
    if not service:
        raise SettingsError("serve_as is empty. Name the InferenceService.")
    api, store = check_serving(line.store, api), line.store
    found = api.get(SERVICES, service)
    if found and NAME_ANNOTATION not in found["metadata"].get("annotations", {}):
        raise SettingsError(
            f"The InferenceService {service} was not made by kfp-finetune. Choose another serve_as."
        )
    with line.locked():
        version = line.require_current()
        if not version.has_model:
            raise SettingsError(f"{name} v{version.number} is only an adapter. Use export=both.")
        # The old replicas read their version until the new ones are ready.
        running = re.findall(r"/v(\d+)/model$", _uri(found)) if found and _is_ready(found) else None
        line.pin(service, version.number, *(map(int, running) if running else line.pinned(service)))
    path = (line.folder(version.number) / "model").relative_to(store.root).as_posix()
    root = f"pvc://{store.settings.pvc_name}" if store.is_folder else str(store)
    manifest = _manifest(name, f"{root}/{path}", settings, is_patch=bool(found))
    if found:
        api.patch(SERVICES, service, manifest)
    else:
        api.create(SERVICES, manifest)
    log.info("The InferenceService %s now has %s v%d.", service, name, version.number)
    if not settings.serve_minutes:
        return ""
    url = _wait(api, service, settings.serve_minutes)
    line.pin(service, version.number)
    return url


def _manifest(name: str, uri: str, settings: ServeSettings, *, is_patch: bool) -> Object:
    # KServe takes even a count of 0 for a GPU. In a patch, null removes it.
    gpus = str(settings.serve_gpus) if settings.serve_gpus else None
    resources = {"memory": settings.serve_memory} | (
        {"nvidia.com/gpu": gpus} if gpus or is_patch else {}
    )
    model = {
        "modelFormat": {"name": "huggingface"},
        "storageUri": uri,
        "resources": {"requests": resources, "limits": resources},
    }
    account = {"serviceAccountName": settings.serve_account} if settings.serve_account else {}
    return {
        "apiVersion": SERVICES.api_version,
        "kind": "InferenceService",
        "metadata": {"name": settings.serve_as, "annotations": {NAME_ANNOTATION: name}},
        "spec": {"predictor": {"model": model, **account}},
    }


def _uri(service: Object) -> str:
    return str(service["spec"]["predictor"].get("model", {}).get("storageUri", ""))


def _readiness(service: Object) -> Object:
    conditions = service.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == "Ready"), {})


def _is_ready(service: Object) -> bool:
    """Whether it serves what its spec now says."""
    status, generation = service.get("status", {}), service["metadata"]["generation"]
    is_fresh = status.get("observedGeneration", generation) >= generation
    is_loaded = status.get("modelStatus", {}).get("transitionStatus", "UpToDate") == "UpToDate"
    return bool(_readiness(service).get("status") == "True" and is_fresh and is_loaded)


def _wait(api: Api, service: str, minutes: float) -> str:
    deadline = time.monotonic() + minutes * 60
    while True:
        time.sleep(POLL_SECONDS)  # First, so that the controller has seen the change.
        found = api.get(SERVICES, service) or {}
        if found and _is_ready(found):
            return str(found["status"].get("url", ""))
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The InferenceService {service} is not ready after {minutes:g} minutes "
                f"({_readiness(found).get('message', 'no reason is given')}). The model is "
                f"published; see kubectl describe inferenceservice {service}."
            )
