"""Applying a run's metrics to the answers of an evaluation."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from kfp_finetune.core.json_lines import json_line
from kfp_finetune.core.logs import log
from kfp_finetune.errors import MetricError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.scoring import Scorer, allowed_failures, scores_of
from kfp_finetune.metrics.task import Task, class_scores, comparable_answers
from kfp_finetune.records import (
    Answer,
    Answers,
    Assessment,
    Change,
    Comparison,
    Evaluation,
    Scores,
    Training,
)
from kfp_finetune.settings import LaunchSettings, MetricSettings
from kfp_finetune.settings.metrics import REWARD
from kfp_finetune.settings.objectives import GraderSettings
from kfp_finetune.storage import Store

Settings = TypeVar("Settings", bound=MetricSettings)

BASE = "the base model"
Pair = tuple[Answer, Answer]
"""Another model and the new one, on the same turn."""


class Judge:
    """Scores and compares models by the metrics that are asked for, and by those that fit."""

    def __init__(
        self,
        answers: Answers,
        settings: MetricSettings,
        store: Store,
        *,
        skips_selection: bool = False,
        launch: LaunchSettings | None = None,
    ) -> None:
        """With ``skips_selection``, comparisons leave out the rows that chose the checkpoint."""
        self.answers = answers
        self.task = Task.recognise(answers.tuned, answers.trained)
        is_rewarded = answers.objective == "grpo" and bool(settings.grader)
        self.own_metric = REWARD if is_rewarded else next(iter(self.task.own_metrics), "loss")
        self.deciding = settings.deciding_metric(self.own_metric)
        self._confidence = settings.confidence
        self._skips_selection = skips_selection
        stall_minutes = (launch or LaunchSettings()).stall_minutes
        has_loss = any(each.tokens for each in answers.tuned)
        fitting = {n: n for n in (self.deciding, *["loss"] * has_loss, *self.task.metrics)}
        self._scorers = {
            name: Scorer(Metric(spec, store), self.task, stall_minutes)
            for name, spec in (fitting | settings.named_metrics).items()
        }
        self._loss = Scorer(Metric("loss", store), self.task)
        if is_rewarded:  # A grader that may fail on some rows in training may do so here too.
            self._scorers[REWARD] = replace(
                self._scorers[REWARD],
                stall_minutes=settings.grader_seconds / 60,
                stall_setting="grader_seconds",
                max_failures=allowed_failures(sum(a.answer is not None for a in answers.tuned)),
            )
        self.errors: dict[str, str] = {}
        """Why a metric that is only reported is missing for some model."""

    def assess(self, against: str = BASE, required: Collection[str] = ()) -> Assessment:
        """Score both models of the evaluation. The tuned one must have the ``required`` metrics."""
        tuned = self.scores(self.answers.tuned, "the new model", required)
        return Assessment(
            base=self.scores(self.answers.base, against),
            tuned=tuned,
            breakdown=self.task.breakdown(self.answers.tuned),
            comparison=Comparison(
                against=against, changes=self.changes(self.pairs(self.answers.base), against)
            ),
            metric_errors=self.errors,
            own_metric=self.own_metric,
        )

    def scores(self, answers: Sequence[Answer], who: str, required: Collection[str] = ()) -> Scores:
        """Return the scores of the model that ``who`` names."""
        scores, errors = scores_of(answers, self._scorers)
        for name, error in errors.items():
            self._note(
                name, error, who, is_fatal=name in (self.deciding, self.own_metric, *required)
            )
        if REWARD in self._scorers and (failures := self._scorers[REWARD].failures):
            self._note(
                REWARD,
                MetricError(f"It leaves out some answers. {failures[0]}"),
                who,
                is_fatal=False,
            )
        return scores

    @cached_property
    def class_f1(self) -> dict[str, float]:
        """The tuned model's F1 for each different reference, or each label in them."""
        if "macro_f1" not in self._scorers:
            return {}
        label = self.task.label
        answered = comparable_answers(self.answers.tuned)
        pairs = [(label(each.reference), label(each.answer or "")) for each in answered]
        return {each.label: each.f1 for each in class_scores(pairs)}

    def pairs(self, other: Iterable[Answer]) -> list[Pair]:
        """Match another model's answers with the tuned model's, on the rows that may decide."""
        pairs = paired(other, self.answers.tuned)
        return [pair for pair in pairs if not (self._skips_selection and pair[1].is_selection)]

    def can_compare(self, pairs: Sequence[Pair], name: str) -> bool:
        """Return whether a metric has a figure for both models on some turns."""
        if name == "loss":
            pairs = with_comparable_losses(pairs)
        pairs = [pair for pair in pairs if all(map(self._scorer(name).covers, pair))]
        sides = ([pair[side] for pair in pairs] for side in (0, 1))
        return all(map(self._scorer(name).applies_to, sides))

    def changes(self, pairs: Sequence[Pair], who: str, names: Collection[str] = ()) -> list[Change]:
        """Compare by the named metrics, or else by all, the deciding one first."""
        changes = []
        for name in names or self._scorers:
            usable = with_comparable_losses(pairs) if name == "loss" else pairs
            if not usable:
                continue
            try:
                change = self._scorer(name).compare(usable, self._confidence)
            except MetricError as error:
                self._note(name, error, who, is_fatal=name == self.deciding)
            else:
                changes.append(change.model_copy(update={"metric": name}))
        return changes

    def predictions(self, previous: Iterable[Answer] = (), *, with_base: bool = True) -> bytes:
        """Return ``predictions.jsonl``. ``previous`` is the model that is about to be replaced."""
        earlier = {(each.row, each.turn): each for each in previous}
        lines = []
        for base, tuned in zip(self.answers.base, self.answers.tuned, strict=True):
            if not tuned.row:
                continue
            line = tuned.model_dump(include={"row", "turn", "prompt", "reference"})
            line |= tuned.model_dump(include={"rejected", "is_good"}, exclude_none=True)
            if not tuned.has_reference:
                line["reference"] = None
            elif self.task.label_field and tuned.answer is not None:
                line["reference_label"] = self.task.label(tuned.reference)
                line["answer_label"] = self.task.label(tuned.answer)
            sides = {"": tuned, "base_": base if with_base else None}
            sides["previous_"] = earlier.get((tuned.row, tuned.turn))
            for prefix, answer in sides.items():
                line |= self._prediction(prefix, answer) if answer else {}
            line |= {"tokens": tuned.tokens, "format_version": 1}
            lines.append(json_line(line))
        return "".join(f"{line}\n" for line in lines).encode()

    def _scorer(self, name: str) -> Scorer:
        """Other rows may have a loss, even if today's are only prompts."""
        return self._loss if name == "loss" else self._scorers[name]

    def _prediction(self, prefix: str, answer: Answer) -> dict[str, Any]:
        scores = {}
        for name, scorer in self._scorers.items():
            try:
                scores[name] = scorer.row_score(answer)
            except MetricError:
                continue
        return {
            f"{prefix}answer": answer.answer,
            f"{prefix}loss": answer.loss / answer.tokens if answer.tokens else None,
            **({} if answer.margin is None else {f"{prefix}margin": answer.margin}),
            f"{prefix}scores": {name: score for name, score in scores.items() if score is not None},
        }

    def _note(self, name: str, error: MetricError, who: str, *, is_fatal: bool) -> None:
        message = f"For {who}: {error}"
        if is_fatal:
            raise MetricError(message)
        if name not in self.errors:
            log.warning("%s", message)
            self.errors[name] = message


