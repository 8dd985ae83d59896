"""Base against tuned on the held-out rows, and the verdict."""

from kfp_finetune.evaluation.plan import evaluate

__all__ = ["evaluate"]
