"""The graphs of the pipelines."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple

from kfp import dsl, kubernetes

from kfp_finetune import components
from kfp_finetune.components import stages
from kfp_finetune.components._cluster import Task
from kfp_finetune.components._component import Component, form_component
from kfp_finetune.components._run_state import IDENTITY
from kfp_finetune.errors import SettingsError
from kfp_finetune.pipelines._pipeline import Graph, Site, build_pipeline, form_pipeline
from kfp_finetune.settings import SearchSettings, ServeSettings, Settings, parameters
from kfp_finetune.settings.form import (
    ALL,
    EVALUATION_FIELDS,
    FORM_FIELDS,
    OBJECTIVE_FIELDS,
    SEARCH_FIELDS,
    chosen_fields,
)
from kfp_finetune.settings.site import COMPILED_IN

_MAX_PARALLEL_SHARDS = 32


class Outputs(NamedTuple):
    status: str
    model: str
    model_artifact: dsl.Model
    report: str


def _with_retries(graph: Graph, task: Task) -> Task:
    """Restart a step when its pod is lost."""
    policy = graph.setting("step_retry_policy")
    # Argo measures backoff_max_duration from the first attempt, and kills a retry that outlasts it.
    return task.set_retry(
        3,
        backoff_duration="10s",
        backoff_max_duration="720h",
        policy=None if policy == "auto" else policy,
    )


def _form_task(
    graph: Graph, stage: Callable[..., object], only: tuple[str, ...] = (), **inputs: object
) -> Task:
    """Add a task that receives the form's fields, or ``only`` some of them."""
    fields = [n for n in graph.inputs if n in (only or Settings.model_fields)]
    return form_component(stage, fields, graph.site.defaults)(
        defaults=parameters.protected_json(graph.site.defaults),
        **{name: graph.inputs[name] for name in (*fields, "settings")},
        **inputs,
    )


def _tokenise_shards(graph: Graph) -> None:
    """Tokenise the shares of a dataset side by side."""
    run = graph.inputs["run"]
    listed = graph.configure(stages.list_shards(run=run), "List the shards")
    with dsl.ParallelFor(
        listed.output, name="Each shard", parallelism=_MAX_PARALLEL_SHARDS
    ) as index:
        shard = stages.prepare_shard(run=run, shard_index=index)
        _with_retries(graph, graph.configure(shard, "Tokenise"))


def _shards(graph: Graph, run: object) -> Task:
    # The loop is a pipeline of its own, because inside a loop KFP's local runner replaces every
    # output of an earlier task with the loop's item.
    passed = {name: graph.inputs[name] for name in COMPILED_IN if name in graph.inputs}
    own = inspect.Parameter("run", inspect.Parameter.KEYWORD_ONLY, annotation=str)
    inner = build_pipeline(
        _tokenise_shards, graph.site, [own, *parameters.signature_of(passed)], {}
    )
    return inner(run=run, **passed).set_caching_options(False).set_display_name("Tokenise shards")


def _steps(graph: Graph, kind: str, run_id: str = dsl.PIPELINE_JOB_ID_PLACEHOLDER) -> Outputs:
    checked = _form_task(graph, stages.check, kind=kind, run_id=run_id)
    components.use_notify(
        graph.configure(checked, "Check settings", secrets=True), graph.setting("notify")
    )
    fetched = graph.configure(stages.download(run=checked.output), "Download", secrets=True)
    prepared = graph.configure(stages.prepare(run=fetched.output), "Prepare data")
    # A branch that is not taken would still cost pods, and KFP's UI shows it as running for ever.
    if "shard_count" in graph.inputs or graph.setting("shard_count") > 1:
        prepared.after(_shards(graph, fetched.output))
    label = "Search and train" if kind == "tune_and_finetune" else "Train"
    trained = graph.configure(stages.train(run=prepared.outputs["Output"]), label, secrets=True)
    components.use_tracking(trained, graph.setting("mlflow_secret"))
    judged = graph.configure(stages.evaluate(run=trained.output), "Evaluate and gate", secrets=True)
    published = graph.configure(
        stages.publish(run=judged.outputs["Output"]), "Publish", secrets=True
    )
    for task in (checked, published):
        components.use_publishing(task, graph.setting("publish_secret"))
    for task in (fetched, prepared, trained, judged, published):
        _with_retries(graph, task)
        kubernetes.add_pod_annotation(
            task, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false"
        )
    # Only this step fails on a rejection, since a failed step's artifacts are not uploaded.
    delivered = stages.deliver(
        run=published.outputs["Output"], fail_if_rejected=kind != "finetune_steps"
    )
    components.use_notify(
        graph.configure(delivered, "Deliver", secrets=True), graph.setting("notify")
    )
    return Outputs(model_artifact=published.outputs["model"], **delivered.outputs)


def _whole_run(graph: Graph, kind: str) -> None:
    # Terminating a run kills a step before it can delete its job; an exit handler still runs.
    last = _form_task(graph, stages.clean_up, IDENTITY)
    components.use_notify(
        graph.configure(last, "Clean up and record", secrets=True, model_cache=""),
        graph.setting("notify"),
    )
    with dsl.ExitHandler(last, name="Fine-tune") as group:
        group.name = "fine-tune"  # The UI also shows this name, by default exit-handler-1.
        _steps(graph, kind)


