"""Finding the layout of a record from the names of its columns and from the settings."""

import dataclasses
from collections.abc import Iterable

from kfp_finetune.data import column_names as usual
from kfp_finetune.data.column_names import normalised, usual_form
from kfp_finetune.data.feedback import AMBIGUOUS_COLUMNS
from kfp_finetune.data.fields import AlpacaPrompt, Field, Template
from kfp_finetune.data.files.source import WrongColumns
from kfp_finetune.data.layouts import NAME_THE_COLUMNS, Layout
from kfp_finetune.errors import suggestion
from kfp_finetune.settings import DataSettings
from kfp_finetune.settings.data import ALPACA_TEMPLATE

_USUAL_NAMES = {
    "system": usual.SYSTEM,
    "tools": usual.TOOLS,
    "history": usual.HISTORY,
    "reasoning": usual.REASONING,
    "context": usual.CONTEXT,
    "feedback": usual.FEEDBACK,
}
_OFTEN_METADATA = ("user", "human", "request")
"""These may hold an id. They are a prompt only beside a lone answer, or the other speaker."""


def find_layout(
    columns: tuple[str, ...], settings: DataSettings, optional: tuple[str, ...] = ()
) -> Layout:
    """Find the layout of a record's columns, ignoring letter case and surrounding spaces.

    Args:
        columns: The record's column names.
        settings: The columns that the user has named, if any.
        optional: Partition columns. They never make a lone text column ambiguous.
    """
    names = _ColumnLookup((*columns, *optional))
    if settings.text_column:
        layout = Layout(text=names.field("text_column", settings.text_column))
    elif settings.names_columns:
        layout = Layout(
            prompt=names.template("prompt", settings), response=names.template("response", settings)
        )
        if layout.prompt == layout.response:
            raise WrongColumns(
                f"prompt_column and response_column both mean {layout.prompt}. Correct one"
            )
    else:
        layout = _usual_layout(names, set(columns) - set(optional))

    templates = filter(None, (layout.prompt, layout.response))
    used = {field.column for template in templates for field in template.fields}
    used |= {layout.text.column if layout.text else "", layout.messages or ""}
    used |= {layout.instances or ""}
    for column in () if settings.names_columns else columns:
        first = names.by_key.get(normalised(column), column)
        if first != column and first in used:
            raise WrongColumns(f"the columns {first!r} and {column!r} have one name. Rename one")
    unused = [column for column in names.by_key.values() if column not in used]
    if layout.text:
        return dataclasses.replace(layout, ignored=tuple(sorted(unused)))
    return _with_other_columns(layout, unused, set(columns), names, settings)


def named_column(columns: tuple[str, ...], setting: str, name: str) -> str:
    """Return the column that a setting names, which must be a whole one."""
    field = _ColumnLookup(columns).field(setting, name)
    if field.path:
        raise WrongColumns(f"{setting} names {name!r}, but a pair needs two whole columns")
    return field.column


def _usual_layout(names: "_ColumnLookup", required: set[str]) -> Layout:
    found = names.by_key
    answers = [key for key in usual.ANSWERS if key in found]
    prompts = [key for key in usual.PROMPTS if key in found and key not in _OFTEN_METADATA]
    if not prompts and (len(required) == 2 or found.keys() & {"assistant", "bot", "gpt"}):
        prompts = [key for key in _OFTEN_METADATA if key in found]
    if key := next((key for key in usual.CONVERSATIONS if key in found), None):
        return Layout(messages=found[key])
    if "instruction" in found and "output" not in found and "instances" in found:
        return _pair_layout([found["instruction"], "input"], "output", found["instances"])
    pairs = [("instruction", "output"), *usual.PAIRS]
    if prompts and len(answers) == 1:
        pairs.append((prompts[0], answers[0]))
    for prompt, answer in pairs:
        if prompt in found and answer in found:
            keys = (prompt, "input") if prompt == "instruction" else (prompt,)
            return _pair_layout([found[key] for key in keys if key in found], found[answer])
    if key := next((key for key in usual.OTHER_CONVERSATIONS if key in found), None):
        return Layout(messages=found[key])
    if "text" in found and required <= {found["text"]}:
        return Layout(text=Field(found["text"]))
    is_ambiguous = "text" in found or (prompts and answers)
    doubt = "are ambiguous" if is_ambiguous else "are not ones that are recognised"
    raise WrongColumns(f"the columns ({names}) {doubt}. {NAME_THE_COLUMNS}")


def _pair_layout(prompt: list[str], response: str, instances: str | None = None) -> Layout:
    return Layout(
        prompt=Template(tuple(map(Field, prompt))),
        response=Template((Field(response),)),
        instances=instances,
    )


