"""A dataset as a stream of rows, with the unusable ones refused or counted."""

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

_MOST_CAUSES = 20
_MOST_LAYOUTS = 5


@dataclass(frozen=True)
class Row:
    """A conversation or a plain text."""

    where: str
    content: Conversation | str
    draw: float
    """A number in [0, 1) from the row's own content, which decides whether it is held out."""

    def as_json(self) -> dict[str, Any]:
        """The row as ``kfp-finetune data show`` prints it."""
        return {"text": self.content} if isinstance(self.content, str) else self.content.as_json()


class RowCount:
    """Stops at a bad row or counts it, across datasets."""

    def __init__(
        self, settings: DataSettings, on_skip: Callable[[str, str], object] | None = None
    ) -> None:
        self.rows_read = 0
        self.bad_rows = 0
        self.dropped: Counter[str] = Counter()
        self.first_cause = ""
        self._settings, self._on_skip = settings, on_skip

    @contextmanager
    def requiring_rows(self, source: Source) -> Iterator[None]:
        """Refuse a dataset if no usable row of it is counted in here."""
        read, bad = self.rows_read, self.bad_rows
        yield
        if self.rows_read == read:
            raise DataError(f"{source.origin.uri} is empty: it has no rows. Check the export.")
        if self.rows_read - read == self.bad_rows - bad:
            raise DataError(f"No row of {source.origin.uri} can be used. {self.first_cause}.")

    def refuse(self, where: str, cause: BadRow) -> None:
        """Stop at a bad row, or count it under ``on_bad_row=skip``."""
        if self._settings.on_bad_row == "fail":
            advice = " Mend the row, or set on_bad_row=skip to drop and count such rows."
            is_setup = isinstance(cause, WrongColumns) and self.rows_read <= 1
            raise DataError(f"{where}: {cause}.{'' if is_setup else advice}")
        self.bad_rows += 1
        self.first_cause = self.first_cause or f"{where}: {cause}"
        self.drop(where, str(cause))

    def drop(self, where: str, cause: str) -> None:
        """Note a row that is left out, under its cause without the particulars."""
        kind = re.sub(r"turn \d+", "a turn", re.sub(r" \(.*?\)|\. .*", "", cause, flags=re.DOTALL))
        self.dropped[
            kind if kind in self.dropped or len(self.dropped) < _MOST_CAUSES else "other"
        ] += 1
        if self._on_skip:
            self._on_skip(where, cause)


class RowReader(RowCount):
    """Reads datasets."""

    def __init__(
        self,
        settings: DataSettings,
        on_skip: Callable[[str, str], object] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        super().__init__(settings, on_skip)
        self._quiet = quiet
        self._layouts: set[Layout | str] = set()
        self._layout = functools.lru_cache(256)(self._find_layout)
        self._recognises = functools.lru_cache(256)(self._is_layout)

    def rows(self, source: Source) -> Iterator[Row]:
        """The usable rows of every file, in path order."""
        with self.requiring_rows(source):
            for record in self.records(source):
                try:
                    rows = self.understand(record)
                except BadRow as cause:
                    self.rows_read += 1
                    self.refuse(record.where, cause)
                else:
                    self.rows_read += len(rows)
                    yield from rows

    def records(self, source: Source) -> Iterator[RawRecord]:
        """The records of every file, in path order."""
        for name in source.files:
            yield from read_records(source.folder / name, name, self._settings, self._recognises)

    def understand(self, record: RawRecord) -> list[Row]:
        """The rows in a record: none if it is blank, and almost always one.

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
        is_new = isinstance(layout, Layout) and layout not in self._layouts
        if is_new and len(self._layouts) < _MOST_LAYOUTS and not self._quiet:
            self._layouts.add(layout)
            log.info("Reading %s", layout)
        return layout

    def _try_layout(self, columns: tuple[str, ...], optional: tuple[str, ...]) -> Layout | str:
        try:
            return find_layout(columns, self._settings, optional)
        except WrongColumns as cause:
            return str(cause)

    def _is_layout(self, columns: tuple[str, ...], optional: tuple[str, ...]) -> bool:
        return isinstance(self._try_layout(columns, optional), Layout)

    def _row(self, where: str, content: Conversation | str) -> Row:
        # Before system_prompt is added, so that rewording it moves no row across the split.
        if isinstance(content, str):
            identity = json.dumps(content)
        else:
            identity = json.dumps([turn.as_json() for turn in content.turns])
            content = content.with_system(self._settings.system_prompt)
        if len(identity) > 6 * MAX_ROW_CHARACTERS:  # Escapes make a character six at most.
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
