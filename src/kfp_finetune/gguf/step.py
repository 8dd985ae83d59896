"""The export step: find a model's GGUF file in the store, or write and verify it."""

import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out_format import ROWS_FILE
from kfp_finetune.data.trained_with import TrainedWith
from kfp_finetune.errors import ModelError, SettingsError, SourceError
from kfp_finetune.gguf import llama_cpp
from kfp_finetune.gguf.architecture import NoGguf, read_gguf_architecture
from kfp_finetune.gguf.description import describe_model
from kfp_finetune.gguf.templates import modelfile
from kfp_finetune.gguf.verification import verify
from kfp_finetune.model_info.config import serving_context
from kfp_finetune.records import Evaluation, Gguf
from kfp_finetune.settings import DataSettings, GgufSettings
from kfp_finetune.settings.publishing import NATIVE_GGUF_TYPES
from kfp_finetune.storage import Store, open_model, open_store
from kfp_finetune.storage.sources.source import Source, require_unchanged
from kfp_finetune.storage.versions import GGUF, MODELFILE

RECIPE = 1
"""Part of the store key: raise it when the same model would give another file."""

_PROMPTING = ("system_prompt", "template_args", "chat_template", "special_tokens")


def require_gguf_tools(settings: GgufSettings) -> None:
    """Refuse a value of ``gguf`` that this machine cannot write."""
    if settings.gguf == "none":
        raise SettingsError("gguf is none. Name the type of the file, such as q8_0.")
    if not find_spec("gguf"):
        raise SettingsError("gguf needs an extra: pip install 'kfp-finetune[gguf]'.")
    if settings.gguf not in NATIVE_GGUF_TYPES and not shutil.which(llama_cpp.QUANTIZE):
        raise SettingsError(
            f"gguf={settings.gguf} needs {llama_cpp.QUANTIZE}, which is not on PATH. Install "
            f"llama.cpp, or choose one of {', '.join(NATIVE_GGUF_TYPES)}."
        )


def check_gguf(model: Path, data: PreparedData) -> None:
    """Refuse, before it is trained, a model that could not be exported afterwards."""
    settings = DataSettings.from_values(data.report.settings)
    description = describe_model(model, settings, is_plain=not data.report.end_of_turn_ids)
    context = description.architecture.context
    if data.report.longest_row > context:
        raise NoGguf(
            f"llama.cpp computes it rightly on up to {context:,} tokens, and the longest row has "
            f"{data.report.longest_row:,}",
            f"Remove gguf, or set max_length to {context}.",
        )


def export_gguf(
    model: str | Path,
    settings: GgufSettings,
    *,
    data: str | Path = "",
    evaluation: str | Path = "",
    prompts: Mapping[str, Any] | None = None,
    store: Store | None = None,
) -> Path:
    """Write a model as one GGUF file with a Modelfile, and return the store's entry.

    The entry has them in ``gguf/``, beside the record that :meth:`Gguf.read` opens.

    Args:
        model: A merged model: any model location, an output folder, or ``published:NAME[@vN]``.
        settings: The type of the file.
        data: The folder that ``prepare_dataset`` wrote.
        evaluation: The folder that ``evaluate`` wrote for this model and that data. With both, and
            with ``llama-server`` installed, the file is verified on the held-out rows.
        prompts: ``system_prompt`` and ``template_args``, in place of those in the model's files.
        store: The store; by default that of this machine or pod.
    """
    require_gguf_tools(settings)
    from kfp_finetune.gguf.file import write_gguf  # It needs the extra.

    store = store or open_store()
    source, adapter = open_model(model, store, check=read_gguf_architecture)
    if adapter:
        raise ModelError(
            f"{model} is only an adapter, and a GGUF file needs the merged model. Run the same "
            "fine-tune with export=both, which trains nothing again."
        )
    trained, given = TrainedWith(source, store), dict(prompts or {})
    is_plain = bool(trained.notes.get("plain_text"))
    prepared = PreparedData(store.folder(str(data), "data")) if data else None
    evaluated = store.folder(str(evaluation), "evaluation") if evaluation else None
    if evaluated and prepared:
        _require_evaluation_of(source, prepared, evaluated)
        recorded = prepared.report.settings
    else:
        recorded = trained.settings(_PROMPTING, given)
    prompting = DataSettings.from_values(recorded | given)
    has_rows = prepared and (prepared.folder / ROWS_FILE).is_file()
    llama_version = llama_cpp.server_version()
    longest_row = prepared.report.longest_row if prepared else 0

    def build(folder: Path) -> None:
        description = describe_model(source.path, prompting, is_plain=is_plain)
        limit = description.architecture.context
        (folder / GGUF).mkdir()
        path = folder / GGUF / f"model-{settings.gguf}.gguf"
        log.info("Writing the GGUF file in %s.", settings.gguf)
        write_gguf(path, source.path, description, settings.gguf, store)
        context = serving_context(limit, longest_row)
        text = modelfile(path.name, description.go_template, description.stops, context)
        (folder / GGUF / MODELFILE).write_text(text, encoding="utf-8")
        check = None
        if llama_version and prepared and has_rows and evaluated:
            check = verify(path, source.path, prompting, prepared, evaluated, limit, store)
        require_unchanged([source], store, discard=folder)
        unchecked = "there are no held-out rows" if llama_version else "llama.cpp is not installed"
        Gguf(
            model=source.origin.fingerprint,
            type=settings.gguf,
            file=path.name,
            size=path.stat().st_size,
            context=limit,
            check=check,
            unchecked="" if check else unchecked,
            llama_cpp=llama_version,
        ).write(folder)

    key = {
        "recipe": RECIPE,
        "model": source.origin.fingerprint,
        "type": settings.gguf,
        "prompting": digest([is_plain, prompting.model_dump(mode="json", include={*_PROMPTING})]),
        "longest_row": longest_row,
        "verified": [llama_version, evaluated and evaluated.name],
    }
    return store.entry("ggufs", key, build, needs=[source.path, evaluated])


def _require_evaluation_of(model: Source, data: PreparedData, evaluation: Path) -> None:
    subjects = Evaluation.read(evaluation).subjects
    scored = subjects.tuned or subjects.base, subjects.data
    if scored != (model.origin.fingerprint, data.report.fingerprint()):
        raise SourceError("The evaluation is not of this model and data. Give it the same.")
