"""The files of a version."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import held_out_files, trained_prompts, trained_prompts_file
from kfp_finetune.data.prepare import settings_of
from kfp_finetune.evaluation.incumbent import rows_of_parent
from kfp_finetune.evaluation.result import Findings
from kfp_finetune.publishing.card import CARD_FILE, model_card
from kfp_finetune.records import Result
from kfp_finetune.storage.output import METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE
from kfp_finetune.storage.versions import EXPORTS, GGUF, HELD_OUT, ModelIdentity, Version
from kfp_finetune.training.provenance import provenance_files

RECORDS = (Result.file_name, REPORT_FILE, PREDICTIONS_FILE)


def version_contents(
    findings: Findings, report: Path, number: int, run_id: str = ""
) -> tuple[dict[str, Path], dict[str, bytes]]:
    """Return the files to link and the files to write, by their names in the version."""
    store, trained, gate = findings.store, findings.trained, findings.gate
    result, training = Result.read(report), trained.record
    names = [name for name in store.names(trained.folder) if name.startswith(EXPORTS)]
    files = {name: trained.folder / name for name in (*names, METRICS_FILE)}
    identity = ModelIdentity.of(store.hashes(trained.folder, files))
    files |= {name: report / name for name in RECORDS if (report / name).is_file()}
    if gguf := findings.gguf:
        files |= {name: gguf / name for name in store.names(gguf) if name.startswith(f"{GGUF}/")}
    card = model_card(result, has_model=bool(trained.model), has_gguf=bool(gguf))
    written = {CARD_FILE: card.encode()}
    search = findings.inputs.search
    written |= provenance_files(trained.folder, store.folder(search, "search") if search else None)

    data, data_settings = training.data, training.data.settings
    if gate:  # Only the gate's record says where the prepared data is.
        prepared = PreparedData(store.folder(gate.inputs["data"], "data"))
        data, data_settings = prepared.report, settings_of(prepared.folder).model_dump()
        linked, new = held_out_files(prepared)
        new |= _with_inherited_prompts(prepared.folder, rows_of_parent(training, store))
        files |= {f"{HELD_OUT}/{name}": path for name, path in linked.items() if name not in new}
        written |= {f"{HELD_OUT}/{name}": content for name, content in new.items()}
    version = Version(
        number=number,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        training=trained.folder.name,
        has_model=bool(trained.model),
        base=training.model,
        dataset=data.dataset,
        data_settings=data_settings,
        tuned=result.tuned,
        name=result.name,
        identity=identity,
        parent=training.init_adapter,
        files=data.files,
        data_changes=result.data_changes,
        run_id=run_id,
    )
    return files, written | {Version.file_name: version.as_bytes()}


def _with_inherited_prompts(data: Path, parent: Path | None) -> dict[str, bytes]:
    """A model that continues a version has also learned the prompts which that one did."""
    own, inherited = trained_prompts(data), trained_prompts(parent) if parent else None
    if own is None or inherited is None:
        return {}
    return trained_prompts_file(np.union1d(own, inherited))
