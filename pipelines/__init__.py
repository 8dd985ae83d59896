"""The pipelines. Their compiled YAML lies beside them, with the default image."""

from typing import Any

from kfp_finetune.pipelines._pipeline import Site, compile_pipeline
from kfp_finetune.pipelines.definitions import (
    distill_on,
    evaluate_on,
    finetune_on,
    finetune_steps_on,
    grpo_on,
    preferences_on,
    serve_published_on,
    tune_and_finetune_on,
)

FOR_A_SITE = {
    "finetune": finetune_on,
    "tune_and_finetune": tune_and_finetune_on,
    "serve_published": serve_published_on,
    "finetune_steps": finetune_steps_on,
    "evaluate": evaluate_on,
    "preferences": preferences_on,
    "distill": distill_on,
    "grpo": grpo_on,
}

distill: Any
evaluate: Any
finetune: Any
finetune_steps: Any
grpo: Any
preferences: Any
tune_and_finetune: Any
serve_published: Any

__all__ = [
    "Site",
    "compile_pipeline",
    "distill",
    "distill_on",
    "evaluate",
    "evaluate_on",
    "finetune",
    "finetune_on",
    "finetune_steps",
    "finetune_steps_on",
    "grpo",
    "grpo_on",
    "preferences",
    "preferences_on",
    "serve_published",
    "serve_published_on",
    "tune_and_finetune",
    "tune_and_finetune_on",
]


def __getattr__(name: str) -> Any:
    """Build a pipeline when it is first used, since each takes a moment."""
    if name not in FOR_A_SITE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = FOR_A_SITE[name](Site())
    return globals()[name]
