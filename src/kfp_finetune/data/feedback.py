"""Telling the answers that got a thumbs-down, which must never be imitated."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from kfp_finetune.data.column_names import FEEDBACK, usual_form
from kfp_finetune.data.files.source import LeftOut, WrongColumns

AMBIGUOUS_COLUMNS = ("label", "rating", "vote")
"""A column with one of these names may as well hold the class or the score of its prompt."""

_SURELY_DOWN = frozenset({"false", "thumbs_down", "thumb_down", "thumbsdown", "👎"})
_DOWN = _SURELY_DOWN | {
    "0", "-1", "no", "down", "downvote", "bad", "dislike", "disliked", "rejected", "undesirable",
}  # fmt: skip
_UP = frozenset({
    "true", "thumbs_up", "thumb_up", "thumbsup", "👍", "1", "+1", "yes", "up", "upvote", "good",
    "like", "liked", "accepted", "chosen", "desirable",
})  # fmt: skip
_UNRATED = ("", "none", "null", "nan")
_COMPARED_ANSWERS = 50


class ClassName(str):
    """A label that reads like a thumbs-down, but whose column shows that it names a class."""

    __slots__ = ()


def word(cell: Any) -> str:
    """Return a label in one spelling, so that false, FALSE and "False" are the same."""
    if isinstance(cell, dict):  # Such as {"rating": "down", "comment": "..."}.
        cell = next((cell[key] for key in (*FEEDBACK, "value") if key in cell), None)
    said = str(cell).strip().lower().removesuffix(".0")
    return said.replace(" ", "_").replace("thumbs-", "thumbs_")


def is_thumbs_down(name: str, value: Any) -> bool:
    """Whether a value is a thumbs-down in a column or a field for feedback."""
    said = word(value)
    if name == "thumbs_down":
        return said in ("true", "1", "yes")
    return said in _DOWN or (said == "negative" and name != "label")


def require_no_thumbs_down(column: str, cell: Any, *, is_sure: bool) -> None:
    """Leave a row out if this cell of it is a thumbs-down.

    Unless the column ``is_sure`` to judge the answer, a value such as 0 refuses the row instead.
    """
    if isinstance(cell, ClassName) or not is_thumbs_down(usual_form(column), cell):
        return
    if not is_sure and word(cell) not in _SURELY_DOWN:
        raise WrongColumns(
            f"the column {column} may hold a thumbs-down or a class. Set --extra-columns "
            f"feedback={column} to leave such rows out, or --extra-columns feedback= to learn them"
        )
    raise thumbs_down(column)


def thumbs_down(column: str) -> LeftOut:
    """Return the cause for which a row with a bad answer is left out of an imitation."""
    return LeftOut(
        f"the answer has a thumbs-down label (in {column}). It would be imitated, whereas "
        "training_objective=kto learns to avoid such answers. Set --extra-columns "
        "feedback= if the column means something else"
    )


def read_label(columns: tuple[str, ...], cells: dict[str, Any], good_label: str) -> bool:
    """Return whether a record's feedback says that its answer is good.

    Raises:
        BadRow: if the record has no feedback, or one that is neither good nor bad.
    """
    if not columns:
        raise WrongColumns(
            "the row has no label that says whether its answer is good. Name that column with "
            "--extra-columns feedback=COLUMN"
        )
    votes = set()
    for column in columns:
        name, cell = usual_form(column), cells[column]
        if (said := word(cell)) in _UNRATED:
            continue
        if good_label:
            votes.add(said == word(good_label))
        elif said in _UP or said in _DOWN or said in ("positive", "negative"):
            votes.add(not (is_thumbs_down(name, cell) or said == "negative"))
        else:
            raise WrongColumns(
                f"the label in {column} is neither a thumbs-up nor a thumbs-down. Name the value "
                "that marks a good answer with --good-label"
            )
    if not votes:
        raise LeftOut(f"the answer has no label (in {columns[0]})")
    if len(votes) > 1:
        raise WrongColumns(
            f"the labels in {' and '.join(columns)} disagree. Choose one column with "
            "--extra-columns feedback=COLUMN"
        )
    return votes.pop()


def class_names(rows: Iterable[tuple[Any, Callable[[], str | None]]]) -> frozenset[str]:
    """Return the words for a thumbs-down that, in this column, are only the names of classes.

    That is so if the column has other values too, as 0, 1 and 2, or if it merely restates the
    answer, as when every answer is "negative" or "positive".

    Args:
        rows: Each row's label, and a function that gives its answer if it has a usable one.
    """
    counts: Counter[str] = Counter()
    answers: defaultdict[str, set[str]] = defaultdict(set)
    for cell, answer in rows:
        if (said := word(cell)) in _UNRATED:
            continue
        if said not in _DOWN and said not in _UP:
            return _DOWN - _SURELY_DOWN
        counts[said] += 1
        if counts[said] <= _COMPARED_ANSWERS and (text := answer()):
            answers[said].add(text)
        if said in ("true", "false") and len(answers[said]) > 1:
            return frozenset()  # No later row can change the result.
    distinct = set().union(*answers.values())
    restates = all(len(each) == 1 for each in answers.values()) and len(distinct) == len(counts)
    # Numbers are the usual way to store classes. Words count as classes only beside short answers.
    is_like_classes = counts.keys() <= {"0", "1", "-1"} or all(" " not in a for a in distinct)
    has_repeats = 1 < len(counts) < counts.total()
    if restates and is_like_classes and has_repeats:
        return _DOWN
    return frozenset({"0"} if "-1" in counts else ())  # Between -1 and 1, 0 is no vote.
