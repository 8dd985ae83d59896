"""Comparing a new model with an incumbent, on today's held-out rows and on the incumbent's own.

Each model is prompted as it was trained, with its own tokenizer, template and system prompt, and
neither is helped by a row that it was trained on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kfp_finetune.data import PreparedData
from kfp_finetune.data.held_out import held_out_rows, render_again, seen_prompts, trained_prompts
from kfp_finetune.data.prepare import settings_of
from kfp_finetune.data.tokenizer import load_tokenizer, tokenizer_fingerprint
from kfp_finetune.errors import DataError, ModelError, SourceError, StoreError
from kfp_finetune.evaluation.incumbent import Incumbent
from kfp_finetune.evaluation.judge import (
    BASE,
    Judge,
    Pair,
    paired,
    read_answers,
    with_comparable_losses,
)
from kfp_finetune.evaluation.step import evaluate
from kfp_finetune.evaluation.verdict import is_far_worse
from kfp_finetune.metrics.preference import against_reference
from kfp_finetune.records import Answer, Comparison, Scores
from kfp_finetune.settings import DataSettings, EvaluationSettings, LaunchSettings
from kfp_finetune.settings.inference import PROMPT_SETTINGS
from kfp_finetune.settings.metrics import WITHOUT_ANSWERS
from kfp_finetune.settings.objectives import WITH_REFERENCE
from kfp_finetune.storage import Store
from kfp_finetune.training import TrainedModel

_WORDING = ("prompt_template", "response_template")
"""These are part of a row's text, which decides its id and its side of the split."""


@dataclass(frozen=True)
class Standing:
    """How the new model stands against one incumbent."""

    comparisons: list[Comparison]
    answers: list[Answer] = field(default_factory=list)
    """The incumbent's, on today's rows."""
    scores: Scores | None = None


