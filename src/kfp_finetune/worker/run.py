"""Doing an assignment on one rank."""

import contextlib

from kfp_finetune.core.processes import on_termination
from kfp_finetune.launch.control import Control
from kfp_finetune.storage.manifests import Uploads
from kfp_finetune.tasks.specs import (
    Assignment,
    BenchmarkTask,
    ExportTask,
    ReferenceTask,
    TeacherTask,
    TrainTask,
    TrialTask,
)


def work(assignment: Assignment, control: Control | None = None) -> None:
    """Do an assignment as one of a job's ranks, or without ``control`` as the only rank."""
    # These take seconds to import, and a rank must be able to report a failure before that.
    from kfp_finetune.engine.loop import DivergedError
    from kfp_finetune.engine.ranks import join
    from kfp_finetune.worker.benchmark import benchmark_model
    from kfp_finetune.worker.evaluate import evaluate_models
    from kfp_finetune.worker.export import export_again
    from kfp_finetune.worker.scores import score_reference, score_teacher
    from kfp_finetune.worker.train import fine_tune
    from kfp_finetune.worker.trial import run_trial

    task, folder, store = assignment.task, assignment.folder, assignment.open_store()
    folder.mkdir(parents=True, exist_ok=True)
    with (
        join(control, assignment.gpus_per_node, assignment.collective_minutes) as ranks,
        on_termination(ranks.request_stop),
        # Until here, a launcher that has lost a rank ends the others with SIGTERM.
        control.living_as(ranks.rank) if control else contextlib.nullcontext(),
        # A job that has lost its step may still be saving into this folder.
        ranks.exclusive_lock(folder.with_suffix(".writer")),
    ):
        if ranks.any(assignment.result.exists()):
            return
        with ranks.reporting_progress():
            for path in task.inputs:
                store.ensure_local(path)

        def upload() -> dict[str, str]:
            """Upload each node's files to the bucket, and give the hashes of them all."""
            ranks.barrier()
            with ranks.reporting_progress():
                mine = store.upload(folder) if ranks.is_node_leader else {}
            return ranks.merge(mine)

        try:
            if isinstance(task, TrainTask):
                fine_tune(task, folder, ranks, store)
            elif isinstance(task, ReferenceTask):
                score_reference(task, folder, ranks, store)
            elif isinstance(task, TeacherTask):
                score_teacher(task, folder, ranks, store)
            elif isinstance(task, ExportTask):
                export_again(task, folder, ranks)
            elif isinstance(task, TrialTask):
                return run_trial(task, folder, ranks, store)
            elif isinstance(task, BenchmarkTask):
                benchmark_model(task, folder, ranks, store)
            else:
                evaluate_models(task, folder, ranks, store)
        except DivergedError:
            if not store.is_folder and isinstance(task, TrainTask):
                upload()  # The best checkpoint before the divergence has been exported.
            raise
        if not assignment.shares_disk and (files := upload()) and ranks.is_leader:
            store.place(folder).save(Uploads(files=files))
