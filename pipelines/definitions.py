"""The graphs of the pipelines."""

from kfp import dsl, kubernetes

from kfp_finetune import components
from kfp_finetune.components._cluster import use_tracking
from kfp_finetune.components._step import Component
from kfp_finetune.pipelines._pipeline import Run, pipeline
from kfp_finetune.settings import SearchSettings, Settings


def _prepare_shards(run: Run) -> None:
    """Tokenise the shares of a dataset side by side."""
    with (
        dsl.If(run.parameters["shard_count"] > 1),
        dsl.ParallelFor(run.task(components.list_shards).output) as index,
    ):
        run.task(components.prepare_dataset, shard_index=index)


def _steps(run: Run, shards: Component, *, searching: bool) -> None:
    checked = run.task(components.check_settings, hub=True, s3=True)
    output, name = checked.outputs["output"], checked.outputs["name"]

    rows = run.task(components.download_dataset, hub=True, s3=True)
    weights = run.task(components.download_model, hub=True, s3=True, only_if_trainable=True)
    # A wrong dataset location then fails before gigabytes of weights are fetched.
    weights.after(rows.after(checked))
    model = weights.outputs["model"]

    shared_out = run.call(shards, model=model, **rows.outputs).set_caching_options(False)
    joined = run.task(components.prepare_dataset, model=model, **rows.outputs).after(shared_out)
    data = joined.outputs["data"]
    given = {"hub": True, "s3": True, "model": model, "data": data, "output": output}
    if searching:
        trained = run.task(components.tune, **given, **rows.outputs)
        data = trained.outputs["data"]
    else:
        trained = run.task(components.train, **given)
    use_tracking(trained, run.parameters["mlflow_secret"])
    evaluated = run.task(
        components.evaluate, model=model, tuned_model=trained.outputs["tuned_model"], data=data
    )
    made = {"training": trained.outputs["training"], "evaluation": evaluated.outputs["evaluation"]}
    gated = run.task(components.gate, hub=True, s3=True, model=model, data=data, name=name, **made)
    # A failed step's artifacts are not uploaded, so the page is made before a rejection.
    reported = run.task(
        components.report,
        **made,
        gate=gated.outputs["gate"],
        trials=trained.outputs["search"] if searching else "",
        run_settings=checked.outputs["run_settings"],
    )
    published = run.task(components.publish, hub=True, s3=True, report=reported.outputs["report"])
    for follower in (trained, evaluated, gated, published):
        # These pods live as long as their jobs. One that is evicted comes back, and carries on.
        follower.set_retry(3, backoff_duration="10s")
        kubernetes.add_pod_annotation(
            follower, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false"
        )
    delivered = run.task(
        components.deliver,
        s3=True,
        training=made["training"],
        report=published.outputs["report"],
        output=output,
    )
    with dsl.If(run.parameters["serve_as"] != ""):
        run.task(components.serve, name=name).after(delivered)


def _whole_run(run: Run, shards: Component, *, searching: bool) -> None:
    # Terminating a run may kill a step before it deletes its job; an exit handler still runs.
    with dsl.ExitHandler(components.clean_up().set_caching_options(False), name="finetune"):
        _steps(run, shards, searching=searching)


def _shards_on(store: str) -> Component:
    # A pipeline of its own, because KFP's local runner gives a loop its item in place of every
    # output of an earlier task, and no task may follow one inside a condition.
    takes = {*components.prepare_dataset.component_spec.inputs, "s3_secret"}
    return pipeline(_prepare_shards, store, only=takes)


def finetune_on(store: str) -> Component:
    """The pipeline with its store under ``s3://bucket/prefix``; if empty, on the claim."""
    shards = _shards_on(store)

    def finetune(run: Run) -> None:
        """Fine-tune a language model on a dataset, and publish it if it is better."""
        _whole_run(run, shards, searching=False)

    return pipeline(
        finetune, store, only=Settings.model_fields.keys() - SearchSettings.model_fields
    )


def tune_and_finetune_on(store: str) -> Component:
    """The same, with a search in the place of the training."""
    shards = _shards_on(store)

    def tune_and_finetune(run: Run) -> None:
        """Search for a fine-tune's best settings, and publish their model if it is better."""
        _whole_run(run, shards, searching=True)

    return pipeline(tune_and_finetune, store)


def serve_published_on(store: str) -> Component:
    """The last step alone."""

    def serve_published(run: Run) -> None:
        """Serve the current version of a name with KServe."""
        run.task(components.serve)

    return pipeline(
        serve_published, store, only={*components.serve.component_spec.inputs, "s3_secret"}
    )


def pipeline_for(settings: SearchSettings, store: str = "") -> Component:
    """The pipeline that some settings call for."""
    return (tune_and_finetune_on if settings.search else finetune_on)(store)
