from typing import NamedTuple

from kfp_finetune.components._step import step
from kfp_finetune.locations import in_step_pod


class Outputs(NamedTuple):
    deleted: str


@step
def clean_up(run_id: str = "") -> Outputs:
    """Delete any job that this run has left. Make it the task of a dsl.ExitHandler.

    Returns:
        deleted: The names of the jobs, with spaces between.
    """
    if not in_step_pod():
        return Outputs("")
    from kfp_finetune.launch.cluster import delete_run_jobs

    return Outputs(" ".join(delete_run_jobs(run_id)))
