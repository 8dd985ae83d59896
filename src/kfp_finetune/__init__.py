"""Kubeflow Pipelines components that fine-tune a language model and evaluate it."""

__version__ = "0.1.0"