def with_own_grader(settings: Settings, training: Training) -> Settings:
    """Give settings that name no grader the one that a GRPO training has maximised."""
    if settings.grader or training.data.objective != "grpo":
        return settings
    return settings.model_copy(
        update={n: training.settings[n] for n in GraderSettings.model_fields}
    )


def paired(other: Iterable[Answer], new: Iterable[Answer]) -> list[Pair]:
    """Match two models' answers by their turns, and leave out those that only one of them has."""
    others = {(each.row, each.turn): each for each in other}
    return [(others[key], each) for each in new if (key := (each.row, each.turn)) in others]


def with_comparable_losses(pairs: Sequence[Pair]) -> list[Pair]:
    """Leave out the turns that were cut differently. If the tokens differ too, nothing is left."""
    whole = [(other, new) for other, new in pairs if other.reference == new.reference]
    return whole if all(other.tokens == new.tokens for other, new in whole) else []


def read_answers(folder: Path) -> Answers:
    """Open the answers of an evaluation. Release 0.1.0 kept only samples, and the mean loss."""
    if (folder / Answers.file_name).is_file():
        return Answers.read(folder)
    evaluation = Evaluation.read(folder)

    def of(side: str) -> list[Answer]:
        loss = getattr(evaluation, side).loss
        whole = Answer(row="", turn=0, prompt_id=-1, prompt="", reference="", tokens=1, loss=loss)
        return [whole] + [
            Answer(
                row=str(number),
                turn=0,
                prompt_id=number,
                prompt=sample.question,
                reference=sample.reference,
                tokens=0,
                answer=getattr(sample, side),
                is_match=getattr(sample, f"{side}_matches"),
            )
            for number, sample in enumerate(evaluation.samples)
        ]

    return Answers(base=of("base"), tuned=of("tuned"))
