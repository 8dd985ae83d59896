"""The step that fine-tunes a model, or finds that training in the store."""

from kfp_finetune.training.step import train
from kfp_finetune.training.trained import TrainedModel

__all__ = ["TrainedModel", "train"]
