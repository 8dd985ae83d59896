"""What the steps write down for each other and for the user, as versioned JSON.

Stored records must open in every later release: add fields with defaults, and raise a record's
``format_version`` only together with a migration.
"""

import contextlib
import json
import os
import uuid
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict

from kfp_finetune.core.credentials import without_secrets
from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import DamagedRecordError, SourceError, StoreError

Status = Literal["succeeded", "kept", "rejected", "unchanged"]
SET_ASIDE = {"rejected": "rejected", "kept": "candidate"}
"""The output's subfolder for the model of a run that replaces nothing, by the run's status."""

# Store keys and fingerprints cover these fields and no others, so a new field moves none of them.
# The order counts too, because a manifest holds its key, and later keys hold the manifest's hash.
_ORIGIN_IN_KEYS = ("uri", "revision", "fingerprint")
_DATA_REPORT_IN_KEYS: dict[str, Any] = {
    **dict.fromkeys((
        "format_version", "rows_read", "train_rows", "eval_rows", "bad_rows", "cut_rows",
        "too_long_rows", "shared_rows", "control_token_rows", "train_tokens", "learned_tokens",
        "longest_row", "highest_token_id", "end_of_turn_ids", "tokenizer_fingerprint", "settings",
        "chat_template", "dropped", "duplicate_rows", "rewritten_rows", "length_histogram",
        "prefix_share",
    ), True),
    "dataset": set(_ORIGIN_IN_KEYS),
    "eval_dataset": set(_ORIGIN_IN_KEYS),
    "examples": {"__all__": {"__all__": {"text", "learned"}}},
}  # fmt: skip

ListedSettings = Annotated[dict[str, Any], AfterValidator(without_secrets)]
"""Settings that are kept only to be shown, and so lose their secrets."""


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, so that neither a reader nor a power cut finds half of it."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Some shared volumes cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Value(BaseModel):
    """A frozen part of a record."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Record(Value):
    """A JSON file of a fixed name in a folder."""

    file_name: ClassVar[str]
    remedy: ClassVar[str] = "Restore it from a backup, or run the step that writes it again."
    """What to do about a damaged file."""
    format_version: int = 1

    def write(self, folder: Path) -> None:
        """Replace the file."""
        replace_file(folder / self.file_name, self.as_bytes())

    def as_bytes(self) -> bytes:
        """The file's content."""
        return self.model_dump_json(indent=2).encode() + b"\n"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Open the record that a step left in a folder."""
        path = folder / cls.file_name
        if not path.is_file():
            raise SourceError(
                f"{folder} has no {cls.file_name}. Pass the output of the step that writes it, "
                "and mount the same volume in both steps."
            )
        return cls.parse(path.read_bytes(), str(path))

    @classmethod
    def parse(cls, text: bytes, path: str) -> Self:
        """Open the content of a file."""
        try:
            content = json.loads(text)
            if content["format_version"] > cls.model_fields["format_version"].default:
                raise StoreError(
                    f"{path} has format version {content['format_version']}, from a newer "
                    "kfp-finetune. Upgrade this one."
                )
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError):
            # The cause is left out, because it would quote the file, which may hold rows.
            state = "damaged" if text.strip() else "empty"
            raise DamagedRecordError(f"{path} is {state}. {cls.remedy}") from None


class Origin(Value):
    """Where a model or dataset came from, and exactly which content it had."""

    uri: str
    revision: str | None = None
    """The commit, for a Hub repository."""
    fingerprint: str
    """SHA-256 over the names and contents of the files."""

    def identity(self) -> dict[str, str | None]:
        """Give the fields that stand for this model or dataset in a store key."""
        return {name: getattr(self, name) for name in _ORIGIN_IN_KEYS}


class Piece(Value):
    """A span of a row's text, and whether its tokens count in the loss."""

    text: str
    learned: bool


class DatasetShare(Value):
    """What one of several datasets contributes to a training."""

    dataset: Origin
    weight: float
    train_rows: int
    """The rows of one epoch, after the weight."""
    train_tokens: int
    eval_rows: int
    loss: dict[str, float] | None = None
    """In a result, the loss of ``base`` and ``tuned`` on this dataset's own held-out rows."""


class DataFile(Value):
    """One of the files that data was prepared from."""

    dataset: str
    """The input that it belongs to: ``dataset``, ``eval_dataset``, or ``mix 1`` and so on."""
    name: str
    size: int
    sha256: str
    rows: int
    """The rows that were read from it, with those that were left out."""

    @property
    def label(self) -> str:
        """Its name, after that of its input unless that is ``dataset``."""
        return self.name if self.dataset == "dataset" else f"{self.dataset}: {self.name}"


