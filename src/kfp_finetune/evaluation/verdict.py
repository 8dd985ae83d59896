"""The rules that accept, keep or reject. They take plain values, and read no file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kfp_finetune.metrics.metric import MetricSpec
from kfp_finetune.records import (
    Assessment,
    Breakdown,
    Change,
    Check,
    Comparison,
    Gate,
    GgufCheck,
    RewardLog,
    Scores,
    Status,
)
from kfp_finetune.settings import GateSettings, VerdictSettings
from kfp_finetune.settings.metrics import PREFERENCE_ACCURACY, REWARD, Floor

_FAR_RELATIVE, _FAR_ABSOLUTE = 0.25, 0.05
_COLLAPSE = 2.0
"""After this rise in loss, a good answer's tokens are on average seven times less likely."""
_OVERRIDE = "If the change is meant, set compare_published=false for one run."


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Everything that a verdict is based on."""

    assessment: Assessment
    """The exported model, loaded again, against its base."""
    best_step: int
    """0 if no checkpoint beat the model that training started from."""
    initial_loss: float
    """The held-out loss before the first step."""
    initial_score: tuple[str, float] | None = None
    """The name of ``stop_metric`` and its figure then, unless it is the loss."""
    answer_losses: tuple[float, float] | None = None
    """The loss on the good answers under an adapter that preferences have continued, and after."""
    init_adapter: str = ""
    """The location of the adapter that training started from."""
    location: str = ""
    """Where the new model is."""
    leaked_rows: int = 0
    """Evaluation rows that are in the training set too."""
    is_split_by_answer: bool = False
    """Whether the data has so few prompts that they stand on both sides of the split."""
    dropped_rows: int = 0
    """Rows that were bad or too long."""
    cut_rows: int = 0
    rewards: RewardLog | None = None
    gate: Gate | None = None
    gguf: GgufCheck | None = None


@dataclass(frozen=True)
class Verdict:
    """A run's status, the checks that led to it, and the sentences that explain it."""

    status: Status
    checks: list[Check]
    reasons: list[str]


def decide(measured: Measurements, settings: VerdictSettings) -> Verdict:
    """Reject a model that fails a check, and keep the old one if a check is undecided."""
    gate = measured.gate
    if measured.best_step == 0:
        checks = [_no_checkpoint(measured)]
    else:
        checks = [
            *_recorded_checks(gate),
            *_collapse_checks(measured),
            _base_check(measured.assessment, settings),
        ]
    warnings = list(_warnings(measured))
    for outcome, status in (("failed", "rejected"), ("undecided", "kept")):
        if found := [check for check in checks if check.outcome == outcome]:
            advice = dict.fromkeys(check.advice for check in found if check.advice)
            reasons = [*(check.finding for check in found), *advice]
            if status == "kept" and measured.location:
                reasons.append(f"Nothing is replaced; the new model is in {measured.location}.")
            return Verdict(status, checks, reasons + warnings)  # type: ignore[arg-type]
    if gate and gate.same_as:
        same = [f"The model is that of {gate.name} v{gate.same_as}."]
        if gate.current not in (gate.same_as, None):
            way = f"kfp-finetune rollback {gate.name} v{gate.same_as}"
            same.append(f"v{gate.current} stays current; {way} would change that.")
        return Verdict("unchanged", checks, same + warnings)
    if gate and not gate.is_release and gate.output_holds == "this model":
        return Verdict("unchanged", checks, ["The output folder holds this model.", *warnings])
    leading = [check.finding for check in checks if check.name.startswith(("Better", "The same"))]
    return Verdict("succeeded", checks, [*leading, checks[-1].finding, *warnings])


def gate_checks(
    assessment: Assessment,
    comparisons: Sequence[Comparison],
    class_f1: Mapping[str, float],
    settings: GateSettings,
) -> list[Check]:
    """Apply the rules of ``GateSettings``. The checks against incumbents come first."""
    checks = []
    comparisons = [each for each in comparisons if each.rows != "benchmarks"]  # Only floors count.
    undecidable = {each.against for each in comparisons if not each.changes}
    for each in comparisons:
        if each.error:
            checks.append(_not_comparable(each))
        elif each.rows == "guard":
            checks.append(_forgetting_check(each.changes[0], settings.max_forgetting))
        elif each.rows == "own" and each.against not in undecidable:
            sign = MetricSpec(settings.gate_metric).sign
            checks.append(_own_rows_check(each, sign, assessment.own_metric))
        elif each.changes:
            checks.append(_incumbent_check(each))
    checks += floor_checks(settings.floors, assessment.tuned, class_f1)
    if settings.deciding_metric(assessment.own_metric) != assessment.own_metric:
        change = assessment.comparison.changes[0]
        checks.append(
            Check(
                name=f"Not worse than the base model by {change.metric}",
                outcome="failed" if change.outcome == "worse" else "passed",
                finding=describe(change, assessment.comparison),
            )
        )
    return checks


