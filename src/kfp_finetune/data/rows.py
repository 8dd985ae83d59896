"""A dataset as a stream of rows, with the unusable ones refused or counted."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kfp_finetune.data.files import BadRow, RawRecord, read_records
from kfp_finetune.data.layouts import Layout, Message, find_layout, with_system
from kfp_finetune.errors import DataError
from kfp_finetune.logs import log
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source


@dataclass(frozen=True)
class Row:
    """A conversation or a plain text."""

    where: str
    content: list[Message] | str
    draw: float
    """A number in [0, 1) from the row's own content, which decides whether it is held out."""

    def as_json(self) -> dict[str, Any]:
        """The row as ``kfp-finetune data show`` prints it."""
        return {"text" if isinstance(self.content, str) else "messages": self.content}


class RowReader:
    """Reads datasets, and keeps count across them."""

    def __init__(
        self,
        settings: DataSettings,
        on_skip: Callable[[str, str], object] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        self.rows_read = 0
        self.bad_rows = 0
        self.first_cause = ""
        self._settings, self._on_skip, self._quiet = settings, on_skip, quiet
        self._layouts: set[Layout] = set()

    def rows(self, source: Source) -> Iterator[Row]:
        """The usable rows of every file, in path order."""
        read_before, usable = self.rows_read, 0
        for name in source.files:
            for record in read_records(source.folder / name, name):
                if isinstance(record.cells, dict) and all(map(_is_blank, record.cells.values())):
                    continue
                self.rows_read += 1
                try:
                    row = self._row(record)
                except BadRow as cause:
                    self.refuse(record.where, cause)
                else:
                    usable += 1
                    yield row
        if self.rows_read == read_before:
            raise DataError(f"{source.origin.uri} is empty: it has no rows. Check the export.")
        if not usable:
            raise DataError(f"No row of {source.origin.uri} can be used. {self.first_cause}.")

    def refuse(self, where: str, cause: BadRow) -> None:
        """Stop at a bad row, or count it under ``on_bad_row=skip``."""
        if self._settings.on_bad_row == "fail":
            # Where the cause is the columns, it ends with its own advice.
            advice = "Mend the row, or set on_bad_row=skip to drop and count such rows."
            raise DataError(f"{where}: {cause}. {advice if self._layouts else ''}".strip())
        self.bad_rows += 1
        self.first_cause = self.first_cause or f"{where}: {cause}"
        if self._on_skip:
            self._on_skip(where, str(cause))

    def _row(self, record: RawRecord) -> Row:
        if isinstance(record.cells, BadRow):
            raise record.cells
        settings = self._settings
        layout = find_layout(tuple(record.cells), settings.prompt_column, settings.response_column)
        if layout not in self._layouts and len(self._layouts) < 5:
            self._layouts.add(layout)
            if not self._quiet:
                log.info("Reading %s", layout)
        content = layout.read(record.cells)
        # Before system_prompt is added, so that rewording it moves no row across the split.
        hashed = hashlib.blake2b(json.dumps(content).encode(), digest_size=6).digest()
        if not isinstance(content, str):
            content = with_system(content, settings.system_prompt)
        elif settings.system_prompt:
            raise DataError(
                f"{record.where} is plain text, which has no place for system_prompt. "
                "Remove the setting, or give conversations."
            )
        return Row(record.where, content, int.from_bytes(hashed) / 2**48)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
