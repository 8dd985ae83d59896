from pathlib import Path
from typing import NamedTuple

from kfp_finetune.settings import DatasetSettings, StorageSettings


class Outputs(NamedTuple):
    dataset: Path
    eval_dataset: Path | None


def download_dataset(settings: DatasetSettings, storage: StorageSettings) -> Outputs:
    """Download a dataset, and any separate evaluation set, into the store.

    Returns:
        dataset: The folder of the training files; a file that needs no download stays a file.
        eval_dataset: The same for the evaluation set. Empty if there is none.
    """
    from kfp_finetune.storage import download_dataset, open_store

    dataset, eval_dataset = download_dataset(settings, open_store(storage))
    return Outputs(dataset.path, eval_dataset.path if eval_dataset else None)
