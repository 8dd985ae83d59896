"""The tasks that a step can give to ranks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from kfp_finetune.data.tokenizer import TokenFacts
from kfp_finetune.data.trie import Ids
from kfp_finetune.records import (
    BenchmarkRun,
    Evaluation,
    Origin,
    Record,
    StoredScores,
    Subjects,
    Training,
    Value,
)
from kfp_finetune.settings import (
    EvaluationSettings,
    StorageSettings,
    TrainingSettings,
)
from kfp_finetune.settings.training import ComputeSettings, GenerationSettings
from kfp_finetune.storage import Source, Store
from kfp_finetune.storage.manifests import Uploads
from kfp_finetune.storage.opening import open_store

CHECKPOINTS = "checkpoints"
TRIAL_DONE = "done"
EXPORT_RECIPE = 2
"""Raise it when the same weights would give another export, and see ``training/corrections.py``."""
KEPT_ADAPTER = "kept_adapter"
"""Where a training keeps its adapter under ``export=merged``, for later exports."""

Generate = Callable[[Sequence[Ids]], list[list[int]]]
"""A model that stays loaded in this process. It gives the generated ids of each prompt."""


class TrainTask(Value):
    """Fine-tune ``base`` on ``data``, under resolved settings."""

    kind: Literal["train"] = "train"
    base: Source
    tokens: TokenFacts
    data: Path
    settings: TrainingSettings
    live_metrics: list[Path] = Field(default=[])
    """Files outside the store entry that also get each step's metrics."""
    adapter: Path | None = None
    """The adapter that the training continues, if any."""
    adapter_origin: Origin | None = None
    untrained_tokens: list[int] = Field(default=[])
    """Tokens to be learned whose rows an adapter must train, since the base never did."""
    is_of_trial: bool = False
    """Whether a trial has done the training, and only the export is left."""
    answering: GenerationSettings = Field(default_factory=GenerationSettings)
    """How held-out rows are answered, for ``stop_metric``."""
    chooses_on_all_rows: bool = False
    """Whether to set no held-out rows aside for the gate, even if there are enough."""
    scores: Path | None = None
    """The entry with the scores of the reference model or of the teacher, if one is needed."""

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(filter(None, (self.base.path, self.adapter, self.data, self.scores)))


class ReferenceTask(Value):
    """Store the log-probabilities of a training's rows under the weights that it starts from."""

    kind: Literal["reference"] = "reference"
    training: TrainTask

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return self.training.inputs


class TeacherTask(Value):
    """Store a teacher's likeliest tokens at each learned token of ``data``."""

    kind: Literal["teacher"] = "teacher"
    teacher: Path
    data: Path
    top_k: int
    vocab_size: int
    """The student's. A teacher's embeddings may be padded to another size."""
    settings: ComputeSettings

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return [self.teacher, self.data]


class ExportTask(Value):
    """Write what ``train_task`` would, from the weights of a finished training."""

    kind: Literal["export"] = "export"
    train_task: TrainTask
    training: Path
    weights: Path | None
    """The training's adapter or whole model. None if no checkpoint beat the base model."""
    record: Training
    """The record to write beside the export."""

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return [self.train_task.base.path, self.weights or self.training]


class TrialTask(Value):
    """Train, and measure the best checkpoint in place of exporting it."""

    kind: Literal["trial"] = "trial"
    training: TrainTask
    metrics: list[str]
    """The first is the objective."""
    answering: EvaluationSettings
    """How held-out rows are answered, for metrics other than the loss."""
    stops_itself: bool
    """Whether the trial prunes itself when it falls behind. Under Katib, Katib does that."""
    scored_data: Path | None = None
    """The data whose held-out rows give the trial's figures, if not that which it trains on."""

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(filter(None, (*self.training.inputs, self.scored_data)))


class EvaluateTask(Value):
    """Score ``base``, and ``tuned`` or ``base`` with ``adapter``, on ``data``."""

    kind: Literal["evaluate"] = "evaluate"
    base: Path
    tuned: Path | None
    adapter: Path | None
    tokens: TokenFacts
    data: Path
    subjects: Subjects
    settings: EvaluationSettings
    scores_base: bool = True
    """If false, the tuned model stands on both sides."""
    teacher_scores: Path | None = None
    names: tuple[str, str] = ("the base model", "the new model")
    """What the log calls the two models."""

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(
            filter(None, (self.base, self.tuned, self.adapter, self.data, self.teacher_scores))
        )


class BenchmarkTask(Value):
    """Run lm-eval's tasks on ``model``, or on ``model`` with ``adapter``."""

    kind: Literal["benchmark"] = "benchmark"
    model: Path
    adapter: Path | None
    tokenizer: Path
    """The one of those two folders whose tokenizer and chat template are used."""
    template_args: dict[str, Any]
    benchmarks: list[str]
    settings: ComputeSettings

    @property
    def inputs(self) -> list[Path]:
        """The folders that the ranks read."""
        return list(filter(None, (self.model, self.adapter)))


Task = (
    TrainTask | ReferenceTask | TeacherTask | ExportTask | TrialTask | EvaluateTask | BenchmarkTask
)
_RESULTS: dict[str, type[Record]] = {
    "benchmark": BenchmarkRun,
    "evaluate": Evaluation,
    "reference": StoredScores,
    "teacher": StoredScores,
}


class Assignment(Record):
    """What every rank of a job is to do."""

    file_name = "assignment.json"

    task: Task = Field(discriminator="kind")
    folder: Path
    """The store entry under construction."""
    gpus_per_node: int | None
    collective_minutes: float
    store: str
    """A folder, or an ``s3://`` prefix."""
    store_root: Path
    storage: StorageSettings
    shares_disk: bool
    """False if what a node writes into ``folder`` must be uploaded."""

    def open_store(self) -> Store:
        """Open the store of the step that gave the assignment."""
        return open_store(self.storage, self.store, self.store_root)

    @property
    def result(self) -> Path:
        """The record that the task writes last."""
        if self.task.kind == "trial":
            return self.folder / TRIAL_DONE
        if not self.shares_disk:
            return self.folder / Uploads.file_name
        return self.folder / _RESULTS.get(self.task.kind, Training).file_name
