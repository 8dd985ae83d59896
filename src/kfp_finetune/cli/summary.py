"""Formatting a run's result for a terminal."""

from collections.abc import Collection

from kfp_finetune.records import Result


def summary(result: Result, folder: object, names: Collection[str]) -> str:
    """Summarise a result in a few lines. ``names`` are the files in its output ``folder``."""
    base, tuned = result.base, result.tuned
    early = result.stop_reason == "early_stopping"
    ending = f"{'stopped early after' if early else 'ran'} {result.steps} steps"
    story = f"{result.status.capitalize()}: {ending}; the best was step {result.best_step}."
    lines = [
        "",
        f"Unchanged. {result.verdict}" if result.status == "unchanged" else story,
        f"  {'':<14}{'base':>10}{'tuned':>10}",
        f"  {'loss':<14}{base.loss:>10.4f}{tuned.loss:>10.4f}  on {result.eval_rows} held-out rows",
        f"  {'perplexity':<14}{base.perplexity:>10.5g}{tuned.perplexity:>10.5g}",
    ]
    if result.generated_rows:
        lines.append(
            f"  {'exact match':<14}{base.exact_match:>10.3f}{tuned.exact_match:>10.3f}"
            f"  on {result.generated_rows} of them"
        )
    for name, value in tuned.metrics.items():
        lines.append(f"  {name:<14}{base.metrics[name]:>10.4g}{value:>10.4g}")
    if result.trials:
        varied = ", ".join(f"{name}={result.settings[name]}" for name in result.trials[0].values)
        lines.append(f"  {'best of ' + str(len(result.trials)):<14}{varied}")
    if result.published:
        lines.append(f"  {'published':<14}{result.published}")
    exports = ("rejected",) if result.status == "rejected" else ("model", "adapter")
    for name in (*exports, "report.html"):
        if name in names:
            lines.append(f"  {name.removesuffix('.html'):<14}{folder}/{name}")
    return "\n".join(lines)
