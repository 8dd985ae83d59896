"""Making a Kubeflow Model Registry show a name's versions.

Each call reads what the registry has and writes what is missing, so it can be repeated from any
point. A name is a registered model, and each version a model version with one artifact.
"""

from collections.abc import Iterator

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import STORE_MOUNT, in_step_pod
from kfp_finetune.core.logs import log
from kfp_finetune.errors import FinetuneError, SourceError, TransferError
from kfp_finetune.publishing.registry_client import Item, RegistryClient, properties, text_property
from kfp_finetune.records import Origin, Result
from kfp_finetune.storage.transfer.retries import with_retries
from kfp_finetune.storage.versions import Version, VersionHistory

_OWNER = "kfp-finetune"
"""The property that holds the id of the store's versions, on each item that we have made."""
_CURRENT = "current_version"
_NOTES = "registries"


def check_registry(history: VersionHistory, url: str) -> None:
    """Refuse, before anything is trained, a ``registry`` that :func:`register` would."""
    client = RegistryClient(url)
    try:
        if model := client.find("registered_model", name=history.name):
            _own_versions(client, model, history, f"v{history.next_number()}")
    except TransferError as error:
        log.warning("registry will be checked when the model is published. %s", error)


def register(history: VersionHistory, url: str, copy: str = "") -> None:
    """Register the current version unless it is, and archive those that are withdrawn or deleted.

    Args:
        history: The name's versions, which the caller has locked.
        url: The registry.
        copy: The URI of the current version's copy, if it has one, to register in place of its own.
    """
    history.place.write(f"{_NOTES}/{digest(url)[:24]}", url.encode())
    client = RegistryClient(url)
    try:
        with_retries(lambda: _reconcile(client, history, copy))
    except (SourceError, TransferError) as error:
        advice = "The version is published in the store; the same run again registers it."
        raise type(error)(f"{error} {advice}") from None


def update_registries(history: VersionHistory) -> Iterator[str]:
    """After a roll-back, update each registry that has the name, and yield its URL."""
    notes = history.place / _NOTES
    for url in ((notes.read(name) or b"").decode() for name in notes.names()):
        try:
            with history.locked():
                _reconcile(RegistryClient(url), history, "")
        except FinetuneError as error:
            log.warning("The registry is not rolled back until the next run. %s", error)
        else:
            yield url


def _reconcile(client: RegistryClient, history: VersionHistory, copy: str) -> None:
    current, owner = history.require_current(), history.identifier(create=True)
    tag = f"v{current.number}"
    model = client.find("registered_model", name=history.name) or client.create(
        "registered_models", {"name": history.name}
    )
    versions = _own_versions(client, model, history, tag)
    if tag not in versions:
        facts = {_OWNER: owner, **_facts(history, current)}
        new = {"name": tag, "registeredModelId": model["id"], "author": _OWNER}
        versions[tag] = client.create(
            "model_versions", new | {"customProperties": properties(facts)}
        )
        log.info("Registered %s %s in %s.", history.name, tag, client.url)
    artifacts = f"model_versions/{versions[tag]['id']}/artifacts"
    if not any(each.get("name") == history.name for each in client.items(artifacts)):
        client.create(artifacts, _artifact(history, current, copy))

    client.update("model_versions", versions[tag], state="LIVE")
    kept = {version.number for version in history.versions()}
    withdrawn = history.withdrawn() - {current.number}
    for name, version in versions.items():
        number = int(name.removeprefix("v"))
        if version.get("state") != "ARCHIVED" and (
            number in withdrawn or (number not in kept and _is_in_store(client, version, history))
        ):
            client.update("model_versions", version, state="ARCHIVED")
    # An update replaces all of an item's properties, so those that people have added go along.
    marked = (model.get("customProperties") or {}) | properties({_CURRENT: tag})
    client.update("registered_models", model, customProperties=marked)


def _own_versions(
    client: RegistryClient, model: Item, history: VersionHistory, tag: str
) -> dict[str, Item]:
    """Return the versions that this store has registered, if ``tag`` may be one of them."""
    own = {}
    for version in client.items(f"registered_models/{model['id']}/versions"):
        owner = text_property(version, _OWNER)
        if owner and owner == history.identifier():
            own[version["name"]] = version
        elif owner or version["name"] == tag:
            whose = "of another store" if owner else "that kfp-finetune did not register"
            raise SourceError(
                f"The Model Registry {client.url} has a {history.name} {version['name']} {whose}. "
                "Choose another name, or use the store that it is from."
            )
    return own


def _is_in_store(client: RegistryClient, version: Item, history: VersionHistory) -> bool:
    """Return whether a version's only files are those in the store, which ``trim`` deletes."""
    artifacts = client.items(f"model_versions/{version['id']}/artifacts")
    return all(each.get("uri", "").startswith(f"{_store_uri(history)}/") for each in artifacts)


def _store_uri(history: VersionHistory) -> str:
    is_local = history.store.is_folder and history.store.root != STORE_MOUNT
    return history.root.as_uri() if is_local else history.serving_uri


def _facts(history: VersionHistory, version: Version) -> dict[str, str | float]:
    """Return the figures and the origin of a version. They hold no row, prompt or private path."""
    base = Result.read(history.open(version.number)).base

    def named(origin: Origin | None) -> str:
        return origin.uri if origin and origin.uri.startswith(("hf://", "published:")) else ""

    return {
        **version.tuned.figures(),
        **{f"base_{name}": value for name, value in base.figures().items()},
        "base_model": named(version.base),
        "base_model_fingerprint": version.base.fingerprint,
        "data_fingerprint": version.dataset.fingerprint,
        "parent": named(version.parent),
        "parent_fingerprint": version.parent.fingerprint if version.parent else "",
        "kfp_run_id": version.run_id,
    }


def _artifact(history: VersionHistory, version: Version, copy: str) -> Item:
    artifact = {
        "artifactType": "model-artifact",
        "name": history.name,
        "uri": copy or f"{_store_uri(history)}/v{version.number}/{version.export}",
        "modelFormatName": "huggingface" if version.has_model else "peft",
    }
    if version.run_id and in_step_pod():  # The registry's UI links to the run by these.
        from kfp_finetune.launch.api import Api  # Slow to import.

        artifact |= {
            "modelSourceKind": "kfp",
            "modelSourceClass": "pipelinerun",
            "modelSourceGroup": Api().namespace,
            "modelSourceId": version.run_id,
            "modelSourceName": version.run_id,
        }
    return artifact
