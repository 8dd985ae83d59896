"""Exporting an existing model as GGUF, into a folder."""

from pathlib import Path
from typing import Any

from kfp_finetune.core.locations import S3Location
from kfp_finetune.errors import OutputError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.evaluation.incumbent import own_held_out_rows
from kfp_finetune.gguf import export_gguf, require_gguf_tools
from kfp_finetune.gguf.architecture import read_gguf_architecture
from kfp_finetune.gguf.llama_cpp import server_version
from kfp_finetune.gguf.verification import MAX_ROWS
from kfp_finetune.records import Gguf
from kfp_finetune.settings import EvaluationSettings, GgufSettings
from kfp_finetune.storage import Source, Store, open_model, open_store
from kfp_finetune.storage.delivered import DeliveredModel
from kfp_finetune.storage.output import Output, claim, named_output, replace_contents
from kfp_finetune.storage.versions import GGUF


def export_model(
    model: str | Path,
    settings: GgufSettings,
    output: str | Path,
    store: Store | None = None,
    **prompts: Any,
) -> Gguf:
    """Write a model into ``gguf/`` of an output folder, and return what was written.

    A version, and the model in a run's output folder, are verified on their own held-out rows.

    Args:
        model: A merged model: any model location, an output folder, or ``published:NAME[@vN]``.
        settings: The type of the file.
        output: A new folder, an earlier export's, or the output folder that holds this model.
        store: The store; by default that of this machine or pod.
        prompts: ``system_prompt`` and ``template_args``, in place of those of the training.
    """
    require_gguf_tools(settings)
    store = store or open_store()
    source, adapter = open_model(model, store, check=read_gguf_architecture)
    folder = named_output(str(output), store)
    claim(folder, "run" if _holds(folder, source, store) else "export", store=store)
    held_out = None if adapter else own_held_out_rows(source, store)
    rows = store.address(held_out) if held_out else ""
    scored: str | Path = ""
    if rows and server_version():
        answering = EvaluationSettings(generate_samples=MAX_ROWS)
        scored = evaluate(source.origin.uri, None, rows, answering, store=store)
    entry = export_gguf(model, settings, data=rows, evaluation=scored, prompts=prompts, store=store)

    def check() -> None:
        _holds(folder, source, store)

    replace_contents(folder, {GGUF: entry / GGUF}, store, check=check)
    return Gguf.read(entry)


def _holds(folder: Output, source: Source, store: Store) -> bool:
    """Return whether an output holds this model, and refuse one that holds another."""
    is_new = not isinstance(folder, S3Location) and not folder.is_dir()
    if is_new or not (found := DeliveredModel.find(folder, store)):
        return False
    there = found.has_model and open_model(str(folder), store).base.origin.fingerprint
    if there != source.origin.fingerprint:
        raise OutputError(
            f"{folder} holds another model, beside which this one's GGUF file would mislead. "
            "Choose a new folder."
        )
    return True
