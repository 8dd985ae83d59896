import json
from pathlib import Path
from typing import NamedTuple

from kfp import dsl

from kfp_finetune.settings import StorageSettings, VerdictSettings


class Outputs(NamedTuple):
    report: Path


def report(
    training: str,
    evaluation: str,
    settings: VerdictSettings,
    storage: StorageSettings,
    html: dsl.Output[dsl.HTML],
    run_settings: str = "{}",
    gate: str = "",
    trials: str = "",
    gguf_export: str = "",
) -> Outputs:
    """Judge a fine-tune and show it on one page: the change, the checks, the rows and the inputs.

    Args:
        training: The output of train.
        evaluation: The output of evaluate.
        run_settings: The output of check_settings, or any JSON object of settings to list.
        gate: The output of gate. Empty: compare only with the base model.
        trials: The output search of tune, to show its trials.
        gguf_export: The output of export_gguf, to show its check and to publish and deliver it.

    Returns:
        report: The folder with result.json and report.html.
        html: The page, for the Visualizations tab. It quotes no row unless share_rows is true.
    """
    from kfp_finetune.report import shared_page, write_report
    from kfp_finetune.storage import open_store

    store = open_store(storage)
    folder = write_report(
        training,
        evaluation,
        settings,
        run_settings=json.loads(run_settings),
        gate=gate,
        search=trials,
        gguf=gguf_export,
        store=store,
    )
    Path(html.path).write_bytes(shared_page(folder, share_rows=settings.share_rows, store=store))
    return Outputs(folder)
