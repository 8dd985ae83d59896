from pathlib import Path
from typing import NamedTuple

from kfp_finetune.components._step import step
from kfp_finetune.settings import LaunchSettings, PublishSettings, StorageSettings


class Outputs(NamedTuple):
    report: Path
    model: str


@step
def publish(
    report: str,
    settings: PublishSettings,
    launch: LaunchSettings,
    storage: StorageSettings,
    run_id: str = "",
) -> Outputs:
    """Make an accepted model the current version, and delete what old runs have left.

    Args:
        report: The output of report, which was given a gate.

    Returns:
        report: The report with the version in it, for deliver.
        model: The folder of the run's version. Empty if it has none.
    """
    from kfp_finetune.publishing.publish import publish
    from kfp_finetune.records import Result
    from kfp_finetune.storage import Store

    folder = publish(report, settings, launch=launch, run_id=run_id, store=Store(storage))
    return Outputs(folder, Result.read(folder).published or "")
