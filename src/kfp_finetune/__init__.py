"""Kubeflow Pipelines components that fine-tune a language model and evaluate it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kfp_finetune.client import Client as Client

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """``Client``, imported only when it is asked for."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kfp_finetune.client import Client

    return Client
