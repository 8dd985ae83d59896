"""The files in which prepared data has its held-out rows as text, and its trained prompts."""

import decimal
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from kfp_finetune.data.conversations import NO_REFERENCE, Conversation, Turn
from kfp_finetune.data.files.json_values import Number
from kfp_finetune.data.files.source import MAX_NESTING
from kfp_finetune.data.shards import TokenRow
from kfp_finetune.errors import StoreError
from kfp_finetune.records import Value

ROWS_FILE = "held-out-rows.jsonl"
"""Its first line is a header, and each other line a :class:`StoredRow`."""
PROMPTS_FILE = "trained-prompts.feather"

_VERSION = 1
_HEADER = b'{"format": "kfp-finetune held-out rows", "format_version": '


class HeldOutRow(Value):
    """One held-out row of a dataset, and the sequences that it became."""

    row_id: str
    """Identifies the content, under any tokenizer, chat template or ``system_prompt``. The copies
    that an evaluation set may have are numbered."""
    prompt_id: int
    """Rows with the same prompt share it. It is below 2**53."""
    content: dict[str, Any]
    """The row as ``data show`` prints it, but without the setting ``system_prompt``."""
    columns: dict[str, Any]
    """The columns of the source's row, as JSON values."""
    answers: dict[int, list[tuple[int, int]]]
    """By the index of each of its sequences in ``eval``, the token range of every whole answer
    there, with its stop token."""


class StoredRow(HeldOutRow):
    """A held-out row with what else a chat template needs to render it again."""

    links: dict[int, dict[str, Any]] = Field(default_factory=dict)
    """The ids that tie calls to their results, by the index of the turn."""
    tools: list[dict[str, Any]] | None = None
    """The tools in the form that templates expect, where ``content`` has them in another."""

    def parsed(self) -> Conversation | str:
        """Return the content as it was when the row was read."""
        if "text" in self.content:
            return str(self.content["text"])
        prompt, chosen, rejected = (
            self.content.get("messages") or self.content["prompt"],
            self.content.get("chosen", []),
            self.content.get("rejected", []),
        )
        turns = [
            Turn(
                turn["role"],
                turn["content"],
                tuple(turn.get("tool_calls", ())),
                bool(turn.get("weight", 1)),
                self.links.get(index, {}),
                turn.get("reasoning_content", ""),
            )
            for index, turn in enumerate([*prompt, *chosen, *rejected])
        ]
        end = len(prompt) + len(chosen)
        stand_in = [Turn("assistant", NO_REFERENCE)] if "prompt" in self.content else []
        given, label = self.content.get("tools"), self.content.get("label")
        return Conversation(
            turns[:end] + stand_in, self.tools or given, given, turns[end:] or None, label
        )


class RowsWriter:
    """Writes the text of held-out rows, in the order of their sequences in ``eval``."""

    def __init__(self, folder: Path) -> None:
        self._copies: Counter[bytes] = Counter()
        self._sequences = 0
        self._file = (folder / ROWS_FILE).open("wb")
        self._file.write(b"%s%d}\n" % (_HEADER, _VERSION))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()

    def add(
        self,
        content: Conversation | str,
        columns: dict[str, Any],
        prompt_id: int,
        answers: Iterable[list[tuple[int, int]]],
    ) -> None:
        """Append a row that was just read. ``answers`` has an item for each of its sequences."""
        shown = {"text": content} if isinstance(content, str) else content.as_json()
        hashed = hashlib.blake2b(json.dumps(shown).encode(), digest_size=8).digest()
        self._copies[hashed] += 1
        copy = self._copies[hashed]
        row = {
            "row_id": hashed.hex() if copy == 1 else f"{hashed.hex()}-{copy}",
            "prompt_id": prompt_id,
            "content": shown,
            "columns": json_value(columns),
        }
        if not isinstance(content, str):
            turns = [*content.turns, *(content.rejected or ())]
            if links := {i: turn.links for i, turn in enumerate(turns) if turn.links}:
                row["links"] = json_value(links)
            if content.tools and content.tools != shown.get("tools"):
                row["tools"] = content.tools
        self._write(row, answers)

    def add_again(self, row: StoredRow, answers: Iterable[list[tuple[int, int]]]) -> None:
        """Append a row of other prepared data, whose sequences get new places."""
        self._write({name: value for name, value in row if name in row.model_fields_set}, answers)

    def _write(self, row: dict[str, Any], answers: Iterable[list[tuple[int, int]]]) -> None:
        placed = dict(enumerate(answers, self._sequences))
        self._sequences += len(placed)
        line = json.dumps(row | {"answers": placed}, ensure_ascii=False)
        self._file.write(line.encode(errors="replace") + b"\n")  # A column may be broken Unicode.


def is_rows_file(path: Path) -> bool:
    """Whether a file holds the text of held-out rows, whatever it is called."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER


def read_rows(path: Path) -> Iterator[StoredRow]:
    """Read the text of held-out rows."""
    with path.open("rb") as file:
        _require_known(json.loads(file.readline())["format_version"], path)
        for line in file:
            yield StoredRow.model_validate(json.loads(line))


def whole_answers(sequence: TokenRow) -> list[tuple[int, int]]:
    """Find the answers in a loss mask that has only those. Plain text and a cut one are none."""
    edges = np.flatnonzero(np.diff(sequence.learned, prepend=False, append=False)).tolist()
    ranges = list(zip(edges[::2], edges[1::2], strict=True))
    return ranges[:-1] if sequence.answer is None and sequence.learned[-1] else ranges


def trained_prompts(folder: Path) -> NDArray[np.int64] | None:
    """Return the sorted ids of the prompts that are trained on. Release 0.1.0 did not keep them."""
    if not (path := folder / PROMPTS_FILE).is_file():
        return None
    with pa.OSFile(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    _require_known(int(table.schema.metadata[b"format_version"]), path)
    return np.asarray(table["prompt_id"].to_numpy(), np.int64)


def trained_prompts_file(ids: Iterable[int] | NDArray[np.int64]) -> dict[str, bytes]:
    """Return, by its name, the file from which :func:`trained_prompts` reads these ids."""
    ordered = np.sort(ids if isinstance(ids, np.ndarray) else np.fromiter(ids, np.int64))
    distinct = np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))
    schema = pa.schema([("prompt_id", pa.int64())], metadata={"format_version": str(_VERSION)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as file:
        file.write_batch(pa.record_batch([distinct], schema))
    return {PROMPTS_FILE: sink.getvalue().to_pybytes()}


def _require_known(version: int, path: Path) -> None:
    if version > _VERSION:
        raise StoreError(
            f"{path} has format version {version}, from a newer kfp-finetune. Upgrade this one."
        )


def json_value(value: Any, depth: int = 0) -> Any:
    """Convert a cell of any file. What JSON has no form for becomes text, or else null."""
    if depth > MAX_NESTING:
        return None
    if isinstance(value, dict):
        return {str(key): json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item, depth + 1) for item in value]
    if isinstance(value, Number | decimal.Decimal) and len(str(value)) < 1000:
        value = json.loads(str(value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return None
    return value if value is None or isinstance(value, str | int) else str(value)


def without_columns(path: Path) -> bytes:
    """Return a file of rows without the source's columns, which may hold more than is learned."""
    header, *lines = path.read_bytes().splitlines()
    rows = (json.dumps(json.loads(line) | {"columns": {}}).encode() for line in lines)
    return b"\n".join([header, *rows, b""])
