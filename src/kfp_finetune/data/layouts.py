"""Layouts say what a record's columns mean: a conversation, a prompt and answer, or plain text."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kfp_finetune.data.conversations import (
    Conversation,
    Turn,
    is_turns,
    parse_cell,
    read_text,
    read_tools,
    read_turns,
    require_something_to_learn,
)
from kfp_finetune.data.files.source import BadRow, WrongColumns
from kfp_finetune.errors import suggestion
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.data import PLACEHOLDER

_PAIRS = (("prompt", "completion"), ("question", "answer"), ("input", "output"))
_CONVERSATION_COLUMNS = ("system", "tools", "functions")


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

    def __str__(self) -> str:
        return " + ".join(map(str, self.fields))

    @cached_property
    def fields(self) -> list[Field]:
        """The parts that are fields."""
        return [part for part in self.parts if isinstance(part, Field)]

    def turns(self, cells: dict[str, Any], role: str) -> list[Turn]:
        """Fill the template in to make one turn, or return the turns that its only field holds."""
        if (
            len(self.parts) == 1
            and type(text := self.fields[0].value(cells)) is str
            and text.strip()
        ):
            return [Turn(role, read_text(text, str(self.fields[0])))]
        values = [part.value(cells) if isinstance(part, Field) else part for part in self.parts]
        if len(values) == 1 and is_turns(values[0]):
            return read_turns(values[0], str(self))
        texts = [
            read_text(value, str(part)) for value, part in zip(values, self.parts, strict=True)
        ]
        filled = [
            t for t, p in zip(texts, self.parts, strict=True) if isinstance(p, Field) and t.strip()
        ]
        if not filled:
            raise BadRow(f"the {'prompt' if role == 'user' else 'response'} ({self}) is empty")
        return [
            Turn(role, "\n\n".join(filled) if len(self.fields) == len(texts) else "".join(texts))
        ]


@dataclass(frozen=True)
class Layout:
    """The role of each column, with the columns named as in the file."""

    text: Field | None = None
    messages: str | None = None
    prompt: Template | None = None
    response: Template | None = None
    instances: str | None = None
    """Self-Instruct's column of objects. Each makes one row, with the record's other cells."""
    system: str | None = None
    tools: str | None = None
    functions: str | None = None
    history: str | None = None
    ignored: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = {name: value for name, value in vars(self).items() if value and name != "ignored"}
        used = ", ".join(f"{name} from {column}" for name, column in parts.items())
        return used + (f"; not used: {', '.join(self.ignored)}" if self.ignored else "")

    def read(self, cells: dict[str, Any]) -> list[Conversation | str]:
        """Return the rows in a record. There are several only with ``instances``."""
        if self.text:
            if not (text := read_text(self.text.value(cells), str(self.text))).strip():
                raise BadRow(f"the text ({self.text}) is empty")
            return [text]
        if not self.instances:
            return [self._conversation(cells)]
        instances = cells[self.instances]
        if (
            not isinstance(instances, list)
            or not instances
            or not all(isinstance(i, dict) for i in instances)
        ):
            raise BadRow(f"{self.instances} is not a list of objects with an input and an output")
        return [
            self._conversation(cells | {_normalised(k): v for k, v in instance.items()})
            for instance in instances
        ]

    def _conversation(self, cells: dict[str, Any]) -> Conversation:
        if self.prompt and self.response:
            # An answer that looks like JSON is text to learn, unless the prompt is turns too.
            if _turns_in_cell(self.prompt, cells):
                cells = (
                    cells
                    | _turns_in_cell(self.prompt, cells)
                    | _turns_in_cell(self.response, cells)
                )
            response = self.response.turns(cells, "assistant")
            # Answers inside a prompt are examples for the model to read, not to learn.
            prompt = [
                dataclasses.replace(turn, learned=False) if turn.role == "assistant" else turn
                for turn in self.prompt.turns(cells, "user")
            ]
            turns = [*self._history(cells), *prompt, *response]
        else:
            turns = read_turns(cells[str(self.messages)], str(self.messages))
        require_something_to_learn(turns)
        tools = read_tools(cells[self.tools], bare=False) if self.tools else None
        functions = read_tools(cells[self.functions], bare=True) if self.functions else None
        system = read_text(cells[self.system], self.system) if self.system else ""
        return Conversation(turns, tools or functions).with_system(system)

    def _history(self, cells: dict[str, Any]) -> list[Turn]:
        """Read Alpaca's ``history``, a list of earlier [prompt, answer] pairs."""
        pairs = parse_cell(cells[self.history] or None) if self.history else None
        if not pairs:
            return []
        if not isinstance(pairs, list) or any(
            not isinstance(p, list) or len(p) != 2 for p in pairs
        ):
            raise BadRow(f"{self.history} is not a list of [prompt, answer] pairs")
        roles = ("user", "assistant")
        turns = [
            {"role": r, "content": text}
            for pair in pairs
            for r, text in zip(roles, pair, strict=True)
        ]
        return read_turns(turns, str(self.history))


