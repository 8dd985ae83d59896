from typing import NamedTuple

from kfp_finetune.components._step import step
from kfp_finetune.settings import Settings
from kfp_finetune.settings.groups import line_name


class Outputs(NamedTuple):
    output: str
    run_settings: str
    name: str


@step
def check_settings(settings: Settings) -> Outputs:
    """Refuse wrong or contradictory settings before any download, and claim the output folder.

    Returns:
        output: The folder that will receive the result.
        run_settings: All the settings as JSON, for the report.
        name: The line of versions, worked out if it was not given.
    """
    from kfp_finetune.runs import start_run

    return Outputs(str(start_run(settings)), settings.model_dump_json(), line_name(settings))
