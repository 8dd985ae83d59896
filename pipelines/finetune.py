from kfp import dsl, kubernetes

from kfp_finetune import components
from kfp_finetune.components._step import Component
from kfp_finetune.pipelines._pipeline import Run, pipeline


def _prepare_shards(run: Run) -> None:
    """Tokenise the shares of a dataset side by side."""
    with (
        dsl.If(run.parameters["shard_count"] > 1),
        dsl.ParallelFor(run.task(components.list_shards).output) as index,
    ):
        run.task(components.prepare_dataset, shard_index=index)


def _steps(run: Run, shards: Component) -> None:
    checked = run.task(components.check_settings, s3=True)
    output = checked.outputs["output"]

    rows = run.task(components.download_dataset, hub=True, s3=True)
    weights = run.task(components.download_model, hub=True, s3=True, only_if_trainable=True)
    # A wrong dataset location then fails before gigabytes of weights are fetched.
    weights.after(rows.after(checked))
    model = weights.outputs["model"]

    shared_out = run.call(shards, model=model, **rows.outputs).set_caching_options(False)
    joined = run.task(components.prepare_dataset, model=model, **rows.outputs).after(shared_out)
    data = joined.outputs["data"]
    trained = run.task(components.train, hub=True, s3=True, model=model, data=data, output=output)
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
        components.deliver,
        s3=True,
        training=training,
        report=reported.outputs["report"],
        output=output,
    )


def finetune_on(store: str) -> Component:
    """The pipeline with its store under ``s3://bucket/prefix``; if empty, on the claim."""
    # A pipeline of its own, because KFP's local runner gives a loop its item in place of every
    # output of an earlier task, and no task may follow one inside a condition.
    takes = {*components.prepare_dataset.component_spec.inputs, "s3_secret"}
    shards = pipeline(_prepare_shards, store, only=takes)

    def finetune(run: Run) -> None:
        """Fine-tune a language model on a dataset, and compare the result with its base."""
        # Terminating a run may kill a step before it deletes its job; an exit handler still runs.
        with dsl.ExitHandler(components.clean_up().set_caching_options(False), name="finetune"):
            _steps(run, shards)

    return pipeline(finetune, store)


finetune = finetune_on("")