class DataReport(Record):
    """What ``prepare_dataset`` made of the rows."""

    file_name = "report.json"

    rows_read: int
    train_rows: int
    eval_rows: int
    bad_rows: int
    """Unusable rows dropped under ``on_bad_row=skip``."""
    cut_rows: int
    """Conversations cut short at ``max_length``."""
    too_long_rows: int
    """Conversations dropped because no answer starts within ``max_length``."""
    shared_rows: int
    """Evaluation rows that are trained on too. Only data from release 0.1.0 can have any."""
    control_token_rows: int
    """Rows whose own text spells a special token. ``special_tokens`` says what becomes of it."""
    train_tokens: int
    learned_tokens: int
    longest_row: int
    highest_token_id: int
    end_of_turn_ids: list[int]
    tokenizer_fingerprint: str
    dataset: Origin
    eval_dataset: Origin | None
    settings: dict[str, Any]
    chat_template: Literal["model", "default"] = "model"
    dropped: dict[str, int] = {}
    """All the rows that were left out, by cause."""
    duplicate_rows: int = 0
    """Rows of the dataset that repeat an earlier one. They are kept, unless it is held out."""
    rewritten_rows: int = 0
    """Conversations in which the template changed whitespace inside an answer."""
    length_histogram: dict[int, int] = {}
    """Training rows by the longest length of their bucket."""
    prefix_share: float = 0.0
    """The share of tokens that shared prefixes save, in batches of 8 random rows."""
    examples: list[list[Piece]] = []
    reasoning_rows: int = 0
    """Conversations in which reasoning is learned."""
    unrolled_rows: int = 0
    """Conversations that became several rows, because a later prompt differs from what preceded."""
    mix: list[DatasetShare] = []
    """With ``mix``, the share of ``dataset`` and then of each entry."""
    files: list[DataFile] = []
    moved_rows: int = 0
    """Rows that are on the side of their prompt, and not on that of their own hash."""
    is_split_by_answer: bool = False
    """Whether the dataset has so few prompts that they are on both sides, with other answers."""
    objective: str = "sft"
    """The ``training_objective`` that the rows were read for, with ``auto`` resolved."""
    good_rows: int = 0
    """Under ``kto``, the training rows that have a thumbs-up."""
    unanswered_rows: int = 0
    """Under ``grpo``, the rows that have a prompt and no reference."""

    def fingerprint(self) -> str:
        """Identify the prepared data that this report describes."""
        return digest(self.model_dump(include=_DATA_REPORT_IN_KEYS))

    def identity_bytes(self) -> bytes:
        """Give the file's content as it counts in store keys."""
        return self.model_dump_json(indent=2, include=_DATA_REPORT_IN_KEYS).encode() + b"\n"


class Speed(Value):
    """How fast the steps of a training went, since it last started or resumed."""

    tokens_per_second: float
    """Every row counts in full, whether or not it shares a prefix."""
    share_of_peak: float
    """The rate of the matrix products that were needed, over that of one large product."""
    peak_bytes: int
    """The most memory that any one rank held on its device."""


class GradedAnswer(Value):
    """An answer that GRPO sampled for a held-out prompt."""

    prompt: str
    answer: str
    reward: float


class RewardLog(Value):
    """What a GRPO training has come across so far."""

    groups: int = 0
    """The prompts that it has sampled for, counted once an epoch."""
    skipped_groups: int = 0
    """Those whose answers all had the same reward, so that none could be preferred."""
    failed_groups: int = 0
    """Those on which the grader failed."""
    samples: dict[int, list[GradedAnswer]] = {}
    """Answers to the same few prompts, by step."""


class Training(Record):
    """How ``train`` went."""

    file_name = "training.json"

    steps: int
    planned_steps: int
    best_step: int
    """0 if no checkpoint beat the base model; nothing is exported then."""
    stop_reason: Literal["completed", "early_stopping"]
    resumed_from_step: int | None = None
    base_loss: float | None = None
    best_loss: float | None = None
    """Both are on the held-out rows that chose the checkpoint. An outside trainer may give none."""
    base_score: float | None = None
    best_score: float | None = None
    """The same for ``stop_metric``, unless that is the loss."""
    seconds: float
    device: str
    ranks: int = 1
    model: Origin
    data: DataReport
    settings: dict[str, Any]
    export_recipe: int = 1
    """The revision of the code that wrote the export beside this record."""
    chose_on_all_rows: bool = True
    """False if only a part of the held-out rows chose the checkpoint, so the gate has others."""
    init_adapter: Origin | None = None
    """The adapter that was continued. That of a version has the ``uri`` ``published:NAME@vN``."""
    speed: Speed | None = None
    has_nf4_in_bytes: bool = False
    """Release 0.1.0 held packed weights as floats instead, which FSDP altered on GPUs."""
    rewards: RewardLog | None = None

    def without_rows(self) -> Self:
        """Return the record without the text of any row or answer."""
        rewards = self.rewards and self.rewards.model_copy(update={"samples": {}})
        data = self.data.model_copy(update={"examples": []})
        return self.model_copy(update={"data": data, "rewards": rewards})


