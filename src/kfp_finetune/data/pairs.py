"""Reading a record that has a chosen and a rejected answer.

Datasets differ in where they keep the prompt: in columns of its own, or at the start of both
answers. A record is first brought into the former shape, and then read by the usual layouts.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any

from kfp_finetune.data import column_names as usual
from kfp_finetune.data.cells import parse_cell
from kfp_finetune.data.column_names import usual_form
from kfp_finetune.data.columns import find_layout, named_column
from kfp_finetune.data.fields import Field, Template
from kfp_finetune.data.files.source import BadRow, LeftOut, WrongColumns
from kfp_finetune.data.layouts import Layout
from kfp_finetune.data.turn_forms import is_turns
from kfp_finetune.settings import DataSettings

Cells = dict[str, Any]

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
"""Starts a turn in the transcripts of Anthropic's HH dataset."""
_HOLDS_TURNS = re.compile(r"""\[\s*\{|\{\s*["'](role|from|content|value|messages)["']""")
_PROMPT_COLUMNS = frozenset({*usual.PROMPTS, *usual.CONVERSATIONS, *usual.OTHER_CONVERSATIONS})
_NO_PROMPT = re.compile(r"(^|_)(u?u?id|source|split|model|category|system|tools)($|_)")


def pair_columns(columns: tuple[str, ...], settings: DataSettings) -> tuple[str, str]:
    """Return the columns of the chosen and of the rejected answer."""

    def find(setting: str, given: str, names: Iterable[str]) -> str | None:
        if given:
            return named_column(columns, setting, given)
        return next((c for name in names for c in columns if usual_form(c) == name), None)

    chosen = find("response_column", settings.response_column, usual.CHOSEN)
    rejected = find("extra_columns", settings.extra_columns.get("rejected", ""), usual.REJECTED)
    if not chosen or not rejected or chosen == rejected:
        raise WrongColumns(
            "the row has no pair of a chosen and a rejected answer. Name them with "
            "--prompt-column P --response-column CHOSEN --extra-columns rejected=REJECTED, or set "
            "training_objective=kto for single answers with a label"
        )
    return chosen, rejected


def with_separate_prompt(cells: Cells, pair: tuple[str, str], *, is_named: bool) -> Cells:
    """Return a record whose two answers do not repeat the prompt. A named prompt stays as it is."""
    cells = {
        name: _structure(cell) if name in pair or usual_form(name) in _PROMPT_COLUMNS else cell
        for name, cell in cells.items()
    }
    if isinstance(request := cells.get("input"), dict) and "messages" in request:  # OpenAI's form.
        cells = {name: cell for name, cell in cells.items() if name != "input"} | request
    chosen, rejected = (cells[name] for name in pair)
    prompts = [name for name in cells if usual_form(name) in _PROMPT_COLUMNS and name not in pair]
    if _has_prompt(chosen) and _has_prompt(rejected):
        start = _first_difference(chosen, rejected)
        prompt = {"messages": chosen[:start]}
        if is_named and start > 1 and chosen[:start] not in cells.values():
            raise WrongColumns(
                "the two answers begin with a conversation, whose earlier turns a named prompt "
                "would lose. Name no columns, and that conversation is the prompt"
            )
    elif isinstance(chosen, str) and isinstance(rejected, str) and not (prompts or is_named):
        shared = re.match(r"(?s).*\s", os.path.commonprefix([chosen, rejected]))  # noqa: RUF071
        if not shared or any(_may_be_prompt(n, c) for n, c in cells.items() if n not in pair):
            raise WrongColumns(_no_prompt(pair))
        start, prompt = shared.end(), {"prompt": shared[0].rstrip()}
    else:
        return cells
    answers = dict(zip(pair, (chosen[start:], rejected[start:]), strict=True))
    if is_named:
        return cells | answers
    return {name: cell for name, cell in cells.items() if name not in prompts} | prompt | answers


def pair_layout(columns: tuple[str, ...], settings: DataSettings) -> Layout:
    """Find the layout of a record that :func:`with_separate_prompt` has returned."""
    pair = pair_columns(columns, settings)
    # In such data, a label or a reasoning is that of the judge who chose.
    extras = {"feedback": "", "reasoning": ""} | settings.extra_columns
    extras.pop("rejected", None)
    changes: dict[str, object] = {"extra_columns": extras}
    unused = [c for c in columns if c not in pair and usual_form(c) in usual.ANSWERS]
    if settings.names_columns:
        changes["response_column"], unused = pair[0], []
        names = tuple(column for column in columns if column != pair[1])
    else:
        answer = usual.usual_answer(columns)
        names = (*(column for column in columns if column not in (*pair, *unused)), answer)
    try:
        layout = find_layout(names, settings.model_copy(update=changes))
    except WrongColumns as cause:
        if settings.names_columns:
            raise
        raise WrongColumns(_no_prompt(pair)) from cause
    chosen, rejected = (Template((Field(column),)) for column in pair)
    return dataclasses.replace(
        layout,
        messages=None,
        answers=(),
        prompt=layout.prompt or Template((Field(str(layout.messages)),)),
        response=chosen,
        rejected=rejected,
        ignored=tuple(sorted([*layout.ignored, *unused])),
    )


def _no_prompt(pair: tuple[str, str]) -> str:
    return (
        f"no column beside {pair[0]} and {pair[1]} is recognised as the prompt. Name it with "
        "--training-objective dpo --prompt-column COLUMN. If both begin with it, remove the other "
        "columns of text"
    )


def _may_be_prompt(name: str, cell: Any) -> bool:
    """Two answers may begin alike by chance, so that is the prompt only if nothing else can be."""
    is_text = isinstance(cell, str | list | dict) and any(map(str.isalpha, str(cell)))
    return is_text and not _NO_PROMPT.search(usual_form(name))


def _structure(cell: Any) -> Any:
    """Parse a text that holds turns, as JSON or as a transcript. Return any other cell as it is."""
    if not isinstance(cell, str):
        return cell
    if _HOLDS_TURNS.match(cell):
        with contextlib.suppress(BadRow):
            parsed = parse_cell(cell)
            is_request = isinstance(parsed, dict) and "messages" in parsed
            if is_request or is_turns([parsed] if isinstance(parsed, dict) else parsed):
                return parsed
    if not (_SPEAKER.match(cell) and "\n\nAssistant:" in cell):
        return cell
    _, *parts = _SPEAKER.split(cell)
    said = zip(parts[::2], parts[1::2], strict=True)
    turns = [{"role": speaker.lower(), "content": text.strip()} for speaker, text in said]
    return turns if turns[-1]["content"] else turns[:-1]  # A prompt ends on an open turn.


def _has_prompt(answer: Any) -> bool:
    return is_turns(answer) and any(_speaker(turn) in ("user", "human") for turn in answer)


def _speaker(turn: Cells) -> str:
    return str(turn.get("role") or turn.get("from")).lower()


def _first_difference(chosen: list[Cells], rejected: list[Cells]) -> int:
    """Return the index of the turn at which two conversations part."""
    if chosen == rejected:
        raise LeftOut("the chosen and the rejected answer are the same")
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            if _speaker(one) not in usual.ASSISTANTS or _speaker(other) not in usual.ASSISTANTS:
                raise BadRow("the chosen and the rejected answer have different prompts")
            return index
    raise BadRow("one side of the pair only continues the other, so it has no answer of its own")
