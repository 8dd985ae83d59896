from typing import NamedTuple

from kfp_finetune.settings import StorageSettings


class Outputs(NamedTuple):
    output: str


def deliver(training: str, report: str, output: str, storage: StorageSettings) -> Outputs:
    """Copy the model and its report into the output folder. Fails if the run is rejected.

    Args:
        training: The output of train.
        report: The output of publish, or of report.
        output: The folder, pvc://claim/path or s3://bucket/prefix to fill.

    Returns:
        output: The folder with model/, adapter/, metrics.jsonl, result.json and report.html.
    """
    from kfp_finetune.runs.deliver import deliver
    from kfp_finetune.storage import open_store

    return Outputs(str(deliver(training, report, output, open_store(storage))))
