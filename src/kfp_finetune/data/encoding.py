"""Rows to token ids, and which of them are learned.

A conversation is rendered twice by the model's own template: as it is, and with a marker in place
of every answer. The second rendering gives the text between the answers, and so their exact places
in the first. No answer is searched for, so nothing that a user wrote can move a mask.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import numpy as np

from kfp_finetune.data.files import BadRow
from kfp_finetune.data.layouts import Message
from kfp_finetune.data.shards import TokenRow
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import ModelError

_MARKER = "\U000f0a11answer\U000f0a11"


@dataclass(frozen=True)
class Rendered:
    """A row as the text that the model sees."""

    text: str
    answers: list[tuple[int, int]] | None
    """The character range of each answer with its end-of-turn token; None for plain text."""
    spells_control_token: bool = False


class Encoder:
    """Encodes rows exactly as ``apply_chat_template`` does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.end_of_turn_ids: set[int] = set()
        self._tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        controls = [text for text in added | {tokenizer.eos_token} if text.strip()]
        self._control = re.compile(
            "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        )
        self._end_of_turn = re.compile(rf"\s*(?:{self._control.pattern})")
        self._closes_answers = False

    def render(self, content: list[Message] | str) -> Rendered:
        """Lay a row out as text.

        Raises:
            BadRow: if the template refuses the conversation, or loses part of it.
        """
        if isinstance(content, str):
            return Rendered(content, None)
        answers = [turn["content"] for turn in content if turn["role"] == "assistant"]
        marked = [
            {**turn, "content": _MARKER} if turn["role"] == "assistant" else turn
            for turn in content
        ]
        text, between = self._apply_template(content), self._apply_template(marked).split(_MARKER)
        changed = BadRow("the model's chat template drops or rewrites an assistant turn")
        if len(between) != len(answers) + 1 or not text.startswith(between[0]):
            raise changed
        for number, turn in enumerate(content, 1):
            own = turn["content"].strip()
            # A short system message may well occur in other turns too.
            elsewhere = (
                sum(other["content"].count(own) for other in content if other is not turn)
                if own and turn["role"] == "system"
                else 0
            )
            if turn["role"] != "assistant" and text.count(own) <= elsewhere:
                raise BadRow(
                    f"the model's chat template drops or rewrites turn {number} ({turn['role']})"
                )

        spans, start = [], len(between[0])
        for answer, after in zip(answers, between[1:], strict=True):
            forms = (answer, answer.rstrip(), answer.lstrip(), answer.strip())
            shown = next((form for form in forms if text.startswith(form + after, start)), None)
            if shown is None:
                raise changed
            if not (closing := self._end_of_turn.match(after)):
                raise ModelError(
                    "The model's chat template puts no special token after an answer, so the "
                    "model could not learn to stop. Add eos_token there in chat_template.jinja."
                )
            spans.append((start, start + len(shown) + closing.end()))
            start += len(shown) + len(after)
        if content[-1]["role"] != "assistant" and not self._closes_answers:
            # Here the token after each answer could be one that opens the next turn.
            last = max(i for i, turn in enumerate(content) if turn["role"] == "assistant")
            self.render(content[: last + 1])
        self._closes_answers = True
        spelled = any(self._control.search(turn["content"]) for turn in content)
        return Rendered(text, spans, spelled)

    def encode(self, rows: Sequence[Rendered]) -> list[TokenRow]:
        """Tokenise a batch of rendered rows, on all cores."""
        encoded: dict[int, TokenRow] = {}
        for plain in (False, True):
            if chosen := [i for i, row in enumerate(rows) if (row.answers is None) == plain]:
                # A template writes its own special tokens; plain text gets the tokenizer's.
                batch = self._tokenizer([rows[i].text for i in chosen], add_special_tokens=plain)
                for i, encoding in zip(chosen, batch.encodings, strict=True):
                    answers = rows[i].answers
                    encoded[i] = (
                        self._plain(encoding.ids)
                        if answers is None
                        else self._conversation(encoding.ids, encoding.offsets, answers)
                    )
        return [encoded[i] for i in range(len(rows))]

    def _apply_template(self, messages: list[Message]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The model's chat template is broken: {error}.") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the model's chat template refuses the conversation ({error})") from None

    def _plain(self, ids: list[int]) -> TokenRow:
        if ids[-1:] != [self._tokenizer.eos_token_id]:
            ids = [*ids, self._tokenizer.eos_token_id]
        return TokenRow(np.array(ids, np.int32), np.arange(len(ids)) > 0)

    def _conversation(
        self, ids: list[int], offsets: list[tuple[int, int]], answers: list[tuple[int, int]]
    ) -> TokenRow:
        starts, ends = np.array(offsets).T
        learned = np.zeros(len(ids), bool)
        for start, end in answers:
            first, stop = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            learned[first:stop] = True
            self.end_of_turn_ids.add(ids[stop - 1])
        learned[0] = False  # Nothing comes before it to predict it.
        return TokenRow(
            np.array(ids, np.int32), learned, (int(first), int(stop)) if first else None
        )
