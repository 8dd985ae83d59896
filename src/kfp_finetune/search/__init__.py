"""Hyperparameter search: the same trials under Katib or Optuna."""

from kfp_finetune.search.tune import Tuned, tune

__all__ = ["Tuned", "tune"]
