"""Taking the user's text and locations out of what a shared page is drawn from.

KFP's artifact bucket has more readers than a dataset has. Figures, fingerprints and the names of
metrics stay. So do the published name, and a model that is named by its Hub repository.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kfp_finetune.evaluation.verdict import weaknesses
from kfp_finetune.records import Breakdown, Check, Origin, Result, Search, Training
from kfp_finetune.report.rows import Rows
from kfp_finetune.settings import Settings
from kfp_finetune.settings.base import choices
from kfp_finetune.settings.metrics import BUILT_IN

HIDDEN = "(not shown)"


def of_result(result: Result) -> Result:
    """Return the result with a verdict of its checks alone, since its own may name a location."""
    checks = list(map(_check, result.checks))
    deciding = [check for check in checks if check.outcome != "passed"]
    deciding = deciding or checks[: 1 if result.previous else 0] + checks[-1:]
    sentences = [*(check.finding for check in deciding), *weaknesses(result.breakdown)]
    # An evaluation may call the other model by its location.
    other = {"against": "the other model"} if "against" in result.inputs else {}
    comparisons = [each.model_copy(update={"error": "", **other}) for each in result.comparisons]
    changes = result.data_changes
    if changes:
        kinds = ("added", "changed", "removed")
        changes = changes.model_copy(update={k: [HIDDEN] * len(getattr(changes, k)) for k in kinds})
    update = {
        "verdict": " ".join(sentences),
        "checks": checks,
        "comparisons": comparisons,
        "breakdown": _breakdown(result.breakdown),
        "metric_errors": dict.fromkeys(result.metric_errors, ""),
        "inputs": {
            name: _origin(origin, is_model=name in ("model", "against"))
            for name, origin in result.inputs.items()
        },
        "mix": [each.model_copy(update={"dataset": _origin(each.dataset)}) for each in result.mix],
        "settings": _settings(result.settings),
        "published": None,
        "data_changes": changes,
    }
    return result.model_copy(update=update)


def of_rows(rows: Rows) -> Rows:
    """Return only the counts."""
    return replace(rows, shown=[], classes={})


def of_training(training: Training) -> Training:
    """Return the record without sample rows, files, or causes that may name a column."""
    dropped = sum(training.data.dropped.values())
    training = training.without_rows()
    data = training.data.model_copy(
        update={"files": [], "dropped": {"any cause": dropped} if dropped else {}}
    )
    adapter = training.init_adapter and _origin(training.init_adapter, is_model=True)
    return training.model_copy(update={"data": data, "init_adapter": adapter})


def of_search(search: Search) -> Search:
    """Return the trials without their errors, and without values such as a system prompt."""
    trials = []
    for trial in search.trials:
        public = _settings(trial.settings)
        values = {name: text if name in public else HIDDEN for name, text in trial.values.items()}
        trials.append(trial.model_copy(update={"values": values, "message": ""}))
    return search.model_copy(update={"trials": trials})


def _check(check: Check) -> Check:
    """A floor may name a class, and the reason why two models do not compare is any error."""
    name = check.name
    finding = re.sub(r"(?s)^(It cannot be compared with .*?\.) .*", r"\1", check.finding)
    if floor := re.match(r"(?s)f1\[.+\]", name):
        name, finding = (text.replace(floor[0], "f1[a class]") for text in (name, finding))
    return check.model_copy(update={"name": name, "finding": finding})


def _breakdown(breakdown: Breakdown) -> Breakdown:
    classes, tools = enumerate(breakdown.classes, 1), enumerate(breakdown.tools, 1)
    return Breakdown(
        classes=[each.model_copy(update={"label": f"class {n}"}) for n, each in classes],
        invented_rows=breakdown.invented_rows,
        fields={f"field {n}": share for n, share in enumerate(breakdown.fields.values(), 1)},
        tools=[each.model_copy(update={"name": f"tool {n}"}) for n, each in tools],
        unwanted_calls=breakdown.unwanted_calls,
    )


def _origin(origin: Origin, *, is_model: bool = False) -> Origin:
    is_public = is_model and origin.uri.startswith(("hf://", "published:"))
    return origin if is_public else Origin(uri="", fingerprint=origin.fingerprint)


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers, switches, choices and built-in metrics. Other text may be private."""
    fields = Settings.model_fields
    return {
        name: value
        for name, value in values.items()
        if name in fields
        and (isinstance(value, int | float) or value in (*choices(fields[name]), *BUILT_IN))
    }