def finetune_on(site: Site) -> Component:
    """Build the pipeline ``finetune`` for a site."""

    def finetune(graph: Graph) -> None:
        """Fine-tune a language model on a dataset, and publish it if it is better."""
        _whole_run(graph, "finetune")

    return form_pipeline(finetune, _without_search(site), FORM_FIELDS)


def tune_and_finetune_on(site: Site) -> Component:
    """Build ``tune_and_finetune``, which has a search in place of the training."""

    def tune_and_finetune(graph: Graph) -> None:
        """Search for a fine-tune's best settings, and publish their model if it is better."""
        _whole_run(graph, "tune_and_finetune")

    return form_pipeline(tune_and_finetune, site, (*FORM_FIELDS, *SEARCH_FIELDS))


def preferences_on(site: Site) -> Component:
    """Build ``preferences``, which is ``finetune`` with the form of DPO and its relatives."""

    def preferences(graph: Graph) -> None:
        """Teach a language model to prefer some answers to others, and publish it if it does."""
        _whole_run(graph, "finetune")

    return _objective_pipeline(preferences, site, "dpo")


def distill_on(site: Site) -> Component:
    """Build ``distill``, which is ``finetune`` with a teacher."""

    def distill(graph: Graph) -> None:
        """Teach a language model to predict like a larger one, and publish it if it is closer."""
        _whole_run(graph, "finetune")

    return _objective_pipeline(distill, site, "distill")


def grpo_on(site: Site) -> Component:
    """Build ``grpo``, which is ``finetune`` with a grader."""

    def grpo(graph: Graph) -> None:
        """Train a language model on the rewards of a grader, and publish it if they rise."""
        _whole_run(graph, "finetune")

    return _objective_pipeline(grpo, site, "grpo")


def _objective_pipeline(define: Callable[[Graph], None], site: Site, objective: str) -> Component:
    own = dataclasses.replace(site, defaults={"training_objective": objective, **site.defaults})
    fields = (*FORM_FIELDS[:2], *OBJECTIVE_FIELDS[objective], *FORM_FIELDS[2:])
    return form_pipeline(define, _without_search(own), fields)


def finetune_steps_on(site: Site) -> Component:
    """Build ``finetune_steps``. It has no exit handler, since KFP then allows it outputs."""

    def finetune_steps(graph: Graph) -> Outputs:
        """Fine-tune a language model as a part of your own pipeline. A rejection is a status."""
        if graph.setting("notify"):
            raise SettingsError(
                "finetune_steps has no exit task that could post its outcome. Give notify to the "
                "clean_up of your own dsl.ExitHandler."
            )
        return _steps(graph, "finetune_steps")

    return form_pipeline(finetune_steps, site, FORM_FIELDS, outputs=Outputs)


def steps_of_a_command(site: Site, run_id: str) -> Component:
    """Build the steps for ``kfp-finetune run``, which names the run and cleans up by itself."""

    def finetune(graph: Graph) -> None:
        """Fine-tune a language model on this machine."""
        _steps(graph, "finetune", run_id=run_id)

    # No claim is mounted here, and its path would hide the user's own KFP_FINETUNE_MODEL_CACHE.
    local = dataclasses.replace(site, defaults={**site.defaults, "model_cache": ""})
    return form_pipeline(finetune, local, FORM_FIELDS)


def evaluate_on(site: Site) -> Component:
    """Build ``evaluate``, which trains nothing."""

    def evaluate(graph: Graph) -> None:
        """Score an existing model on a dataset, alone or against another model."""
        last = graph.configure(components.clean_up(), "Clean up", model_cache="")
        with dsl.ExitHandler(last, name="Evaluate") as group:
            group.name = "evaluate"
            run_id, against = dsl.PIPELINE_JOB_ID_PLACEHOLDER, graph.inputs["against"]
            scored = _form_task(graph, stages.compare, run_id=run_id, against=against)
            _with_retries(graph, graph.configure(scored, "Score", secrets=True))
            graph.configure(stages.require_floors(failures=scored.outputs["Output"]), "Floors")

    own = {"against": "A second model, to compare with on the same rows."}
    return form_pipeline(evaluate, site, EVALUATION_FIELDS, own=own)


def serve_published_on(site: Site) -> Component:
    """Build ``serve_published``, which only serves a name's current version."""
    fields = ("name", *ServeSettings.model_fields, "compare_published", "s3_endpoint", "s3_region")

    def serve_published(graph: Graph) -> None:
        """Serve the current version of a name with KServe."""
        inputs = {name: graph.setting(name) for name in (*fields, "pvc_name")}
        graph.configure(components.serve(**inputs), "Serve")

    added = [name for name in ("pvc_name", "s3_secret") if name in chosen_fields(site.fields)]
    return form_pipeline(
        serve_published, dataclasses.replace(site, fields=added), fields, has_settings=False
    )


def _without_search(site: Site) -> Site:
    """Leave the search settings out of ``all``, for a pipeline that does not search."""
    if ALL not in site.fields:
        return site
    fields = [name for name in chosen_fields([ALL]) if name not in SearchSettings.model_fields]
    return dataclasses.replace(site, fields=fields)
