"""Reading plain text, with one record for each paragraph, line or file."""

import re
from collections.abc import Iterator

from kfp_finetune.data.files.source import MAX_ROW_CHARACTERS, DataFile, RawRecord


def read(file: DataFile) -> Iterator[RawRecord]:
    """Yield one record for each ``text_unit``."""
    unit = file.settings.text_unit
    if unit == "auto":
        unit = "paragraph" if re.search(r"\n\s*\n", file.head.strip()) else "line"
    pending: list[str] = []
    first = size = 0

    def flush() -> Iterator[RawRecord]:
        if pending:
            yield RawRecord(f"{file.name}, line {first}", {"text": "".join(pending).rstrip("\n")})
            pending.clear()

    for number, line in enumerate(file.lines(), 1):
        if unit == "line" or (unit == "paragraph" and not line.strip()):
            yield from flush()
        if not pending:
            first = number
            size = 0
        if pending or line.strip():
            pending.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            raise file.too_large(first)
    yield from flush()
