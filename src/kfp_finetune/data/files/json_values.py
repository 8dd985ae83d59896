"""JSON Lines, JSON arrays, indented objects one after another, and rows under a key."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from kfp_finetune.data.files.source import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BadRow,
    DataFile,
    RawRecord,
)
from kfp_finetune.errors import DataError

SUFFIXES = (".json", ".jsonl", ".ndjson")
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} deep"
_BLOCK = 1 << 20
# Between values: spaces, the marks of joined-up files, comments, and a chat window's code fence.
_SPACE = re.compile(r"(?:[\s\ufeff\x1a]++|(?:#|//|```).*)++")


class Number(str):
    """A JSON number as it was typed, so that 1.50 is not learned as 1.5."""

    __slots__ = ()


# NaN is how Python and pandas write a gap.
_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    """JSON with its numbers as :class:`Number`."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"the JSON is broken ({error.msg}, character {error.pos + 1})") from None
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None


def plain_json(value: Any, depth: int = 0) -> Any:
    """A value with real numbers again, for a template to write as JSON."""
    if depth > MAX_NESTING:
        raise BadRow(_TOO_DEEP)
    if isinstance(value, dict):
        return {plain_json(str(key)): plain_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_json(item, depth + 1) for item in value]
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 1000 else str(value)
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise BadRow("a tool or a call is not valid Unicode text")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def without_preamble(text: str) -> str:
    """Text from where its first value starts."""
    return text[space.end() :] if (space := _SPACE.match(text)) else text


def read(file: DataFile) -> Iterator[RawRecord]:
    """The rows. Only with one a line can reading go on after a broken one."""
    first, *others = (
        line.rstrip()
        for line in without_preamble(file.head).replace("\ufeff", "").strip().split("\n", 3)
    )
    is_array = first.startswith("[") and not re.match(
        r'\[\s*{\s*"(role|from|content|value)"', first
    )
    spans_lines = first.endswith(("{", "[", ",")) and others and not others[0].startswith("{")
    return _scanned(file) if is_array or spans_lines else _lines(file)


def _lines(file: DataFile) -> Iterator[RawRecord]:
    for number, line in enumerate(file.lines(), 1):
        if line := without_preamble(line).rstrip():
            try:
                yield from _records(parse_json(line.removesuffix(",")), file, number)
            except BadRow as cause:
                yield RawRecord(f"{file.name}, line {number}", cause)


def _records(value: Any, file: DataFile, line: int, item: str = "") -> Iterator[RawRecord]:
    where = f"{file.name}, line {line}{item}"
    if _is_objects(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        yield RawRecord(where, BadRow("the row is not a JSON object with named fields"))
        return
    if not item and (table := _by_columns(value)) and file.recognises(tuple(value)):
        for label, row in table.items():
            yield RawRecord(f"{where}, row {label}", row)
        return
    wraps = _is_objects(inner := value.get("conversations")) and "messages" in inner[0]  # type: ignore[index]
    if not item and (wraps or not file.recognises(tuple(value))):
        holders = [
            k for k, rows in value.items() if _is_objects(rows) and file.recognises(tuple(rows[0]))
        ]
        if len(holders) > 1:
            raise DataError(
                f"{where} has rows under {' and '.join(holders)}. Save each on its own."
            )
        if holders:
            common = {key: value[key] for key in ("system", "tools", "functions") if key in value}
            for number, row in enumerate(value[holders[0]], 1):
                row = common | row if isinstance(row, dict) else row
                yield from _records(row, file, line, f", item {number} of {holders[0]}")
            return
    yield RawRecord(where, value)


def _by_columns(value: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The rows of what pandas writes by default: each column an object, keyed by row number."""
    first = next(iter(value.values()), None)
    if not (isinstance(first, dict) and first and all(label.isdecimal() for label in first)):
        return {}
    if not all(
        isinstance(cells, dict) and cells.keys() == first.keys() for cells in value.values()
    ):
        return {}
    return {label: {name: cells[label] for name, cells in value.items()} for label in first}


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _scanned(file: DataFile) -> Iterator[RawRecord]:
    with file.text() as text:
        scanner = _Scanner(text, file)
        while start := scanner.peek():
            if start != "[":
                yield from scanner.records()
                continue
            scanner.skip()
            while scanner.peek() != "]":
                yield from scanner.records()
                if scanner.peek() == ",":
                    scanner.skip()
                elif scanner.peek() != "]":
                    raise scanner.broken("Expecting ',' or ']'", 0)
            scanner.skip()


class _Scanner:
    """Decodes one value at a time from a window on the text."""

    def __init__(self, text: IO[str], file: DataFile) -> None:
        self._text, self._file = text, file
        self._window, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            end = space.end() if space else self._at
            if end < len(self._window) or not self._widen():
                self._move(len(self._window) if end >= len(self._window) else end)
                return self._window[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def records(self) -> Iterator[RawRecord]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except RecursionError:
                raise DataError(f"{self._file.name}, line {self._line}: {_TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                cut_short = "Unterminated" in error.msg or error.pos > len(self._window) - 16
                lines_in = self._window.count("\n", self._at, error.pos)
                if not (cut_short and self._widen()):
                    raise self.broken(error.msg, lines_in) from None
            else:
                line = self._line
                self._move(end)
                return _records(value, self._file, line)

    def broken(self, cause: str, lines_in: int) -> DataError:
        where = f"{self._file.name}, line {self._line + lines_in}"
        return DataError(f"{where}: the JSON is broken ({cause}). Mend the file.")

    def _move(self, position: int) -> None:
        self._line += self._window.count("\n", self._at, position)
        self._at = position

    def _widen(self) -> bool:
        held = len(self._window) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise self._file.too_large(self._line)
        more = self._text.read(max(_BLOCK, held))
        self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)
