"""Rendering a conversation with its chat template, and finding the answers in the text.

Answers are never found by searching for their text, so nothing that a user wrote can move the loss
mask. Instead the template is rendered with a marker in place of each turn's content, which reveals
the separators that it writes between the turns:

    <|im_start|>user\\n MARKER <|im_end|>\\n<|im_start|>assistant\\n MARKER <|im_end|>\\n

If the real text is exactly those separators with the contents between them, the offsets follow by
adding lengths. Otherwise the template rewrites a turn or writes a tool call, and each assistant
turn is located by rendering variants of the conversation, which is slower.
"""

import contextlib
import dataclasses
import functools
import os
import re
from dataclasses import dataclass

import jinja2

from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import ModelError

Span = tuple[int, int]

_MARKER = "\U000f0a11turn\U000f0a11"
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError)
_HINT = "chat_template=default can write it"


@dataclass(frozen=True)
class Rendered:
    """A row as the text that the model sees."""

    text: str
    answers: list[Span] | None
    """The character range of each learned answer and its end-of-turn token. Plain text has None."""
    spells_control_token: bool = False
    """Whether the row's own text contains a special token, such as ``<|im_end|>``."""
    is_rewritten: bool = False
    """Whether the template changed more of an answer than its surrounding whitespace."""


