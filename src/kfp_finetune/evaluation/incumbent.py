"""An incumbent is a model that a run is about to replace. This finds its weights and its rows."""

import contextlib
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_finetune.errors import StoreError
from kfp_finetune.records import DataReport, Origin, Training
from kfp_finetune.storage import Source, Store, download_model
from kfp_finetune.storage.delivered import DELIVERED, DeliveredModel
from kfp_finetune.storage.output import Output, open_output
from kfp_finetune.storage.permissions import readers_of_downloads
from kfp_finetune.storage.sources.models import download_adapter, is_same_model
from kfp_finetune.storage.sources.published import open_version
from kfp_finetune.storage.tuned import output_of, recorded_base
from kfp_finetune.storage.versions import HELD_OUT, Version, VersionHistory


@dataclass(frozen=True, kw_only=True)
class Incumbent:
    """All that the gate needs to score such a model as it is used."""

    model: Path
    adapter: Path | None
    data_settings: dict[str, Any]
    held_out: Path | None
    """The rows that it was judged by, if they are known."""
    data: Path | None = None
    """The prepared data that it was trained on, if the store still has it."""
    loss: float | None = None
    """Its loss on those held-out rows."""


def open_published(history: VersionHistory, version: Version, base: Source) -> Incumbent:
    """Open a published version. ``base`` is this run's base model."""
    store, folder = history.store, history.open(version.number)
    inputs = inputs_of(version, store)
    model, adapter = folder / "model", None
    if not version.has_model:
        model, adapter = _with_base(str(folder / "adapter"), version.base, base, store)
    return Incumbent(
        model=model,
        adapter=adapter,
        data_settings=version.data_settings,
        held_out=folder / HELD_OUT,
        data=next((each for each in inputs if each.parent.name == "prepared"), None),
        loss=version.tuned.loss,
    )


def open_delivered(output: Output, found: DeliveredModel, base: Source, store: Store) -> Incumbent:
    """Open the model in an output folder."""
    version, result = found.version, found.result
    if version and version.number:
        history = VersionHistory(version.name, store)
        with contextlib.suppress(StoreError):  # The store may have deleted it, or be another one.
            if history.version(version.number) == version:
                return open_published(history, version, base)
    adapter = None
    if found.has_model:
        model = download_model(f"{output}/model", store).path
    else:
        origin = version.base if version else result.inputs["model"] if result else base.origin
        model, adapter = _with_base(f"{output}/adapter", origin, base, store)
    record = version or result
    return Incumbent(
        model=model,
        adapter=adapter,
        data_settings=version.data_settings if version else result.settings if result else {},
        held_out=_store_rows(output, store),
        loss=record.tuned.loss if record else None,
    )


def own_held_out_rows(export: Source, store: Store) -> Path | None:
    """Return the held-out rows of a version, or of the model or adapter in an output folder."""
    if version := open_version(export.origin.uri, "model", store):
        folder = version.folder / HELD_OUT
    elif isinstance(output := output_of(export), Path):
        folder = output / DELIVERED / HELD_OUT
    else:
        return _store_rows(output, store) if output else None
    return folder if (folder / DataReport.file_name).is_file() else None


def rows_of_parent(training: Training, store: Store) -> Path | None:
    """Return the held-out rows of the version that a training continued, if that still exists."""
    parent = training.init_adapter
    if not (named := re.fullmatch(r"published:(.+)@v(\d+)", parent.uri if parent else "")):
        return None
    folder = VersionHistory(named[1], store).folder(int(named[2]))
    return folder / HELD_OUT if store.is_intact(folder) else None


def inputs_of(version: Version, store: Store) -> list[Path]:
    """Return a version's training and the entries that it was made from, as far as they exist."""
    entries = [store.root / kind / version.training for kind in ("trainings", "exports")]
    uses = filter(None, map(store.last_use, entries))
    entries += [store.root / name for use in uses for name in use.needs]
    wanted = ("trainings", "exports", "prepared")
    return [each for each in entries if each.parent.name in wanted and store.place(each).names()]


def _with_base(adapter: str, origin: Origin, base: Source, store: Store) -> tuple[Path, Path]:
    """Return the base and the folder of an adapter. That base is probably this run's too."""
    files = download_adapter(adapter, store)
    own = base if is_same_model(base, origin) else recorded_base(origin, files, store)
    return own.path, files.path


def _store_rows(output: Output, store: Store) -> Path | None:
    """Copy an output's held-out rows into the store, where a job can read them."""
    place = open_output(output, store) / DELIVERED / HELD_OUT
    files = {name: place.read(name) or b"" for name in place.names()}

    def build(folder: Path) -> None:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    key = {"held_out": {name: hashlib.sha256(each).hexdigest() for name, each in files.items()}}
    readers = readers_of_downloads()
    if isinstance(output, Path):
        readers = store.readers_of(output / DELIVERED / HELD_OUT)
    return store.entry("prepared", key, build, readers=readers) if files else None
