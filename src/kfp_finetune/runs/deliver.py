"""Filling a run's output folder with its model and its result."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from kfp_finetune.errors import RejectedError
from kfp_finetune.records import Result
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.output import (
    EVENTS,
    METRICS_FILE,
    PREVIOUS_RESULT,
    REPORT_FILE,
    Output,
    claim,
    named_output,
    open_output,
    replace_contents,
)
from kfp_finetune.storage.places import Place
from kfp_finetune.training import TrainedModel
from kfp_finetune.training.tracking import read_records, write_events


def deliver(
    training: str | Path, report: str | Path, output: str | Path, store: Store | None = None
) -> Output:
    """Copy a run's model, metrics, result and report into its output folder.

    Raises:
        RejectedError: after delivering a rejected run, whose best checkpoint goes under
            ``rejected/`` and leaves an earlier ``model/`` and ``adapter/`` as they are.
    """
    store = store or open_store()
    trained = TrainedModel(store.folder(str(training), "training"))
    reported = store.folder(str(report), "report")
    result = Result.read(reported)
    folder = named_output(str(output), store)
    claim(folder, store=store)

    exports = {"model": trained.model, "adapter": trained.adapter}
    # A name that maps to None is removed from the folder.
    contents: dict[str, Path | None] = {"rejected": None}
    if result.status == "rejected":
        contents |= {f"rejected/{name}": path for name, path in exports.items() if path}
    else:
        contents[PREVIOUS_RESULT] = None
        if not _has_exports(open_output(folder, store), result, exports):
            contents |= exports
    with tempfile.TemporaryDirectory() as scratch:
        metrics, events = trained.folder / METRICS_FILE, Path(scratch, EVENTS)
        write_events(read_records(metrics.read_bytes()), events)
        # result.json comes last, so that whoever sees it can trust the rest.
        contents |= {EVENTS: events, METRICS_FILE: metrics}
        contents |= {name: reported / name for name in (REPORT_FILE, Result.file_name)}
        replace_contents(folder, contents, store)
    if result.status == "rejected":
        raise RejectedError(f"The run is rejected. {result.verdict} See {folder}/{REPORT_FILE}.")
    return folder


def _has_exports(output: Place, result: Result, exports: Mapping[str, Path | None]) -> bool:
    """Return whether an output folder already holds what an unchanged run would copy into it."""
    if result.status != "unchanged":
        return False
    try:
        text = output.read(Result.file_name) or output.read(PREVIOUS_RESULT) or b""
        earlier = Result.parse(text, str(output))
    except (ValueError, KeyError):
        return False
    present = output.top_names()
    is_same = (earlier.published, earlier.tuned) == (result.published, result.tuned)
    return is_same and all((name in present) == bool(path) for name, path in exports.items())
