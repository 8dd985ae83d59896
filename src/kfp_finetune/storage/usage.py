"""The kinds and names of store entries, and the record of when each was last used."""

import re
from typing import Literal, get_args

from kfp_finetune.records import Record

EntryKind = Literal[
    "models", "tokenizers", "adapters", "datasets", "parts", "prepared", "scores", "searches",
    "trainings", "exports", "recipes", "evaluations", "benchmarks", "gates", "reports", "ggufs",
]  # fmt: skip
"""The subfolders of the store that hold entries. Pruning looks only in these, so ``Store.entry``
takes this type: mypy rejects a new kind until it is listed here."""
KINDS: tuple[EntryKind, ...] = get_args(EntryKind)

ENTRY = r"[a-z]+/[0-9a-f]{24}"
"""Matches an entry's name, which is its path in the store: ``<kind>/<digest of its key>``."""
USED = "used"
RUNS = "runs"


class Use(Record):
    """When an entry was last asked for, and the entries that it is made from."""

    file_name = "use.json"

    time: float
    needs: list[str] = []  # noqa: RUF012


def entry_names(paths: list[str], suffix: str = "") -> set[str]:
    """Return the names of the entries that contain the given paths in the store.

    With a ``suffix`` such as ``.partial``, only the paths under ``<entry><suffix>`` count.
    """
    pattern = re.compile(rf"({ENTRY}){re.escape(suffix)}(/|$)")
    return {found[1] for path in paths if (found := pattern.match(path))}