class StoredScores(Record):
    """Describes the probabilities that a reference model or a teacher gives to prepared data."""

    file_name = "scores.json"

    train_rows: int
    eval_rows: int


class Scores(Value):
    """One model on the held-out rows."""

    loss: float | None
    perplexity: float | None
    """Both are of the references, or of the good answers, and None if the rows have neither."""
    exact_match: float | None = None
    metrics: dict[str, float] = {}
    """The metrics of its answers, by name."""

    def figure(self, name: str) -> float | None:
        """Return the loss, the perplexity or a metric, or None if it was not measured."""
        return self.figures().get(name)

    def figures(self) -> dict[str, float]:
        """Return all that was measured, by name."""
        return self.model_dump(exclude={"metrics"}, exclude_none=True) | self.metrics


class Call(Value):
    """A call of a tool, with its arguments as text that is equal for equal values."""

    name: str
    arguments: str


class Answer(Value):
    """One model on one assistant turn of a held-out row, or on one piece of plain text."""

    row: str
    """Identifies the row's content, under any tokenizer or system prompt."""
    turn: int
    """Counts the row's learned turns from 0."""
    prompt_id: int
    """Rows with the same prompt share it, and are resampled together."""
    prompt: str
    """The last user message."""
    reference: str
    tokens: int
    loss: float = 0.0
    """The sum over the reference's ``tokens``."""
    answer: str | None = None
    """What the model generated, without its reasoning. None if it was not asked."""
    is_match: bool = False
    calls: list[Call] = []
    reference_calls: list[Call] = []
    columns: dict[str, Any] = {}
    is_selection: bool = False
    """Whether the row is of the part that chooses checkpoints and trials."""
    has_reference: bool = True
    """False for a prompt alone, and for an answer with a thumbs-down. It then has no ``tokens``."""
    rejected: str | None = None
    """The rejected answer of a pair, or an answer with a thumbs-down."""
    is_good: bool | None = None
    """The label of an unpaired answer."""
    log_odds: float | None = None
    """The log-probability of an unpaired answer, or that of the chosen less the rejected one's."""
    margin: float | None = None
    """How much the model favours that answer. See ``metrics/preference.py``."""
    teacher_kl: float | None = None
    """The sum over the reference's ``tokens``."""


class Answers(Record):
    """Both models of an evaluation on every held-out turn, in the same order."""

    file_name = "answers.json"

    base: list[Answer]
    tuned: list[Answer]
    trained: dict[str, int] = {}
    """How often each answer stands in the training rows, if they have few different ones."""
    objective: str = "sft"


class ClassScore(Value):
    """A model on the held-out rows of one label."""

    label: str
    rows: int
    precision: float
    recall: float
    f1: float


class Confusion(Value):
    """How often a model gave one wrong answer for one label."""

    reference: str
    answer: str
    rows: int


class ToolScore(Value):
    """A model on the references' calls of one tool."""

    name: str
    calls: int
    right_tool: int
    right_arguments: int


class Breakdown(Value):
    """Where a model fails. The weakest class, field or tool comes first."""

    label_field: str = ""
    """The JSON field that was taken for the label."""
    classes: list[ClassScore] = []
    confusions: list[Confusion] = []
    invented_labels: dict[str, int] = {}
    """The most frequent answers that are no label of any row."""
    invented_rows: int = 0
    fields: dict[str, float] = {}
    """The accuracy of each JSON field."""
    tools: list[ToolScore] = []
    unwanted_calls: int = 0
    """Turns that call a tool where the reference does not."""


class Change(Value):
    """One metric of two models on the same prompts."""

    metric: str
    before: float
    after: float
    prompts: int
    outcome: Literal["better", "worse", "cannot tell"] = "cannot tell"
    low: float | None = None
    high: float | None = None
    """The bounds of ``after - before``, each at the run's ``confidence``."""
    prompts_needed: int | None = None
    """If it cannot be told: about how many prompts would show a true change of this size."""


