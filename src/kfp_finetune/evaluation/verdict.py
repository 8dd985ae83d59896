"""Whether a tuned model is good enough, in a run's ``result.json``."""

from collections.abc import Mapping
from typing import Any

from kfp_finetune.core.version import __version__
from kfp_finetune.records import Evaluation, Gate, Result, Training
from kfp_finetune.settings import VerdictSettings


def judge(
    training: Training,
    evaluation: Evaluation,
    settings: VerdictSettings,
    run_settings: Mapping[str, object],
    gate: Gate | None = None,
) -> Result:
    """Accept a model whose held-out loss is below its base's by ``min_improvement``, and to which
    the gate has no objection."""
    base, tuned = evaluation.base.loss, evaluation.tuned.loss
    drop = (base - tuned) / base if base else 0.0
    accepted = training.best_step > 0 and drop > 0 and drop >= settings.min_improvement
    change = f"{abs(drop):.1%}, from {base:.4f} to {tuned:.4f}"
    start = "init_adapter" if training.settings.get("init_adapter") else "base model"
    if accepted:
        verdict = f"Held-out loss fell by {change}."
    elif training.best_step == 0:
        verdict = (
            f"No checkpoint beat the {start}'s held-out loss of {training.base_loss:.4f}. "
            "Try a lower learning_rate, a smaller eval_steps or more rows."
        )
    elif drop <= 0:
        verdict = (
            f"The exported model is no better than its base: held-out loss rose by {change}. "
            "Train for longer, or use dtype=fp32 and no 4-bit method, so that nothing is rounded."
        )
    else:
        verdict = (
            f"Held-out loss fell by {change}, less than the {settings.min_improvement:.1%} "
            "that min_improvement demands."
        )

    status: Any = "succeeded" if accepted else "rejected"
    if gate and accepted and gate.objections:
        status, verdict = "rejected", " ".join([verdict, *gate.objections])
    elif gate and accepted and gate.same_as:
        status = "unchanged"
        verdict = f"The model, the data and the settings are those of {gate.name} v{gate.same_as}."
        verdict += (
            f" v{gate.current} stays current." if gate.current not in (gate.same_as, None) else ""
        )
    elif gate and accepted and gate.previous:
        verdict += f" The published v{gate.current} has {gate.previous.loss:.4f} on the same rows."

    data = training.data
    if data.shared_rows:
        verdict += f" Beware: {data.shared_rows} of the evaluation rows were also trained on."
    inputs = {"model": training.model, "dataset": data.dataset, "eval_dataset": data.eval_dataset}
    return Result(
        status=status,
        verdict=verdict,
        stop_reason=training.stop_reason,
        steps=training.steps,
        best_step=training.best_step,
        resumed_from_step=training.resumed_from_step,
        train_rows=data.train_rows,
        eval_rows=evaluation.rows,
        generated_rows=len(evaluation.samples),
        base=(gate or evaluation).base,
        tuned=(gate or evaluation).tuned,
        name=gate.name if gate else "",
        published_version=gate.same_as if gate and status == "unchanged" else None,
        previous=gate.previous if gate else None,
        guard=gate.guard if gate else None,
        inputs={name: origin for name, origin in inputs.items() if origin},
        settings={
            **run_settings,
            **data.settings,
            **evaluation.settings,
            **training.settings,
            "min_improvement": settings.min_improvement,
            **({**gate.settings, "name": gate.name} if gate else {}),
        },
        version=__version__,
    )
