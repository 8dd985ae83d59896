from functools import partial
from pathlib import Path
from typing import NamedTuple

from kfp_finetune.settings import ModelSettings, StorageSettings


class Outputs(NamedTuple):
    model: Path


def download_model(
    settings: ModelSettings,
    storage: StorageSettings,
    only_if_trainable: bool = False,
    backend: str = "auto",
    trust_remote_code: bool = False,
) -> Outputs:
    """Download a model into the store, once, at a pinned commit.

    Args:
        only_if_trainable: Refuse a model that train would refuse, before its weights are fetched.

    Returns:
        model: The model's folder. To alter the model, write a copy elsewhere in the store.
    """
    from kfp_finetune.model_info.backend import choose_backend
    from kfp_finetune.storage import download_model, open_store

    choose = partial(choose_backend, backend=backend, trust_remote_code=trust_remote_code)
    check = choose if only_if_trainable else None
    return Outputs(download_model(settings.model, open_store(storage), check=check).path)