def floor_checks(floors: list[Floor], scores: Scores, class_f1: Mapping[str, float]) -> list[Check]:
    """Apply the conditions of ``require``."""
    return [_floor_check(floor, scores, class_f1) for floor in floors]


def is_far_worse(value: float, other: float, *, sign: int) -> bool:
    """Return whether a figure is worse by more than other rows of one task would explain."""
    return sign * (value - other) > max(_FAR_RELATIVE * abs(other), _FAR_ABSOLUTE)


def describe(change: Change, comparison: Comparison) -> str:
    """Say how a model compares with another, and claim no more than was shown."""
    relation = {
        "better": "is better than",
        "worse": "is worse than",
        "cannot tell": "is not shown to be better or worse than",
    }[change.outcome]
    start = f"It {relation} {comparison.against}"
    if comparison.rows == "own":
        start = f"On the rows that {comparison.against} was judged by, it {relation} that model"
    figures = f"its {change.metric} is {change.after:.4g} against {change.before:.4g}"
    sentences = [f"{start}: {figures} on {_prompts(change)}{_interval(change)}."]
    if comparison.left_out:
        who = "the new model" if comparison.rows == "own" else comparison.against
        sentences.append(f"That leaves out {comparison.left_out:,} that {who} was trained on.")
    if change.prompts_needed:
        sentences.append(f"It would take about {change.prompts_needed:,} prompts to tell.")
    return " ".join(sentences)


def _prompts(change: Change) -> str:
    return f"{change.prompts:,} prompt{'s' * (change.prompts != 1)}"


def _interval(change: Change) -> str:
    return "" if change.low is None else f" (a change of {change.low:+.3g} to {change.high:+.3g})"


def _recorded_checks(gate: Gate | None) -> list[Check]:
    """A gate of release 0.1.0 recorded only its objections."""
    if not gate:
        return []
    objections = [Check(name="The gate", outcome="failed", finding=o) for o in gate.objections]
    return gate.checks or objections


def _no_checkpoint(measured: Measurements) -> Check:
    gate = measured.gate
    is_current = gate and measured.init_adapter == f"published:{gate.name}@v{gate.current}"
    start = "init_adapter" if measured.init_adapter else "base model"
    if gate and is_current:
        start = f"published v{gate.current}"
    metric, figure = measured.initial_score or ("loss", measured.initial_loss)
    return Check(
        name="Training improves the model",
        outcome="undecided" if is_current else "failed",
        finding=f"No checkpoint beat the {start}'s held-out {metric} of {figure:.4f}.",
        advice="Try a lower learning_rate, a smaller eval_steps or more rows.",
    )


def _base_check(assessment: Assessment, settings: VerdictSettings) -> Check:
    """Judge by the metric that fits the objective, whatever the gate compares by."""
    name = assessment.own_metric
    base, tuned = (side.figure(name) or 0.0 for side in (assessment.base, assessment.tuned))
    change = next(each for each in assessment.comparison.changes if each.metric == name)
    gain = MetricSpec(name).sign * (base - tuned)
    gain = gain / abs(base) if base else math.copysign(math.inf, gain) if gain else 0.0
    has_true_zero = name not in (PREFERENCE_ACCURACY, REWARD)
    by = f" by {abs(gain):.1%}" if math.isfinite(gain) and has_true_zero else ""
    verb = "fell" if tuned <= base else "rose"
    finding = f"Held-out {name} {verb}{by} from the base's {base:.4f} to {tuned:.4f}"
    advice, has_failed = "", True
    if change.outcome == "worse":
        advice = (
            "The export is worse than its base. Train for longer, or use dtype=fp32 and no 4-bit "
            "method, so that nothing is rounded."
        )
    elif settings.min_improvement and gain < settings.min_improvement:
        finding += f", short of the {settings.min_improvement:.1%} that min_improvement demands"
    else:
        has_failed = False
        if change.outcome == "cannot tell":
            finding += f", but on {_prompts(change)} that may be chance"
    return Check(
        name="Not worse than the base model",
        outcome="failed" if has_failed else "passed",
        finding=f"{finding}.",
        advice=advice,
    )


def _collapse_checks(measured: Measurements) -> Iterator[Check]:
    """A model can learn to rank answers by making all of them unlikely, and then writes neither."""
    assessment = measured.assessment
    start, before, after = "base", assessment.base.loss, assessment.tuned.loss
    if assessment.own_metric != PREFERENCE_ACCURACY or before is None or after is None:
        return
    if (losses := measured.answer_losses) and losses[1] - losses[0] > after - before:
        start, before, after = "initial adapter", *losses
    has_collapsed = after > before + _COLLAPSE
    yield Check(
        name="Still writes good answers",
        outcome="failed" if has_collapsed else "passed",
        finding=f"Its loss on the good answers is {after:.4f}, against the {start}'s {before:.4f}; "
        f"it may rise by {_COLLAPSE:g} at most.",
        advice="Lower learning_rate, raise beta, or set sft_weight=0.2." * has_collapsed,
    )


