from pathlib import Path
from typing import NamedTuple

from kfp_finetune.settings import JobSettings, SecretSettings, StorageSettings


class Outputs(NamedTuple):
    output: Path


def launch_job(
    command: list[str],
    settings: JobSettings,
    storage: StorageSettings,
    secrets: SecretSettings,
    model: str = "",
    data: str = "",
    output: str = "",
    run_id: str = "",
) -> Outputs:
    """Run your own image and command on one or many nodes, followed, restarted and cleaned up.

    Args:
        command: The program and its arguments, such as ["torchrun", "/app/train.py"].
        model: The output of download_model. The command finds it in KFP_FINETUNE_MODEL.
        data: The output of download_dataset or prepare_dataset, in KFP_FINETUNE_DATA.
        output: A pvc://claim/path that a later run can continue in. Empty: a new folder.

    Returns:
        output: The folder that the command found in KFP_FINETUNE_OUTPUT.
    """
    from kfp_finetune.launch.custom import launch_job
    from kfp_finetune.storage import open_store

    store = open_store(storage)
    return Outputs(
        launch_job(
            command,
            settings,
            model=model,
            data=data,
            output=output,
            secrets=secrets,
            run_id=run_id,
            store=store,
        )
    )
