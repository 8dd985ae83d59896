"""What a Katib trial's pods run: ``python -m kfp_finetune.search.node TRIAL name=value...``.

Katib passes the command through a shell unquoted, so it holds only the values. This turns them into
an ordinary job's assignment, and becomes that job's command.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

from kfp_finetune.core import logs
from kfp_finetune.dispatch.jobs import assign
from kfp_finetune.errors import InputError, StoppedError
from kfp_finetune.launch.control import Control
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.search.katib import FOLDER_VARIABLE, values_of
from kfp_finetune.storage import open_store
from kfp_finetune.tasks.trials import SearchPlan, Trials, print_metrics

_COLLECTOR_SECONDS = 300
"""The longest wait for Katib's metrics collector, whose image may have to be pulled first."""
_NOTICE_SECONDS = 3
"""The time that a collector which has just started needs to list the pod's processes."""


def main(name: str, *assignments: str) -> int:
    """Become the trial's job. This returns an exit status only if the trial needs no training."""
    logs.configure(sys.stdout, logs.tag)
    search = Path(os.environ[FOLDER_VARIABLE])
    if not search.is_dir() or Control(search).stop_reason():
        return logs.report_failure(StoppedError("The search has ended."))
    plan = SearchPlan.read(search)
    store = open_store(plan.storage, str(search.parents[1]))
    values = values_of(dict(each.split("=", 1) for each in assignments), plan.search)
    folder, trials = plan.trial_folder(values), Trials(plan.folder, plan.search.objective, store)
    trial = trials.begin(folder, values)
    is_primary = os.environ.get("PET_NODE_RANK", "0") == "0"
    if trial.status != "running":
        print_metrics(trial.metrics)
        if is_primary and trial.status != "failed" and "KATIB_TRIAL_NAME" in os.environ:
            _wait_for_collector(name)
        return int(trial.status == "failed")
    try:
        task = plan.task(values, stops_itself=False)  # Katib does the pruning.
    except InputError as error:
        trials.update(trial, status="failed", message=str(error))
        return logs.report_failure(error)

    # Each trial has its own control folder, so that its end stops no other trial. The heartbeat and
    # the progress file are links to those of the search, which is what the step follows.
    job = worker_job(f"{search.name}/{name}", plan.launch, store.root, "-", locally=True)
    Control(job.folder).place.save(assign(task, folder, plan.launch, store))
    for shared in ("heartbeat", "progress"):
        with contextlib.suppress(FileExistsError):
            (job.folder / shared).symlink_to(f"../{shared}")
    if not is_primary:
        # Katib stops a trial early through the primary pod, and forgives only that pod's exit
        # status. After a stop for any other reason, the primary pod still fails the trial.
        os.environ["KFP_FINETUNE_STOPPED_STATUS"] = "0"
    with contextlib.suppress(PermissionError):
        os.setsid()  # The supervisor signals its whole process group.
    os.execvp(job.supervised_command[0], job.supervised_command)


def _wait_for_collector(trial: str) -> None:
    """The collector starts after this container, and fails the pod if it finds no process in it.

    The containers of a primary pod share their process namespace.
    """

    def is_collector(command_line: Path) -> bool:
        try:
            return {b"-s-db", trial.encode()} <= set(command_line.read_bytes().split(b"\0"))
        except OSError:
            return False

    patience = time.monotonic() + _COLLECTOR_SECONDS
    while time.monotonic() < patience:
        if any(map(is_collector, Path("/proc").glob("[0-9]*/cmdline"))):
            break
        time.sleep(0.5)
    time.sleep(_NOTICE_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