def _not_comparable(comparison: Comparison) -> Check:
    return Check(
        name=f"Better than {comparison.against}",
        outcome="failed",
        finding=f"It cannot be compared with {comparison.against}. {comparison.error}",
        advice=_how_to_replace(comparison),
    )


def _incumbent_check(comparison: Comparison) -> Check:
    change = comparison.changes[0]
    return Check(
        name=f"Better than {comparison.against}",
        outcome={"better": "passed", "worse": "failed"}.get(change.outcome, "undecided"),  # type: ignore[arg-type]
        finding=describe(change, comparison),
        advice="" if change.outcome == "better" else _how_to_replace(comparison),
    )


def _own_rows_check(comparison: Comparison, sign: int, own_metric: str) -> Check:
    """Wrong or missing labels reach today's held-out rows too. Only the old rows show them."""
    change = comparison.changes[0]
    check = Check(
        name=f"Not worse on the rows of {comparison.against}",
        outcome="passed",
        finding=describe(change, comparison),
    )
    sign = 1 if change.metric == "loss" else sign
    is_far = is_far_worse(change.after, change.before, sign=sign)
    # The other objectives do not minimise this loss, so a small rise is no sign of wrong data.
    is_side_effect = change.metric == "loss" != own_metric
    # A large setback that too few rows cannot prove is no reason to reject, and none to replace.
    if not is_far and (change.outcome != "worse" or is_side_effect):
        return check
    advice = f"Check whether the new data contradicts the old, or lacks a part of it. {_OVERRIDE}"
    if is_side_effect:
        advice = (
            "This objective has moved the model away from the answers that the old one was judged "
            f"by. Lower learning_rate, or keep it near them with sft_weight. {_OVERRIDE}"
        )
    outcome = "failed" if change.outcome == "worse" else "undecided"
    return check.model_copy(update={"outcome": outcome, "advice": advice})


def _how_to_replace(comparison: Comparison) -> str:
    other = "name" if "published" in comparison.against else "output folder"
    return f"Use another {other} to have both, or compare_published=false to replace it."


def _forgetting_check(change: Change, max_forgetting: float) -> Check:
    is_within = change.after <= change.before * (1 + max_forgetting)
    verb = "rose" if change.after > change.before else "fell"
    return Check(
        name="Remembers guard_dataset",
        outcome="passed" if is_within else "failed",
        finding=f"Its loss on guard_dataset {verb} from {change.before:.4f} to {change.after:.4f}"
        f"{_interval(change)}; max_forgetting allows a rise of {max_forgetting:.1%}.",
    )


def _floor_check(floor: Floor, scores: Scores, class_f1: Mapping[str, float]) -> Check:
    is_overall = floor.label is None
    value = scores.figure(floor.name) if is_overall else class_f1.get(floor.label or "")
    finding = f"No held-out row measures {floor.name}, and require demands {floor}."
    if value is not None:
        finding = f"Its {floor.name} is {value:.4g}, and require demands {floor}."
    has_passed = value is not None and floor.holds(value)
    return Check(name=str(floor), outcome="passed" if has_passed else "failed", finding=finding)


def _warnings(measured: Measurements) -> Iterator[str]:
    """These name no label, since a verdict goes to logs and webhooks."""
    yield from weaknesses(measured.assessment.breakdown) if measured.best_step else ()
    if names := ", ".join(measured.assessment.metric_errors):
        yield f"Beware: {names} could not be computed for every model; see metric_errors."
    if measured.rewards and (failed := measured.rewards.failed_groups):
        yield f"Beware: in training, the grader failed on {failed:,} prompts, which were left out."
    if measured.leaked_rows:
        yield f"Beware: {measured.leaked_rows} of the evaluation rows were also trained on."
    if measured.is_split_by_answer:
        yield "Beware: the data has so few prompts that the held-out ones are trained on too."
    if measured.dropped_rows:
        yield f"Beware: {measured.dropped_rows} bad or too long rows were left out."
    if measured.cut_rows:
        yield f"Beware: max_length cut an answer short in {measured.cut_rows} rows."
    if (gguf := measured.gguf) and (others := gguf.rows - gguf.same_prompts):
        yield f"Beware: llama.cpp gives {others} of {gguf.rows} prompts other tokens than training."


def weaknesses(breakdown: Breakdown) -> Iterator[str]:
    """Yield a sentence for each failure that a mean would hide."""
    if missed := sum(not each.recall for each in breakdown.classes):
        yield f"Beware: it gets no row right in {missed} of {len(breakdown.classes)} classes."
    if breakdown.invented_rows:
        yield f"Beware: {breakdown.invented_rows} of its answers are invented labels."
    if missed := sum(not each.right_arguments for each in breakdown.tools):
        yield f"Beware: it gets no call right for {missed} of {len(breakdown.tools)} tools."
