"""A data file as a stream of records, each with the place where it starts.

The format is found from the content. Text formats go through Python's own parsers, because a
refusal must name a line of the file and a cell must stay as it was typed: PyArrow's readers count
rows, not lines, and its JSON reader makes a timestamp of "2024-01-02".
"""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_finetune.errors import DataError

_BATCH_ROWS = 1024
_FORMATS = "CSV, TSV, JSON Lines, JSON, Parquet or Arrow"
_DELIMITERS = (",", "\t", ";", "|")
_NOT_DATA = {
    "version https://git-lfs": "a Git LFS pointer, not the data. Run git lfs pull",
    "<!doctype html": "an HTML page, not data. Download the raw file",
    "<html": "an HTML page, not data. Download the raw file",
}
# Numbers stay text, so that 1.50 is not learned as 1.5. NaN is how pandas writes a gap.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")


class BadRow(Exception):
    """Why one row cannot be used."""


@dataclass(frozen=True)
class RawRecord:
    """One row of a file: its cells by column name, or why it has none."""

    where: str
    cells: dict[str, Any] | BadRow


def read_records(path: Path, name: str) -> Iterator[RawRecord]:
    """Read a file. ``name`` is what messages call it."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _columnar(path, magic, name)
            return
        with gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as stream:
            yield from _text(stream, name)  # type: ignore[arg-type]
    except UnicodeError:
        raise DataError(f"{name} is not UTF-8 text. Save it as UTF-8 {_FORMATS}.") from None
    except (pa.ArrowException, OSError, zlib.error, EOFError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the file's.
            raise
        raise DataError(f"{name} is damaged or cut off ({error}). Write it again.") from None


def parse_json(text: str) -> Any:
    """JSON with its numbers as typed."""
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"the JSON is broken ({error.msg}, character {error.pos + 1})") from None
    except RecursionError:
        raise BadRow("the JSON is nested too deeply") from None


def _columnar(path: Path, magic: bytes, name: str) -> Iterator[RawRecord]:
    with pa.OSFile(str(path)) as file:
        if magic.startswith(b"PAR1"):
            batches = pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
        elif magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        rows = (row for batch in batches for row in _short_floats(batch).to_pylist())
        for number, row in enumerate(rows, 1):
            yield RawRecord(f"{name}, row {number}", row)


def _short_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widen float32 through its shortest digits, so that 0.1 stays 0.1."""
    for index, column in enumerate(batch.columns):
        if pa.types.is_float32(column.type):
            widened = column.cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, batch.schema.names[index], widened)
    return batch


def _text(stream: IO[bytes], name: str) -> Iterator[RawRecord]:
    utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream.seek(0)
    with io.TextIOWrapper(stream, encoding="utf-16" if utf16 else "utf-8-sig") as text:
        head = text.read(4096).lstrip().lower()
        text.seek(0)
        for start, what in _NOT_DATA.items():
            if head.startswith(start):
                raise DataError(f"{name} is {what}.")
        if "\0" in head:
            raise DataError(f"{name} is a binary file of another kind. Save it as {_FORMATS}.")
        if head.startswith("["):
            yield from _json_array(text.read(), name)
        elif re.match(r'{\s*\n|{\s*"[^"]*"\s*:\s*\[\s*\n', head):
            raise DataError(
                f"{name} has a JSON object that spans lines. Save the rows as a JSON array, or "
                "one object a line."
            )
        elif head.startswith("{"):
            yield from _json_lines(text, name)
        elif head:
            yield from _table(text, name)


def _as_record(value: Any, where: str) -> RawRecord:
    if isinstance(value, dict):
        return RawRecord(where, value)
    return RawRecord(where, BadRow("the row is not a JSON object with named fields"))


def _json_lines(text: IO[str], name: str) -> Iterator[RawRecord]:
    for number, line in enumerate(text, 1):
        if not line.isspace():
            try:
                yield _as_record(parse_json(line), f"{name}, line {number}")
            except BadRow as cause:
                yield RawRecord(f"{name}, line {number}", cause)


def _json_array(text: str, name: str) -> Iterator[RawRecord]:
    """The items of one array, decoded one at a time so that each has its line."""

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    line, counted, position = 1, 0, skip_space(text.index("[") + 1)
    try:
        while not text.startswith("]", position):
            line, counted = line + text.count("\n", counted, position), position
            value, position = _JSON.raw_decode(text, position)
            yield _as_record(value, f"{name}, line {line}")
            position = skip_space(position)
            if text.startswith(",", position):
                position = skip_space(position + 1)
            elif not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if skip_space(position + 1) < len(text):
            raise json.JSONDecodeError("Extra data", text, skip_space(position + 1))
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}, line {error.lineno}: the JSON is broken ({error.msg}). Mend the file."
        ) from None


def _swallowed_rows(cell: str, columns: int) -> bool:
    """Whether a cell reads as rows itself, as in a TSV whose writer gave quotes no meaning."""
    lines = cell.split("\n")
    return len(lines) > 1 and columns > 1 and cell.count("\t") == (len(lines) - 1) * (columns - 1)


def _table(text: IO[str], name: str) -> Iterator[RawRecord]:
    csv.field_size_limit(1 << 30)
    blank_lines = 0
    while (first := text.readline()).isspace():
        blank_lines += 1
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = max(_DELIMITERS, key=unquoted.count)
    # Without strict, a quote that is never closed swallows the rest of the file in silence.
    reader = csv.reader(itertools.chain([first], text), delimiter=delimiter, strict=True)
    line = blank_lines + 1
    try:
        header = next(reader)
        if twice := [column for column in header if column and header.count(column) > 1]:
            raise DataError(f"{name} has two columns named {twice[0]!r}; rename one.")
        line = blank_lines + reader.line_num + 1
        for cells in reader:
            where, line = f"{name}, line {line}", blank_lines + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                cause = f"the row has {len(cells)} cells, the header {len(header)}"
                advice = f"a cell that holds {delimiter!r} needs quotes"
                yield RawRecord(where, BadRow(f"{cause} ({advice})"))
            elif delimiter == "\t" and any(_swallowed_rows(cell, len(header)) for cell in cells):
                yield RawRecord(where, BadRow("a quote opens here and closes only in a later row"))
            else:
                padded = cells + [""] * len(header)
                yield RawRecord(where, dict(zip(header, padded, strict=False)))
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: the quotes do not pair up ({error}). Put quotes round the "
            'whole cell, and write a quote inside it as "".'
        ) from None
