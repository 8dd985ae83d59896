"""The output folder: claimed at the start of a run, and filled at its end."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from kfp_finetune.errors import OutputError
from kfp_finetune.hashing import digest
from kfp_finetune.locations import OTHER_CLAIMS, VolumeLocation, in_step_pod, parse_location
from kfp_finetune.records import Record
from kfp_finetune.settings import Settings
from kfp_finetune.storage.store import Store

METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
_CONTENTS = {
    "run": {"model", "adapter", "rejected", METRICS_FILE, REPORT_FILE, "result.json"},
    "data": {"train", "eval", "report.json", "rejects.jsonl"},
}


class Marker(Record):
    """Says that a folder is an output of ours, and may be written again."""

    file_name = ".kfp-finetune.json"


def output_folder(settings: Settings, store: Store) -> Path:
    """The folder that ``output`` names, or the place in the store that stands in for it."""
    if settings.output:
        folder = named_output(settings.output, store)
    else:
        inputs = [settings.model, settings.dataset]
        words = (re.sub(r"\W+", "-", Path(uri).name, flags=re.ASCII)[:40] for uri in inputs)
        folder = store.root / "outputs" / "-".join([*words, digest(inputs)[:8]]).lower()
    _require_apart(folder.resolve(), settings, store)
    return folder


def _require_apart(folder: Path, settings: Settings, store: Store) -> None:
    """A run replaces what its output folder holds, and reads all that a dataset folder holds."""
    places = {"the store": store.root}
    for name in ("model", "dataset", "eval_dataset"):
        if text := getattr(settings, name):
            location = parse_location(text, name)
            if isinstance(location, Path | VolumeLocation):
                places[name] = store.local_path(location)
    for name, place in places.items():
        if place.resolve().is_relative_to(folder):
            raise OutputError(
                f"{name} ({place}) lies in the output folder, whose contents a run replaces. "
                "Choose another output folder."
            )
        if name.endswith("dataset") and folder.is_relative_to(place.resolve()):
            raise OutputError(
                f"The output folder lies in {name} ({place}), so its files would be read as data. "
                "Choose another output folder."
            )


def named_output(output: str, store: Store) -> Path:
    """The folder that ``output`` names, provided that it outlives the step."""
    folder = store.folder(output, "output")
    if in_step_pod() and not any(map(folder.is_relative_to, (store.root, OTHER_CLAIMS))):
        raise OutputError(
            f"output is {folder}, on the disk of one step's pod, where it would be lost. "
            f"Use pvc://{store.settings.pvc_name}/some/folder, or leave output empty."
        )
    return folder


def claim(folder: Path, kind: Literal["run", "data"] = "run") -> None:
    """Mark a folder as ours, unless it holds something that a run could overwrite or mix with."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        allowed = _CONTENTS[kind] if (folder / Marker.file_name).is_file() else set()
        visible = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        if foreign := sorted(visible - allowed - {"lost+found"}):
            raise OutputError(
                f"The output folder {folder} holds other files ({', '.join(foreign[:3])}). "
                "Move them, or choose a new or empty folder."
            )
        Marker().write(folder)
    except OSError as error:
        raise OutputError(
            f"Cannot use {folder} as the output folder: {error.strerror}. Choose another."
        ) from None


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep a second run on this machine out of a claimed folder while this one lives."""
    lock = FileLock(folder / ".run.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise OutputError(
            f"Another run is writing to {folder}. Wait for it, or choose another output folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def replace_contents(folder: Path, contents: Mapping[str, Path | None]) -> None:
    """Copy files and folders in under the given names, and remove the names mapped to ``None``.

    Everything is copied before anything is replaced, so a full disk costs no earlier result.
    """
    incoming, outgoing = folder / ".incoming", folder / ".outgoing"
    with FileLock(folder / ".contents.lock"):
        for scratch in (incoming, outgoing):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
        try:
            for name, source in contents.items():
                (incoming / name).parent.mkdir(exist_ok=True)
                if source is not None:
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, incoming / name)
            for top in dict.fromkeys(Path(name).parts[0] for name in contents):
                if (folder / top).exists():
                    (folder / top).rename(outgoing / top)
                if (incoming / top).exists():
                    (incoming / top).rename(folder / top)
            shutil.rmtree(outgoing)
        finally:
            shutil.rmtree(incoming)
