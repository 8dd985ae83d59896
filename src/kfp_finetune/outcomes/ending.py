"""What a run's exit task does: it deletes the jobs, completes the record and posts it."""

from typing import TYPE_CHECKING

from kfp_finetune.core import logs
from kfp_finetune.core.locations import in_step_pod
from kfp_finetune.errors import FinetuneError
from kfp_finetune.outcomes.notify import post
from kfp_finetune.outcomes.record import RunRecord

if TYPE_CHECKING:
    from kfp_finetune.launch.workflow import Workflow


def delete_jobs(run_id: str) -> list[str]:
    """Delete the jobs that a run has left on a cluster, and return their names."""
    if not in_step_pod():
        return []
    from kfp_finetune.launch.cluster import delete_run_jobs  # Slow to import.

    return delete_run_jobs(run_id)


def conclude(record: RunRecord, notify: str = "") -> None:
    """Set a record's final status if no step could, and post it to the ``notify`` webhook."""
    if in_step_pod() and record.outcome.status in ("running", "failed"):
        from kfp_finetune.launch.workflow import Workflow  # Slow to import.

        try:
            _ask_the_cluster(record, Workflow())
        except FinetuneError as error:
            logs.log.warning("Cannot ask the cluster how the run ended. %s", error)
    if record.outcome.status == "running":
        step = record.outcome.step
        who = f"The step {step}, or the next," if step else "The first step"
        record.fail(
            f"{who} ended without giving a reason. Its pod was lost, or the system killed it."
        )
    record.update(was_concluded=True)
    if notify:
        post(record.outcome, notify)


def _ask_the_cluster(record: RunRecord, workflow: "Workflow") -> None:
    if workflow.was_terminated():
        record.terminate()
    elif record.outcome.status == "running" and (failure := workflow.last_failure()):
        record.fail(*failure)
