"""Turning tokens back into the texts that metrics and graders are given."""

import math
from collections.abc import Iterable
from pathlib import Path

from kfp_finetune.data.chat_template import ChatTemplate
from kfp_finetune.data.conversations import NO_REFERENCE
from kfp_finetune.data.tokenizer import TokenFacts, load_tokenizer
from kfp_finetune.metrics.structured import read_calls
from kfp_finetune.records import Answer, DataReport
from kfp_finetune.settings.training import GRPO_NEW_TOKENS, MIN_NEW_TOKENS

_UNFINISHED = "[unfinished reasoning]"


class Transcriber:
    """Reads prompts, references and generated answers as a model's chat template writes them."""

    def __init__(self, model: Path, report: DataReport, tokens: TokenFacts) -> None:
        self.stops = tokens.stops
        self._objective = report.objective
        self._tokenizer = load_tokenizer(model, report.chat_template)
        arguments = report.settings.get("template_args", {})
        self._template = ChatTemplate(self._tokenizer, arguments, tokens.stops)

    def text(self, ids: Iterable[int]) -> str:
        """Decode tokens, the special ones too."""
        return str(self._tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False))

    def final_answer(self, prompt: str, ids: Iterable[int]) -> str:
        """Leave the reasoning out. One that never ends leaves no answer to credit."""
        answer = self._template.final_answer(prompt, self.text(ids))
        return _UNFINISHED if answer is None else answer

    def with_question(self, turn: Answer, prompt: str, reference: Iterable[int]) -> Answer:
        """Give a turn its last question, and the reference whose tokens end before the stop."""
        text = self.final_answer(prompt, reference)
        found: dict[str, object] = {"prompt": self._template.last_question(prompt)}
        if self._objective == "grpo" and text == NO_REFERENCE:
            return turn.model_copy(update=found | {"has_reference": False, "tokens": 0})
        return turn.model_copy(update=found | {"reference": text})

    def with_answer(self, turn: Answer, prompt: str, generated: list[int]) -> Answer:
        """Give a turn what a model has generated for it. An answer that was cut off is marked."""
        opening, has_stopped = self._template.call_opening, generated[-1] in self.stops
        text = self.final_answer(prompt, generated[:-1] if has_stopped else generated)
        found = {
            "answer": text if has_stopped else f"{text} [...]",
            "is_match": has_stopped and text == turn.reference != _UNFINISHED,
            "calls": read_calls(text, opening),
            "reference_calls": read_calls(turn.reference, opening),
        }
        return turn.model_copy(update=found)

    def enough_new_tokens(self, longest_reference: int) -> int:
        """Work out ``max_new_tokens=auto``."""
        least = GRPO_NEW_TOKENS if self._objective == "grpo" else MIN_NEW_TOKENS
        return max(least, math.ceil(1.25 * longest_reference))
