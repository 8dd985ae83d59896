"""Reading a dataset as a stream of rows, and refusing or counting the unusable ones."""

import functools
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data import feedback
from kfp_finetune.data.column_names import usual_form
from kfp_finetune.data.conversations import Conversation, require_something_to_learn
from kfp_finetune.data.files import read_records
from kfp_finetune.data.files.source import (
    MAX_ROW_CHARACTERS,
    BadRow,
    LeftOut,
    RawRecord,
    TemplateDrops,
    WrongColumns,
)
from kfp_finetune.data.held_out_format import json_value
from kfp_finetune.data.parsing import RecordParser
from kfp_finetune.data.prompts import prompts_of
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.objectives import PREFERENCES
from kfp_finetune.storage import Source

_MAX_CAUSES = 20


@dataclass(frozen=True)
class Row:
    """A conversation or a plain text."""

    where: str
    content: Conversation | str
    split_hash: float
    """A hash of the content, in [0, 1), which the split compares with ``eval_fraction``."""
    prompts: dict[int, bool]
    """The ids of its prompts, in order, and whether an answer to each is learned."""
    columns: str | None = None
    """For GRPO's grader, the columns of its record as JSON."""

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
        self.left_out_rows = 0
        self.dropped: Counter[str] = Counter()
        self.first_cause = ""
        self._first_left_out = ""
        self._settings = settings
        self._on_skip = on_skip

    @contextmanager
    def requiring_rows(self, source: Source) -> Iterator[None]:
        """Refuse the dataset if no usable row is counted during the ``with`` block."""
        read, bad, left_out = self.rows_read, self.bad_rows, self.left_out_rows
        self._first_left_out = ""
        yield
        left_out = self.left_out_rows - left_out
        if self.rows_read == read:
            raise DataError(f"{source.origin.uri} is empty: it has no rows. Check the export.")
        if self.rows_read - read == self.bad_rows - bad + left_out:
            cause = self._first_left_out or self.first_cause
            raise DataError(f"No row of {source.origin.uri} can be used. {cause}.")
        if left_out:
            log.warning(
                "%d of %d rows are left out. The first is %s.",
                left_out,
                self.rows_read - read,
                self._first_left_out,
            )

    def refuse(self, where: str, cause: BadRow) -> None:
        """Stop at a bad row, or count it under ``on_bad_row=skip``. Only count a ``LeftOut``."""
        if isinstance(cause, LeftOut):
            self.left_out_rows += 1
            self._first_left_out = self._first_left_out or f"{where}: {cause}"
            self.drop(where, str(cause))
            return
        if self._settings.on_bad_row == "fail":
            advice = " Correct the row, or set on_bad_row=skip to drop and count such rows."
            if isinstance(cause, WrongColumns) and self.rows_read <= 1:
                advice = ""  # The settings are wrong, and skipping would drop every row.
            if isinstance(cause, TemplateDrops):
                advice = ""  # Skipping would drop just the rows that have tools or reasoning.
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
        self._parser = RecordParser(settings, quiet=quiet)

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
        records = self._read_files(source)
        if (first := next(records, None)) is None:
            return
        records = itertools.chain([first], records)
        column, classes = self._class_names(first, source)
        if not classes:
            yield from records
            return
        for record in records:
            for cells in (record.cells, record.partition):
                if isinstance(cells, dict) and feedback.word(cells.get(column)) in classes:
                    cells[column] = feedback.ClassName(cells[column])
            yield record

    def _read_files(self, source: Source) -> Iterator[RawRecord]:
        return read_records(source.folder, source.files, self._settings, self._parser.recognises)

    def _class_names(self, first: RawRecord, source: Source) -> tuple[str, frozenset[str]]:
        """Return a column such as ``label``, and its values that only look like a thumbs-down.

        One row cannot show that, so the dataset is read ahead for as long as there is doubt.
        """
        settings = self._settings
        is_settled = "feedback" in settings.extra_columns or settings.good_label
        has_one_answer = settings.training_objective not in PREFERENCES
        has_answer = settings.response_column or settings.response_template
        if isinstance(first.cells, BadRow) or is_settled or not has_one_answer:
            return "", frozenset()
        if settings.names_columns and not has_answer:
            return "", frozenset()
        layout = self._parser.layout(tuple(first.cells), tuple(first.partition))
        if isinstance(layout, str):
            return "", frozenset()
        columns = [c for c in layout.feedback if usual_form(c) in feedback.AMBIGUOUS_COLUMNS]
        if not columns:
            return "", frozenset()
        unlabelled = replace(layout, feedback=())

        def answer(cells: dict[str, Any]) -> str | None:
            with suppress(BadRow, KeyError):  # A later record may have other columns.
                row = unlabelled.read(cells)[0]
                return row if isinstance(row, str) else row.turns[-1].content
            return None

        rows = (
            r.partition | r.cells for r in self._read_files(source) if isinstance(r.cells, dict)
        )
        labels = ((row.get(columns[0]), functools.partial(answer, row)) for row in rows)
        return columns[0], feedback.class_names(labels)

    def parse(self, record: RawRecord) -> list[Row]:
        """Return the rows in a record: usually one, and none if it is blank.

        Raises:
            BadRow: if it cannot be used.
        """
        if isinstance(record.cells, BadRow):
            raise record.cells
        if all(map(_is_blank, record.cells.values())):
            return []
        contents = self._parser.contents(record, record.cells)
        rows = [self._row(record.where, each) for each in contents]
        if self._settings.training_objective != "grpo":
            return rows
        columns = json.dumps(json_value(record.partition | record.cells))
        return [replace(row, columns=columns) for row in rows]

    def _row(self, where: str, content: Conversation | str) -> Row:
        if not isinstance(content, str) and self._settings.row_system_prompt == "drop":
            content = content.without_system()
            require_something_to_learn(content.turns)
        # Hash the row without system_prompt, so that rewording it moves no row across the split.
        hashed = split_hash(content)
        if isinstance(content, str):
            if self._settings.system_prompt:
                raise DataError(
                    f"{where} is plain text, which has no place for system_prompt. "
                    "Remove the setting, or give conversations."
                )
            return Row(where, content, hashed, dict.fromkeys(prompts_of(content).values(), True))
        prompts: dict[int, bool] = {}
        for index, prompt in prompts_of(content).items():
            is_learned = content.turns[index].learned or self._settings.train_on_input
            prompts[prompt] = is_learned or prompts.get(prompt, False)
        return Row(where, content.with_system(self._settings.system_prompt), hashed, prompts)


def split_hash(content: Conversation | str) -> float:
    """Hash a row to a number in [0, 1). No release may change it, or rows would change sides."""
    if not isinstance(content, str) and content.rejected:
        # A pair goes to the side of its chosen answer, so that a supervised training on those
        # answers holds out the same prompts. The last bits tell it from other such pairs.
        chosen, rejected = (split_hash(Conversation(t)) for t in (content.turns, content.rejected))
        return (int(chosen * 2**32) + int(rejected * 2**16) / 2**16) / 2**32
    turns = content if isinstance(content, str) else [turn.as_json() for turn in content.turns]
    identity = json.dumps(turns)
    if len(identity) > 6 * MAX_ROW_CHARACTERS:  # A JSON escape has six characters.
        raise BadRow(f"the row is longer than {MAX_ROW_CHARACTERS >> 20} MB")
    return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=6).digest()) / 2**48


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
