"""Formatting the result of a run or of an evaluation for a terminal."""

import unicodedata
from collections.abc import Collection, Iterator

from kfp_finetune.core.logs import figure
from kfp_finetune.records import SET_ASIDE, Change, Result
from kfp_finetune.settings.training import OUTSIDE_TRAINERS

_WEAKEST = 3
_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")
"""The Unicode categories that can move a terminal's cursor, or reorder or hide its text."""

Line = tuple[str, str]
"""A heading and its text."""


def summary(result: Result, folder: object, names: Collection[str]) -> str:
    """Summarise a result in a few lines.

    ``names`` are the files in its output ``folder``, or empty if that cannot be read from here.
    """
    verdict, *warnings = result.verdict.split(" Beware: ")
    opening = [f"{result.status.capitalize()}: {verdict}" if result.steps else verdict]
    opening += [f"Beware: {warning}" for warning in warnings]
    table = [*_metrics(result), *_details(result), *_places(result, folder, names)]
    width = max(len(heading) for heading, _ in table)
    lines = ["", *opening, ""] if any(opening) else [""]
    lines += [f"  {heading:<{width}}  {text}" for heading, text in table]
    return "\n".join(_harmless(line.rstrip()) for line in lines)


def _metrics(result: Result) -> Iterator[Line]:
    models = {role: scores.figures() for role, scores in result.models().items()}
    leading = result.comparisons[0] if result.comparisons else None
    changes = {change.metric: change for change in leading.changes} if leading else {}
    title = ""
    if leading:
        rows = ", on its own rows" if leading.rows == "own" else ""
        title = f"change from {leading.against}{rows}"
    yield "", "".join(f"{role:>11}" for role in models) + f"  {title}"
    for name in dict.fromkeys(name for figures in models.values() for name in figures):
        cells = (figure(each[name]) if name in each else "-" for each in models.values())
        yield name, "".join(f"{cell:>11}" for cell in cells) + f"  {_outcome(changes.get(name))}"
    yield "", ""
    for comparison in result.comparisons:
        for change in comparison.changes if comparison.rows == "benchmarks" else ():
            figures = f"{figure(change.after)} against {figure(change.before)}"
            yield change.metric, f"{figures} for {comparison.against}: {_outcome(change)}"


def _outcome(change: Change | None) -> str:
    if not change:
        return ""
    text: str = change.outcome
    if change.low is not None and change.high is not None:
        text += f" ({figure(change.low, '+')} to {figure(change.high, '+')})"
    if change.prompts_needed:
        text += f"; needs about {change.prompts_needed:,} prompts"
    return text


def _details(result: Result) -> Iterator[Line]:
    weak = [each for each in result.breakdown.classes if each.f1 < 1][:_WEAKEST]
    for number, each in enumerate(weak):
        label = each.label if len(each.label) <= 60 else f"{each.label[:57]}..."
        rows = f"{each.rows:,} row{'s' * (each.rows != 1)}"
        yield "" if number else "weakest", f"F1 {each.f1:.2f} on {rows}: {label}"
    yield "rows", f"{result.eval_rows:,}{' held out' if result.steps else ''}"
    if result.steps and result.settings.get("backend") in OUTSIDE_TRAINERS:
        yield "training", f"by backend={result.settings['backend']}"
    elif result.steps:
        ending = "stopped early after" if result.stop_reason == "early_stopping" else "ran"
        yield "training", f"{ending} {result.steps} steps; the best was step {result.best_step}"
    if result.trials:
        varied = (f"{name}={result.settings[name]}" for name in result.trials[0].values)
        yield f"best of {len(result.trials)}", ", ".join(varied)
    if result.data_changes:
        yield "data", str(result.data_changes)
    if result.gguf:
        yield "gguf check", str(result.gguf)


def _places(result: Result, folder: object, names: Collection[str]) -> Iterator[Line]:
    aside = SET_ASIDE.get(result.status) if result.steps else None
    export = "adapter" if result.settings.get("export") == "adapter" else "model"
    names = names or {"report.html", *([aside or export] if result.best_step else [])}
    if result.published:
        yield "published" if result.status == "succeeded" else "current", result.published
    if aside and aside in names:
        yield "new model", f"{folder}/{aside}"
    for name in ("model", "adapter", "gguf") if result.steps else ():
        if name in names:
            yield f"old {name}" if aside else name, f"{folder}/{name}"
    for name in ("predictions.jsonl", "report.html"):
        if name in names:
            yield name.partition(".")[0], f"{folder}/{name}"


def _harmless(text: str) -> str:
    """Write control characters as escapes, since a label or a file name may hold any."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE else c for c in text)
