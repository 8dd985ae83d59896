from kfp import dsl, kubernetes

from kfp_finetune import components
from kfp_finetune.pipelines._pipeline import Run, pipeline


def _steps(run: Run) -> None:
    checked = run.task(components.check_settings)
    output = checked.outputs["output"]

    rows = run.task(components.download_dataset)
    weights = run.task(components.download_model, only_if_trainable=True)
    for download in (rows, weights):
        components.use_secrets(download, run.parameters["hf_secret"], run.parameters["s3_secret"])
    # A wrong dataset location then fails before gigabytes of weights are fetched.
    weights.after(rows.after(checked))
    model = weights.outputs["model"]

    data = run.task(components.prepare_dataset, model=model, **rows.outputs).outputs["data"]
    trained = run.task(components.train, model=model, data=data, output=output)
    training = trained.outputs["training"]
    evaluated = run.task(
        components.evaluate, model=model, tuned_model=trained.outputs["tuned_model"], data=data
    )
    for follower in (trained, evaluated):
        # These pods live as long as their jobs. One that is evicted comes back, and carries on.
        follower.set_retry(3, backoff_duration="10s")
        kubernetes.add_pod_annotation(
            follower, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false"
        )
    # A failed step's artifacts are not uploaded, so the page is made before a rejection.
    reported = run.task(
        components.report,
        training=training,
        evaluation=evaluated.outputs["evaluation"],
        run_settings=checked.outputs["run_settings"],
    )
    run.task(
        components.deliver, training=training, report=reported.outputs["report"], output=output
    )


@pipeline
def finetune(run: Run) -> None:
    """Fine-tune a language model on a dataset, and compare the best checkpoint with its base."""
    # Terminating a run may kill a step before it can delete its job; an exit handler still runs.
    with dsl.ExitHandler(components.clean_up().set_caching_options(False), name="finetune"):
        _steps(run)
