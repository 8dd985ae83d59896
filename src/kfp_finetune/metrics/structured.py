"""Reading JSON and tool calls out of generated text."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kfp_finetune.core.json_lines import refuse_constant
from kfp_finetune.records import Call

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


def _number(text: str) -> float | int:
    """Read 1.0 as 1, so that the two compare as equal text."""
    value = float(text)
    return int(value) if value.is_integer() else value


_DECODER = json.JSONDecoder(parse_constant=refuse_constant, parse_float=_number)


def canonical(value: Any) -> str:
    """Write a JSON value so that equal values give equal text, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def is_fenced(text: str) -> bool:
    """Return whether a text is one Markdown code block."""
    return bool(_FENCED.fullmatch(text))


def read_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or array that a whole text is, in a code block or not."""
    fenced = _FENCED.fullmatch(text)
    try:
        value = _DECODER.decode(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def json_fields(text: str) -> dict[str, Any]:
    """Return the values in a JSON text by their dotted paths. An array counts as one value."""

    def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict) and value:
            for key, inner in value.items():
                yield from leaves(inner, f"{path}.{key}" if path else key)
        else:
            yield path or "(all)", value

    value = read_json(text)
    return {} if value is None else dict(leaves(value, ""))


def read_calls(text: str, opening: str) -> list[Call]:
    """Return the tool calls in an answer.

    Args:
        text: What the model generated, without its reasoning.
        opening: What the chat template writes just before a tool's name. It is used only for
            templates that do not write a call as one JSON object.
    """
    calls = [call for _, _, value in _objects(text) if (call := _as_call(value))]
    if calls or not opening or opening.rstrip().endswith(('": "', '":"')):
        return calls
    for part in text.split(opening)[1:]:
        if name := re.match(r"\s*([\w.-]+)", part):
            calls.append(Call(name=name[1], arguments=_normalised(part[name.end() :])))
    return calls


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yield the start, the end and the value of each outermost JSON object in a text."""
    start = text.find("{")
    while start >= 0:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield start, end, value
        start = text.find("{", end)


def _as_call(value: dict[str, Any]) -> Call | None:
    inner = value["function"] if isinstance(value.get("function"), dict) else value
    name = next((inner[key] for key in _NAME_KEYS if key in inner), None)
    arguments = next((inner[key] for key in _ARGUMENT_KEYS if key in inner), None)
    if isinstance(arguments, str):
        arguments = read_json(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return Call(name=name, arguments=canonical(arguments))


def _normalised(text: str) -> str:
    """Remove the differences in spacing, and in the order of keys inside any JSON."""
    for start, end, value in reversed(list(_objects(text))):
        text = text[:start] + canonical(value) + text[end:]
    return " ".join(text.split())
