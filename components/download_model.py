from pathlib import Path
from typing import NamedTuple

from kfp_finetune.components._step import step
from kfp_finetune.settings import ModelSettings, StorageSettings


class Outputs(NamedTuple):
    model: Path


@step
def download_model(settings: ModelSettings, storage: StorageSettings) -> Outputs:
    """Download a model into the store, once, at a pinned commit.

    Returns:
        model: The model's folder. To alter the model, write a copy elsewhere in the store.
    """
    from kfp_finetune.storage import Store, download_model

    return Outputs(download_model(settings.model, Store(storage)).path)
