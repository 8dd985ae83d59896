"""Computing a metric over a model's answers, and comparing two models by it."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kfp_finetune.core.watchdog import stall_limit
from kfp_finetune.errors import MetricError, StalledError
from kfp_finetune.metrics.built_in import ROW_SCORES
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.paired import Formula, Terms, compare_terms, ratio
from kfp_finetune.metrics.preference import accuracies_of
from kfp_finetune.metrics.task import Task
from kfp_finetune.records import Answer, Change, Scores
from kfp_finetune.settings.metrics import PREFERENCE_ACCURACY, TEACHER_KL, WITHOUT_ANSWERS

_JACKKNIFE_GROUPS = 10
"""A function of whole lists may be slow or paid for, so resampling calls it only this often."""
_NEEDS = {
    "loss": "rows that have a reference. For prompts alone, set grader",
    PREFERENCE_ACCURACY: "held-out pairs, or good and bad answers under training_objective=kto",
    TEACHER_KL: "a teacher, and training_objective=distill",
}


@dataclass(frozen=True)
class Scorer:
    """One metric on one task. The user's function is never asked the same twice."""

    metric: Metric
    task: Task
    stall_minutes: float | None = None
    """The time that one call of the user's function may take. A rank has a limit already."""
    after_call: Callable[[], None] | None = None
    """Reports the progress, so that many slow calls are no stall."""
    stall_setting: str = "stall_minutes"
    """The setting that the time comes from."""
    max_failures: int = 0
    """The number of answers that are left out, and not an error, if a grader fails on them."""
    failures: list[str] = field(default_factory=list)
    _stalls: list[str] = field(default_factory=list)
    _known: dict[object, float] = field(default_factory=dict)
    """What the user's function has returned, by the answers that it was given."""

    def row_score(self, answer: Answer) -> float | None:
        """Return an answer's own score, or None if the metric has none for it."""
        spec = self.metric.spec
        if spec in ("loss", "macro_f1") or self.metric.takes_lists or not self.covers(answer):
            return None
        if spec == PREFERENCE_ACCURACY:  # An unpaired answer has a rank only among the others.
            return None if answer.is_good is not None else float(accuracies_of([answer])[0])
        if spec == TEACHER_KL:
            return (answer.teacher_kl or 0) / answer.tokens
        if not self.metric.is_custom:
            score = ROW_SCORES[spec](answer, self.task)
            return None if score is None else float(score)
        reference = answer.reference if answer.has_reference else None
        given = {"prompt": answer.prompt, "answer": answer.answer, "reference": reference}
        try:
            score = self._call(
                [answer], lambda: self.metric.function(**given, row=copy.deepcopy(answer.columns))
            )
        except MetricError as error:
            if len(self.failures) >= self.max_failures:
                raise
            self.failures.append(str(error))
            self._stalls.clear()
            score = self._known[_identity([answer])] = math.nan
        return None if math.isnan(score) else score

    def value(self, answers: Sequence[Answer]) -> float:
        """Return the metric of a model's answers.

        Raises:
            MetricError: if the user's function fails, or the metric applies to no answer.
        """
        answers = [each for each in answers if self.covers(each)]
        if answers and self.metric.takes_lists:
            return self._call(answers, lambda: self._of_lists(answers))
        value = math.nan
        if answers:
            terms, formula = self._terms(answers)
            value = float(formula(terms.sum(0)))
        if math.isnan(value):
            raise self._nothing_to_score(has_answers=bool(answers))
        return value

    def applies_to(self, answers: Sequence[Answer]) -> bool:
        """Return whether the metric has a figure for some answers."""
        try:
            self.value(answers)
        except MetricError:
            return False
        return True

    def compare(self, pairs: Sequence[tuple[Answer, Answer]], confidence: float) -> Change:
        """Compare two models by their answers to the same turns, the new model's second."""
        pairs = [pair for pair in pairs if all(map(self.covers, pair))]
        sides = [[pair[side] for pair in pairs] for side in (0, 1)]
        values = list(map(self.value, sides))
        _, prompts = np.unique([new.prompt_id for _, new in pairs], return_inverse=True)
        count = int(prompts.max()) + 1
        formula: Formula = ratio
        if self.metric.takes_lists:
            groups = prompts % (_JACKKNIFE_GROUPS if confidence else 1)
            before, after = map(self._pseudo_values, sides, values, [groups] * 2)
        else:
            (old, formula), (new, _) = map(self._terms, sides)
            before, after = np.zeros((2, count, old.shape[1]))
            np.add.at(before, prompts, old)
            np.add.at(after, prompts, new)
            is_scored = before.any(1) | after.any(1)
            before, after, count = before[is_scored], after[is_scored], int(is_scored.sum())
        change = compare_terms(
            self.metric.name, before, after, formula, sign=self.metric.sign, confidence=confidence
        )
        needed = change.prompts_needed and math.ceil(change.prompts_needed * count / len(before))
        if needed:  # It is a rough estimate, so round it up to two significant digits.
            needed += -needed % 10 ** max(0, len(str(needed)) - 2)
        return change.model_copy(update={"prompts": count, "prompts_needed": needed})

    def covers(self, answer: Answer) -> bool:
        """Return whether a turn has what the metric is computed from."""
        spec = self.metric.spec
        if spec in WITHOUT_ANSWERS:
            known = {PREFERENCE_ACCURACY: answer.margin, TEACHER_KL: answer.teacher_kl}
            return answer.tokens > 0 if spec == "loss" else known[spec] is not None
        needs_reference = not self.metric.is_custom and spec != "json_valid"
        return answer.answer is not None and (answer.has_reference or not needs_reference)

    def _terms(self, answers: Sequence[Answer]) -> tuple[Terms, Formula]:
        """Return ``[answers, terms]``, and the metric as a function of their sums."""
        if self.metric.spec == "loss":
            return np.array([(each.loss, each.tokens) for each in answers], float), ratio
        if self.metric.spec == TEACHER_KL:
            return np.array([(each.teacher_kl, each.tokens) for each in answers], float), ratio
        if self.metric.spec == PREFERENCE_ACCURACY:
            right = accuracies_of(answers)
            return np.stack([right, np.ones(len(right))], 1), ratio
        if self.metric.spec != "macro_f1":
            scores = map(self.row_score, answers)
            return np.array([(each or 0, each is not None) for each in scores], float), ratio
        references = [self.task.label(each.reference) for each in answers]
        classes = {label: number for number, label in enumerate(sorted(set(references)))}
        counts = np.zeros((len(answers), 3, len(classes)))
        for row, reference, each in zip(counts, references, answers, strict=True):
            row[0, classes[reference]] = 1
            if (said := self.task.label(each.answer or "")) in classes:
                row[1:, classes[said]] = 1, said == reference
        return counts.reshape(len(answers), -1), _macro_f1

    def _pseudo_values(self, answers: list[Answer], value: float, groups: np.ndarray) -> Terms:
        """Turn a function of whole lists into a mean over groups, by leaving each out in turn."""
        count = int(groups.max()) + 1
        if count == 1:
            return np.array([(value, 1.0)])
        without = np.array(
            [
                self.value([each for each, own in zip(answers, groups, strict=True) if own != out])
                for out in range(count)
            ]
        )
        return np.stack([value + (count - 1) * (without.mean() - without), np.ones(count)], 1)

    def _of_lists(self, answers: Sequence[Answer]) -> object:
        columns = zip(
            *((each.prompt, each.answer, each.reference) for each in answers), strict=True
        )
        return self.metric.function(*map(list, columns))

    def _culprit(self, answers: Sequence[Answer]) -> Answer | None:
        """Find the first answer that makes a function of whole lists raise, by bisection."""

        def raises(some: Sequence[Answer]) -> bool:
            try:
                self._within_limit(lambda: self._of_lists(some))
            except (Exception, SystemExit):
                return True
            return False

        while len(answers) > 1:
            halves = answers[: len(answers) // 2], answers[len(answers) // 2 :]
            answers = next(filter(raises, halves), [])
        return answers[0] if answers else None

    def _call(self, answers: Sequence[Answer], function: Callable[[], Any]) -> float:
        if (key := _identity(answers)) in self._known:
            return self._known[key]
        try:
            value = float(self._within_limit(function))
        except StalledError as error:
            raise MetricError(str(error)) from None
        except (Exception, SystemExit) as error:
            cause = f"failed ({type(error).__name__}: {error})"
        else:
            if math.isfinite(value):
                return self._known.setdefault(key, value)
            cause = f"returned {value}"
        culprit = self._culprit(answers)
        where = (
            f" on turn {culprit.turn + 1} of the held-out row {culprit.row}"
            if culprit and culprit.row
            else ""
        )
        given = "three lists of text (prompts, answers, references)"
        raise MetricError(
            f"The metric {self.metric.spec} {cause}{where}. It gets "
            f"{given if self.metric.takes_lists else 'prompt, answer, reference and row'}, and "
            "must return one finite number."
        )

    def _within_limit(self, function: Callable[[], Any]) -> Any:
        """Call the user's function, unless it has hung before and would probably do so again."""
        if self._stalls:
            raise StalledError(self._stalls[0])
        minutes, what = self.stall_minutes, f"The metric {self.metric.spec}"
        try:
            with (
                stall_limit(minutes, what, self.stall_setting)
                if minutes
                else contextlib.nullcontext()
            ):
                return function()
        except StalledError as error:
            self._stalls.append(str(error))
            raise
        finally:
            if self.after_call:
                self.after_call()

    def _nothing_to_score(self, *, has_answers: bool) -> MetricError:
        if needed := _NEEDS.get(self.metric.spec):
            return MetricError(f"The metric {self.metric.name} needs {needed}.")
        if has_answers:
            return MetricError(
                f"The metric {self.metric.name} fits none of the references. Choose another."
            )
        return MetricError(
            f"The metric {self.metric.name} needs answers, and no held-out row was answered. "
            "Raise generate_samples, and use rows that have a prompt and a response."
        )


def allowed_failures(rows: int) -> int:
    """Return how many of some rows GRPO's grader may fail on before that ends the run."""
    return max(5, rows // 10)


def scores_of(
    answers: Sequence[Answer], scorers: Mapping[str, Scorer]
) -> tuple[Scores, dict[str, MetricError]]:
    """Return a model's loss and metrics, and the errors of the metrics that are left out."""
    tokens = sum(each.tokens for each in answers)
    loss = sum(each.loss for each in answers) / tokens if tokens else None
    values, errors = {}, {}
    for name, scorer in scorers.items():
        try:
            values[name] = scorer.value(answers)
        except MetricError as error:
            errors[name] = error
    values.pop("loss", None)
    perplexity = None if loss is None else math.exp(min(loss, 700))  # More would overflow.
    exact_match = values.get("exact_match")
    return Scores(loss=loss, perplexity=perplexity, exact_match=exact_match, metrics=values), errors


def _identity(answers: Sequence[Answer]) -> object:
    return tuple((each.row, each.turn, each.answer) for each in answers)


def _macro_f1(sums: Terms) -> Terms:
    """The mean F1 of the classes that some reference has. An invented label is only a miss."""
    wanted, said, right = np.split(sums, 3, axis=-1)
    f1 = 2 * right / np.maximum(wanted + said, 1)
    mean: Terms = (f1 * (wanted > 0)).sum(-1) / (wanted > 0).sum(-1)
    return mean
