"""Rendering a row as the texts that the model sees, with the ranges that it learns.

The model learns exactly what it will have to generate. Each learned turn is its prompt, as
inference renders it, followed by its completion. A turn whose prompt starts with the text of the
turn before it shares that one's sequence. Where a template rewrites history, as by dropping earlier
reasoning, the turns become separate sequences.

That takes two renderings for each turn. Most rows need only one in all: the rule is applied once to
a conversation of markers with the same roles, which reveals the separators between the turns,

    <|im_start|>user\\n MARKER <|im_end|>\\n<|im_start|>assistant\\n MARKER <|im_end|>\\n

and if the real text is exactly those separators with the contents between them, the ranges follow
by adding lengths. An answer is never found by searching for it, so no row can move its loss mask.
"""

import dataclasses
import functools
import re
from dataclasses import dataclass

from kfp_finetune.data.chat_template import HINT, ChatTemplate, marker
from kfp_finetune.data.completions import Completions
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files.source import BadRow, TemplateDrops
from kfp_finetune.data.special_tokens import GUARD, Guard
from kfp_finetune.data.tokenizer import Tokenizer

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    """One sequence as the text that the model sees."""

    text: str
    answers: list[Span] | None
    """The character range of each completion. Plain text has None."""
    spells_control_token: bool = False
    """Whether the row's own text contains a special token, such as ``<|im_end|>``."""
    is_rewritten: bool = False
    """Whether the template changed whitespace inside an answer."""
    has_reasoning: bool = False


@dataclass(frozen=True)
class _Pattern:
    """How the template writes any simple conversation that has certain roles."""

    separators: list[str]
    """The texts before, between and after the turns' contents."""
    margins: dict[int, Span]
    """For each learned turn, the learned characters before and after its content."""
    final_stop: str
    """The last completion's stop token, if the template writes it only before another turn."""