def _turns_in_cell(template: Template, cells: dict[str, Any]) -> dict[str, Any]:
    """Return ``{column: turns}`` if the template's only cell holds turns as text, else ``{}``."""
    column = template.fields[0].column
    cell = cells.get(column)
    if len(template.parts) == 1 and isinstance(cell, str) and cell.startswith("[{"):
        with contextlib.suppress(BadRow):
            if is_turns(turns := parse_cell(cell)):
                return {column: turns}
    return {}


def find_layout(
    columns: tuple[str, ...], settings: DataSettings, optional: tuple[str, ...] = ()
) -> Layout:
    """Find the layout of a record's columns, ignoring letter case and surrounding spaces.

    Args:
        columns: The record's column names.
        settings: The columns that the user has named, if any.
        optional: Partition columns. They never make a lone text column ambiguous.
    """
    names = _ColumnLookup((*columns, *optional))
    found = names.by_key
    if settings.text_column:
        layout = Layout(text=names.field("text_column", settings.text_column))
    elif settings.names_columns:
        layout = Layout(
            prompt=names.template("prompt", settings), response=names.template("response", settings)
        )
        if layout.prompt == layout.response:
            raise WrongColumns(
                f"prompt_column and response_column both mean {layout.prompt}. Correct one"
            )
    elif column := found.get("messages") or found.get("conversations"):
        layout = Layout(messages=column)
    elif "instruction" in found and ("output" in found or "instances" in found):
        nested = None if "output" in found else found["instances"]
        inputs = ["input"] if nested else [found[key] for key in ("input",) if key in found]
        layout = _pair_layout(
            [found["instruction"], *inputs], found.get("output", "output"), nested
        )
    elif pair := next((pair for pair in _PAIRS if set(pair) <= set(found)), None):
        layout = _pair_layout([found[pair[0]]], found[pair[1]])
    elif "text" in found and set(columns) - {found["text"]} <= set(optional):
        layout = Layout(text=Field(found["text"]))
    else:
        doubt = "are ambiguous" if "text" in found else "are not ones that are recognised"
        raise WrongColumns(
            f"the columns ({names}) {doubt}. Name the prompt and the answer with --prompt-column "
            "and --response-column, or give --text-column to learn one column as plain text"
        )

    templates = filter(None, (layout.prompt, layout.response))
    used = {field.column for template in templates for field in template.fields}
    used |= {
        layout.text.column if layout.text else "",
        layout.messages or "",
        layout.instances or "",
    }
    for key in found:
        same_name = [column for column in columns if _normalised(column) == key]
        if len(same_name) > 1 and found[key] in used and not settings.names_columns:
            raise WrongColumns(
                f"the columns {same_name[0]!r} and {same_name[1]!r} have one name. Rename one"
            )
    unused = {key: column for key, column in found.items() if column not in used}
    wanted: tuple[str, ...]
    if layout.text:
        wanted = ()
    elif layout.messages or settings.names_columns:
        wanted = _CONVERSATION_COLUMNS
    else:
        wanted = (*_CONVERSATION_COLUMNS, "history")
    extras: dict[str, Any] = {key: unused.pop(key) for key in wanted if unused.get(key) in columns}
    return dataclasses.replace(layout, **extras, ignored=tuple(sorted(unused.values())))


def _pair_layout(prompt: list[str], response: str, instances: str | None = None) -> Layout:
    return Layout(
        prompt=Template(tuple(map(Field, prompt))),
        response=Template((Field(response),)),
        instances=instances,
    )


def _normalised(column: str) -> str:
    return column.strip().strip("\ufeff\u200b").lower()


class _ColumnLookup:
    """Looks up the names that the settings give among a record's columns."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns = columns
        self.by_key = {
            _normalised(column): column for column in reversed(columns) if _normalised(column)
        }

    def __str__(self) -> str:
        # In a file without a header the "names" are training text, so show only their start.
        return ", ".join(
            name if len(name) <= 40 else f"{name[:20]}..." for name in self._columns[:30]
        )

    def field(self, setting: str, name: str) -> Field:
        first, *path = name.split(".")
        for wanted, rest in ((name, []), (first, path)):
            if (
                column := wanted
                if wanted in self._columns
                else self.by_key.get(_normalised(wanted))
            ):
                return Field(column, tuple(rest))
        raise WrongColumns(
            f"{setting} names {name!r}, but the columns are: {self}."
            f"{suggestion(name, self._columns)} Correct {setting}"
        )

    def template(self, side: str, settings: DataSettings) -> Template:
        if column := getattr(settings, f"{side}_column"):
            return Template((self.field(f"{side}_column", column),))
        # The pieces alternate between literal text and a placeholder: {name}, {{ or }}.
        pieces = re.split(PLACEHOLDER, getattr(settings, f"{side}_template"))
        parts: list[Field | str] = []
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                parts.append(piece)
            elif piece in ("{{", "}}"):
                parts.append(piece[0])
            else:
                parts.append(self.field(f"{side}_template", piece[1:-1]))
        return Template(tuple(parts))