class Comparison(Value):
    """The new model against another, on one set of rows."""

    against: str
    """The other model, as a sentence names it."""
    rows: Literal["held-out", "own", "guard", "benchmarks"] = "held-out"
    """``own`` are the rows that the other model was judged by."""
    changes: list[Change] = []
    """The first is by the metric that decides."""
    left_out: int = 0
    """Prompts that do not count, because one of the two models was trained on them."""
    error: str = ""
    """Why the two cannot be compared."""


class Check(Value):
    """One rule of the verdict, and how the model did."""

    name: str
    outcome: Literal["passed", "undecided", "failed"]
    finding: str
    """A sentence with the figures."""
    advice: str = ""


class Assessment(Record):
    """What the metrics say of an evaluation."""

    file_name = "assessment.json"

    base: Scores
    tuned: Scores
    breakdown: Breakdown
    comparison: Comparison
    """With the base model."""
    metric_errors: dict[str, str] = {}
    """Why a metric that is only reported is missing, by its name."""
    own_metric: str = "loss"
    """The metric that fits the training's objective."""


class Sample(Value):
    """One held-out turn, answered by both models."""

    question: str
    """The last message before the answer."""
    prompt: str
    """All that the model was given, in its template."""
    reference: str
    base: str
    tuned: str
    base_matches: bool
    tuned_matches: bool


class Subjects(Value):
    """The fingerprints of the two models and of the data that an evaluation used."""

    base: str
    tuned: str | None
    data: str


class Evaluation(Record):
    """What ``evaluate`` measured."""

    file_name = "evaluation.json"

    subjects: Subjects
    rows: int
    base: Scores
    tuned: Scores
    samples: list[Sample]
    settings: dict[str, Any]
    mix: list[dict[str, float] | None] = []
    """For each entry of ``mix`` that has held-out rows, the loss of ``base`` and ``tuned``."""
    has_automatic_length: bool = False
    """Whether ``max_new_tokens`` in ``settings`` was worked out from these rows."""


class BenchmarkFigure(Value):
    """One model by one metric of an lm-eval task."""

    value: float
    sign: int
    """1 if lower is better, and -1 if higher is."""
    rows: int
    scores: list[float] = []
    """Each document's score, if the figure is their mean."""


class BenchmarkScores(Record):
    """One model on one item of ``benchmarks``."""

    file_name = "benchmark.json"

    figures: dict[str, BenchmarkFigure] = {}
    documents: str = ""
    """Identifies the documents that were scored, and their order."""
    error: str = ""


class BenchmarkRun(Record):
    """What a job found for each of its benchmarks."""

    file_name = "benchmarks.json"

    results: list[BenchmarkScores]


class Trial(Record):
    """One set of values in a search."""

    file_name = "trial.json"

    folder: str
    started: float
    values: dict[str, str]
    """The varied settings, as the text that flags would give."""
    settings: dict[str, Any]
    status: Literal["running", "completed", "stopped", "failed"] = "running"
    message: str = ""
    crashes: int = 0
    """The attempts that were killed or stalled since the trial's last evaluation."""
    steps: int = 0
    best_step: int = 0
    loss: float | None = None
    metrics: dict[str, float] = {}
    curve: list[tuple[float, float]] = []
    """Pairs of the share of the trial's steps that were done and the held-out loss then."""
    chose_on_all_rows: bool = True
    """Whether it has been measured on all held-out rows, as every trial of release 0.1.0 was."""

    @property
    def label(self) -> str:
        """Its values on one line."""
        return ", ".join(f"{name}={text:.40}" for name, text in self.values.items())


class Search(Record):
    """What ``tune`` tried."""

    file_name = "search.json"

    engine: str
    objective: str
    best: int
    """The index of the best trial in ``trials``."""
    trials: list[Trial]


class DataChanges(Value):
    """How the files of a training differ from those of the version before it."""

    since: int
    """That version's number."""
    added: list[str] = []
    removed: list[str] = []
    changed: list[str] = []
    rows: int
    """The change in the number of rows that were read."""

    def __str__(self) -> str:
        kinds = {"new": self.added, "changed": self.changed, "removed": self.removed}
        parts = [f"{len(n)} {kind} file{'s' * (len(n) > 1)}" for kind, n in kinds.items() if n]
        if self.rows:
            parts.append(f"{abs(self.rows):,} {'more' if self.rows > 0 else 'fewer'} rows")
        return f"{', '.join(parts) or 'the same files'} since v{self.since}"