class Renderer:
    """Renders rows with a chat template."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, *, as_text: bool) -> None:
        """``as_text`` keeps the special tokens that a row spells out from becoming those tokens."""
        self._template = template
        self._as_text = as_text
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token
        self._completions = Completions(template)
        self._guard = Guard(template.control_tokens)
        self._pattern = functools.lru_cache(256)(self._find_pattern)

    def render(self, content: Conversation | str) -> list[Rendered]:
        """Render a row as one sequence or more.

        Raises:
            BadRow: if the template refuses the conversation, or loses part of it.
        """
        if isinstance(content, str):
            return [self._plain_text(content)]
        turns = list(map(self._with_reasoning_in_place, content.turns))
        conversation = Conversation(turns, content.tools)
        guarded = self._guard.conversation(conversation)
        whole = self._template.apply(guarded)
        sequences = self._by_pattern(guarded, whole) or self._turn_by_turn(guarded, whole)
        if guarded is conversation or not any(GUARD in each.text for each in sequences):
            return sequences
        sequences = [dataclasses.replace(each, spells_control_token=True) for each in sequences]
        return sequences if self._as_text else list(map(_without_guards, sequences))

    def prompt(self, question: Conversation | str) -> str:
        """Render the turns before an answer as :meth:`render` does, or a text to continue.

        Raises:
            BadRow: if the template refuses the conversation, or loses part of it.
        """
        if isinstance(question, str):
            return self._plain_text(question).text
        turns = list(map(self._with_reasoning_in_place, question.turns))
        guarded = self._guard.conversation(Conversation(turns, question.tools))
        text = self._template.apply(guarded, prompt=True)
        answered = [*guarded.turns, Turn("assistant", marker("answer"))]
        self._require_context_kept(Conversation(answered, guarded.tools))
        return text if self._as_text else text.replace(GUARD, "")

    def _plain_text(self, text: str) -> Rendered:
        """Guard a text, but for a leading BOS and a trailing EOS, which it would get anyway."""
        start = len(self._bos) if text.startswith(self._bos) else 0
        inner = text[start:].removesuffix(self._eos)
        guarded = text[:start] + self._guard.text(inner) + text[start + len(inner) :]
        return Rendered(guarded if self._as_text else text, None, guarded != text)

    def _with_reasoning_in_place(self, turn: Turn) -> Turn:
        """Take reasoning out of an answer's text, if the template or the row has it in a field."""
        if turn.role != "assistant" or (self._template.takes_think_text and not turn.reasoning):
            return turn
        reasoning, answer = self._completions.parts(turn)
        if answer == turn.content:
            return turn
        return dataclasses.replace(turn, content=answer, reasoning=reasoning)

    def _turn_by_turn(self, conversation: Conversation, whole: str) -> list[Rendered]:
        self._require_context_kept(conversation)
        turns, tools = conversation.turns, conversation.tools
        sequences: list[tuple[str, list[Span]]] = []
        is_rewritten = has_reasoning = False
        for index, turn in enumerate(turns):
            if turn.role != "assistant" or not turn.learned:
                continue
            try:
                prompt = self._template.apply(Conversation(turns[:index], tools), prompt=True)
            except BadRow:
                if any(earlier.role == "user" for earlier in turns[:index]):
                    raise
                continue  # No server can ask this model for an opening turn.
            through = Conversation(turns[: index + 1], tools)
            completion = self._completions.of_last_turn(through, prompt)
            continues = sequences and prompt.startswith(sequences[-1][0])
            earlier = sequences.pop()[1] if continues else []
            span = (len(prompt), len(prompt) + len(completion))
            sequences.append((prompt + completion, [*earlier, span]))
            reasoning, answer = self._completions.parts(turn)
            has_reasoning |= bool(reasoning)
            is_rewritten |= answer.strip() not in completion
        if not sequences:
            raise BadRow("the conversation's only answer comes before any question")
        if whole.startswith(sequences[-1][0]):
            sequences[-1] = (whole, sequences[-1][1])
        return [
            Rendered(text, spans, is_rewritten=is_rewritten, has_reasoning=has_reasoning)
            for text, spans in sequences
        ]

    def _require_context_kept(self, conversation: Conversation) -> None:
        """Refuse a conversation if the template drops a turn, a tool call or a tool."""
        names: dict[str, str] = {}

        def mark(what: str) -> str:
            names[word := marker(len(names))] = what
            return word

        tools = [
            tool | {"function": tool["function"] | {"name": mark("the tools")}}
            if isinstance(tool.get("function"), dict)
            else tool | {"name": mark("the tools")}
            for tool in conversation.tools or ()
        ]
        turns = []
        for number, turn in enumerate(conversation.turns, 1):
            calls = tuple(
                call | {"name": mark(f"the tool calls of turn {number} ({place})")}
                for place, call in enumerate(turn.calls, 1)
            )
            # Text beside a call counts as reasoning to some templates, which history may lose.
            is_checked = turn.content.strip() and not (calls and turn.learned)
            content = mark(f"turn {number} ({turn.role})") if is_checked else turn.content
            turns.append(dataclasses.replace(turn, content=content, calls=calls))
        # Some templates write the system turn or the tools only when they end on a prompt.
        last = max(index for index, turn in enumerate(turns) if turn.role == "assistant")
        text = self._template.apply(Conversation(turns, tools or None))
        if last and not all(word in text for word in names):
            text += self._template.apply(Conversation(turns[:last], tools or None), prompt=True)
        for word, what in names.items():
            if word not in text:
                raise TemplateDrops(f"the model's chat template drops {what} ({HINT})")

    def _find_pattern(self, shape: tuple[tuple[str, bool], ...]) -> _Pattern | None:
        """Find the pattern for some roles and weights, unless the template rewrites history."""
        turns = [Turn(role, marker(i), learned=learned) for i, (role, learned) in enumerate(shape)]
        try:
            whole = self._template.apply(Conversation(turns))
            sequence, *others = self._turn_by_turn(Conversation(turns), whole)
        except BadRow:
            return None
        found = list(re.finditer(marker(r"(\d+)"), whole))
        is_in_order = [int(each[1]) for each in found] == list(range(len(turns)))
        if others or not is_in_order or not sequence.text.startswith(whole):
            return None
        margins = {
            index: (each.start() - start, end - each.end())
            for start, end in sequence.answers or ()
            for index, each in enumerate(found)
            if start <= each.start() < end
        }
        return _Pattern(re.split(marker(r"\d+"), whole), margins, sequence.text[len(whole) :])

    def _by_pattern(self, conversation: Conversation, whole: str) -> list[Rendered] | None:
        """Return the row's one sequence, if its text is just separators and contents."""
        turns = conversation.turns
        if conversation.tools or any(
            turn.calls or turn.reasoning or "think>" in turn.content for turn in turns
        ):
            return None
        pattern = self._pattern(tuple((turn.role, turn.learned) for turn in turns))
        if not pattern or not whole.startswith(pattern.separators[0]):
            return None
        spans = []
        start = len(pattern.separators[0])
        for index, (turn, after) in enumerate(zip(turns, pattern.separators[1:], strict=True)):
            own = turn.content
            forms = (own, own.rstrip(), own.lstrip(), own.strip())
            shown = next((form for form in forms if whole.startswith(form + after, start)), None)
            if shown is None:
                return None
            if margins := pattern.margins.get(index):
                spans.append((start - margins[0], start + len(shown) + margins[1]))
            start += len(shown) + len(after)
        return [Rendered(whole + pattern.final_stop, spans)] if start == len(whole) else None


def _without_guards(sequence: Rendered) -> Rendered:
    def moved(offset: int) -> int:
        return offset - len(GUARD) * sequence.text.count(GUARD, 0, offset)

    answers = [(moved(start), moved(end)) for start, end in sequence.answers or ()]
    return dataclasses.replace(sequence, text=sequence.text.replace(GUARD, ""), answers=answers)
