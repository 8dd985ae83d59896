"""The output folder: claimed at the start of a run, and filled at its end."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from kfp_finetune.core.locations import (
    OTHER_CLAIMS,
    Location,
    S3Location,
    VolumeLocation,
    in_step_pod,
    parse_location,
)
from kfp_finetune.core.logs import is_disk_full
from kfp_finetune.errors import FinetuneError, OutputError
from kfp_finetune.records import Outcome, Result
from kfp_finetune.settings import Settings
from kfp_finetune.storage.folder_output import FolderOutput
from kfp_finetune.storage.locks import VolumeError, if_free
from kfp_finetune.storage.names import name_in
from kfp_finetune.storage.output_files import (
    Marker,
    NewFile,
    OutputFiles,
    other_files_error,
    top_of,
)
from kfp_finetune.storage.places import Folder, Place
from kfp_finetune.storage.store import Store
from kfp_finetune.storage.volumes import probe_volume

Output = Path | S3Location

METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
PREDICTIONS_FILE = "predictions.jsonl"
EVENTS = "tensorboard"
PREVIOUS_RESULT = "previous_result.json"
_CONTENTS = {
    "run": {
        "model", "adapter", "gguf", "rejected", "candidate", ".delivered", EVENTS, METRICS_FILE,
        Result.file_name, REPORT_FILE, PREDICTIONS_FILE, "best_settings.yaml", Outcome.file_name,
        PREVIOUS_RESULT, "previous_report.html", "previous_predictions.jsonl",
    },
    "evaluation": {Result.file_name, REPORT_FILE, PREDICTIONS_FILE},
    "export": {"gguf"},
    "data": {
        "train", "eval", "mix", "report.json", "rejects.jsonl", "held-out-rows.jsonl",
        "trained-prompts.feather",
    },
}  # fmt: skip
_LEFT_BY_TOOLS = re.compile(r"/(\.|__pycache__/)")
"""Such files inside our folders, as from a file manager or an editor, stay and stop no run."""


def output_folder(settings: Settings, store: Store) -> Output:
    """Return the location that ``output`` names, or the default one in the store."""
    folder = named_output(settings.output or f"{store}/outputs/{name_in(store, settings)}", store)
    _require_no_overlap(folder, settings, store)
    return folder


def _require_no_overlap(output: Output, settings: Settings, store: Store) -> None:
    """Refuse an output that contains an input, or that lies inside a dataset's folder."""

    def comparable(location: Location) -> Path:
        is_local = isinstance(location, Path | VolumeLocation)
        return store.local_path(location).resolve() if is_local else Path(str(location))

    texts = {"the store": str(store)} | settings.input_locations
    folder = comparable(output)
    for name, text in texts.items():
        place = comparable(parse_location(text, name))
        if place.is_relative_to(folder):
            raise OutputError(
                f"{name} ({text}) lies in the output folder, whose contents a run replaces. "
                "Choose another output folder."
            )
        if name.endswith("dataset") and folder.is_relative_to(place):
            raise OutputError(
                f"The output folder lies in {name} ({text}), so its files would be read as data. "
                "Choose another output folder."
            )


def named_output(output: str, store: Store) -> Output:
    """Parse the setting ``output``, and refuse a folder that would vanish with the step's pod."""
    location = parse_location(output, "output")
    if isinstance(location, S3Location):
        return location
    folder = store.local_path(location)
    in_store_volume = store.is_folder and folder.is_relative_to(store.root)
    if in_step_pod() and not in_store_volume and not folder.is_relative_to(OTHER_CLAIMS):
        other = f"pvc://{store.settings.pvc_name}" if store.is_folder else "s3://bucket"
        raise OutputError(
            f"output is {folder}, on the disk of one step's pod, where it would be lost. "
            f"Use {other}/some/folder, or leave output empty."
        )
    return folder


def open_output(output: Output, store: Store) -> Place:
    """Open an output folder or prefix."""
    if isinstance(output, Path):
        return Folder(output)
    from kfp_finetune.storage.bucket import Bucket  # Slow to import, and often not needed.

    return Bucket(output, store.settings)