class Gate(Record):
    """What ``gate`` found."""

    file_name = "gate.json"

    name: str
    training: str
    current: int | None
    """The version that was current."""
    same_as: int | None
    """The number of a version that has these very weights."""
    base: Scores
    tuned: Scores
    previous: Scores | None
    """The model that is about to be replaced, on the same rows."""
    guard: dict[str, float] | None
    """Loss of ``base`` and ``tuned`` on ``guard_dataset``."""
    objections: list[str]
    """A sentence for each check that the model has not passed."""
    inputs: dict[str, str]
    settings: dict[str, Any]
    comparisons: list[Comparison] = []
    checks: list[Check] = []
    data_changes: DataChanges | None = None
    asks_release: bool = True
    is_release: bool = True
    """Whether an accepted model becomes the current version. An experiment's does not."""
    output_holds: Literal["nothing", "a version", "this model", "another model"] = "nothing"
    output_model: str = ""
    """The digest of the model that was in the output folder."""


class GgufCheck(Value):
    """A GGUF file in llama-server against its model, on the first turns of some held-out rows."""

    rows: int
    same_prompts: int
    """The rows for which the server's template and tokenizer give the tokens of the training."""
    answered: int
    same_answers: int
    model: Scores
    file: Scores


class Gguf(Record):
    """What ``export_gguf`` wrote."""

    file_name = "gguf.json"

    model: str
    """The fingerprint of the model."""
    type: str
    file: str
    size: int
    context: int
    """The most tokens that the file may be given."""
    check: GgufCheck | None = None
    unchecked: str = ""
    """Why there is no check."""
    llama_cpp: str = ""
    """The build that made the check."""

    def __str__(self) -> str:
        if not (check := self.check):
            return f"{self.type}, not verified, since {self.unchecked}"
        parts = [f"the same prompt tokens in {check.same_prompts} of {check.rows} rows"]
        if check.answered:
            parts.append(f"the same answer in {check.same_answers} of {check.answered}")
        if check.model.loss is not None and check.file.loss is not None:
            parts.append(f"loss {check.file.loss:.4f} against {check.model.loss:.4f}")
        return f"{self.type}: {', '.join(parts)}"


class Result(Record):
    """What a run that came to its end has found."""

    file_name = "result.json"

    status: Status
    verdict: str
    stop_reason: Literal["completed", "early_stopping"]
    steps: int
    best_step: int
    resumed_from_step: int | None
    train_rows: int
    eval_rows: int
    generated_rows: int
    base: Scores
    tuned: Scores
    inputs: dict[str, Origin]
    settings: ListedSettings
    version: str
    """The version of kfp-finetune."""
    name: str = ""
    published_version: int | None = None
    published: str | None = None
    """That version's folder. After ``kept`` or ``unchanged``, it is the current version's."""
    previous: Scores | None = None
    """The model that was about to be replaced, on the same rows."""
    guard: dict[str, float] | None = None
    trials: list[Trial] = []
    dropped: dict[str, int] = {}
    """The rows that were left out, by cause."""
    cut_rows: int = 0
    mix: list[DatasetShare] = []
    checks: list[Check] = []
    comparisons: list[Comparison] = []
    """The first is the one that the verdict leads with."""
    breakdown: Breakdown = Breakdown()
    metric_errors: dict[str, str] = {}
    data_changes: DataChanges | None = None
    """What has changed in the data since the current version."""
    gguf: Gguf | None = None

    def models(self) -> dict[str, Scores]:
        """Return each model's scores by its role. The one that the result is about comes last."""
        if not self.steps:  # An evaluation, which may be of one model alone.
            return ({"against": self.base} if self.comparisons else {}) | {"model": self.tuned}
        previous = {"previous": self.previous} if self.previous else {}
        return {"base": self.base, **previous, "new": self.tuned}


class Outcome(Record):
    """How a run went, whether or not it came to a result."""

    file_name = "outcome.json"

    run_id: str
    name: str = ""
    status: Literal[Status, "running", "failed", "terminated"] = "running"
    message: str = ""
    """The verdict, or the cause of the failure."""
    exit_status: int = 0
    step: str = ""
    """The last step that began."""
    started: datetime
    seconds: float = 0
    """The time from the run's start to its end, or to the last update of this record."""
    step_seconds: dict[str, float] = {}
    gpu_hours: float = 0
    output: str = ""
    was_concluded: bool = False
    """Whether its exit task has run. That does not run again when the run is retried."""
    result: Result | None = None