@dataclass(kw_only=True)
class Contest:
    """Runs the gate's evaluations, and collects their folders in ``evaluations``."""

    base: Path
    data: PreparedData
    trained: TrainedModel
    parent: Path | None
    """The held-out rows of the version that the new model continues."""
    judge: Judge
    settings: EvaluationSettings
    launch: LaunchSettings | None
    run_id: str
    store: Store
    evaluations: list[Path] = field(default_factory=list)

    def against_base(self, guard_rows: Path) -> Comparison:
        """Compare the loss of the base and the new model on the rows of ``guard_dataset``."""
        answers = read_answers(
            self._evaluate(self.base, self.trained.tuned, guard_rows, scores_base=True)
        )
        changes = self.judge.changes(paired(answers.base, answers.tuned), BASE, ["loss"])
        return Comparison(against=BASE, rows="guard", changes=changes)

    def against(self, label: str, opening: Callable[[], Incumbent]) -> Standing:
        """Compare with the incumbent that ``opening`` gives. One that is unusable is a finding."""
        try:
            return self._against(label, opening())
        except (DataError, ModelError, SourceError, StoreError) as error:
            return Standing([Comparison(against=label, error=str(error))])

    def _against(self, label: str, other: Incumbent) -> Standing:
        today_with = settings_of(self.data.folder)
        for name in _WORDING:
            if other.data_settings.get(name, getattr(today_with, name)) != getattr(
                today_with, name
            ):
                raise DataError(f"It was trained with another {name}, so the two share no rows.")
        rows = self._prompted(self.data.folder, other.model, other.data_settings)
        answers = self._answers(other.model, other.adapter, rows, generate=True)
        seen = set()
        if other.held_out:
            seen = seen_prompts(self.data, other.held_out, other.data, other.model)
        pairs = self.judge.pairs(answers)
        if self.parent not in (None, other.held_out):
            inherited = self._inherited(self.data)
            pairs = [pair for pair in pairs if pair[1].prompt_id not in inherited]
        today = self._on_todays_rows(label, pairs, seen)
        scores = self.judge.scores(answers, label)
        if not other.held_out:
            return Standing([_without_own_rows(today, scores, other)], answers, scores)

        own_rows = held_out_rows(PreparedData(other.held_out))
        metric = self.judge.deciding
        wanted = {row.row_id for row in own_rows}
        pairs = [
            pair for pair in paired(answers, self.judge.answers.tuned) if pair[0].row in wanted
        ]
        if {pair[0].row for pair in pairs} != wanted or not self.judge.can_compare(pairs, metric):
            pairs = self._on_own_rows(other, other.held_out)
        # Old rows may have no calls for tool_call, or lack a column that a grader reads.
        if not self.judge.can_compare(pairs, metric):
            metric = "loss"
            if pairs and not any(old.tokens for old, _ in pairs):
                raise DataError(
                    "Its own held-out prompts have no references, so only a grader could score "
                    "the two on them. Set grader, and gate_metric=reward."
                )
        ids = trained_prompts(self.data.folder)
        learned = {pair[0].prompt_id for pair in pairs}.intersection(() if ids is None else ids)
        if self.parent != other.held_out:
            learned |= self._inherited(PreparedData(other.held_out))
        own = unseen = self._compare(label, pairs, learned, metric)
        # Rows that the new model has learned flatter it, so they can still show that it is worse.
        if learned and today.changes and _outcome(unseen) != "worse":
            everything = self._compare(label, pairs, set(), metric)
            if not unseen.changes or _outcome(everything) == "worse":
                own = everything
        if not today.changes and not (unseen.changes and own_rows[0].content):
            raise DataError(
                "It was trained on all of the held-out prompts, which would flatter it. Give an "
                "eval_dataset that neither model has learned."
            )
        return Standing([today, own.model_copy(update={"rows": "own"})], answers, scores)

    def _inherited(self, rows: PreparedData) -> set[int]:
        """Return the prompts among some rows that the new model knows from its parent."""
        return seen_prompts(rows, self.parent, None, self.base) if self.parent else set()

    def _on_todays_rows(self, label: str, pairs: list[Pair], seen: set[int]) -> Comparison:
        fair = self._compare(label, pairs, seen)
        prompts = fair.changes[0].prompts if fair.changes else 0
        # Rows that the incumbent has learned flatter it, so they can still show that it is beaten.
        if prompts < fair.left_out and _outcome(fair) == "cannot tell":
            everything = self._compare(label, pairs, set())
            if _outcome(everything) == "better":
                return everything
        return fair

    def _on_own_rows(self, other: Incumbent, rows: Path) -> list[Pair]:
        generate = self.judge.deciding not in WITHOUT_ANSWERS
        model, adapter = self.trained.model, None
        if not model:
            model, adapter = self.base, self.trained.adapter
        mine = rows
        # Release 0.1.0 kept only the tokens, so the new model gets them with their old prompt.
        if held_out_rows(PreparedData(rows))[0].content:
            mine = self._prompted(rows, model, settings_of(self.data.folder).model_dump())
        new = self._answers(model, adapter, mine, generate=generate)
        return paired(self._answers(other.model, other.adapter, rows, generate=generate), new)

    def _compare(
        self, label: str, pairs: list[Pair], left_out: set[int], only: str = ""
    ) -> Comparison:
        """Compare by all metrics, or by ``only`` one."""
        deciding = only or self.judge.deciding
        if not pairs:
            raise DataError("No held-out row suits both models and is new to this one.")
        if deciding == "loss" and not with_comparable_losses(pairs):
            raise ModelError(
                "The two are scored on different tokens, so their losses do not compare. "
                "A gate_metric of the answers, such as exact_match, would."
            )
        fair = [pair for pair in pairs if pair[1].prompt_id not in left_out]
        can_decide = self.judge.can_compare(fair, deciding)
        return Comparison(
            against=label,
            changes=self.judge.changes(fair, label, [only] if only else ()) if can_decide else [],
            left_out=len(left_out.intersection(new.prompt_id for _, new in pairs)),
        )

    def _prompted(self, rows: Path, model: Path, trained_with: dict[str, object]) -> Path:
        """Return held-out rows as a model would get them, which may be the rows as they are."""
        report = PreparedData(rows).report
        wanted, given = (
            DataSettings.from_values({n: values[n] for n in PROMPT_SETTINGS if n in values})
            for values in (trained_with, report.settings)
        )
        fingerprint = tokenizer_fingerprint(load_tokenizer(model, wanted.chat_template))
        if wanted == given and fingerprint == report.tokenizer_fingerprint:
            return rows
        shaping = settings_of(self.data.folder).model_dump(include={"max_length", "train_on_input"})
        return render_again(rows, model, wanted.model_copy(update=shaping), self.store)

    def _answers(
        self, model: Path, adapter: Path | None, rows: Path, *, generate: bool
    ) -> list[Answer]:
        answers = read_answers(self._evaluate(model, adapter, rows, generate=generate))
        if answers.objective not in WITH_REFERENCE:
            return answers.tuned
        reference = self.judge.answers.base  # All margins are measured from this run's base model.
        if rows != self.data.folder:
            own = self._prompted(rows, self.base, settings_of(self.data.folder).model_dump())
            reference = read_answers(self._evaluate(self.base, None, own)).tuned
        return against_reference(answers.tuned, reference)

    def _evaluate(
        self,
        model: Path,
        tuned: Path | None,
        rows: Path,
        *,
        generate: bool = False,
        scores_base: bool = False,
    ) -> Path:
        settings = self.settings
        if not generate:
            settings = settings.model_copy(update={"generate_samples": 0})
        folder = evaluate(
            model,
            tuned,
            rows,
            settings,
            launch=self.launch,
            run_id=self.run_id,
            store=self.store,
            scores_base=scores_base,
        )
        self.evaluations.append(folder)
        return folder


def _outcome(comparison: Comparison) -> str:
    return comparison.changes[0].outcome if comparison.changes else "cannot tell"


def _without_own_rows(today: Comparison, scores: Scores, other: Incumbent) -> Comparison:
    """Accept today's rows alone only if the incumbent does about as well on them as on its own."""
    now, then = scores.loss, other.loss
    if not today.changes or now is None or then is None or is_far_worse(now, then, sign=1):
        raise DataError(
            "The rows that it was judged by are gone, and nothing shows that today's rows are of "
            "the same task."
        )
    return today
