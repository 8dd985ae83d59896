"""Layouts say what a record's columns mean: a conversation, a prompt and answer, or plain text."""

import contextlib
import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Any

from kfp_finetune.data import column_names
from kfp_finetune.data.cells import is_empty, parse_cell, read_text, to_json
from kfp_finetune.data.column_names import normalised, usual_form
from kfp_finetune.data.context import contains, is_copy, is_made_from, is_reference
from kfp_finetune.data.conversations import (
    Conversation,
    Turn,
    as_context,
    require_something_to_learn,
)
from kfp_finetune.data.feedback import require_no_thumbs_down
from kfp_finetune.data.fields import Field, Template
from kfp_finetune.data.files.json_values import Number
from kfp_finetune.data.files.source import BadRow, LeftOut, WrongColumns
from kfp_finetune.data.media import require_text_only
from kfp_finetune.data.parts import as_list
from kfp_finetune.data.tools import Tools, defines_tools, has_padded_turns, read_tools, wrapped
from kfp_finetune.data.turn_forms import is_turns, read_turns

NAME_THE_COLUMNS = (
    "Name the prompt and the answer with --prompt-column and --response-column, or give "
    "--text-column to learn one column as plain text"
)
_SWITCHES = (
    "on", "off", "true", "false", "yes", "no", "none", "enabled", "disabled", "auto", "low",
    "medium", "high",
)  # fmt: skip
"""A column of reasoning that says one of these only tells whether, or how much, a model thought."""
_FORMATTED = ("text", *column_names.QUESTIONS)
"""These columns often hold the prompt again, in some model's template."""
_MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class Layout:
    """The role of each column, with the columns named as in the file."""

    text: Field | None = None
    messages: str | None = None
    prompt: Template | None = None
    response: Template | None = None
    rejected: Template | None = None
    """The other answer of a pair, whose chosen one is ``response``."""
    instances: str | None = None
    """Self-Instruct's column of objects. Each makes one row, with the record's other cells."""
    answers: tuple[str, ...] = ()
    """Columns that may hold the answer to ``messages`` that end without one."""
    system: str | None = None
    tools: tuple[str, ...] = ()
    history: str | None = None
    reasoning: str | None = None
    context: tuple[str, ...] = ()
    """Columns that join the prompt, unless it has their text already."""
    feedback: tuple[str, ...] = ()

    doubtful: tuple[str, ...] = ()
    """Columns that may carry the task. A row is refused unless its prompt has their text."""
    media: tuple[str, ...] | None = ()
    """A row is refused if one of these is filled. None: the user says that no row needs a file."""
    by_content: tuple[str, ...] = ()
    """Columns of tools, history and feedback that count only if their content leaves no doubt."""
    ignored: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        roles = itertools.takewhile(lambda item: item[0] != "doubtful", vars(self).items())
        used = ", ".join(
            f"{role} from {' + '.join(value) if isinstance(value, tuple) else value}"
            for role, value in roles
            if value
        )
        ignored = ", ".join(self.ignored[:_MAX_LISTED_COLUMNS])
        more = len(self.ignored) - _MAX_LISTED_COLUMNS
        ignored += f" and {more} more" if more > 0 else ""
        return used + (f"; not used: {ignored}" if ignored else "")

    def read(self, cells: dict[str, Any]) -> list[Conversation | str]:
        """Return the rows in a record. There are several only with ``instances``."""
        if self.text:
            if not (text := read_text(self.text.value(cells), str(self.text))).strip():
                raise BadRow(f"the text ({self.text}) is empty")
            return [text]
        for column in self.feedback:
            require_no_thumbs_down(column, cells[column], is_sure=column not in self.by_content)
        if self.rejected:
            return [self._pair(cells)]
        if not self.instances:
            return [self._conversation(cells)]
        instances = cells[self.instances]
        if (
            not isinstance(instances, list)
            or not instances
            or not all(isinstance(i, dict) for i in instances)
        ):
            raise BadRow(f"{self.instances} is not a list of objects with an input and an output")
        return [
            self._conversation(cells | {normalised(k): v for k, v in instance.items()})
            for instance in instances
        ]

    def _pair(self, cells: dict[str, Any]) -> Conversation:
        chosen = self._conversation(cells)
        other = dataclasses.replace(self, response=self.rejected)._conversation(cells)
        if other.turns == chosen.turns:
            raise LeftOut("the chosen and the rejected answer are the same")
        # Only the answers count, even where the earlier turns come from a column of history.
        starts = [_start_of_answer(each.turns) for each in (chosen, other)]
        if chosen.turns[: starts[0]] != other.turns[: starts[1]]:
            raise BadRow("the chosen and the rejected answer have different prompts")
        turns = [*map(as_context, chosen.turns[: starts[0]]), *chosen.turns[starts[0] :]]
        return dataclasses.replace(chosen, turns=turns, rejected=other.turns[starts[1] :])

    def _conversation(self, cells: dict[str, Any]) -> Conversation:
        given_tools = self._tools(cells) if self.tools else None
        tools = wrapped(given_tools) if given_tools else None
        if self.prompt and self.response:
            turns = self._exchange(self.prompt, self.response, cells, tools)
        else:
            turns = self._messages(str(self.messages), cells, tools)
        if self.history:
            history = self._history(self.history, cells, tools)
            is_repeated = self.messages and is_copy([turn.content for turn in history], turns)
            turns = turns if is_repeated else _with_history(turns, history)
        require_something_to_learn(turns)
        if self.media is not None:
            prompts = [turn.content for turn in turns if turn.role == "user"]
            require_text_only(prompts, cells, self.media, self.ignored)
        if self.reasoning:
            turns[-1] = _with_reasoning(turns[-1], cells[self.reasoning], self.reasoning)
        conversation = Conversation(turns, tools, given_tools)
        if not self.system:
            return conversation
        cell = cells[self.system]
        is_turn = isinstance(cell, dict) and "parts" in cell  # Gemini's form.
        system = read_text(as_list(cell["parts"]) if is_turn else cell, self.system)
        # A column such as system_prompt is often kept beside turns that were made from it.
        is_there = normalised(self.system) != "system" and contains(turns[0].content, system)
        return conversation if is_there else conversation.with_system(system)

    def _exchange(
        self, prompt: Template, response: Template, cells: dict[str, Any], tools: Tools | None
    ) -> list[Turn]:
        # An answer that looks like JSON is text to learn, unless the prompt is turns too.
        if parsed := _turns_in_cell(prompt, cells):
            cells = cells | parsed | _turns_in_cell(response, cells)
        answer = response.turns(cells, "assistant", tools)
        asked = prompt.turns(cells, "user", tools)
        has_no_turns = not answer or cells.get(response.fields[0].column) == []
        if has_no_turns and is_turns(cells.get(prompt.fields[0].column)):
            raise BadRow(f"the response ({response}) is empty")
        if self.context or self.doubtful:
            asked = self._with_context(asked, cells)
        return [*map(as_context, asked), *answer]

    def _messages(self, column: str, cells: dict[str, Any], tools: Tools | None) -> list[Turn]:
        cell = cells[column]
        is_text = isinstance(cell, str) and not cell.lstrip().startswith("[")
        if is_text and normalised(column) in column_names.OTHER_CONVERSATIONS:
            raise WrongColumns(f"{column} is text, not a list of turns. {NAME_THE_COLUMNS}")
        turns = read_turns(cell, column, tools)
        if self.context or self.doubtful:
            turns = self._with_context(turns, cells)
        answers = [name for name in self.answers if not is_empty(cells[name])]
        if not turns or not self.answers:
            return turns
        if turns[-1].role == "assistant":
            # The turns are whole. Other columns hold a reference, or what they were made from.
            for name in answers:
                if normalised(name) == "completion" and not is_copy(cells[name], turns):
                    raise WrongColumns(
                        f"{column} ends with an answer, and {name} is another. Remove one of them"
                    )
            return turns
        if len(answers) > 1 or any(usual_form(name) in column_names.CHOSEN for name in answers):
            raise WrongColumns(
                f"the answer to {column} may be in {' or '.join(answers)}. Name it with "
                f"--prompt-column {column} --response-column {answers[0]}"
            )
        if not answers and turns[-1].role == "tool":
            return turns
        if not answers:
            raise BadRow(f"the response ({self.answers[0]}) is empty")
        response = Template((Field(answers[0]),))
        cells = cells | _turns_in_cell(response, cells)
        return [*map(as_context, turns), *response.turns(cells, "assistant", tools)]

    def _with_context(self, turns: list[Turn], cells: dict[str, Any]) -> list[Turn]:
        """Add the columns of context to the last prompt, and refuse doubtful ones that it lacks."""
        before: list[str] = []
        after: list[str] = []
        for column in (*self.context, *self.doubtful):
            cell, name = cells[column], usual_form(column)
            if is_empty(cell) or isinstance(cell, bool):
                continue
            is_doubtful = column not in self.context
            may_be_formatted = name in _FORMATTED or (name == "input" and is_doubtful)
            if (may_be_formatted and is_made_from(cell, turns)) or is_copy(cell, turns):
                continue
            if is_doubtful and is_reference(cell) and not column_names.is_short_by_nature(name):
                continue
            if is_doubtful or not any(turn.role == "user" for turn in turns):
                raise WrongColumns(
                    f"the column {column} may carry the task, but is not in the prompt. Add it "
                    f"with --extra-columns context={column}, set --extra-columns context= to leave "
                    "it out, or name the columns with --prompt-column and --response-column"
                )
            is_structure = isinstance(cell, dict | list)
            text = to_json(cell, column) if is_structure else read_text(cell, column)
            (before if self._goes_first(name) else after).append(text)
        if not before and not after:
            return turns
        last = max(index for index, turn in enumerate(turns) if turn.role == "user")
        joined = Turn("user", "\n\n".join([*before, turns[last].content, *after]))
        return [*turns[:last], joined, *turns[last + 1 :]]

    def _goes_first(self, name: str) -> bool:
        """Whether a column stands before the prompt's own, as an instruction before a question."""
        order = column_names.PROMPTS
        own = usual_form(self.prompt.fields[0].column) if self.prompt else ""
        return name in order and own in order and order.index(name) < order.index(own)

    def _tools(self, cells: dict[str, Any]) -> Tools | None:
        for column in self.tools:
            if column in self.by_content and not defines_tools(cells[column]):
                continue
            if tools := read_tools(cells[column], is_padded=has_padded_turns(cells.values())):
                return wrapped(tools) if normalised(column) == "functions" else tools
        return None

    def _history(self, column: str, cells: dict[str, Any], tools: Tools | None) -> list[Turn]:
        """Read earlier turns, or Alpaca's list of earlier [prompt, answer] pairs."""
        cell, may_be_other = cells[column], column in self.by_content
        if is_empty(cell) or (
            may_be_other and isinstance(cell, str) and not re.match(r"\s*\[\s*[\[({]", cell)
        ):
            return []
        not_pairs = f"{column} is not a list of [prompt, answer] pairs"
        advice = "Set --extra-columns history= to leave it out"
        try:
            items = parse_cell(cell)
        except BadRow as cause:
            raise BadRow(f"{cause}. The column {not_pairs}. {advice}") from None
        if not items:
            return []
        if is_turns(items):
            return read_turns(items, column, tools)
        if isinstance(items, list) and all(_is_pair(item, may_be_other) for item in items):
            pairs = (p if isinstance(p, dict) else {"user": p[0], "bot": p[1]} for p in items)
            return read_turns(list(pairs), column, tools)
        if may_be_other:
            return []
        raise BadRow(f"{not_pairs}. {advice}")


