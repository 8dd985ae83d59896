"""The assistant turns of the held-out rows, for a model to answer and to be scored on."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kfp_finetune.core.hashing import digest
from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.data.conversations import NO_REFERENCE
from kfp_finetune.data.held_out import HeldOutRow, held_out_rows, selection_sequences
from kfp_finetune.data.stored_scores import RowScores
from kfp_finetune.data.tokenizer import TokenFacts
from kfp_finetune.data.trie import Ids
from kfp_finetune.engine.generation import generate
from kfp_finetune.engine.replica import Replica
from kfp_finetune.metrics.task import MAX_LABELS
from kfp_finetune.metrics.transcriber import Transcriber
from kfp_finetune.objectives.distillation import taught
from kfp_finetune.records import Answer
from kfp_finetune.settings.objectives import PAIRED, PREFERENCES
from kfp_finetune.settings.training import MIN_NEW_TOKENS, GenerationSettings

_MAX_LABEL_TOKENS = 128


@dataclass(frozen=True)
class _Turn:
    """The tokens ``start:end`` of a held-out sequence, whose loss is counted together."""

    row: HeldOutRow
    number: int
    sequence: int
    start: int
    end: int
    answer_start: int | None
    """None for plain text, and for an answer that was cut short."""


class HeldOutTurns:
    """Every turn has a loss, and those within the budget are answered too."""

    def __init__(
        self,
        model: Path,
        data: PreparedData,
        settings: GenerationSettings,
        tokens: TokenFacts,
        *,
        only_selection: bool = False,
    ) -> None:
        """With ``only_selection``, leave out the rows that are set aside for the gate, if any."""
        self._data = data
        self._transcriber = transcriber = Transcriber(model, data.report, tokens)
        self._selection = set(selection_sequences(data) or ())
        self._turns = [turn for row in held_out_rows(data) for turn in self._turns_of(row)]
        if only_selection and self._selection:
            self._turns = [turn for turn in self._turns if turn.sequence in self._selection]
        asked = self._within_budget(settings)
        self._prompt_ids = {index: self._before(self._turns[index]) for index in asked}
        self.prompts = {index: transcriber.text(ids) for index, ids in self._prompt_ids.items()}
        """The whole prompts of the turns that are answered, by their index among all turns."""
        longest = max((self._length(self._turns[index]) for index in asked), default=0)
        self.max_new_tokens = settings.max_new_tokens or transcriber.enough_new_tokens(longest)
        self._unanswered = list(map(self._describe, self._turns))

    def __len__(self) -> int:
        return len(self._turns)

    def answer(self, replica: Replica) -> list[Answer]:
        """Return every turn, with the model's answer to those within the budget."""
        generated = generate(
            replica,
            list(self._prompt_ids.values()),
            max_new_tokens=self.max_new_tokens,
            stop_tokens=self._transcriber.stops,
        )
        answers = list(self._unanswered)
        for (index, prompt), ids in zip(self.prompts.items(), generated, strict=True):
            turn = answers[index].model_copy(update={"columns": self._turns[index].row.columns})
            answers[index] = self._transcriber.with_answer(turn, prompt, ids)
        return answers

    def scores(self, replica: Replica, teacher: RowScores | None = None) -> list[dict[str, float]]:
        """Return the fields of each turn's ``Answer`` that follow from a model's probabilities."""
        rows: Sequence[TokenRow] = self._data.eval
        if teacher:
            rows = [taught(row, teacher[index]) for index, row in enumerate(rows)]
        is_paired = self._data.report.objective in PAIRED
        if is_paired:  # Side by side, the two answers share their prompt.
            rows = [side for row in rows for side in (row, row.rejected) if side]
        turns_of = defaultdict(list)
        for index, turn in enumerate(self._turns):
            turns_of[turn.sequence].append(index)
        found: list[dict[str, float]] = [{} for _ in self._turns]
        scored = replica.token_scores(rows)
        for sequence, scores in enumerate(scored):
            for index in turns_of[sequence]:
                turn = self._turns[index]
                sums = scores[turn.start : turn.end].sum(0, dtype=float).tolist()
                if self._unanswered[index].tokens:
                    found[index] = {"loss": sums[0]} | ({"teacher_kl": sums[2]} if teacher else {})
            if self._data.report.objective in PREFERENCES:
                sides = [scores, next(scored)] if is_paired else [scores]
                found[turns_of[sequence][0]] |= _preference(self._data.eval[sequence], sides)
        return found

    def trained_answers(self) -> dict[str, int]:
        """Count the training rows' last answers, unless they are too many or long for labels."""
        counts = Counter[tuple[int, ...]]()
        prompts: dict[tuple[int, ...], Ids] = {}
        for row in self._data.train if self.prompts else ():
            if row.answer and row.is_good is not False:
                start, end = row.answer
                counts[answer := tuple(row.ids[start : end - 1].tolist())] += 1
                prompts.setdefault(answer, row.ids[:start])
                if len(counts) > MAX_LABELS or len(answer) > _MAX_LABEL_TOKENS:
                    return {}
        texts = Counter[str]()
        for answer, count in counts.items():
            prompt = self._transcriber.text(prompts[answer])
            texts[self._transcriber.final_answer(prompt, answer)] += count
        texts.pop(NO_REFERENCE, None)
        return dict(texts)

    def _turns_of(self, row: HeldOutRow) -> Iterator[_Turn]:
        numbers = itertools.count()
        for sequence, spans in row.answers.items():
            learned, start = self._data.eval[sequence].learned, 0
            for answer_start, end in spans:
                yield _Turn(row, next(numbers), sequence, start, end, answer_start)
                start = end
            if learned[start:].any():
                yield _Turn(row, next(numbers), sequence, start, len(learned), None)

    def _within_budget(self, settings: GenerationSettings) -> list[int]:
        """Choose whole rows: first the gate's, in an order that any other run would take too."""
        rows = defaultdict(list)
        for index, turn in enumerate(self._turns):
            is_bad = self._data.eval[turn.sequence].is_good is False
            if turn.answer_start is not None and not is_bad:
                rows[turn.sequence in self._selection, digest(turn.row.row_id)].append(index)
        chosen: list[int] = []
        spent = 0
        for key in sorted(rows)[: settings.generate_samples]:
            spent += sum(max(MIN_NEW_TOKENS, self._length(self._turns[i])) for i in rows[key])
            if chosen and settings.generate_samples is None and spent > settings.generate_tokens:
                break
            chosen += rows[key]
        return sorted(chosen)

    def _describe(self, turn: _Turn) -> Answer:
        sequence, transcriber = self._data.eval[turn.sequence], self._transcriber
        ids, learned = sequence.ids[turn.start : turn.end], sequence.learned[turn.start : turn.end]
        answer = Answer(
            row=turn.row.row_id,
            turn=turn.number,
            prompt_id=turn.row.prompt_id,
            prompt="",
            reference=transcriber.text(ids[learned]) if turn.answer_start is None else "",
            tokens=int(learned.sum()),
            is_selection=turn.sequence in self._selection,
            is_good=sequence.is_good,
        )
        if turn.answer_start is not None:
            prompt = transcriber.text(self._before(turn))
            reference = sequence.ids[turn.answer_start : turn.end - 1]
            answer = transcriber.with_question(answer, prompt, reference)
        if other := sequence.rejected:
            prompt = transcriber.text(other.prompt)
            rejected = transcriber.final_answer(prompt, other.ids[other.learned][:-1])
            return answer.model_copy(update={"rejected": rejected})
        if sequence.is_good is False:
            unwanted = {"rejected": answer.reference, "reference": "", "has_reference": False}
            return answer.model_copy(update=unwanted | {"tokens": 0})
        return answer

    def _before(self, turn: _Turn) -> Ids:
        return self._data.eval[turn.sequence].ids[: turn.answer_start]

    def _length(self, turn: _Turn) -> int:
        return turn.end - (turn.answer_start or 0)


def _preference(row: TokenRow, scores: list[NDArray[np.float32]]) -> dict[str, float]:
    """Compare the tokens' scores of a pair's two answers, or sum up those of an unpaired one."""
    log_odds = margin = 0.0
    for side, own, sign in zip((row, row.rejected), scores, (1, -1), strict=False):
        assert side
        log_prob = -sign * float(own[:, 0].sum(dtype=float))
        log_odds += log_prob
        margin += log_prob / int(side.learned.sum())
    return {"log_odds": log_odds, "margin": margin}
