"""Copying a version to a bucket or to the Hugging Face Hub. Held-out rows never go along."""

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import HubLocation, S3Location, parse_location
from kfp_finetune.core.logs import log
from kfp_finetune.errors import SourceError, TransferError
from kfp_finetune.settings import PublishSettings
from kfp_finetune.storage.versions import Version, VersionHistory

_CARD = "README.md"


def copy_version(line: VersionHistory, version: Version, settings: PublishSettings) -> None:
    """Make a version the one that ``publish_to`` has, unless it is that already."""
    place = parse_location(settings.publish_to, "publish_to")
    note, label = f"copies/{digest(str(place))[:24]}", f"v{version.number}"
    if line.place.read(note) == label.encode():
        return
    folder = line.open(version.number)
    names = [n for n in line.store.names(folder) if n.startswith(("model/", "adapter/", _CARD))]
    if isinstance(place, S3Location):
        from kfp_finetune.storage.bucket import Bucket  # Slow to import, and often not needed.

        bucket = Bucket(place, line.store.settings)
        if (there := bucket.read(f"{label}/{_CARD}")) and there != (folder / _CARD).read_bytes():
            raise SourceError(f"{place}/{label} holds another model. Choose another publish_to.")
        (bucket / label).receive({name: line.store.copy_source(folder / name) for name in names})
        bucket.write("current", label.encode())
    else:
        assert isinstance(place, HubLocation)
        line.store.ensure_local(folder)
        main = "model/" if version.has_model else "adapter/"
        # With an adapter_config.json at its top, Transformers would load the adapter's base.
        files = {name.removeprefix(main): str(folder / name) for name in names}
        _upload(
            place.repo, files, f"{line.name} {label}", label, private=not settings.publish_public
        )
    line.place.write(note, label.encode())
    log.info("Copied %s %s to %s.", line.name, label, place)


def _upload(repo: str, files: dict[str, str], title: str, tag: str, *, private: bool) -> None:
    import httpx2
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
    from huggingface_hub.errors import HfHubHTTPError

    api, again = HfApi(), "The version is published in the store; the same run again copies it."
    try:
        api.create_repo(repo, private=private, exist_ok=True)
        there = [sibling.rfilename for sibling in api.model_info(repo).siblings or []]
        ours = (".safetensors", ".safetensors.index.json", "adapter_config.json")
        stale = [name for name in there if name.endswith(ours) and name not in files]
        operations = [
            *(CommitOperationDelete(name) for name in stale),
            *(CommitOperationAdd(name, path) for name, path in files.items()),
        ]
        commit = api.create_commit(repo, operations, commit_message=title)  # type: ignore[arg-type]
        api.create_tag(repo, tag=tag, revision=commit.oid, exist_ok=True)
    except HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403, 404):
            raise SourceError(
                f"The Hub refuses to write hf://{repo} (HTTP {status}). Set HF_TOKEN to a token "
                f"that may. {again}"
            ) from None
        raise TransferError(f"The Hub answered HTTP {status} for hf://{repo}. {again}") from None
    except httpx2.HTTPError as error:
        raise TransferError(f"Cannot reach the Hub ({type(error).__name__}). {again}") from None
