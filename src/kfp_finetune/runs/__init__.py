"""The two ends of a run: checking it before any download, and delivering its result."""

from kfp_finetune.runs.start import plan_run

__all__ = ["plan_run"]
