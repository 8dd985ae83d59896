"""A conversation as the text that its chat template makes, and where the answers are in it.

No answer is searched for, so nothing that a user wrote can move a mask. The template is given
markers in place of the contents, which shows the text that it puts between them. If the real text
is exactly those pieces with the contents between, their places follow. A template that rewrites a
turn, or writes a tool call, is asked again for each such turn.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.tokenizer import Tokenizer
from kfp_finetune.errors import ModelError

Span = tuple[int, int]

_MARKER = "\U000f0a11turn\U000f0a11"
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError)
_OTHER_TEMPLATE = "chat_template=default can write it"


@dataclass(frozen=True)
class Rendered:
    """A row as the text that the model sees."""

    text: str
    answers: list[Span] | None
    """The characters of each learned answer with its end-of-turn token; None for plain text."""
    spells_control_token: bool = False
    is_rewritten: bool = False
    """Whether the template changed more of an answer than the spaces round it."""


class Renderer:
    """Lays rows out with a tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        controls = [text for text in added | {tokenizer.eos_token} if text.strip()]
        self._control = re.compile(
            "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        )
        self._end_of_turn = re.compile(rf"\s*(?:{self._control.pattern})")
        self._pieces = functools.lru_cache(256)(self._pieces_between)

    def apply_to_all(self, contents: Sequence[Conversation | str]) -> list[str | None]:
        """For :meth:`render`, the template's text of those rows that have no tools or calls.

        ``apply_chat_template`` spends most of its time copying what is plain data already, so its
        compiled template is called directly, provided that both agree on the first row.
        """
        texts: list[str | None] = [None] * len(contents)
        simple = {
            index: content
            for index, content in enumerate(contents)
            if isinstance(content, Conversation)
            and not content.tools
            and not any(turn.calls for turn in content.turns)
        }
        with contextlib.suppress(ImportError, BadRow, *_REFUSALS):
            from transformers.utils.chat_template_utils import _compile_jinja_template

            template = _compile_jinja_template(self._tokenizer.chat_template)
            given = {"tools": None, "documents": None, "add_generation_prompt": False}
            given = {**template.globals, **self._tokenizer.special_tokens_map, **given}
            for number, (index, content) in enumerate(simple.items()):
                messages = [turn.for_template() for turn in content.turns]
                context = template.new_context(given | {"messages": messages}, shared=True)
                text = "".join(template.root_render_func(context))
                if not number and text != self._apply(content):
                    break
                texts[index] = text
        return texts

    def render(self, content: Conversation | str, text: str | None = None) -> Rendered:
        """Lay a row out as text, unless that is given, and find its answers.

        Raises:
            BadRow: if the template refuses the conversation, or loses part of it.
        """
        if isinstance(content, str):
            return Rendered(content, None, bool(self._control.search(content)))
        turns, text = content.turns, text or self._apply(content)
        spans = self._by_pieces(content, text)
        if spans is None:
            given = self._require_nothing_lost(content, text)
            spans = {
                i: self._locate(content, i, text)
                for i, t in enumerate(turns)
                if t.role == "assistant"
            }
            if any(start <= place < end for place in given for start, end in spans.values()):
                raise BadRow(
                    f"the chat template puts a tool's result inside an answer ({_OTHER_TEMPLATE})"
                )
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
        except _REFUSALS as error:
            raise BadRow(
                f"the model's chat template refuses the conversation ({error}; {_OTHER_TEMPLATE})"
            ) from None

    def _closing(self, after: str) -> int:
        """The length of the end-of-turn token that the text after an answer begins with."""
        if not (closing := self._end_of_turn.match(after)):
            raise ModelError(
                "The model's chat template puts no special token after an answer, so the model "
                "could not learn to stop. Set chat_template=default."
            )
        return closing.end()

    def _pieces_between(self, roles: tuple[str, ...]) -> list[str]:
        if roles[-1] != "assistant":
            # The token after an answer could be one that opens the next turn: see it at the end.
            self._pieces(roles[: len(roles) - roles[::-1].index("assistant")])
        marked = [Turn(role, f"{_MARKER}{i}{_MARKER}") for i, role in enumerate(roles)]
        try:
            parts = self._apply(Conversation(marked)).split(_MARKER)
        except BadRow:
            return []
        if parts[1::2] != [str(i) for i in range(len(roles))]:
            return []
        if roles[-1] == "assistant":
            self._closing(parts[-1])
        return parts[::2]

    def _by_pieces(self, conversation: Conversation, text: str) -> dict[int, Span] | None:
        turns = conversation.turns
        if conversation.tools or any(turn.calls for turn in turns):
            return None
        pieces = self._pieces(tuple(turn.role for turn in turns))
        if not pieces or not text.startswith(pieces[0]):
            return None
        spans, start = {}, len(pieces[0])
        for index, (turn, after) in enumerate(zip(turns, pieces[1:], strict=True)):
            own = turn.content
            forms = (own, own.rstrip(), own.lstrip(), own.strip())
            shown = next((form for form in forms if text.startswith(form + after, start)), None)
            if shown is None:
                return None
            if turn.role == "assistant":
                spans[index] = (start, start + len(shown) + self._closing(after))
            start += len(shown) + len(after)
        return spans if start == len(text) else None

    def _require_nothing_lost(self, conversation: Conversation, text: str) -> list[int]:
        """Whatever leaves the text as it is when it is changed, the template has dropped.

        Returns:
            Where the results of tools are.
        """
        turns = conversation.turns
        changed = {"the tools": Conversation(turns)} if conversation.tools else {}
        for index, turn in enumerate(turns):
            if turn.content.strip():
                changed[f"turn {index + 1} ({turn.role})"] = _with(
                    conversation, index, content=_MARKER
                )
            for place, call in enumerate(turn.calls):
                calls = (*turn.calls[:place], call | {"name": _MARKER}, *turn.calls[place + 1 :])
                changed[f"the tool calls of turn {index + 1} ({place + 1})"] = _with(
                    conversation, index, calls=calls
                )
        results = []
        for what, other in changed.items():
            rendered = self._unless_refused(other)
            if rendered and what.endswith("(tool)"):
                results.append(rendered.find(_MARKER))
            if rendered == text:
                raise BadRow(f"the model's chat template drops {what} ({_OTHER_TEMPLATE})")
        return results

    def _unless_refused(self, conversation: Conversation, *, prompt: bool = False) -> str | None:
        with contextlib.suppress(BadRow):
            return self._apply(conversation, prompt=prompt)
        return None

    def _locate(self, conversation: Conversation, index: int, text: str) -> Span:
        """Where an assistant's turn is in the text, whatever the template has made of it."""
        earlier = Conversation(conversation.turns[:index], conversation.tools)
        prompt = self._unless_refused(earlier, prompt=True) if index else None
        start = end = None
        if prompt and text.startswith(prompt):
            start = len(prompt)

        marked = self._unless_refused(
            _with(conversation, index, content=_MARKER, calls=(), links={})
        )
        before, found, after = (marked or "").partition(_MARKER)
        if found:
            agreed = len(os.path.commonprefix([before, text]))  # noqa: RUF071
            if not before[agreed:].strip():
                start = agreed
            if closing := self._end_of_turn.match(after):
                rest = after[closing.end() :]
                end = len(text) - len(rest) if text.endswith(rest) else None
        if end is None:  # A tool's result may be written otherwise when no call comes before it.
            through = self._unless_refused(
                Conversation(conversation.turns[: index + 1], conversation.tools)
            )
            ends = [match.end() for match in self._control.finditer(through or "")]
            end = ends[-1] if through and ends and text.startswith(through[: ends[-1]]) else None
        if start is None or end is None or start >= end:
            raise BadRow(
                f"the chat template does not show where turn {index + 1} is ({_OTHER_TEMPLATE})"
            )
        return start, end


def _with(conversation: Conversation, index: int, **changes: object) -> Conversation:
    turns = list(conversation.turns)
    turns[index] = dataclasses.replace(turns[index], **changes)  # type: ignore[arg-type]
    return Conversation(turns, conversation.tools)
