from pathlib import Path
from typing import NamedTuple

from kfp_finetune.settings import GgufSettings, StorageSettings


class Outputs(NamedTuple):
    gguf: Path


def export_gguf(
    model: str,
    settings: GgufSettings,
    storage: StorageSettings,
    data: str = "",
    evaluation: str = "",
) -> Outputs:
    """Write a model as a GGUF file with a Modelfile, for llama.cpp and Ollama.

    Args:
        model: The output tuned_model of train, or the location of any merged model.
        data: The output of prepare_dataset.
        evaluation: The output of evaluate. With data, llama-server verifies the file on its rows.

    Returns:
        gguf: The folder that has both files in gguf/, for report.
    """
    from kfp_finetune.gguf import export_gguf
    from kfp_finetune.storage import open_store

    store = open_store(storage)
    return Outputs(export_gguf(model, settings, data=data, evaluation=evaluation, store=store))
