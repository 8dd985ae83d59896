"""What a Katib trial's pods run: ``python -m kfp_finetune.search.node TRIAL name=value...``.

Katib passes the command through a shell unquoted, so it holds only the values. This turns them into
an ordinary job's assignment, and becomes that job's command.
"""

import contextlib
import os
import sys
from pathlib import Path

from kfp_finetune import logs
from kfp_finetune.control import Control
from kfp_finetune.errors import InputError, StoppedError
from kfp_finetune.launch.launchers import worker_job
from kfp_finetune.search.katib import FOLDER_VARIABLE, values_of
from kfp_finetune.search.trials import Plan, Trials, print_metrics
from kfp_finetune.storage import Store
from kfp_finetune.tasks import assign


def main(name: str, *assignments: str) -> int:
    """Give the exit status of a trial that needs no training."""
    logs.configure(sys.stdout, logs.tag)
    search = Path(os.environ[FOLDER_VARIABLE])
    if not search.is_dir() or Control(search).stop_reason():
        return logs.report_failure(StoppedError("The search has ended."))
    plan = Plan.read(search)
    store = Store(plan.storage, search.parents[1])
    values = values_of(dict(each.split("=", 1) for each in assignments), plan.search)
    folder, trials = plan.trial_folder(values), Trials(plan.folder, plan.search.objective, store)
    trial = trials.begin(folder, values)
    if trial.status != "running":
        print_metrics(trial.metrics)
        return int(trial.status == "failed")
    try:
        task = plan.task(values, stops_itself=False)  # That is Katib's to do.
    except InputError as error:
        trials.update(trial, status="failed", message=str(error))
        return logs.report_failure(error)

    # Its own control folder, so that its end stops no other trial; the search's signs of life.
    job = worker_job(f"{search.name}/{name}", plan.launch, store.root, "-", locally=True)
    Control(job.folder).place.save(assign(task, folder, plan.launch, store))
    for shared in ("heartbeat", "progress"):
        with contextlib.suppress(FileExistsError):
            (job.folder / shared).symlink_to(f"../{shared}")
    with contextlib.suppress(PermissionError):
        os.setsid()  # The supervisor signals its whole process group.
    os.execvp(job.supervised_command[0], job.supervised_command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