def _start_of_answer(turns: list[Turn]) -> int:
    """Find the first learned turn after the user's last. Tool calls may follow it."""
    asked = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns[asked:], asked):
        if turn.role == "assistant" and turn.learned:
            return index
    raise BadRow("a side of the pair does not end with an answer")


def _with_history(turns: list[Turn], history: list[Turn]) -> list[Turn]:
    start = 1 if turns and turns[0].role == "system" else 0
    return [*turns[:start], *history, *turns[start:]]


def _with_reasoning(answer: Turn, cell: Any, column: str) -> Turn:
    """Give an answer the reasoning in a column, unless it has its own."""
    if isinstance(cell, list) and all(isinstance(step, str) for step in cell):
        cell = "\n".join(cell)
    is_setting = isinstance(cell, Number | int | float | dict)  # Such as {"effort": "low"}.
    if is_setting or answer.role != "assistant" or answer.reasoning:
        return answer
    text = read_text(cell, column)
    if tagged := re.fullmatch(r"\s*<think>(.*)</think>\s*", text, re.DOTALL):
        text = tagged[1].strip()
    if not text.strip() or text.strip().lower() in _SWITCHES:
        return answer
    if "</think>" in answer.content or contains(answer.content, text):
        return answer
    return dataclasses.replace(answer, reasoning=text)


def _turns_in_cell(template: Template, cells: dict[str, Any]) -> dict[str, Any]:
    """Return ``{column: turns}`` if the template's only cell holds turns as text, else ``{}``."""
    column = template.fields[0].column
    cell = cells.get(column)
    if len(template.parts) == 1 and isinstance(cell, str) and cell.startswith("[{"):
        with contextlib.suppress(BadRow):
            if is_turns(turns := parse_cell(cell)):
                return {column: turns}
    return {}


def _is_pair(item: Any, only_text: bool) -> bool:
    if isinstance(item, dict):
        keys = {normalised(str(key)) for key in item}
        return bool(keys & set(column_names.PROMPTS) and keys & set(column_names.ANSWERS))
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    return is_pair and (not only_text or type(item[0]) is str)
