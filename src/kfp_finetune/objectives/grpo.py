"""Learning from a grader: GRPO, with one update for each batch of samples.

The model then samples with the very weights that are trained, so PPO's ratio is 1 and its clip
never acts. What remains is the cross-entropy of the model's own answers, each weighted by its
advantage: how much better it was graded than the other answers to its prompt.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.data.held_out import held_out_rows
from kfp_finetune.engine.batch import WeightedRow
from kfp_finetune.engine.generation import generate
from kfp_finetune.engine.objective import Objective, StepFigures
from kfp_finetune.engine.replica import Replica
from kfp_finetune.engine.sampling import Sampling
from kfp_finetune.errors import MetricError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.metrics.scoring import Scorer, allowed_failures
from kfp_finetune.metrics.task import Task
from kfp_finetune.metrics.transcriber import Transcriber
from kfp_finetune.planning.schedule import Schedule
from kfp_finetune.records import Answer, GradedAnswer, RewardLog
from kfp_finetune.settings import TrainingSettings
from kfp_finetune.settings.metrics import REWARD

_EPSILON = 1e-4
"""Is added to the standard deviation of a group's rewards, as in TRL."""
_HOPELESS_GROUPS = 256
"""A run ends early if this many groups have all had equal rewards."""
_EVAL_PROMPTS, _EVAL_ANSWERS = 256, 64
"""An evaluation takes at most this many prompts, and repeats a few to get this many answers."""
_SURVEYED_ROWS = 1000
"""This many training rows show what kind of references there are, and how long they get."""
_SHOWN_PROMPTS, _SHOWN_STEPS, _SHOWN_CHARACTERS = 2, 24, 600


@dataclass(frozen=True)
class _Group:
    """The answers to one prompt."""

    row: TokenRow
    generated: list[list[int]]
    answers: list[Answer]
    rewards: list[float]


def advantages(rewards: Sequence[float]) -> list[float]:
    """Standardise the rewards of one group. All are 0 if the rewards are equal."""
    values = np.array(rewards)
    if values.min() == values.max():
        return [0.0] * len(values)
    return list((values - values.mean()) / (values.std(ddof=1) + _EPSILON))


