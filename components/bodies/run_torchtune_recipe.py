from pathlib import Path
from typing import NamedTuple

from kfp_finetune.settings import JobSettings, SecretSettings, StorageSettings


class Outputs(NamedTuple):
    tuned_model: Path


def run_torchtune_recipe(
    model: str,
    data: str,
    settings: JobSettings,
    storage: StorageSettings,
    secrets: SecretSettings,
    method: str = "lora",
    overrides: str = "",
    run_id: str = "",
) -> Outputs:
    """Train with torchtune's own recipe and config for such a model, method and number of GPUs.

    Args:
        model: The output of download_model, or any model location.
        data: The output of prepare_dataset.
        overrides: As after tune run, with spaces between: optimizer.lr=1e-4 epochs=2.

    Returns:
        tuned_model: The last epoch's model, which evaluate takes.
    """
    import shlex

    from kfp_finetune.storage import open_store
    from kfp_finetune.trainers.torchtune.recipe import run_torchtune_recipe

    return Outputs(
        run_torchtune_recipe(
            model,
            data,
            settings,
            method=method,
            overrides=shlex.split(overrides),
            secrets=secrets,
            run_id=run_id,
            store=open_store(storage),
        )
    )
