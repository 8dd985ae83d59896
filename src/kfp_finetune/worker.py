"""The entry point of every rank, under every launcher: ``python -m kfp_finetune.worker FOLDER``."""

import faulthandler
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

from kfp_finetune import logs
from kfp_finetune.control import Control, Failure
from kfp_finetune.credentials import redact
from kfp_finetune.errors import OutOfRoomError, StoppedError, TransferError
from kfp_finetune.processes import end_with_parent, on_termination
from kfp_finetune.storage.manifests import Uploads
from kfp_finetune.tasks import Assignment, TrainTask, TrialTask

_FROM_MPI = {
    "RANK": "RANK",
    "WORLD_SIZE": "SIZE",
    "LOCAL_RANK": "LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "LOCAL_SIZE",
}


def work(assignment: Assignment, control: Control | None = None) -> None:
    """Do an assignment: as one of a job's ranks, or without ``control`` as the only one."""
    from kfp_finetune.evaluation.scoring import compare
    from kfp_finetune.search.trial import run_trial
    from kfp_finetune.training.loop import DivergedError
    from kfp_finetune.training.ranks import join
    from kfp_finetune.training.recipe import fine_tune

    task, folder, store = assignment.task, assignment.folder, assignment.open_store()
    folder.mkdir(parents=True, exist_ok=True)
    with (
        join(control, assignment.gpus_per_node, assignment.collective_minutes) as ranks,
        on_termination(ranks.want_to_stop),
        # A job that has lost its step may still be saving into this folder.
        ranks.sole_writer(folder.with_suffix(".writer")),
    ):
        if ranks.any(assignment.result.exists()):
            return
        with ranks.noting_progress():
            for path in task.inputs:
                store.complete(path)

        def upload() -> dict[str, str]:
            ranks.wait()
            with ranks.noting_progress():
                mine = store.upload(folder) if ranks.leads_node else {}
            return {name: hashed for node in ranks.gather(mine) for name, hashed in node.items()}

        try:
            if isinstance(task, TrainTask):
                fine_tune(task, folder, ranks, store)
            elif isinstance(task, TrialTask):
                return run_trial(task, folder, ranks, store)
            else:
                compare(task, folder, ranks, store)
        except DivergedError:
            if not store.is_folder and isinstance(task, TrainTask):
                upload()  # The best checkpoint until then.
            raise
        if not assignment.shares_disk and (files := upload()) and ranks.leads:
            store.place(folder).save(Uploads(files=files))


def adopt_mpi_variables() -> None:
    """Under mpirun, set the variables that torchrun would have set."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.update(
            {ours: os.environ[f"OMPI_COMM_WORLD_{mpi}"] for ours, mpi in _FROM_MPI.items()}
        )


def main(folder: Path) -> int:
    """Run this rank's part. An error goes into the job's folder, for the step to show."""
    adopt_mpi_variables()
    rank = int(os.environ.get("RANK", "0"))
    logs.configure(sys.stdout, logs.tag)
    logs.log.disabled = rank != 0
    # Launchers give each rank a session of its own, which would outlive them.
    end_with_parent(os.getppid())
    faulthandler.register(signal.SIGUSR1)
    control = Control(folder)
    try:
        work(Assignment.read(folder), control)
    except Exception as error:
        control.record_failure(_failure(error, f"rank {rank} on {socket.gethostname()}"))
        return getattr(error, "exit_status", 1)
    return 0


def _failure(error: Exception, who: str) -> Failure:
    if known := logs.explain(error):
        message, status = known
        return Failure(
            message=message,
            exit_status=status,
            is_planned=isinstance(error, OutOfRoomError),
            may_pass=isinstance(error, StoppedError | TransferError | OutOfRoomError),
        )
    # Most often a collective that lost its peer, or a fault of the hardware.
    details = redact("".join(traceback.format_exception(error)).rstrip())
    return Failure(message=f"The first to fail was {who}:\n{details}", may_pass=True)


if __name__ == "__main__":
    status = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # A tidy exit would wait for collectives that a lost peer never finishes.
