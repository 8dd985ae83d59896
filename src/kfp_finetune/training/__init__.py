"""The one training loop, and the exact savings that make it fast."""

from kfp_finetune.training.plan import TrainedModel, train

__all__ = ["TrainedModel", "train"]
