"""Filling a run's output folder with its records, and with the model that should be in use."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data.held_out_format import ROWS_FILE, without_columns
from kfp_finetune.errors import FinetuneError, OutputError, RejectedError
from kfp_finetune.evaluation.result import Findings, ReportInputs
from kfp_finetune.publishing.version import RECORDS, version_contents
from kfp_finetune.records import SET_ASIDE, Gate, Result
from kfp_finetune.search.advice import BEST_SETTINGS_FILE, best_settings
from kfp_finetune.storage import Store, open_store
from kfp_finetune.storage.delivered import DELIVERED, DeliveredModel
from kfp_finetune.storage.output import (
    EVENTS,
    METRICS_FILE,
    Output,
    claim,
    named_output,
    open_output,
    replace_contents,
)
from kfp_finetune.storage.permissions import Readers
from kfp_finetune.storage.versions import EXPORTS, GGUF, ModelIdentity, Version, VersionHistory
from kfp_finetune.training import TrainedModel
from kfp_finetune.training.tracking import read_records, write_events

Contents = dict[str, Path | None]
"""Files and folders by their names in the output. A name that maps to None is removed."""
_WITH_WEIGHTS = (*EXPORTS, f"{GGUF}/")


def deliver(
    training: str | Path, report: str | Path, output: str | Path, store: Store | None = None
) -> Output:
    """Copy a run's records into its output folder, and its model if that is accepted.

    Whatever is already there is verified, and copied again only if it is damaged.

    Raises:
        RejectedError: after delivering a rejected run.
    """
    store = store or open_store()
    trained = TrainedModel(store.folder(str(training), "training"))
    reported = store.folder(str(report), "report")
    findings, result = Findings.load(ReportInputs.read(reported), store), Result.read(reported)
    folder, gate = named_output(str(output), store), findings.gate
    claim(folder, store=store)
    history = VersionHistory(gate.name, store) if gate else None
    version = _version_to_deliver(history, gate, result, folder) if history and gate else None

    is_accepted = result.status not in SET_ASIDE
    is_own = is_accepted and not result.published
    if version and gate:
        is_own = is_accepted and version.number == (gate.same_as or result.published_version)
    records = {name: reported / name for name in RECORDS if (reported / name).is_file()}
    contents: Contents = dict.fromkeys(SET_ASIDE.values())
    own_gguf = findings.gguf / GGUF if findings.gguf else None
    if aside := SET_ASIDE.get(result.status):
        made = {"model": trained.model, "adapter": trained.adapter} if trained.tuned else {}
        made |= records | {GGUF: own_gguf} if made else {}
        contents |= {f"{aside}/{name}": path for name, path in made.items() if path}

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if history and version:
            contents |= _version_files(history, version, scratch)
        elif is_own:
            files, written = version_contents(findings, reported, 0)
            contents |= {"model": trained.model, "adapter": trained.adapter, GGUF: None}
            contents[DELIVERED] = _gather(files, written, scratch / DELIVERED)
        else:
            place = open_output(folder, store) / DELIVERED
            kept = {name: content for name in RECORDS if (content := place.read(name))}
            _gather({}, kept, scratch / DELIVERED)
        if is_own and own_gguf:
            contents[GGUF] = own_gguf
        elif GGUF in contents and _has_gguf_of(contents["model"], folder, store):
            del contents[GGUF]
        # If the run's records describe another model than model/, that one's lie beside them.
        for name in RECORDS:
            if is_own or (scratch / DELIVERED / name).is_file():
                contents[f"previous_{name}"] = None if is_own else scratch / DELIVERED / name
        contents |= _curves(trained.folder / METRICS_FILE, scratch)
        contents |= {**records, BEST_SETTINGS_FILE: None}
        if findings.search:
            text = best_settings(findings.search, findings.inputs.run_settings)
            contents[BEST_SETTINGS_FILE] = best = scratch / BEST_SETTINGS_FILE
            best.write_text(text, encoding="utf-8")

        def check() -> None:
            if history and gate and "model" in contents:
                _require_same_stakes(history, gate, findings, folder)

        replace_contents(folder, contents, store, check=check)
    if history and version:
        history.note_output(str(folder))
    if result.status == "rejected":
        raise RejectedError(f"The run is rejected. {result.verdict} See {folder}/report.html.")
    return folder


def restore_outputs(history: VersionHistory) -> list[str]:
    """After a roll-back, put the current version into the outputs that hold another version."""
    store, current, restored = history.store, history.require_current(), []
    for output in history.outputs():
        try:
            folder = named_output(output, store)
            found = DeliveredModel.find(folder, store)
            if not found or found.number_in(history) in (None, current.number):
                continue
            with tempfile.TemporaryDirectory() as temporary:
                scratch, source = Path(temporary), history.folder(current.number)
                contents = _version_files(history, current, scratch)
                contents |= _curves(source / METRICS_FILE, scratch)
                for name in RECORDS:
                    contents[f"previous_{name}"] = None
                    contents[name] = source / name if (source / name).is_file() else None
                replace_contents(folder, contents, store)
            restored.append(output)
        except (FinetuneError, OSError) as error:
            log.warning("%s is not rolled back until the next run into it. %s", output, error)
    return restored


def _version_to_deliver(
    history: VersionHistory, gate: Gate, result: Result, folder: Output
) -> Version | None:
    """Return the current version if ``model/`` is to hold it, which may not be this run's."""
    if not (current := history.current()):
        return None
    if result.published:
        has_won = result.status != "kept" and gate.same_as in (None, current.number)
        return current if has_won or gate.output_holds != "another model" else None
    if result.status == "rejected" and (found := DeliveredModel.find(folder, history.store)):
        is_withdrawn = (found.number_in(history) or 0) > current.number
        return current if is_withdrawn else None
    return None


