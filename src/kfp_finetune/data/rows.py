"""Reading a dataset as a stream of rows, and refusing or counting the unusable ones."""

import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data.conversations import Conversation
from kfp_finetune.data.files import read_records
from kfp_finetune.data.files.source import MAX_ROW_CHARACTERS, BadRow, RawRecord, WrongColumns
from kfp_finetune.data.layouts import Layout, find_layout
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source

_MAX_CAUSES = 20
_MAX_LOGGED_LAYOUTS = 5


@dataclass(frozen=True)
class Row:
    """A conversation or a plain text."""

    where: str
    content: Conversation | str
    split_hash: float
    """A hash of the content, in [0, 1). The row is held out if it is below ``eval_fraction``."""

    def as_json(self) -> dict[str, Any]:
        """Return the row as ``kfp-finetune data show`` prints it."""
        return {"text": self.content} if isinstance(self.content, str) else self.content.as_json()


class RowCounter:
    """Counts the rows of one or more datasets, and applies ``on_bad_row`` to the bad ones."""

    def __init__(
        self, settings: DataSettings, on_skip: Callable[[str, str], object] | None = None
    ) -> None:
        self.rows_read = 0
        self.bad_rows = 0
        self.dropped: Counter[str] = Counter()
        self.first_cause = ""
        self._settings = settings
        self._on_skip = on_skip

    @contextmanager
    def requiring_rows(self, source: Source) -> Iterator[None]:
        """Refuse the dataset if no usable row is counted during the ``with`` block."""
        read, bad = self.rows_read, self.bad_rows
        yield
        if self.rows_read == read:
            raise DataError(f"{source.origin.uri} is empty: it has no rows. Check the export.")
        if self.rows_read - read == self.bad_rows - bad:
            raise DataError(f"No row of {source.origin.uri} can be used. {self.first_cause}.")

    def refuse(self, where: str, cause: BadRow) -> None:
        """Stop at a bad row, or count it under ``on_bad_row=skip``."""
        if self._settings.on_bad_row == "fail":
            advice = " Correct the row, or set on_bad_row=skip to drop and count such rows."
            if isinstance(cause, WrongColumns) and self.rows_read <= 1:
                advice = ""  # The settings are wrong, and skipping would drop every row.
            raise DataError(f"{where}: {cause}.{advice}")
        self.bad_rows += 1
        self.first_cause = self.first_cause or f"{where}: {cause}"
        self.drop(where, str(cause))

    def drop(self, where: str, cause: str) -> None:
        """Count a dropped row by its cause, with turn numbers and other details removed."""
        kind = re.sub(r"turn \d+", "a turn", re.sub(r" \(.*?\)|\. .*", "", cause, flags=re.DOTALL))
        if kind not in self.dropped and len(self.dropped) >= _MAX_CAUSES:
            kind = "other"
        self.dropped[kind] += 1
        if self._on_skip:
            self._on_skip(where, cause)


class RowReader(RowCounter):
    """Reads a dataset's files, and turns their records into rows."""

    def __init__(
        self,
        settings: DataSettings,
        on_skip: Callable[[str, str], object] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        super().__init__(settings, on_skip)
        self._quiet = quiet
        self._logged_layouts: set[Layout | str] = set()
        self._layout = functools.lru_cache(256)(self._find_layout)
        self._recognises = functools.lru_cache(256)(self._is_layout)

    def rows(self, source: Source) -> Iterator[Row]:
        """Yield the usable rows of every file, in path order."""
        with self.requiring_rows(source):
            for record in self.records(source):
                try:
                    rows = self.parse(record)
                except BadRow as cause:
                    self.rows_read += 1
                    self.refuse(record.where, cause)
                else:
                    self.rows_read += len(rows)
                    yield from rows

    def records(self, source: Source) -> Iterator[RawRecord]:
        """Yield the records of every file, in path order."""
        for name in source.files:
            yield from read_records(source.folder / name, name, self._settings, self._recognises)

    def parse(self, record: RawRecord) -> list[Row]:
        """Return the rows in a record: usually one, and none if it is blank.

        Raises:
            BadRow: if it cannot be used.
        """
        if isinstance(record.cells, BadRow):
            raise record.cells
        if all(map(_is_blank, record.cells.values())):
            return []
        layout = self._layout(tuple(record.cells), tuple(record.partition))
        if isinstance(layout, str):
            raise WrongColumns(layout)
        return [
            self._row(record.where, each) for each in layout.read(record.partition | record.cells)
        ]

    def _find_layout(self, columns: tuple[str, ...], optional: tuple[str, ...]) -> Layout | str:
        layout = self._try_layout(columns, optional)
        is_new = isinstance(layout, Layout) and layout not in self._logged_layouts
        if is_new and len(self._logged_layouts) < _MAX_LOGGED_LAYOUTS and not self._quiet:
            self._logged_layouts.add(layout)
            log.info("Reading %s", layout)
        return layout

    def _try_layout(self, columns: tuple[str, ...], optional: tuple[str, ...]) -> Layout | str:
        """Return the layout, or else the error message, so that either can be cached."""
        try:
            return find_layout(columns, self._settings, optional)
        except WrongColumns as cause:
            return str(cause)

    def _is_layout(self, columns: tuple[str, ...], optional: tuple[str, ...]) -> bool:
        return isinstance(self._try_layout(columns, optional), Layout)

    def _row(self, where: str, content: Conversation | str) -> Row:
        # Hash the row without system_prompt, so that rewording it moves no row across the split.
        if isinstance(content, str):
            identity = json.dumps(content)
        else:
            identity = json.dumps([turn.as_json() for turn in content.turns])
            content = content.with_system(self._settings.system_prompt)
        if len(identity) > 6 * MAX_ROW_CHARACTERS:  # A JSON escape has six characters.
            raise BadRow(f"the row is longer than {MAX_ROW_CHARACTERS >> 20} MB")
        if isinstance(content, str) and self._settings.system_prompt:
            raise DataError(
                f"{where} is plain text, which has no place for system_prompt. "
                "Remove the setting, or give conversations."
            )
        hashed = hashlib.blake2b(identity.encode(), digest_size=6).digest()
        return Row(where, content, int.from_bytes(hashed) / 2**48)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
