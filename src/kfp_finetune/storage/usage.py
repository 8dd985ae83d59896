"""The note that the store keeps of each entry's use."""

import re

from kfp_finetune.records import Record

ENTRY = r"[a-z]+/[0-9a-f]{24}"
"""An entry's name: its path in the store."""
USED, TRIALS = "used", "trials"
KINDS = (
    "models", "tokenizers", "adapters", "datasets", "parts", "prepared", "searches", "trainings",
    "recipes", "evaluations", "gates", "reports",
)  # fmt: skip


class Use(Record):
    """When an entry was last asked for, and the entries that it is made from."""

    file_name = "use.json"

    time: float
    needs: list[str] = []  # noqa: RUF012


def entry_names(paths: list[str], suffix: str = "") -> set[str]:
    """The entries that some paths in the store lie in, or with a suffix, lie beside."""
    pattern = re.compile(rf"({ENTRY}){re.escape(suffix)}(/|$)")
    return {found[1] for path in paths if (found := pattern.match(path))}