def _has_gguf_of(model: Path | None, folder: Output, store: Store) -> bool:
    """Return whether an output has a GGUF file that may stay, since its model does."""
    place = open_output(folder, store)
    if not (model and (place / GGUF).names()):
        return False
    found, export = DeliveredModel.find(folder, store), model.parent
    new = ModelIdentity.of(store.hashes(export, store.names(export)))
    if found and found.identity.files == new.files:
        return True
    log.info("The GGUF file in %s was of the model that is now replaced.", folder)
    return False


def _require_same_stakes(
    history: VersionHistory, gate: Gate, findings: Findings, folder: Output
) -> None:
    """Refuse to replace a model that the gate has not seen, unless it is this name's own."""
    found = DeliveredModel.find(folder, history.store)
    if not found or found.identity.files == gate.output_model or found.number_in(history):
        return
    made_by = found.version.training if found.version else ""
    if made_by == findings.trained.folder.name or not gate.settings["compare_published"]:
        return
    if gate.inputs.get("output"):
        raise OutputError(
            f"Another run has put a model into {folder}, which this one was not compared with. "
            "Run again; the training is kept."
        )
    if found.version and found.version.name not in ("", history.name):
        raise OutputError(
            f"{folder} holds a model of {found.version.name}, which this one was not compared "
            "with. Give gate the same output as deliver; the training is kept."
        )


def _version_files(history: VersionHistory, version: Version, scratch: Path) -> Contents:
    source = history.open(version.number)
    names = history.store.names(source)
    contents: Contents = {
        top.rstrip("/"): source / top if any(name.startswith(top) for name in names) else None
        for top in _WITH_WEIGHTS
    }
    files = {name: source / name for name in names if not name.startswith(".")}
    written = {Version.file_name: version.as_bytes()}
    return contents | {DELIVERED: _gather(files, written, scratch / DELIVERED)}


def _gather(files: Mapping[str, Path], written: Mapping[str, bytes], folder: Path) -> Path:
    """Fill a temporary folder with all of a version but its exports."""
    for name in {*files, *written}:
        if name.startswith(_WITH_WEIGHTS):
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in written:
            (folder / name).write_bytes(written[name])
        else:
            shutil.copy(files[name], folder / name)
            if files[name].name == ROWS_FILE:
                (folder / name).write_bytes(without_columns(files[name]))
            Readers.by_mode(files[name]).restrict(folder / name)  # A copy loses the group.
    return folder


def _curves(metrics: Path, scratch: Path) -> Contents:
    write_events(read_records(metrics.read_bytes()), scratch / EVENTS)
    return {EVENTS: scratch / EVENTS, METRICS_FILE: metrics}
