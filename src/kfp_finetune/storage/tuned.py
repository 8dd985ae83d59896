"""Opening anything that can answer: a model, an adapter with its base, an output or a version."""

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from kfp_finetune.core.locations import HubLocation, S3Location, parse_model_location
from kfp_finetune.errors import DamagedRecordError, InputError, ModelError, SourceError
from kfp_finetune.records import Origin, Result
from kfp_finetune.storage.delivered import DELIVERED
from kfp_finetune.storage.opening import open_store
from kfp_finetune.storage.output import PREVIOUS_RESULT, Output, open_output
from kfp_finetune.storage.sources.models import (
    ADAPTER_FILES,
    AdapterAloneError,
    Check,
    download_adapter,
    download_model,
    is_same_model,
)
from kfp_finetune.storage.sources.published import open_version
from kfp_finetune.storage.sources.source import Source, open_files
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.usage import ENTRY

_IN_A_STORE = re.compile(rf".*/({ENTRY}(/model)?|published/[\w.-]+/v\d+/model)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFiles(NamedTuple):
    """A whole model, or a base model and the adapter to apply to it."""

    base: Source
    adapter: Source | None


def open_model(
    uri: str | Path, store: Store | None = None, setting: str = "model", *, check: Check = None
) -> ModelFiles:
    """Make the files of a model that is to be run available.

    Args:
        uri: Any location of a model or of a PEFT adapter, ``published:NAME[@vN]``, or a folder
            that holds ``model/`` or ``adapter/``, such as an output. Of the two, the model is used.
        store: The store; by default that of this machine or pod.
        setting: What error messages call ``uri``.
        check: As for ``download_model``. It is not called on the base of an adapter.
    """
    store = store or open_store()
    uri = _export_in(str(uri), setting, store)
    with contextlib.suppress(AdapterAloneError):
        return ModelFiles(download_model(uri, store, check=check), None)
    adapter = download_adapter(uri, store)
    version = open_version(adapter.origin.uri, setting, store)
    result = None if version else result_beside(adapter, store)
    if origin := version.record.base if version else result and result.inputs["model"]:
        return ModelFiles(recorded_base(origin, adapter, store), adapter)
    return ModelFiles(_configured_base(adapter, store), adapter)


def output_of(export: Source) -> Output | None:
    """Return the folder around a ``model/`` or an ``adapter/``, which may be a run's output."""
    parent, _, name = export.origin.uri.rpartition("/")
    if name not in ("model", "adapter"):
        return None
    location = parse_model_location(parent or "/", "model")
    return location if isinstance(location, Path | S3Location) else None


def result_beside(export: Source, store: Store) -> Result | None:
    """Return the result of the run that made a model or adapter, if it lies beside it."""
    if version := open_version(export.origin.uri, "model", store):
        return Result.read(version.folder)
    if not (output := output_of(export)):
        return None
    place = open_output(output, store)
    # After a run that replaced nothing, result.json describes the model that was set aside.
    is_set_aside = str(output).rpartition("/")[2] in ("candidate", "rejected")
    for file in (f"{DELIVERED}/{Result.file_name}", Result.file_name, PREVIOUS_RESULT):
        with contextlib.suppress(DamagedRecordError):  # Another program may write it.
            result = Result.parse(place.read(file) or b"", file)
            if is_set_aside or result.status in ("succeeded", "unchanged"):
                return result
    return None


def require_own_base(adapter: Source, base: Source, store: Store) -> None:
    """Refuse to apply a version's adapter to another model than the one it was trained on."""
    version = open_version(adapter.origin.uri, "adapter", store)
    if version and not is_same_model(base, version.record.base):
        raise ModelError(
            f"The adapter of {version} was trained on other files than {base.origin.uri} has: on "
            f"{_exact_location(version.record.base)}, as it was on {version.record.created[:10]}. "
            "Give that model, or train a new adapter without init_adapter."
        )


def _export_in(uri: str, setting: str, store: Store) -> str:
    """Return the location of a folder's ``model/`` or else ``adapter/``, if it is no model."""
    if open_version(uri, setting, store):
        return uri
    location = store.locate(uri, setting)
    if isinstance(location, HubLocation):
        return uri
    names = set(open_files(location, store, "model").names)
    if names.isdisjoint(("config.json", ADAPTER_FILES[0])):
        for export, config in (("model", "config.json"), ("adapter", ADAPTER_FILES[0])):
            if f"{export}/{config}" in names:
                return f"{location}/{export}"
    return uri


def _exact_location(origin: Origin) -> str:
    return f"{origin.uri}@{origin.revision}" if origin.revision else origin.uri


def recorded_base(origin: Origin, adapter: Source, store: Store) -> Source:
    """Open the very files that an adapter was trained on, from the store if it still has them."""
    for key in () if origin.revision else store.keys("models"):
        if key["uri"] == origin.uri and (folder := store.find("models", key)):
            stored = download_model(folder, store)
            if is_same_model(stored, origin):
                return stored
    problem = f"{adapter.origin.uri} is an adapter, and its base model {origin.uri}"
    try:
        base = download_model(_exact_location(origin), store)
    except InputError as error:
        raise SourceError(f"{problem} cannot be opened. {error}") from None
    if not is_same_model(base, origin):
        raise ModelError(
            f"{problem} has changed since the training. Restore its files, or train again."
        )
    return base


def _configured_base(adapter: Source, store: Store) -> Source:
    """Open the model that ``adapter_config.json`` names: a folder, or a repository on the Hub."""
    try:
        config = json.loads((adapter.path / ADAPTER_FILES[0]).read_bytes())
        name = str(config.get("base_model_name_or_path") or "")
    except (ValueError, AttributeError):
        raise ModelError(f"The adapter {adapter.origin.uri} is damaged. Copy it again.") from None
    fix = f"Set base_model_name_or_path in its {ADAPTER_FILES[0]} to the model's location."
    if not name:
        raise ModelError(f"{adapter.origin.uri} is an adapter that names no base model. {fix}")
    location = name
    if not Path(name).is_dir():
        if _HUB_NAME.fullmatch(name):
            location = f"hf://{name}@{config.get('revision') or 'main'}"
        elif in_store := _IN_A_STORE.fullmatch(name):  # A pod had the store at another path.
            location = f"{store}/{in_store[1]}"
    try:
        return download_model(location, store)
    except InputError as error:
        raise SourceError(
            f"{adapter.origin.uri} is an adapter, and its base model cannot be opened. "
            f"{error} {fix}"
        ) from None
