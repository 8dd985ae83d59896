"""Translating a Unix cron line into KFP's, which starts with seconds and has no weekday 7."""

import re

from kfp_finetune.errors import SettingsError

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = (
    ("second", 0, 59, ()),
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day of the month", 1, 31, ()),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 7, _DAYS),
)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def kfp_cron(cron: str) -> str:
    """Validate a cron line, and translate it. A line with six fields starts with seconds."""
    fields = _NICKNAMES.get(cron.strip(), cron).lower().split()
    if len(fields) not in (5, 6):
        raise SettingsError(
            f"cron is {cron!r}, but it must have five fields (minute, hour, day, month, weekday), "
            "as in '0 2 * * *' for 02:00 UTC."
        )
    fields = ["0", *fields][-6:]
    *_, days = [_values(text, *field) for text, field in zip(fields, _FIELDS, strict=True)]
    if not fields[-1].startswith("*"):  # A star stays, as it affects how day and weekday combine.
        fields[-1] = ",".join(map(str, sorted({day % 7 for day in days})))
    return " ".join(fields)


def _values(text: str, what: str, low: int, high: int, names: tuple[str, ...]) -> set[int]:
    """Return the values that one field selects."""
    invalid = SettingsError(f"cron has {text!r} as its {what}, which runs from {low} to {high}.")
    values = set[int]()
    numbered = re.sub(
        "[a-z]+", lambda m: str(low + names.index(m[0])) if m[0] in names else m[0], text
    )
    for part in numbered.split(","):
        found = re.fullmatch(r"(?:\*|(\d+)(?:-(\d+))?)(?:/([1-9]\d*))?", part)
        if not found:
            raise invalid
        start, end, step = found.groups()
        first = int(start or low)
        is_single_value = start and not end and not step
        last = first if is_single_value else int(end or high)
        if names == _DAYS and first > 0 and last == 0:  # As in fri-sun.
            last = 7
        if not low <= first <= last <= high:
            raise invalid
        values.update(range(first, last + 1, int(step or 1)))
    return values
