"""Measuring a tuned model (``step``, ``gate``), and deciding on it (``verdict``, ``result``)."""

from kfp_finetune.evaluation.step import evaluate

__all__ = ["evaluate"]