class Renderer:
    """Renders rows with a tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        controls = [text for text in added | {tokenizer.eos_token} if text.strip()]
        self._control = re.compile(
            "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        )
        self._end_of_turn = re.compile(rf"\s*(?:{self._control.pattern})")
        self._separators = functools.lru_cache(256)(self._find_separators)

    def render(self, content: Conversation | str) -> Rendered:
        """Render a row as text, and find its answers in that text.

        Raises:
            BadRow: if the template refuses the conversation, or loses part of it.
        """
        if isinstance(content, str):
            return Rendered(content, None, bool(self._control.search(content)))
        turns = content.turns
        text = self._apply(content)
        spans = self._spans_from_separators(content, text)
        if spans is None:
            tool_results = self._require_nothing_lost(content, text)
            spans = {
                i: self._locate(content, i, text)
                for i, t in enumerate(turns)
                if t.role == "assistant"
            }
            if any(
                start <= offset < end for offset in tool_results for start, end in spans.values()
            ):
                raise BadRow(f"the chat template puts a tool's result inside an answer ({_HINT})")
        return Rendered(
            text,
            [span for i, span in spans.items() if turns[i].learned],
            any(self._control.search(turn.content) for turn in turns),
            any(turns[i].content.strip() not in text[a:b] for i, (a, b) in spans.items()),
        )

    def _apply(self, conversation: Conversation, *, prompt: bool = False) -> str:
        messages = [turn.for_template() for turn in conversation.turns]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=conversation.tools, add_generation_prompt=prompt, tokenize=False
                )
            )
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The model's chat template is broken: {error}.") from None
        except _TEMPLATE_ERRORS as error:
            raise BadRow(
                f"the model's chat template refuses the conversation ({error}; {_HINT})"
            ) from None

    def _end_of_turn_length(self, after: str) -> int:
        """Return the length of the end-of-turn token that starts the text ``after`` an answer."""
        if not (closing := self._end_of_turn.match(after)):
            raise ModelError(
                "The model's chat template puts no special token after an answer, so the model "
                "could not learn to stop. Set chat_template=default."
            )
        return closing.end()

    def _find_separators(self, roles: tuple[str, ...]) -> list[str]:
        """Return the text before, between and after turns of these roles, or [] if unknown."""
        if roles[-1] != "assistant":
            # The special token after an answer might only open the next turn. Check that there
            # is one too when the conversation ends with that answer.
            self._separators(roles[: len(roles) - roles[::-1].index("assistant")])
        marked = [Turn(role, f"{_MARKER}{i}{_MARKER}") for i, role in enumerate(roles)]
        try:
            parts = self._apply(Conversation(marked)).split(_MARKER)
        except BadRow:
            return []
        if parts[1::2] != [str(i) for i in range(len(roles))]:
            return []
        if roles[-1] == "assistant":
            self._end_of_turn_length(parts[-1])
        return parts[::2]

    def _spans_from_separators(
        self, conversation: Conversation, text: str
    ) -> dict[int, Span] | None:
        """Return the answers' ranges by turn index, if the text is just separators and contents."""
        turns = conversation.turns
        if conversation.tools or any(turn.calls for turn in turns):
            return None
        separators = self._separators(tuple(turn.role for turn in turns))
        if not separators or not text.startswith(separators[0]):
            return None
        spans = {}
        start = len(separators[0])
        for index, (turn, after) in enumerate(zip(turns, separators[1:], strict=True)):
            own = turn.content
            forms = (own, own.rstrip(), own.lstrip(), own.strip())
            shown = next((form for form in forms if text.startswith(form + after, start)), None)
            if shown is None:
                return None
            if turn.role == "assistant":
                spans[index] = (start, start + len(shown) + self._end_of_turn_length(after))
            start += len(shown) + len(after)
        return spans if start == len(text) else None

    def _require_nothing_lost(self, conversation: Conversation, text: str) -> list[int]:
        """Refuse a conversation if the template drops a turn, a tool call or the tools.

        Each part is changed in turn. If the text stays the same, the template ignores that part.

        Returns:
            The character offset of each tool result.
        """
        turns = conversation.turns
        changed = {"the tools": Conversation(turns)} if conversation.tools else {}
        for index, turn in enumerate(turns):
            if turn.content.strip():
                changed[f"turn {index + 1} ({turn.role})"] = _replace_turn(
                    conversation, index, content=_MARKER
                )
            for place, call in enumerate(turn.calls):
                calls = (*turn.calls[:place], call | {"name": _MARKER}, *turn.calls[place + 1 :])
                changed[f"the tool calls of turn {index + 1} ({place + 1})"] = _replace_turn(
                    conversation, index, calls=calls
                )
        results = []
        for what, other in changed.items():
            rendered = self._try_apply(other)
            if rendered and what.endswith("(tool)"):
                results.append(rendered.find(_MARKER))
            if rendered == text:
                raise BadRow(f"the model's chat template drops {what} ({_HINT})")
        return results

    def _try_apply(self, conversation: Conversation, *, prompt: bool = False) -> str | None:
        with contextlib.suppress(BadRow):
            return self._apply(conversation, prompt=prompt)
        return None

    def _locate(self, conversation: Conversation, index: int, text: str) -> Span:
        """Return the character range of an assistant's turn, even if the template rewrote it.

        The turn starts after the generation prompt of the earlier turns, or where a marker in its
        place would start. It ends where the text after that marker's end-of-turn token begins.
        """
        earlier = Conversation(conversation.turns[:index], conversation.tools)
        prompt = self._try_apply(earlier, prompt=True) if index else None
        start = end = None
        if prompt and text.startswith(prompt):
            start = len(prompt)

        marked = self._try_apply(
            _replace_turn(conversation, index, content=_MARKER, calls=(), links={})
        )
        before, found, after = (marked or "").partition(_MARKER)
        if found:
            common = len(os.path.commonprefix([before, text]))  # noqa: RUF071
            if not before[common:].strip():
                start = common
            if closing := self._end_of_turn.match(after):
                rest = after[closing.end() :]
                end = len(text) - len(rest) if text.endswith(rest) else None
        if end is None:
            # Without the call, the template may write the tool's result differently. Use the last
            # special token of the conversation up to this turn instead.
            through = self._try_apply(
                Conversation(conversation.turns[: index + 1], conversation.tools)
            )
            ends = [match.end() for match in self._control.finditer(through or "")]
            end = ends[-1] if through and ends and text.startswith(through[: ends[-1]]) else None
        if start is None or end is None or start >= end:
            raise BadRow(f"the chat template does not show where turn {index + 1} is ({_HINT})")
        return start, end


def _replace_turn(conversation: Conversation, index: int, **changes: object) -> Conversation:
    turns = list(conversation.turns)
    turns[index] = dataclasses.replace(turns[index], **changes)  # type: ignore[arg-type]
    return Conversation(turns, conversation.tools)