def claim(
    folder: Output, kind: Literal["run", "evaluation", "export", "data"] = "run", *, store: Store
) -> None:
    """Mark a folder as our output. Refuse it if it holds files that are not from an earlier run.

    A delivery that was killed is finished or discarded first.
    """
    output = _files_of(folder, store)
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        names = output.top_names()
        is_marked = output.place.read(Marker.file_name) is not None
        allowed = _CONTENTS[kind] if is_marked else set()
        visible = {name for name in names if not name.startswith(".")}
        if others := visible - allowed - {"lost+found"}:
            raise other_files_error(folder, others)
        with output.locked():
            if isinstance(folder, Path):
                probe_volume(folder)
            output.settle()
            present, marker = output.names(_CONTENTS[kind]), output.marker()
            not_ours = present - output.own(marker, present)
            if others := {name for name in not_ours if not _LEFT_BY_TOOLS.search(name)}:
                raise other_files_error(folder, others)
            output.place.save(marker)  # This also shows that the folder can be written.
    except VolumeError as error:
        raise OutputError(f"Cannot use {folder} as the output folder. {error}") from None
    except OSError as error:
        raise OutputError(
            f"Cannot use {folder} as the output folder: {error.strerror}. Choose another."
        ) from None


def set_result_aside(place: Place) -> None:
    """Rename an earlier run's ``result.json``, so that nobody takes it for the new run's."""
    if (earlier := place.read(Result.file_name)) is None:
        return
    # If such a run has left a previous result, that is the one which describes model/.
    left_the_model = re.search(rb'"status": "(rejected|kept|unchanged)"', earlier)
    if not left_the_model or place.read(PREVIOUS_RESULT) is None:
        place.write(PREVIOUS_RESULT, earlier)
    (place / Result.file_name).remove()


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Lock an output folder, so that a second run on this machine cannot write to it."""
    with if_free(folder / ".run.lock") as is_free:
        if not is_free:
            raise OutputError(
                f"Another run is writing to {folder}. Wait for it, or choose another output folder."
            )
        yield


def replace_contents(
    folder: Output,
    contents: Mapping[str, Path | None],
    store: Store,
    *,
    check: Callable[[], None] | None = None,
) -> None:
    """Copy files and folders into an output, in place of what we wrote under the same names.

    Only what is missing or differs is copied, and all of that before anything is replaced. So a
    full disk leaves the old output intact. Files that we did not write stay.

    Args:
        folder: An output that has been claimed.
        contents: The source of each relative path, in the store or on this machine, or ``None`` to
            remove it. Naming ``a/b`` replaces all of ``a``.
        store: The store; its files need not have been fetched.
        check: Is called under the output's lock before anything changes, and may raise.
    """
    wanted: dict[str, NewFile] = {}
    for name, source in contents.items():
        if source:
            wanted |= _files_from(source, name, store)
    # result.json comes last, so that whoever sees it can trust the rest.
    tops = sorted(dict.fromkeys(map(top_of, contents)), key=lambda top: top == Result.file_name)
    output = _files_of(folder, store)
    try:
        with output.locked():
            output.settle()
            if check:
                check()
            output.replace(tops, wanted)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise FinetuneError(
            f"The disk is full, so the run could not be delivered to {folder}. Nothing there is "
            "lost. Free some space or enlarge the volume, and run again."
        ) from None


def _files_of(output: Output, store: Store) -> OutputFiles:
    if isinstance(output, Path):
        return FolderOutput(output, store)
    from kfp_finetune.storage.bucket_output import BucketOutput  # Slow to import.

    return BucketOutput(output, store)


def _files_from(source: Path, name: str, store: Store) -> dict[str, NewFile]:
    """Return a file, or the files of a folder, by the paths that they get under ``name``."""
    if (address := store.address(source)) != str(source):
        store.locate(address, name)  # This fetches the manifest, which lists the files.
    inner = [each for each in store.names(source) if each != "."]
    if not inner and not source.is_dir():
        return {name: NewFile(source, store.hashes(source.parent, [source.name])[source.name])}
    hashes = store.hashes(source, inner)
    return {f"{name}/{each}": NewFile(source / each, hashes[each]) for each in inner}
