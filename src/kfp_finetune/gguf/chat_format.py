"""How a chat template writes a conversation without tools, as the texts between its messages."""

from dataclasses import dataclass, replace

from kfp_finetune.data.chat_template import ChatTemplate, marker
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.gguf.architecture import NoGguf

_SYSTEM = Turn("system", marker("system"))
_FIRST, _SECOND, _THIRD = (Turn("user", marker(f"question{number}")) for number in range(3))
_ANSWER, _REPLY = (Turn("assistant", marker(f"answer{number}")) for number in range(2))
_DIALOGUES = ([_FIRST], [_FIRST, _ANSWER, _SECOND], [_FIRST, _ANSWER, _SECOND, _REPLY, _THIRD])


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """A prompt is ``opening``, then messages with ``before_answer`` or ``before_question``."""

    opening: str
    """Everything before the first question, if there is no system message."""
    before_system: str
    after_system: str
    """With a system message, these two stand in place of ``opening``, unless it comes last."""
    is_system_last: bool
    """Whether the system message stands before the last question, as in Mistral's templates."""
    before_answer: str
    before_question: str
    ending: str
    """Everything after the last question."""
    before_greeting: tuple[str, str] | None
    """``opening`` and ``after_system`` if the assistant speaks first, and the template lets it."""
    trimmed: frozenset[str]
    """The roles whose messages lose the whitespace round them."""

    def prompt(self, turns: list[Turn]) -> str:
        """Write a conversation that ends with a question."""
        spoken = [turn for turn in turns if turn.role != "system"]
        texts = [turn.content for turn in spoken]
        opening, after_system = self.opening, self.after_system
        if spoken[0].role == "assistant" and self.before_greeting:
            opening, after_system = self.before_greeting
        if turns[0].role == "system":
            system = self.before_system + turns[0].content + after_system
            if self.is_system_last:
                texts[-1] = system + texts[-1]
            else:
                opening = system
        after = {"user": self.before_answer, "assistant": self.before_question}
        between = [after[turn.role] for turn in spoken[:-1]]
        return opening + "".join(map(str.__add__, texts, [*between, self.ending]))

    def starting_with(self, lead: str, without: str) -> "ChatFormat":
        """Return the format with one text in place of another at the start of every prompt."""

        def changed(start: str) -> str:
            return lead + start.removeprefix(without)

        greeting = self.before_greeting
        return replace(
            self,
            opening=changed(self.opening),
            before_system=self.before_system
            if self.is_system_last
            else changed(self.before_system),
            before_greeting=greeting and (changed(greeting[0]), greeting[1]),
        )


def sample_prompts(template: ChatTemplate) -> list[str]:
    """Render those of some short conversations that the template accepts."""
    return [text for turns in _conversations() if (text := _render(template, turns))]


def read_chat_format(template: ChatTemplate) -> ChatFormat:
    """Find a template's format from conversations of markers.

    Raises:
        NoGguf: if the format does not give the template's own prompts.
    """
    dialogue = _DIALOGUES[1]
    opening, before_answer, before_question, ending = _between(template, dialogue)
    before_system, after_system, _ = _between(template, [_SYSTEM, _FIRST])
    with_system = _render(template, [_SYSTEM, *dialogue])
    is_system_last = _SYSTEM.content in with_system.partition(_ANSWER.content)[2]
    if not with_system:  # The template refuses one, so it goes into the first question.
        before_system, after_system = opening, "\n\n"
    padded = [Turn(turn.role, f"\v{turn.content}\v") for turn in (_SYSTEM, *dialogue)]
    rendered = _render(template, padded) or _render(template, padded[1:])
    found = ChatFormat(
        opening=opening,
        before_system=before_system.removeprefix(opening if is_system_last else ""),
        after_system=after_system,
        is_system_last=is_system_last,
        before_answer=before_answer,
        before_question=before_question,
        ending=ending,
        before_greeting=None,
        trimmed=frozenset(turn.role for turn in padded if turn.content[1:] not in rendered),
    )
    renderings = [(turns, _render(template, turns)) for turns in _conversations()]
    if not opening + ending or any(text not in ("", found.prompt(t)) for t, text in renderings):
        raise NoGguf(
            "its chat template cannot be translated for Ollama",
            "Remove gguf, or set chat_template=default.",
        )
    greeted = [[*start, _ANSWER, _FIRST] for start in ([], [_SYSTEM])]
    before = _between(template, greeted[0])[0], _between(template, greeted[1])[1]
    with_greeting = replace(found, before_greeting=before)
    is_right = all(_render(template, turns) == with_greeting.prompt(turns) for turns in greeted)
    return with_greeting if is_right else found


def _conversations() -> list[list[Turn]]:
    return [start + turns for start in ([], [_SYSTEM]) for turns in _DIALOGUES]


def _render(template: ChatTemplate, turns: list[Turn]) -> str:
    try:
        return template.apply(Conversation(turns), prompt=True)
    except BadRow:
        return ""


def _between(template: ChatTemplate, turns: list[Turn]) -> list[str]:
    """Return the texts before, between and after the messages."""
    texts, rest = [], _render(template, turns)
    for turn in turns:
        before, _, rest = rest.partition(turn.content)
        texts.append(before)
    return [*texts, rest]
