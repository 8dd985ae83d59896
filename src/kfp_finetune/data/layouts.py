"""What a record's columns mean: a conversation, a prompt and its answer, or plain text."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kfp_finetune.data.files import BadRow, parse_json
from kfp_finetune.errors import suggestion
from kfp_finetune.logs import log

Message = dict[str, str]

_PAIRS = (("prompt", "completion"), ("question", "answer"), ("input", "output"))
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}
_TURN_KEYS = {"role", "from", "content", "value", "weight", "train", "loss"}
_NO_TOOLS = "the row has tools or tool calls, which cannot be trained on"


@dataclass(frozen=True)
class Layout:
    """The columns that make up a row, by their names in the file."""

    messages: str | None = None
    text: str | None = None
    system: str | None = None
    prompt: tuple[str, ...] = ()
    """Joined by a blank line where not empty."""
    response: str | None = None
    tools: str | None = None
    ignored: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = {
            "conversations": self.messages,
            "plain text": self.text,
            "system message": self.system,
            "prompt": " + ".join(self.prompt),
            "response": self.response,
        }
        used = ", ".join(f"{what} from {column}" for what, column in parts.items() if column)
        return used + (f"; not used: {', '.join(self.ignored)}" if self.ignored else "")

    def read(self, cells: dict[str, Any]) -> list[Message] | str:
        """The conversation in a record, or its plain text."""
        if self.text is not None:
            return _text(cells[self.text], self.text)
        if self.tools is not None and cells[self.tools] not in (None, "", [], "[]"):
            raise BadRow(_NO_TOOLS)
        if self.messages is not None:
            messages = _conversation(cells[self.messages], self.messages)
        else:
            parts = (_text(cells[column], column) for column in self.prompt)
            prompt = "\n\n".join(part for part in parts if part.strip())
            response = _text(cells[str(self.response)], str(self.response))
            if not response.strip():
                raise BadRow(f"the response ({self.response}) is empty")
            if not prompt:
                raise BadRow(f"the prompt ({self.prompt[0]}) is empty")
            messages = [_message("user", prompt), _message("assistant", response)]
        if self.system is not None:
            return with_system(messages, _text(cells[self.system], self.system))
        return messages


def with_system(messages: list[Message], system: str) -> list[Message]:
    """A conversation with a system message in front, joined to any that it has."""
    if not system.strip():
        return messages
    if messages[0]["role"] != "system":
        return [_message("system", system), *messages]
    return [_message("system", f"{system}\n\n{messages[0]['content']}"), *messages[1:]]


@lru_cache(maxsize=256)
def find_layout(columns: tuple[str, ...], prompt_column: str, response_column: str) -> Layout:
    """Recognise columns, in any letter case and with spaces round their names."""
    found = {column.strip().lower(): column for column in reversed(columns) if column.strip()}

    def named(setting: str, name: str) -> str:
        column = name if name in columns else found.get(name.strip().lower())
        if column is None:
            raise BadRow(
                f"{setting} is {name!r}, but the columns are: {_listed(columns)}."
                f"{suggestion(name, columns)} Correct {setting}"
            )
        return column

    roles: dict[str, Any]
    if prompt_column:
        prompt = named("prompt_column", prompt_column)
        roles = {"prompt": (prompt,), "response": named("response_column", response_column)}
        if roles["response"] == prompt:
            raise BadRow(f"prompt_column and response_column both mean {prompt}. Correct one")
    elif column := found.get("messages") or found.get("conversations"):
        roles = {"messages": column}
    elif "instruction" in found and "output" in found:
        parts = tuple(found[name] for name in ("instruction", "input") if name in found)
        roles = {"prompt": parts, "response": found["output"]}
    elif pair := next((pair for pair in _PAIRS if set(pair) <= set(found)), None):
        roles = {"prompt": (found[pair[0]],), "response": found[pair[1]]}
    elif set(found) == {"text"}:
        return Layout(text=found["text"])
    else:
        raise BadRow(
            f"the columns ({_listed(columns)}) do not show which is the prompt and which the "
            "answer. Name them with --prompt-column and --response-column (prompt_column and "
            "response_column in a pipeline)"
        )
    used = {*roles.get("prompt", ()), roles.get("response"), roles.get("messages")}
    spare = {name: column for name, column in found.items() if column not in used}
    system = spare.pop("system", None)
    tools = spare.pop("tools", None) or spare.pop("functions", None)
    return Layout(**roles, system=system, tools=tools, ignored=tuple(sorted(spare.values())))


def _listed(columns: tuple[str, ...]) -> str:
    # A file without a header has training text for names; show only enough to recognise it.
    return ", ".join(name if len(name) <= 40 else f"{name[:20]}..." for name in columns[:30])


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _text(value: Any, field: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and all(_is_text_part(part) for part in value):
        return "".join(_text(part["text"], field) for part in value)
    if isinstance(value, list | dict):
        raise BadRow(f"{field} holds a list or an object, not text")
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        text.encode()
    except UnicodeError:
        raise BadRow(f"{field} is not valid Unicode text") from None
    return text


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and "text" in part


def _conversation(value: Any, field: str) -> list[Message]:
    turns = parse_json(value) if isinstance(value, str) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f"{field} is not a list of turns, each with a role and a content")
    messages = [_turn(turn, number) for number, turn in enumerate(turns, 1)]
    messages = [turn for turn in messages if turn["role"] != "system" or turn["content"].strip()]
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise BadRow(
            "the conversation has no assistant turn, so there is nothing to learn from it "
            f"(roles found: {', '.join(dict.fromkeys(roles)) or 'none'})"
        )
    if set(roles) == {"assistant"}:
        raise BadRow("the conversation has only assistant turns, so they answer nothing")
    return messages


def _turn(turn: dict[str, Any], number: int) -> Message:
    speaker = str(turn.get("role") or turn.get("from") or "").strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"turn {number} has the role {speaker[:20]!r}, not one of {', '.join(_ROLES)}")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise BadRow(_NO_TOOLS)
    for name in ("weight", "train", "loss"):
        if _ROLES[speaker] == "assistant" and turn.get(name) not in (None, 1, "1", "1.0"):
            raise BadRow(f"turn {number} sets {name}, but every assistant turn is learned in full")
    for name in turn.keys() - _TURN_KEYS:
        if turn[name]:
            _mention_unused(name)
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    message = _message(_ROLES[speaker], _text(content, f"turn {number}"))
    if message["role"] in ("user", "assistant") and not message["content"].strip():
        raise BadRow(f"turn {number}, the {message['role']}'s, has no content")
    return message


@lru_cache(maxsize=256)
def _mention_unused(name: str) -> None:
    log.warning("Some turns have the field %s, which is not used.", name[:40])
