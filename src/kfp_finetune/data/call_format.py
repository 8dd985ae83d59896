"""Reading tool calls out of generated text, in the form that a chat template writes them.

No form is known by name. Calls of markers are rendered, and the texts between the markers are
what the parser then looks for. Arguments are either one JSON object, or keys and values in turn.
"""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from kfp_finetune.core.json_lines import refuse_constant
from kfp_finetune.data.chat_template import ChatTemplate, marker
from kfp_finetune.data.completions import Completions
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.files import BadRow
from kfp_finetune.data.tools import Tools

Call = dict[str, Any]

_NAME, _KEY, _NEXT_KEY, _STRING = map(marker, ("name", "key1", "key2", "string"))
_NUMBER = 73910528
_ID = "a1b2c3d4e"
_AS_JSON = re.compile(rf'{{\s*"{_KEY}":\s*"{_STRING}"\s*}}')
_WORD = r"[\w.-]+"
_NEVER = "(?!)"


@dataclass(frozen=True)
class _Surroundings:
    """Patterns for the texts round one kind of value, or after a name without arguments."""

    after_key: str
    next_key: str
    next_call: str
    end: str


class CallFormat:
    """Parses the tool calls of one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        opening, is_written, rest = self._written({_KEY: _STRING}).partition(_NAME)
        self._opening = _pattern(opening) if opening.strip() else r"\A\s*"
        if not (is_written and _STRING in rest):
            self._opening = _NEVER
        as_json = _AS_JSON.search(rest)
        self._is_json = bool(as_json)
        self._after_name = _pattern(rest.partition(as_json[0] if as_json else _KEY)[0])
        self._string = self._surroundings({_KEY: _STRING}, as_json[0] if as_json else _STRING)
        self._other = self._surroundings({_KEY: _NUMBER}, str(_NUMBER))
        self._no_arguments = self._surroundings({}, _NAME)

    def split(self, answer: str, tools: Tools | None) -> tuple[str, list[Call]]:
        """Return an answer's text and its calls. If a call is malformed, all of it stays text."""
        for start in re.finditer(self._opening, answer):
            calls: list[Call] = []
            rest, has_more = answer[start.end() :], True
            with contextlib.suppress(ValueError, RecursionError):
                while has_more:
                    call, rest, has_more = self._read_call(rest, tools)
                    calls.append(call)
                texts = answer[: start.start()].strip(), rest.strip()
                return "\n".join(filter(None, texts)), calls
        return answer, []

    def _read_call(self, text: str, tools: Tools | None) -> tuple[Call, str, bool]:
        """Read a call from its name on. Return it, the text after it, and if another follows."""
        name, text = _take(_WORD, text)
        arguments: Any = {}
        if self._is_json:
            text = _take(self._after_name, text)[1]
            arguments, length = json.JSONDecoder(parse_constant=refuse_constant).raw_decode(text)
            text, around = text[length:], self._string
            if not isinstance(arguments, dict):
                raise ValueError
        else:
            around, before = self._no_arguments, self._after_name
            while key := re.match(self._key_after(before), text):
                value, text, around = self._read_value(text[key.end() :], name, key[1], tools)
                arguments[key[1]], before = value, around.next_key
        call = {"name": name, "arguments": arguments}
        if another := re.match(f"{around.next_call}(?={_WORD})", text):
            return call, text[another.end() :], True
        return call, _take(around.end, text)[1], False

    def _key_after(self, before: str) -> str:
        return f"{before}({_WORD})(?={self._string.after_key}|{self._other.after_key})"

    def _read_value(
        self, text: str, name: str, key: str, tools: Tools | None
    ) -> tuple[Any, str, _Surroundings]:
        """Read from the end of a key to that of its value."""
        marks_strings = self._string != self._other
        is_string = bool(re.match(self._string.after_key, text))
        around = self._string if is_string else self._other
        text = _take(around.after_key, text)[1]
        ends = "|".join((self._key_after(around.next_key), around.next_call, around.end))
        for end in re.finditer(f"(?={ends})", text):
            value, rest = text[: end.start()], text[end.start() :]
            if is_string and marks_strings:
                return self._unescaped(value), rest, around
            if is_string and _is_declared_as_string(name, key, tools):
                return value, rest, around
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return _literal(value), rest, around
            if is_string:
                return value, rest, around
        raise ValueError

    def _unescaped(self, value: str) -> str:
        """Undo the escapes of a template that writes a string as Python or JSON does."""
        if "\\" in value and "\\n" in self._written({_KEY: "a\nb"}):
            return value.encode("latin-1", "backslashreplace").decode("unicode_escape")
        return value

    def _surroundings(self, arguments: dict[str, Any], value: str) -> _Surroundings:
        one, two = self._written(arguments), self._written(arguments, arguments)
        longer = self._written(arguments | {_NEXT_KEY: _STRING})
        # A template may write a call's name more than once.
        up_to_second = _NAME.join(two.split(_NAME)[: one.count(_NAME) + 1])
        return _Surroundings(
            after_key=_pattern(_between(one, _KEY, value)),
            next_key=_pattern(_between(longer, value, _NEXT_KEY)),
            next_call=_pattern(up_to_second.partition(value)[2]) if two else _NEVER,
            end=_pattern(one.partition(value)[2]) if one else _NEVER,
        )

    def _written(self, *arguments: dict[str, Any]) -> str:
        """Return what a model generates for some calls, or nothing if the template has no form."""
        template = self._template
        calls = tuple({"name": _NAME, "arguments": each} for each in arguments)
        turn = Turn("assistant", "", calls, links={"ids": [_ID] * len(calls)})
        asked = template.probe_conversation(turn)
        try:
            prompt = template.apply(Conversation(asked.turns[:-1], asked.tools), prompt=True)
            generated = Completions(template).of_last_turn(asked, prompt)
        except BadRow:
            return ""
        return template.final_answer(prompt, template.stops.split(generated)[0]) or ""


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _pattern(text: str) -> str:
    """Match a template's own text, with any white space round its words, and any id or name."""
    words = (re.sub(f"{_ID}|{_NAME}", lambda _: _WORD, re.escape(word)) for word in text.split())
    return r"\s*" + "".join(rf"{word}\s*" for word in words)


def _take(pattern: str, text: str) -> tuple[str, str]:
    """Split a text after the match at its start."""
    if not (found := re.match(pattern, text)):
        raise ValueError
    return found[0], text[found.end() :]


def _is_declared_as_string(name: str, key: str, tools: Tools | None) -> bool:
    for tool in tools or ():
        with contextlib.suppress(KeyError, TypeError):
            if (function := tool["function"])["name"] == name:
                return bool(function["parameters"]["properties"][key]["type"] == "string")
    return False


def _literal(text: str) -> Any:
    """Read a value that is written as JSON, or as Python prints it."""
    with contextlib.suppress(ValueError):
        return json.loads(text, parse_constant=refuse_constant)
    return json.loads(json.dumps(ast.literal_eval(text.strip())), parse_constant=refuse_constant)
