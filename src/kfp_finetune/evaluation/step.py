"""The evaluation step: find an evaluation in the store, or have a job do it."""

from pathlib import Path

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.locations import HubLocation, S3Location
from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import held_out_rows
from kfp_finetune.data.identity import data_hashes
from kfp_finetune.data.tokenizer import check_tokenizer
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.records import Evaluation, Subjects
from kfp_finetune.settings import EvaluationSettings, LaunchSettings
from kfp_finetune.settings.keys import evaluation_key
from kfp_finetune.storage import Source, Store, download_model, open_store
from kfp_finetune.storage.sources.models import ADAPTER_FILES, download_adapter
from kfp_finetune.storage.sources.published import open_version
from kfp_finetune.storage.sources.source import describe, require_unchanged
from kfp_finetune.storage.tuned import require_own_base
from kfp_finetune.tasks.specs import EvaluateTask
from kfp_finetune.training.scores import teacher_scores

RECIPE = 2
"""Part of the store key: raise it when the same inputs would give other figures."""


def evaluate(
    model: str | Path,
    tuned_model: str | Path | None,
    data: str | Path,
    settings: EvaluationSettings | None = None,
    *,
    launch: LaunchSettings | None = None,
    run_id: str = "",
    store: Store | None = None,
    scores_base: bool = True,
) -> Path:
    """Score two models, as loaded from disk, on the same held-out rows.

    Args:
        model: The base model: any model location.
        tuned_model: Any model location, or the folder of a LoRA adapter for ``model``. Without
            one, the base model is the best there is, and stands on both sides.
        data: The folder that ``prepare_dataset`` wrote.
        settings: How to evaluate.
        launch: Where to run the models, and on how many processes.
        run_id: The label by which ``clean_up`` finds the job.
        store: The store; by default that of this machine or pod.
        scores_base: If false, only the tuned model is run, and it stands on both sides.

    Returns:
        A folder that :meth:`Evaluation.read` opens.
    """
    settings = settings or EvaluationSettings()
    store = store or open_store()
    launch = launch or LaunchSettings()
    prepared = PreparedData(store.folder(str(data), "data"))
    base = download_model(model, store)
    source = open_tuned(tuned_model, store) if tuned_model else None
    adapter = source if source and ADAPTER_FILES[0] in source.files else None
    tuned = None if adapter else source
    if adapter:
        require_own_base(adapter, base, store)
    teacher = None
    if settings.teacher and prepared.report.objective == "distill":
        teacher = teacher_scores(base, prepared, settings, launch, store, run_id)

    def build(folder: Path) -> None:
        if tuned:
            check_tokenizer(tuned.path, prepared.report)
        task = EvaluateTask(
            base=base.path,
            tuned=tuned.path if tuned else None,
            adapter=adapter.path if adapter else None,
            tokens=check_tokenizer(base.path, prepared.report),
            data=prepared.folder,
            subjects=Subjects(
                base=base.origin.fingerprint,
                tuned=source.origin.fingerprint if source else None,
                data=prepared.report.fingerprint(),
            ),
            settings=settings,
            scores_base=scores_base,
            teacher_scores=teacher,
            names=(_name(base, store), _name(source or base, store)),
        )
        run_task(task, folder, launch, store, run_id)
        require_unchanged([base, source], store, discard=folder)

    key = {
        "recipe": RECIPE,
        "models": [each and each.origin.fingerprint for each in (base, source)],
        "data": data_hashes(prepared, store),
        "rows": digest([row.row_id for row in held_out_rows(prepared)]),
        "settings": evaluation_key(settings, launch),
        "scores_base": scores_base,
        **({"teacher": teacher.name} if teacher else {}),
    }
    needs = [base.path, source.path if source else None, prepared.folder, teacher]
    folder = store.entry("evaluations", key, build, resume=True, needs=needs)
    found = Evaluation.read(folder)
    is_side_check = not (source and scores_base and prepared.train)
    if not is_side_check and prepared.report.objective == "sft":
        log.info("Held-out loss: base %.4f, tuned %.4f", found.base.loss, found.tuned.loss)
    return folder


def _name(model: Source, store: Store) -> str:
    """Call a model what its user does, and not by its folder in the store."""
    is_new = store.entry_name(model.path).startswith(("trainings/", "exports/"))
    return "the new model" if is_new else model.origin.uri


def open_tuned(tuned_model: str | Path, store: Store) -> Source:
    """Open a tuned model: the folder of an adapter, or a whole model at any location."""
    if version := open_version(tuned_model, "tuned_model", store):
        is_model = version.record.has_model and version.export != "adapter"
        return (download_model if is_model else download_adapter)(tuned_model, store)
    location = store.locate(str(tuned_model), "tuned_model")
    if not isinstance(location, HubLocation | S3Location):
        path = store.local_path(location)
        if set(ADAPTER_FILES) <= set(store.names(path)):
            return describe(path, list(ADAPTER_FILES), store)
    return download_model(tuned_model, store)
