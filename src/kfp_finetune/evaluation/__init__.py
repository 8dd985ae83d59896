"""Base against tuned on the held-out rows, and the verdict."""

from kfp_finetune.evaluation.step import evaluate

__all__ = ["evaluate"]
