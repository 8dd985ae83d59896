"""The store entries with what a reference model or a teacher makes of the rows.

Each is made once, by a job of its own, and serves every training on the same tokens.
"""

from pathlib import Path

from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.data.identity import data_hashes, token_shards
from kfp_finetune.data.tokenizer import load_tokenizer
from kfp_finetune.dispatch.jobs import run_task
from kfp_finetune.errors import ModelError
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.model_info.config import context_length, read_model_config, text_config
from kfp_finetune.model_info.method import Method
from kfp_finetune.settings import EvaluationSettings, LaunchSettings, TrainingSettings
from kfp_finetune.settings.keys import scoring_key
from kfp_finetune.settings.objectives import WITH_REFERENCE
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.storage import Source, Store, download_model
from kfp_finetune.storage.sources.source import require_unchanged
from kfp_finetune.tasks.specs import ReferenceTask, TeacherTask, TrainTask

RECIPE = 1
"""Part of the store key: raise it when the same inputs would give other scores."""

_FOR_ANY_MODEL = {"trust_remote_code", "compile", "device_memory", "micro_batch_tokens"}
"""A teacher takes these settings from the run. Its size may call for another layout."""


def scores_for(task: TrainTask, launch: LaunchSettings, store: Store, run_id: str) -> Path | None:
    """Find or make the scores that a training under resolved settings needs, if it needs any."""
    data, settings = PreparedData(task.data), task.settings
    if data.report.objective == "distill":
        return teacher_scores(task.base, data, settings, launch, store, run_id)
    if data.report.objective not in WITH_REFERENCE:
        return None

    def build(folder: Path) -> None:
        run_task(ReferenceTask(training=task), folder, launch, store, run_id)
        require_unchanged([task.base], store, discard=folder)

    key = {
        "recipe": RECIPE,
        "model": task.base.origin.fingerprint,
        "adapter": task.adapter_origin and task.adapter_origin.fingerprint,
        "is_quantized": Method(settings.method).is_quantized,
        "data": token_shards(data_hashes(data, store)),
        "settings": scoring_key(settings, launch),
    }
    return store.entry("scores", key, build, resume=True, needs=task.inputs)


def teacher_scores(
    student: Source,
    data: PreparedData,
    settings: TrainingSettings | EvaluationSettings,
    launch: LaunchSettings,
    store: Store,
    run_id: str,
) -> Path:
    """Find or make the teacher's summaries of the learned tokens."""
    teacher = download_teacher(settings, store)
    compute = ComputeSettings(**settings.model_dump(include=_FOR_ANY_MODEL))
    task = TeacherTask(
        teacher=teacher.path,
        data=data.folder,
        top_k=settings.teacher_top_k,
        vocab_size=text_config(read_model_config(student.path))["vocab_size"],
        settings=compute,
    )

    def build(folder: Path) -> None:
        _require_same_tokens(teacher, student, data)
        run_task(task, folder, launch, store, run_id)
        require_unchanged([teacher], store, discard=folder)

    key = {
        "recipe": RECIPE,
        "teacher": teacher.origin.fingerprint,
        "data": token_shards(data_hashes(data, store)),
        "settings": scoring_key(compute, launch),
        **task.model_dump(include={"top_k", "vocab_size"}),
    }
    return store.entry("scores", key, build, resume=True, needs=task.inputs)


def download_teacher(settings: TrainingSettings | EvaluationSettings, store: Store) -> Source:
    """Fetch the teacher, and refuse one that no back end can run before its weights come."""

    def check(folder: Path) -> None:
        choose_backend(folder, "auto", trust_remote_code=settings.trust_remote_code)

    return download_model(settings.teacher, store, check=check)


def _require_same_tokens(teacher: Source, student: Source, data: PreparedData) -> None:
    """Compare the vocabularies themselves, since two of one size may differ in every token."""
    theirs, ours = (load_tokenizer(each.path) for each in (teacher, student))
    if not ours.get_vocab().items() <= theirs.get_vocab().items():
        raise ModelError(
            f"The teacher {teacher.origin.uri} has another tokenizer than the model, so its "
            "probabilities are of other tokens. Have it write the answers, with kfp-finetune "
            "predict --model TEACHER --dataset PROMPTS --output answers.jsonl, and train on "
            "those with training_objective=sft."
        )
    longest = data.report.longest_row
    if longest > (context := context_length(read_model_config(teacher.path)) or longest):
        raise ModelError(
            f"The data has rows of {longest} tokens, and the teacher's context is {context}. "
            f"Set max_length={context}."
        )
    if theirs.chat_template != ours.chat_template:
        log.warning("The teacher has another chat template. It gets the rows as the model does.")
