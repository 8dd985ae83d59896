"""Getting a model: its configuration, tokenizer and safetensors weights, and nothing else."""

import json
from collections.abc import Callable
from pathlib import Path

from kfp_finetune.errors import ModelError, TransferError
from kfp_finetune.hashing import digest
from kfp_finetune.locations import HubLocation
from kfp_finetune.logs import log
from kfp_finetune.storage.remote import Remote, copy_files
from kfp_finetune.storage.sources import Source, describe, open_files, store_files, usable_in_place
from kfp_finetune.storage.store import Store

Check = Callable[[Path], object] | None

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def download_model(model: str | Path, store: Store | None = None, *, check: Check = None) -> Source:
    """Make a model available to every step, downloading it at most once per store.

    Args:
        model: ``hf://org/name[@revision]``, ``s3://``, ``pvc://claim/path`` or a folder.
        store: The store; by default that of this machine or pod.
        check: Sees a folder with ``config.json``, and may refuse it before any weights are fetched.
    """
    store = store or Store()
    location = store.locate(str(model), "model")
    if isinstance(location, HubLocation):
        folder = _from_hub(location, store, check)
    else:
        remote = open_files(location, store, "model")
        folder = usable_in_place(location, store) or _store(remote, str(location), store, check)
    if not folder.is_dir():
        raise ModelError(f"{folder} is one file; give the folder that holds config.json.")
    names = _needed(_candidates(store.names(folder), str(folder)), folder)
    if check:
        check(folder)
    return describe(folder, names, store)


def weight_files(folder: Path) -> list[str]:
    """The safetensors files that Transformers would load from a folder."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    try:
        return sorted(set(json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, AttributeError, TypeError):
        raise ModelError(f"{folder / WEIGHT_INDEX} is damaged; save the model again.") from None


def _from_hub(location: HubLocation, store: Store, check: Check) -> Path:
    from kfp_finetune.storage.hub import HubRepository  # Slow to import, and often not needed.

    stored = [key for key in store.keys("models") if key["uri"] == f"hf://{location.repo}"]

    def stored_at(commit: str) -> Path | None:
        entries = (store.find("models", key) for key in stored if key["revision"] == commit)
        return next(filter(None, entries), None)

    if folder := stored_at(location.revision):
        return folder
    # The commit that this revision last meant, for when the Hub cannot be asked.
    notes, note = store.place(store.root / "revisions"), digest(str(location))[:24]
    try:
        repository = HubRepository(location, "model")
    except TransferError:
        commit = (notes.read(note) or b"").decode()
        if not (folder := stored_at(commit)):
            raise
        log.warning("The Hub cannot be reached; using the stored commit %s.", commit)
        return folder
    folder = _store(repository, str(location), store, check)
    notes.write(note, repository.commit.encode())
    return folder


def _store(remote: Remote, uri: str, store: Store, check: Check) -> Path:
    names = _candidates(remote.names, uri)

    def narrow(folder: Path) -> list[str]:
        if check:
            copy_files(remote, ["config.json"], folder)
            check(folder)
        if WEIGHT_INDEX not in names:
            return names
        copy_files(remote, [WEIGHT_INDEX], folder)
        return _needed(names, folder)

    return store_files(remote, names, store, "models", narrow)


def _candidates(names: list[str], uri: str) -> list[str]:
    """The files that may be needed, judged by name. An index then tells which shards are."""
    if "config.json" not in names:
        what = "no config.json, so it is not a Transformers model"
        if ADAPTER_FILES[0] in names:
            what = "an adapter without its base model"
        elif any(name.endswith(".gguf") for name in names):
            what = "GGUF files, which are for inference only"
        raise ModelError(f"{uri} has {what}. Give the repository or folder of the whole model.")
    small = [name for name in names if name in _SMALL_FILES]
    if WEIGHTS in names:
        return [*small, WEIGHTS]
    if WEIGHT_INDEX in names:
        return [*small, WEIGHT_INDEX, *(name for name in names if name.endswith(".safetensors"))]
    raise ModelError(
        f"{uri} has no {WEIGHTS}. Other weight formats can run code when they are loaded, so "
        "they are not read: load the model in Transformers and write it with save_pretrained."
    )


def _needed(candidates: list[str], folder: Path) -> list[str]:
    shards = [WEIGHTS] if WEIGHTS in candidates else weight_files(folder)
    if missing := sorted(set(shards) - set(candidates)):
        raise ModelError(
            f"{WEIGHT_INDEX} lists {missing[0]}, which the model lacks. Copy the whole model."
        )
    return [name for name in candidates if not name.endswith(".safetensors") or name in shards]
