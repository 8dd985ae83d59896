"""The pipelines. Their compiled YAML lies beside them, with the default image."""

from typing import Any

from kfp_finetune.pipelines._pipeline import compile_pipeline
from kfp_finetune.pipelines.definitions import (
    finetune_on,
    pipeline_for,
    serve_published_on,
    tune_and_finetune_on,
)

ON_A_STORE = {
    "finetune": finetune_on,
    "tune_and_finetune": tune_and_finetune_on,
    "serve_published": serve_published_on,
}

finetune: Any
tune_and_finetune: Any
serve_published: Any

__all__ = [
    "compile_pipeline",
    "finetune",
    "finetune_on",
    "pipeline_for",
    "serve_published",
    "serve_published_on",
    "tune_and_finetune",
    "tune_and_finetune_on",
]


def __getattr__(name: str) -> Any:
    """Each pipeline takes a moment to draw, so that is done when it is first asked for."""
    if name not in ON_A_STORE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = ON_A_STORE[name]("")
    return globals()[name]