class Grpo(Objective):
    """Maximises a grader's score. Its loss is the negated mean reward of sampled answers."""

    rewards: RewardLog

    def __init__(
        self,
        data: PreparedData,
        schedule: Schedule,
        settings: TrainingSettings,
        grader: Metric,
        transcriber: Transcriber,
        max_new_tokens: int | None,
    ) -> None:
        super().__init__(data, schedule)
        self.rewards = RewardLog()
        self._settings, self._grader, self._transcriber = settings, grader, transcriber
        self._held_out_columns = {
            i: row.columns for row in held_out_rows(data) for i in row.answers
        }
        surveyed = data.train[:: 1 + len(data.train) // _SURVEYED_ROWS]
        references = [self._turn(row, {}).model_copy(update={"answer": ""}) for row in surveyed]
        self._task = Task.recognise(references, {})
        longest = max(int(row.learned.sum()) for row in surveyed)
        self.max_new_tokens = max_new_tokens or transcriber.enough_new_tokens(longest)

    def backward(self, replica: Replica, step: int) -> StepFigures:
        indices = self.schedule.row_indices(step)
        rows = {index: self.data.train[index] for index in indices}
        columns = {index: json.loads(row.columns or "{}") for index, row in rows.items()}
        groups, failures = self._sample(replica, step, rows, columns, self._settings.group_size)
        weighted = [
            _as_row(group.row, ids, advantage)
            for group in groups
            for ids, advantage in zip(group.generated, advantages(group.rewards), strict=True)
            if advantage
        ]
        skipped = sum(min(group.rewards) == max(group.rewards) for group in groups)
        self._count(len(rows), skipped, failures)
        lengths = [len(ids) for group in groups for ids in group.generated]
        replica.backward(weighted, divisor=sum(lengths), temperature=self._settings.temperature)
        figures = self._figures(groups)
        counts = {"skipped_groups": skipped, "failed_groups": len(failures)}
        prompts = sum(len(group.row.prompt) * len(group.generated) for group in groups)
        return StepFigures(-figures.get(REWARD, 0.0), prompts + sum(lengths), figures | counts)

    def evaluate(self, replica: Replica, step: int, rows: Sequence[int]) -> dict[str, float]:
        """Sample with the same random numbers every time, so that only the weights differ."""
        chosen = {index: self.data.eval[index] for index in rows[:: 1 + len(rows) // _EVAL_PROMPTS]}
        size = min(self._settings.group_size, max(1, _EVAL_ANSWERS // len(chosen)))
        groups, failures = self._sample(replica, 0, chosen, self._held_out_columns, size)
        if not groups or len(failures) > allowed_failures(len(chosen)):
            raise _too_many(len(failures), len(chosen), failures[-1])
        self._keep_samples(step, groups)
        figures = self._figures(groups)
        return {"loss": -figures[REWARD], **figures}

    def require_signal(self) -> None:
        seen = self.rewards
        if seen.groups == seen.skipped_groups + seen.failed_groups:
            raise MetricError(
                f"For each of {seen.skipped_groups:,} prompts, all {self._settings.group_size} "
                "answers got the same reward, so grpo has nothing to learn from. If none is ever "
                "right, give partial credit in the grader, raise max_new_tokens or temperature, "
                "or start from a supervised training with init_adapter. If all are, the model "
                "needs no training."
            )

    def _sample(
        self,
        replica: Replica,
        step: int,
        rows: dict[int, TokenRow],
        columns: dict[int, dict[str, Any]],
        size: int,
    ) -> tuple[list[_Group], list[str]]:
        """Return the groups that could be graded, and the errors of the others."""
        seeds = [(self.schedule.seed, step, index, n) for index in rows for n in range(size)]
        generated = generate(
            replica,
            [row.prompt for row in rows.values() for _ in range(size)],
            max_new_tokens=self.max_new_tokens,
            stop_tokens=self._transcriber.stops,
            sampling=Sampling(self._settings.temperature, seeds),
        )
        ranks = replica.ranks
        own: dict[int, tuple[list[Answer], list[float]] | str] = {}
        for place, (index, row) in enumerate(rows.items()):
            if place % ranks.size == ranks.rank:  # A grader may be slow, paid for, or random.
                turn, prompt = self._turn(row, columns[index]), self._transcriber.text(row.prompt)
                samples = generated[place * size : (place + 1) * size]
                answers = [self._transcriber.with_answer(turn, prompt, ids) for ids in samples]
                try:
                    own[place] = answers, self._grade(answers, replica)
                except MetricError as error:
                    own[place] = str(error)
        graded = ranks.merge(own)
        groups = [
            _Group(row, generated[place * size : (place + 1) * size], *outcome)
            for place, row in enumerate(rows.values())
            if not isinstance(outcome := graded[place], str)
        ]
        return groups, [each for _, each in sorted(graded.items()) if isinstance(each, str)]

    def _turn(self, row: TokenRow, columns: dict[str, Any]) -> Answer:
        blank = Answer(
            row="", turn=0, prompt_id=0, prompt="", reference="", tokens=0, columns=columns
        )
        prompt = self._transcriber.text(row.prompt)
        turn = self._transcriber.with_question(blank, prompt, row.ids[row.learned][:-1])
        return turn if row.answer else turn.model_copy(update={"has_reference": False})

    def _grade(self, answers: list[Answer], replica: Replica) -> list[float]:
        minutes = self._settings.grader_seconds / 60
        scorer = Scorer(
            self._grader, self._task, minutes, replica.ranks.note_progress, "grader_seconds"
        )
        scores = list(map(scorer.row_score, answers))
        # These two have no score for an answer that rightly calls no tool.
        is_about_calls = (
            self._grader.spec in ("tool_call", "tool_name") and answers[0].has_reference
        )
        if None in scores and not is_about_calls:
            raise MetricError(
                f"The grader {self._grader.spec} does not apply to a row: it has no reference, or "
                "one of another kind. Name the references with response_column, or write a grader."
            )
        return [1.0 if score is None else score for score in scores]

    def _count(self, groups: int, skipped: int, failures: list[str]) -> None:
        before = self.rewards
        counts = {
            "groups": before.groups + groups,
            "skipped_groups": before.skipped_groups + skipped,
            "failed_groups": before.failed_groups + len(failures),
        }
        seen = self.rewards = before.model_copy(update=counts)
        if failures and seen.failed_groups > allowed_failures(seen.groups):
            raise _too_many(seen.failed_groups, seen.groups, failures[-1])
        if failures and not before.failed_groups:
            log.warning("A prompt is left out of this step, as others may be. %s", failures[0])
        if seen.groups >= _HOPELESS_GROUPS:
            self.require_signal()

    def _figures(self, groups: list[_Group]) -> dict[str, float]:
        if not groups:
            return {}
        generated = [ids for group in groups for ids in group.generated]
        return {
            REWARD: fmean(reward for group in groups for reward in group.rewards),
            "answer_tokens": fmean(map(len, generated)),
            "cut_off": fmean(ids[-1] not in self._transcriber.stops for ids in generated),
        }

    def _keep_samples(self, step: int, groups: list[_Group]) -> None:
        samples = dict(self.rewards.samples)
        if len(samples) >= _SHOWN_STEPS:
            samples = dict(list(samples.items())[::2])
        samples[step] = [
            GradedAnswer(
                prompt=group.answers[0].prompt[-_SHOWN_CHARACTERS:],
                answer=(group.answers[0].answer or "")[:_SHOWN_CHARACTERS],
                reward=group.rewards[0],
            )
            for group in groups[:_SHOWN_PROMPTS]
        ]
        self.rewards = self.rewards.model_copy(update={"samples": samples})


def _as_row(row: TokenRow, generated: list[int], advantage: float) -> WeightedRow:
    """Keep the sampled ids, since their text may have other tokens."""
    ids = np.concatenate([row.prompt, np.array(generated, np.int32)])
    return WeightedRow(ids, np.arange(len(ids)) >= len(row.prompt), weight=advantage)


def _too_many(failed: int, prompts: int, cause: str) -> MetricError:
    return MetricError(f"The grader has failed on {failed:,} of {prompts:,} prompts. {cause}")
