from typing import NamedTuple

from kfp_finetune.errors import FinetuneError


class Outputs(NamedTuple):
    deleted: str


def clean_up(run_id: str = "", notify: str = "") -> Outputs:
    """Delete any job that this run has left. Make it the task of a dsl.ExitHandler.

    Given the store, it also completes the record of each finetune_steps of this run.

    Args:
        notify: Post those outcomes to the webhook in this Secret, which use_notify mounts.

    Returns:
        deleted: The names of the jobs, with spaces between.
    """
    from kfp_finetune.components._webhook import was_posted
    from kfp_finetune.outcomes.ending import conclude, delete_jobs
    from kfp_finetune.outcomes.record import RunRecord, record_keys
    from kfp_finetune.storage import open_store

    deleted = delete_jobs(run_id)
    try:
        store = open_store()
        for key in record_keys(store, run_id) if run_id else ():
            if not was_posted(store, key, notify):
                conclude(RunRecord(store, key), notify)
    except FinetuneError:
        if notify:  # Without notify, this task need not be given the store.
            raise
    return Outputs(" ".join(deleted))
