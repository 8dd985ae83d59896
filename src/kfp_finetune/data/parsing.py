"""Turning one record into conversations, in the form that the training objective learns from."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from kfp_finetune.core.logs import log
from kfp_finetune.data import feedback
from kfp_finetune.data.column_names import ANSWERS, usual_form
from kfp_finetune.data.columns import find_layout
from kfp_finetune.data.conversations import NO_REFERENCE, Conversation, Turn
from kfp_finetune.data.files.source import BadRow, Columns, RawRecord, WrongColumns
from kfp_finetune.data.layouts import Layout
from kfp_finetune.data.pairs import Cells, pair_columns, pair_layout, with_separate_prompt
from kfp_finetune.data.questions import QuestionReader
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.objectives import PAIRED, WRITE_ANSWERS

_MAX_LOGGED_LAYOUTS = 5


class RecordParser:
    """Reads records as answers to imitate, as pairs, as labelled answers or as prompts."""

    def __init__(self, settings: DataSettings, *, quiet: bool) -> None:
        self._settings = settings
        self._objective = settings.training_objective
        self._quiet = quiet
        self._logged: dict[int, Layout] = {}
        self.layout = functools.lru_cache(256)(self._find_layout)
        """Gives the layout of a record with one answer, or else the error's message."""
        self._pair_layout = functools.lru_cache(256)(self._find_pair_layout)
        self._pair_columns = functools.lru_cache(256)(self._find_pair_columns)
        as_in_the_file = {"system_prompt": "", "row_system_prompt": "keep"}
        self._questions = QuestionReader(
            settings.model_copy(update=as_in_the_file), continues_text=False
        )

    def recognises(self, columns: Columns, optional: Columns) -> bool:
        """Return whether a record with some columns could be read."""
        if self._objective == "grpo":
            return self._questions.recognises(columns, optional)
        if self._may_be_pair(columns):
            return True
        return self._objective not in PAIRED and isinstance(self.layout(columns, optional), Layout)

    def contents(self, record: RawRecord, cells: Cells) -> list[Conversation | str]:
        """Return the rows in a record that is not blank. ``cells`` are its own."""
        columns, everything = tuple(cells), record.partition | cells
        if self._objective in PAIRED:
            return self._pair(everything)
        if self._objective == "grpo":
            return self._prompts(record, columns, everything)
        try:
            layout = self._announced(self.layout(columns, tuple(record.partition)), columns)
            return self._answers(layout, everything)
        except WrongColumns as cause:
            has_answer = any(usual_form(column) in ANSWERS for column in columns)
            if has_answer or not self._may_be_pair(columns):
                if self._objective == "distill" and not has_answer:
                    raise WrongColumns(f"{str(cause).rstrip('.')}. {WRITE_ANSWERS}") from cause
                raise
        pairs = self._pair(everything)
        if self._objective == "auto":
            return pairs
        return [replace(_conversation(each), rejected=None) for each in pairs]

    def _may_be_pair(self, columns: Columns) -> bool:
        is_open = self._objective in ("auto", "sft", "distill") and not self._settings.names_columns
        return (is_open or self._objective in PAIRED) and bool(self._pair_columns(columns))

    def _answers(self, layout: Layout, cells: Cells) -> list[Conversation | str]:
        good_label = self._settings.good_label
        if self._objective != "kto" and not good_label:
            return layout.read(cells)
        is_good = feedback.read_label(layout.feedback, cells, good_label)
        if self._objective != "kto" and not is_good:
            raise feedback.thumbs_down(layout.feedback[0])
        contents = replace(layout, feedback=()).read(cells)
        if self._objective != "kto":
            return contents
        return [
            replace(_conversation(c).with_last_answer_only(), is_good=is_good) for c in contents
        ]

    def _pair(self, cells: Cells) -> list[Conversation | str]:
        columns = tuple(cells)
        pair = self._pair_columns(columns) or pair_columns(columns, self._settings)
        cells = with_separate_prompt(cells, pair, is_named=self._settings.names_columns)
        return self._announced(self._pair_layout(tuple(cells))).read(cells)

    def _prompts(
        self, record: RawRecord, columns: Columns, cells: Cells
    ) -> list[Conversation | str]:
        """Read each prompt as ``predict`` does, with the record's answer if it has one."""
        settings, references = self._settings, []
        if settings.response_column or settings.response_template or not settings.names_columns:
            layout = self.layout(columns, tuple(record.partition))
            if settings.names_columns or isinstance(layout, Layout):
                layout = self._announced(layout)
                with contextlib.suppress(BadRow):  # Nor is an answer with a thumbs-down one.
                    references = self._answers(layout, cells)
        prompts: list[Conversation | str] = []
        for number, question in enumerate(self._questions.parse(record)):
            if isinstance(question.content, BadRow):
                raise question.content
            asked = _conversation(question.content)
            answer = Turn("assistant", NO_REFERENCE)
            if references and isinstance(answered := references[number], Conversation):
                last = answered.turns[-1]
                answer = last if last.role == "assistant" and last.learned else answer
            prompts.append(replace(asked, turns=[*asked.turns, answer]).with_last_answer_only())
        return prompts

    def _announced(self, layout: Layout | str, columns: Columns = ()) -> Layout:
        """Log a layout when it is first used, and raise the error of one that was not found."""
        if isinstance(layout, str):
            raise WrongColumns(layout)
        if self._quiet or id(layout) in self._logged or len(self._logged) >= _MAX_LOGGED_LAYOUTS:
            return layout
        is_new = layout not in self._logged.values()
        self._logged[id(layout)] = layout  # Hashing a layout for every record would be slow.
        if not is_new:
            return layout
        if not (self._may_be_pair(columns) and layout.answers):  # Those may turn out to be pairs.
            log.info("Reading %s", layout)
        for warning in layout.warnings:
            log.warning("%s", warning)
        if self._objective == "auto" and self._may_be_pair(columns) and not layout.answers:
            log.info("The rows also have pairs, which training_objective=dpo would learn from.")
        return layout

    def _find_layout(self, columns: Columns, optional: Columns) -> Layout | str:
        return _or_message(lambda: find_layout(columns, self._settings, optional))

    def _find_pair_layout(self, columns: Columns) -> Layout | str:
        return _or_message(lambda: pair_layout(columns, self._settings))

    def _find_pair_columns(self, columns: Columns) -> tuple[str, str] | None:
        with contextlib.suppress(WrongColumns):
            return pair_columns(columns, self._settings)
        return None


def _or_message(find: Callable[[], Layout]) -> Layout | str:
    """Return a layout, or else the error's message, so that either can be cached."""
    try:
        return find()
    except WrongColumns as cause:
        return str(cause)


def _conversation(content: Conversation | str) -> Conversation:
    if isinstance(content, str):
        raise WrongColumns("the row is plain text, and this objective needs a prompt")
    return content
