"""Conversations and their turns."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

from kfp_finetune.data.files.source import BadRow
from kfp_finetune.data.tools import Tools

NO_REFERENCE = "(this prompt has no reference)"
"""A prompt without an answer gets this one, so that it is rendered and stored like any row."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One message."""

    role: str
    content: str
    calls: tuple[dict[str, Any], ...] = ()
    """The tool calls, each with a ``name`` and ``arguments``."""
    learned: bool = True
    """False for an assistant's turn of weight 0."""
    links: dict[str, Any] = field(default_factory=dict)
    """Ids and names that tie calls to their results. Only some templates use them."""
    reasoning: str = ""
    """The assistant's reasoning, if it came in a field of its own and not as ``<think>`` text."""

    def as_json(self) -> dict[str, Any]:
        """Return the turn as ``data show`` prints it. The held-out split hashes this too."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = list(self.calls)
        if not self.learned:
            message["weight"] = 0
        return message


@dataclass(frozen=True, slots=True)
class Conversation:
    """Turns, and the tools that the assistant may call in them."""

    turns: list[Turn]
    tools: Tools | None = None
    """The tools in the form that chat templates expect."""
    given_tools: Tools | None = None
    """The tools in the form that the row had them."""
    rejected: list[Turn] | None = None
    """In a pair, the other answer to :attr:`prompt`. The one in ``turns`` is the chosen one."""
    is_good: bool | None = None
    """The label of the last answer, for KTO."""

    @property
    def prompt(self) -> list[Turn]:
        """The turns before the first answer that is learned."""
        return list(
            itertools.takewhile(lambda t: not (t.role == "assistant" and t.learned), self.turns)
        )

    @property
    def is_unanswered(self) -> bool:
        """Whether this is only a prompt."""
        return self.turns[-1].content == NO_REFERENCE

    def as_json(self) -> dict[str, Any]:
        """Return the conversation as ``data show`` prints it."""
        tools = {"tools": self.given_tools or self.tools} if self.tools else {}
        messages = [turn.as_json() for turn in self.turns]
        if self.rejected:
            start = len(self.prompt)
            rejected = [turn.as_json() for turn in self.rejected]
            return {
                "messages": messages[:start],
                "chosen": messages[start:],
                "rejected": rejected,
                **tools,
            }
        if self.is_unanswered:
            return {"prompt": messages[:-1], **tools}
        label = {} if self.is_good is None else {"label": self.is_good}
        return {"messages": messages, **label, **tools}

    def with_last_answer_only(self) -> "Conversation":
        """Return a copy in which the earlier answers are only context."""
        *earlier, last = self.turns
        if last.role != "assistant" or not last.learned:
            raise BadRow("the conversation does not end with an answer that could be judged")
        return dataclasses.replace(self, turns=[*map(as_context, earlier), last])

    def without_system(self) -> "Conversation":
        """Return a copy without the row's own system turns."""
        return dataclasses.replace(self, turns=[t for t in self.turns if t.role != "system"])

    def with_system(self, text: str) -> "Conversation":
        """Return a copy that starts with this system text, followed by any that it had."""
        if not text.strip():
            return self
        first, *rest = self.turns
        if first.role != "system":
            rest = self.turns
        elif first.content == text:
            return self
        else:
            text = f"{text}\n\n{first.content}"
        return dataclasses.replace(self, turns=[Turn("system", text), *rest])


def as_context(turn: Turn) -> Turn:
    """Answers inside a prompt are examples for the model to read, not to learn."""
    return dataclasses.replace(turn, learned=False) if turn.role == "assistant" else turn


def require_something_to_learn(turns: list[Turn]) -> None:
    """Refuse a conversation that has no learned answer, or nothing but answers."""
    roles = list(dict.fromkeys(turn.role for turn in turns))
    if "assistant" not in roles:
        raise BadRow(
            "the conversation has no assistant turn, so there is nothing to learn from it "
            f"(roles found: {', '.join(roles) or 'none'})"
        )
    if roles == ["assistant"]:
        raise BadRow("the conversation has only assistant turns, so they answer nothing")
    if not any(turn.learned for turn in turns if turn.role == "assistant"):
        raise BadRow("every assistant turn has weight 0, so there is nothing to learn")
