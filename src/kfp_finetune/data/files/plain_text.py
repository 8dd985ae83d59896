"""Text without columns: a row for each paragraph, line or file."""

import re
from collections.abc import Iterator

from kfp_finetune.data.files.source import MAX_ROW_CHARACTERS, DataFile, RawRecord


def read(file: DataFile) -> Iterator[RawRecord]:
    """The rows, by ``text_unit``."""
    unit = file.settings.text_unit
    if unit == "auto":
        unit = "paragraph" if re.search(r"\n\s*\n", file.head.strip()) else "line"
    held: list[str] = []
    first = size = 0

    def row() -> Iterator[RawRecord]:
        if held:
            yield RawRecord(f"{file.name}, line {first}", {"text": "".join(held).rstrip("\n")})
            held.clear()

    for number, line in enumerate(file.lines(), 1):
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield from row()
        if not held:
            first, size = number, 0
        if held or line.strip():
            held.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise file.too_large(first)
    yield from row()
