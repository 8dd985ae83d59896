"""Exporting an existing model as GGUF, into a folder."""

from pathlib import Path

from kfp_finetune.core.locations import S3Location
from kfp_finetune.errors import OutputError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.gguf import export_gguf, require_gguf_tools
from kfp_finetune.gguf.architecture import read_gguf_architecture
from kfp_finetune.gguf.llama_cpp import server_version
from kfp_finetune.gguf.verification import MAX_ROWS
from kfp_finetune.records import DataReport, Gguf
from kfp_finetune.settings import EvaluationSettings, GgufSettings
from kfp_finetune.storage import Source, Store, open_model, open_store
from kfp_finetune.storage.delivered import DELIVERED, DeliveredModel
from kfp_finetune.storage.output import Output, claim, named_output, replace_contents
from kfp_finetune.storage.sources.published import open_version
from kfp_finetune.storage.versions import GGUF, HELD_OUT


def export_model(
    model: str | Path, settings: GgufSettings, output: str | Path, store: Store | None = None
) -> Gguf:
    """Write a model into ``gguf/`` of an output folder, and return what was written.

    A version, and the model in a run's output folder, are verified on their own held-out rows.

    Args:
        model: A merged model: any model location, an output folder, or ``published:NAME[@vN]``.
        settings: The type of the file.
        output: A new folder, an earlier export's, or the output folder that holds this model.
        store: The store; by default that of this machine or pod.
    """
    require_gguf_tools(settings)
    store = store or open_store()
    source, adapter = open_model(model, store)
    read_gguf_architecture(source.path)  # A refusal must not wait for the evaluation.
    folder = named_output(str(output), store)
    is_a_runs = _holds(folder, source, store)
    claim(folder, "run" if is_a_runs else "export", store=store)
    rows, evaluation = None if adapter else _held_out_rows(source, store), None
    if rows and server_version():
        answering = EvaluationSettings(generate_samples=MAX_ROWS)
        evaluation = evaluate(source.origin.uri, None, rows, answering, store=store)
    entry = export_gguf(model, settings, data=rows or "", evaluation=evaluation or "", store=store)

    def check() -> None:
        _holds(folder, source, store)

    replace_contents(folder, {GGUF: entry / GGUF}, store, check=check)
    return Gguf.read(entry)


def _holds(folder: Output, source: Source, store: Store) -> bool:
    """Return whether an output holds this model, and refuse one that holds another."""
    is_new = not isinstance(folder, S3Location) and not folder.is_dir()
    if is_new or not DeliveredModel.find(folder, store):
        return False
    if open_model(str(folder), store).base.origin.fingerprint != source.origin.fingerprint:
        raise OutputError(
            f"{folder} holds another model, beside which this one's GGUF file would mislead. "
            "Choose a new folder."
        )
    return True


def _held_out_rows(source: Source, store: Store) -> Path | None:
    version = open_version(source.origin.uri, "model", store)
    folder = (version.folder if version else source.path.parent / DELIVERED) / HELD_OUT
    is_own = version or source.path.name == "model"
    return folder if is_own and (folder / DataReport.file_name).is_file() else None