def _with_other_columns(
    layout: Layout,
    unused: list[str],
    in_file: set[str],
    names: "_ColumnLookup",
    settings: DataSettings,
) -> Layout:
    """Give the remaining columns their roles: by ``extra_columns``, or else by their names.

    Beside columns that the user has named, a name alone never adds text to a row. A column called
    ``system`` may hold anything there, even the label.
    """
    is_named = settings.names_columns
    given = {
        role: names.extra(role, name) if name else ()
        for role, name in settings.extra_columns.items()
    }
    taken = {column for columns in given.values() for column in columns}
    free = {usual_form(column): column for column in unused if column not in taken}
    own = {key: column for key, column in free.items() if column in in_file}

    def among(keys: Iterable[str], columns: dict[str, str] = own) -> tuple[str, ...]:
        return tuple(columns[key] for key in keys if key in columns)

    found = {role: among(keys) for role, keys in _USUAL_NAMES.items()}
    found["feedback"] = among(usual.FEEDBACK, free)  # Spark may have partitioned by it.
    answers = among((*usual.ANSWERS, *usual.CHOSEN)) if layout.messages else ()
    if layout.messages:
        # Beside whole turns, a column such as reasoning is more often a grader's.
        found["reasoning"] = found["reasoning"] if answers else among(usual.TURN_REASONING)
    found["context"], doubtful = ((), ()) if is_named else _context_columns(layout, own)
    if settings.extra_columns.get("context") == "":
        doubtful = ()
    elif "context" in given:
        given["context"] = found["context"] + given["context"]
    media = {c: match for key, c in own.items() if (match := usual.MEDIA.fullmatch(key))}
    found["media"] = tuple(c for c, match in media.items() if not (is_named and match["link"]))
    found["media"] += () if is_named else among([usual.FILE_NAME])

    warnings = []
    for role in ("system", "reasoning") if is_named else ():
        if role not in given and found[role]:
            column = found[role][0]
            warnings.append(
                f"The column {column} is not read, because the prompt and the answer are named. "
                f"To read it, set --extra-columns {role}={column}."
            )
        found[role] = ()
    by_content = [c for role in ("tools", "history") if is_named for c in found[role]]
    # Beside a review and its reply, a label of 0 may as well be the review's class.
    if is_named and not _has_usual_names(layout):
        by_content += () if "feedback" in given else among(AMBIGUOUS_COLUMNS, free)
    by_content += found["history"] if layout.messages else ()
    roles = found | given
    single = {role: roles[role][:1] for role in ("system", "history", "reasoning")}
    read = {column for columns in (roles | single).values() for column in columns}
    ignored = tuple(sorted(set(unused) - read - set(answers)))
    return dataclasses.replace(
        layout,
        answers=answers,
        system=next(iter(roles["system"]), None),
        tools=roles["tools"],
        history=next(iter(roles["history"]), None),
        reasoning=next(iter(roles["reasoning"]), None),
        context=roles["context"],
        feedback=roles["feedback"],
        doubtful=doubtful,
        media=None if settings.extra_columns.get("media") == "" else roles["media"],
        by_content=tuple(by_content),
        ignored=ignored,
        warnings=tuple(warnings),
    )


def _has_usual_names(layout: Layout) -> bool:
    sides = (
        (layout.prompt, (*usual.PROMPTS, *usual.CONVERSATIONS)),
        (layout.response, usual.ANSWERS),
    )
    return all(side and usual_form(side.fields[0].column) in names for side, names in sides)


def _context_columns(
    layout: Layout, unused: dict[str, str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the columns that join the prompt, and those that only may belong to it."""
    joining = [*usual.CONTEXT]
    settled = (*usual.CONTEXT, *usual.DOCUMENTS, *usual.SYSTEM)
    doubtful = [key for key in unused if usual.MAYBE_CONTEXT.fullmatch(key) and key not in settled]
    doubtful += (*usual.DOCUMENTS, "instructions")
    if unused.keys() >= {"a", "b", "c"}:  # The choices of a multiple-choice question.
        doubtful += ["a", "b", "c"]
    if not layout.prompt:
        doubtful, joining = ["instruction", "input", *joining, *doubtful], []
    else:
        questions = [key for key in usual.QUESTIONS if key in unused and key not in _OFTEN_METADATA]
        # Of two questions, one may be the answer, as an SQL query is.
        own = usual_form(layout.prompt.fields[0].column)
        has_rival = len(questions) > 1 or own in usual.QUESTIONS
        doubtful += questions if has_rival else []
        if not (own == "instruction" and usual_form(str(layout.response)) == "output"):
            doubtful.append("text")  # In Alpaca's layout it is the whole row, ready-made.
        others = [key for key in usual.PROMPTS if key not in usual.QUESTIONS or key in questions]
        joining = [key for key in (*others, *joining) if key not in doubtful]
    return (
        tuple(unused[key] for key in joining if key in unused),
        tuple(unused[key] for key in doubtful if key in unused),
    )


class _ColumnLookup:
    """Looks up the names that the settings give among a record's columns."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns = dict.fromkeys(columns)
        self.by_key = {
            normalised(column): column for column in reversed(columns) if normalised(column)
        }

    def __str__(self) -> str:
        # In a file without a header the "names" are training text, so show only their start.
        shown = list(self._columns)[:30]
        return ", ".join(name if len(name) <= 40 else f"{name[:20]}..." for name in shown)

    def field(self, setting: str, name: str) -> Field:
        first, *path = name.split(".")
        for wanted, rest in ((name, []), (first, path)):
            if column := self._column(wanted):
                return Field(column, tuple(rest))
        raise self._missing(setting, name)

    def template(self, side: str, settings: DataSettings) -> Template:
        if column := getattr(settings, f"{side}_column"):
            return Template((self.field(f"{side}_column", column),))
        setting = f"{side}_template"
        if (text := getattr(settings, setting)) == ALPACA_TEMPLATE:
            names = ("instruction", "input") if self._column("input") else ("instruction",)
            return AlpacaPrompt(tuple(self.field(setting, name) for name in names))
        return Template.parse(text, lambda name: self.field(setting, name))

    def extra(self, role: str, name: str) -> tuple[str, ...]:
        """Find a column of ``extra_columns``. Rows may lack one whose name cannot be a typo."""
        if column := self._column(name):
            return (column,)
        if usual_form(name) in _USUAL_NAMES.get(role, ()):
            return ()
        raise self._missing("extra_columns", name)

    def _column(self, name: str) -> str | None:
        return name if name in self._columns else self.by_key.get(normalised(name))

    def _missing(self, setting: str, name: str) -> WrongColumns:
        return WrongColumns(
            f"{setting} names {name!r}, but the columns are: {self}."
            f"{suggestion(name, self._columns)} Correct {setting}"
        )
