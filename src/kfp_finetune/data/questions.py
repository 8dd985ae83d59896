"""Reading a dataset as questions for a model to answer. Its rows need no answers.

A row gets the prompt that training would give it: it is read by the same layout, with a stand-in
for its answer, which is then taken off again.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from kfp_finetune.data.cells import is_empty, parse_cell
from kfp_finetune.data.column_names import ASSISTANTS, usual_answer
from kfp_finetune.data.columns import find_layout
from kfp_finetune.data.conversations import Conversation, Turn
from kfp_finetune.data.fields import Field, Template
from kfp_finetune.data.files import BadRow, RawRecord, read_records
from kfp_finetune.data.files.source import Columns, WrongColumns
from kfp_finetune.data.layouts import NAME_THE_COLUMNS, Layout
from kfp_finetune.data.tools import Tools
from kfp_finetune.settings import DataSettings
from kfp_finetune.storage import Source

NO_ANSWER = "(no answer)"
"""The name of the column that stands in for the answer, and its text."""
_NAME_THE_PROMPT = "Name the prompt with --prompt-column or --prompt-template"


@dataclass(frozen=True)
class Question:
    """One row to answer."""

    where: str
    cells: dict[str, Any]
    content: Conversation | str | BadRow
    """The turns before the answer, a plain text to continue, or why the row cannot be used."""


@dataclass(frozen=True)
class _Unanswered(Layout):
    """A layout whose conversations end with the stand-in, in place of any answer of their own."""

    def _messages(self, column: str, cells: dict[str, Any], tools: Tools | None) -> list[Turn]:
        listed = parse_cell(cells[column]) if _is_list(cells[column]) else None
        if isinstance(listed, list) and listed and _is_blank_answer(listed[-1]):
            cells = cells | {column: listed[:-1]}
        turns = super()._messages(column, cells, tools)
        if turns and turns[-1].role == "assistant":
            turns.pop()
        return [*turns, Turn("assistant", NO_ANSWER)]


class QuestionReader:
    """Reads a dataset's files as questions, in order."""

    def __init__(self, settings: DataSettings, *, continues_text: bool) -> None:
        """Unless ``continues_text`` is set, a row of plain text is a user's message."""
        answer_side = dict.fromkeys(("reasoning", "feedback", "rejected"), "")
        self.settings = settings.model_copy(
            update={
                "response_column": "",
                "response_template": "",
                "extra_columns": settings.extra_columns | answer_side,
            }
        )
        self._continues_text = continues_text
        self._layout = functools.lru_cache(256)(self._find_layout)

    def questions(self, source: Source) -> Iterator[Question]:
        """Yield a question for every row that is not blank."""
        for record in read_records(source.folder, source.files, self.settings, self.recognises):
            yield from self.parse(record)

    def parse(self, record: RawRecord) -> list[Question]:
        """Return the questions in a record. There are several only in Self-Instruct's layout."""
        if isinstance(record.cells, BadRow):
            return [Question(record.where, {}, record.cells)]
        if all(cell is None or not str(cell).strip() for cell in record.cells.values()):
            return []
        cells = record.partition | record.cells
        layout = self._layout(tuple(record.cells), tuple(record.partition))
        if isinstance(layout, str):
            return [Question(record.where, cells, WrongColumns(layout))]
        try:
            contents = list(map(self._asked, layout.read(cells | {NO_ANSWER: NO_ANSWER})))
        except BadRow as cause:
            return [Question(record.where, cells, cause)]
        if not (column := layout.instances):
            return [Question(record.where, cells, contents[0])]
        return [
            Question(record.where, cells | {column: [instance]}, content)
            for instance, content in zip(cells[column], contents, strict=True)
        ]

    def _asked(self, row: Conversation | str) -> Conversation | str:
        if isinstance(row, str):
            if self._continues_text:
                return row
            row = Conversation([Turn("user", row), Turn("assistant", NO_ANSWER)])
        asked = replace(row, turns=row.turns[:-1])
        if self.settings.row_system_prompt == "drop":
            asked = asked.without_system()
        if all(turn.role in ("system", "assistant") for turn in asked.turns):
            raise BadRow("the conversation has no user's turn, so there is nothing to answer")
        return asked.with_system(self.settings.system_prompt)

    def recognises(self, columns: Columns, optional: Columns) -> bool:
        """Return whether a record with some columns has a prompt."""
        return isinstance(self._layout(columns, optional), Layout)

    def _find_layout(self, columns: Columns, optional: Columns) -> Layout | str:
        """Return the layout, or else the error message, so that either can be cached."""
        settings = self.settings
        attempts = [columns]
        if settings.prompt_column or settings.prompt_template:
            settings = settings.model_copy(update={"response_column": NO_ANSWER})
            optional = (*optional, NO_ANSWER)
        elif not settings.text_column:
            attempts.append((*columns, usual_answer(columns)))
        causes = []
        for names in attempts:
            try:
                layout = find_layout(names, settings, optional)
            except WrongColumns as cause:
                causes.append(str(cause))
                continue
            response = Template((Field(NO_ANSWER),)) if layout.prompt else None
            return replace(_Unanswered(**vars(layout)), response=response, answers=())
        return causes[0].replace(f", {NO_ANSWER}", "").replace(NAME_THE_COLUMNS, _NAME_THE_PROMPT)


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _is_blank_answer(turn: Any) -> bool:
    """Whether a turn is an assistant's that was left empty, for the model to fill."""
    if not isinstance(turn, dict):
        return False
    filled = {key: value for key, value in turn.items() if not is_empty(value)}
    speaker = filled.pop("role", None) or filled.pop("from", None)
    return not filled and str(speaker).lower() in ASSISTANTS
