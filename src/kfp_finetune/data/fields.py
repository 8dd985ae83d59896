"""Building a prompt or a response from a record's cells."""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kfp_finetune.core.json_lines import refuse_constant
from kfp_finetune.data.cells import parse_cell, read_text, to_json
from kfp_finetune.data.conversations import Turn
from kfp_finetune.data.files.json_values import JSON_STRING
from kfp_finetune.data.files.source import BadRow
from kfp_finetune.data.parts import read_parts
from kfp_finetune.data.tools import Tools
from kfp_finetune.data.turn_forms import is_turns, read_turns
from kfp_finetune.settings.data import PLACEHOLDER

Place = Literal["text", "string", "value"]
"""Where a field stands in a template: in plain text, inside a JSON string, or as a JSON value."""


@dataclass(frozen=True)
class Field:
    """A column, or a path into one, such as ``answers.text.0``."""

    column: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.column, *self.path))

    def value(self, cells: dict[str, Any]) -> Any:
        """Return this field's value in a record."""
        value = cells.get(self.column)
        for step in self.path:
            if isinstance(value, str) and value.startswith(("{", "[")):
                value = parse_cell(value)
            if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif isinstance(value, dict) and step in value:
                value = value[step]
            else:
                raise BadRow(f"the row has no {self}")
        return value


@dataclass(frozen=True)
class Template:
    """A prompt or a response, built from fields and literal text.

    If it has only fields, those that are not empty are joined by blank lines.
    """

    parts: tuple[Field | str, ...]

    @classmethod
    def parse(cls, text: str, field: Callable[[str], Field]) -> "Template":
        """Read text with ``{name}`` placeholders, whose names ``field`` looks up."""
        # The pieces alternate between literal text and a placeholder: {name}, {{ or }}.
        pieces = PLACEHOLDER.split(text)
        parts = [
            field(piece[1:-1]) if index % 2 and len(piece) > 2 else piece
            for index, piece in enumerate(pieces)
        ]
        halved = cls(tuple(str(part)[0] if part in ("{{", "}}") else part for part in parts))
        # In {"a": {"b": "{c}"}}, the last two braces close two objects, and are no escape.
        typed = cls(tuple(parts))
        return typed if "{{" not in parts and typed._json_size > halved._json_size else halved

    def __str__(self) -> str:
        return " + ".join(map(str, self.fields))

    @cached_property
    def fields(self) -> list[Field]:
        """The parts that are fields."""
        return [part for part in self.parts if isinstance(part, Field)]

    def turns(self, cells: dict[str, Any], role: str, tools: Tools | None) -> list[Turn]:
        """Fill the template in to make one turn, or return the turns that its only field holds."""
        if len(self.parts) == 1:
            value = self.fields[0].value(cells)
            if type(value) is str and value.strip():
                return [Turn(role, read_text(value, str(self.fields[0])))]
            if is_turns(turns := [value] if isinstance(value, dict) else value):
                return read_turns(turns, str(self), tools)
            if role == "assistant" and isinstance(value, dict | list):
                if read_parts(value):
                    return read_turns([{"role": role, "content": value}], str(self), tools)
                return [Turn(role, to_json(value, str(self)))]
        values = [field.value(cells) for field in self.fields]
        has_text = len(self.fields) < len(self.parts)
        texts = [
            _text_or_json(value, str(field)) if has_text else read_text(value, str(field))
            for value, field in zip(values, self.fields, strict=True)
        ]
        filled = [text for text in texts if text.strip()]
        if not filled and not (self._places[0] == "value" and [] in values):
            raise BadRow(f"the {'prompt' if role == 'user' else 'response'} ({self}) is empty")
        if not has_text:
            return [Turn(role, "\n\n".join(filled))]
        written = map(_written, values, texts, self._places)
        return [Turn(role, "".join(p if isinstance(p, str) else next(written) for p in self.parts))]

    @cached_property
    def _filled_with_zeros(self) -> str:
        """The text with 0 for each field, which is valid JSON both in a string and outside one."""
        return "".join(part if isinstance(part, str) else "0" for part in self.parts)

    @cached_property
    def _json_spans(self) -> list[range]:
        """Where that text has JSON. ``[{id}]`` has no string in it, and is taken for prose."""
        text = self._filled_with_zeros
        spans: list[range] = []
        for opening in re.finditer(r"[{\[]", text):
            if not spans or opening.start() >= spans[-1].stop:
                with contextlib.suppress(ValueError, RecursionError):
                    _, end = json.JSONDecoder(strict=False).raw_decode(text, opening.start())
                    spans.append(range(opening.start(), end))
        return [span for span in spans if '"' in text[span.start : span.stop]]

    @property
    def _json_size(self) -> int:
        return sum(map(len, self._json_spans))

    @cached_property
    def _places(self) -> list[Place]:
        """The place of each field."""
        place_at: dict[int, Place] = {}
        for span in self._json_spans:
            place_at |= dict.fromkeys(span, "value")
            for string in JSON_STRING.finditer(self._filled_with_zeros, span.start, span.stop):
                place_at |= dict.fromkeys(range(*string.span()), "string")
        places: list[Place] = []
        offset = 0
        for part in self.parts:
            if isinstance(part, str):
                offset += len(part)
            else:
                places.append(place_at.get(offset, "text"))
                offset += 1
        return places


class AlpacaPrompt(Template):
    """An instruction and an optional input, in the prompt format of Stanford Alpaca."""

    def turns(self, cells: dict[str, Any], role: str, tools: Tools | None) -> list[Turn]:
        """Return the one turn. Its preamble mentions the input only if the row has one."""
        instruction, *inputs = (read_text(field.value(cells), str(field)) for field in self.fields)
        given = "".join(inputs)
        if not (instruction + given).strip():
            raise BadRow(f"the prompt ({self}) is empty")
        mention = ", paired with an input that provides further context" if given else ""
        sections = [
            f"Below is an instruction that describes a task{mention}. "
            "Write a response that appropriately completes the request.",
            f"### Instruction:\n{instruction}",
            *([f"### Input:\n{given}"] if given else []),
            "### Response:\n",
        ]
        return [Turn(role, "\n\n".join(sections))]


def _text_or_json(value: Any, name: str) -> str:
    is_structure = isinstance(value, dict | list) and read_parts(value) is None
    return to_json(value, name) if is_structure else read_text(value, name)


def _written(value: Any, text: str, place: Place) -> str:
    """Return a cell, whose text is ``text``, as it must be written at its place in a template."""
    if place == "text":
        return text
    if place == "string":
        return json.dumps(text, ensure_ascii=False)[1:-1]
    if not text.strip():
        return "[]" if value == [] else "null"
    if text.lower() in ("true", "false"):
        return text.lower()
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=refuse_constant)
        return text
    if text.startswith(("[", "{")):
        with contextlib.suppress(BadRow):
            if isinstance(parsed := parse_cell(text), dict | list):
                return to_json(parsed, "a cell")
    return json.dumps(text, ensure_ascii=False)
