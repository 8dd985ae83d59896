"""The steps of the built-in pipelines.

Each step costs two KFP pods, so some do the work of several public components. A step passes the
next a single JSON text, a :class:`RunState`, which makes the graph a straight line.

``check`` turns the form into ``Settings``. Every later step hands that whole object to the library,
whose functions each read the groups of settings that they declare.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kfp import dsl

from kfp_finetune.components._artifacts import (
    log_row_counts,
    log_scores,
    refer_to_published,
    show_evaluation,
)
from kfp_finetune.components._component import accepts_any_field, component
from kfp_finetune.components._run_state import (
    PLACES,
    RunState,
    Stage,
    identity_of,
    open_record,
    print_outcome,
    recorded,
    running_stage,
)
from kfp_finetune.components._running import output_text, step_process
from kfp_finetune.core import logs
from kfp_finetune.core.credentials import hide_variables
from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import FinetuneError, RejectedError, SettingsError
from kfp_finetune.records import Evaluation, Result
from kfp_finetune.settings import (
    LaunchSettings,
    Settings,
    StepSettings,
    StorageSettings,
    parameters,
)
from kfp_finetune.settings.comparison import COMPARISON_SETTINGS
from kfp_finetune.settings.form import Form
from kfp_finetune.settings.site import COMPILED_IN


@accepts_any_field
def check(
    *,
    run_id: str,
    defaults: str,
    settings: dict[str, Any],
    kind: str,
    **fields: object,
) -> str:
    """Read the form, and refuse what is wrong before any download."""
    with step_process():
        from kfp_finetune.outcomes.notify import webhook_url
        from kfp_finetune.runs.start import check_run, claim_output
        from kfp_finetune.storage import open_store

        form = Form.filled(defaults, fields, settings)
        # A KFP run may hold several of these fine-tunes, as in a loop.
        key = f"{run_id}.{digest(form.values)[:8]}" if kind == "finetune_steps" else run_id
        record, store = open_record(form, key, run_id)
        with recorded("check", record):
            # The output is claimed first, so that even a run with an invalid setting leaves no
            # earlier result there that could be taken for its own.
            try:
                identity = identity_of(form)
                store = store or open_store(identity)
                output = str(claim_output(identity, store))
            except FinetuneError:
                form.settings()  # If the form has mistakes, report all of those instead.
                raise
            record.update(output=output)
            chosen = form.settings()
            hide_variables(chosen.model_dump())
            if kind == "tune_and_finetune" and not chosen.search:
                raise SettingsError("search is empty. Name what to vary, or run finetune.")
            if chosen.notify:
                webhook_url(chosen.notify)
            check_run(chosen, store)
        given = chosen.model_dump(mode="json", exclude_defaults=True)
        return RunState(run_id=run_id, record=record.key, settings=given, output=output).as_text()


@component
def download(run: str) -> str:
    """Download the dataset and then the model, so that a wrong dataset costs no gigabytes."""
    with running_stage("download", run) as stage:
        from kfp_finetune.data.inputs import download_mix
        from kfp_finetune.runs.start import check_model
        from kfp_finetune.storage import download_dataset, download_model

        settings = stage.settings
        dataset, eval_dataset = download_dataset(settings, stage.store)
        stage.state = stage.state.model_copy(update={"mix": download_mix(settings, stage.store)})
        check = partial(check_model, settings=settings)
        model = download_model(settings.model, stage.store, check=check)
        eval_path = eval_dataset.path if eval_dataset else None
        return stage.advance(
            dataset=dataset.path, eval_dataset=eval_path, model=model.path
        ).as_text()


@component
def list_shards(run: str) -> list[int]:
    """Number the shares of the dataset."""
    with step_process():
        return list(range(Settings(**json.loads(run)["settings"]).shard_count))


@component
def prepare_shard(run: str, shard_index: int) -> None:
    """Tokenise one share of the dataset."""
    with step_process(torch=False):
        stage = Stage(run)
        with stage.record.noting_failure("prepare"):
            from kfp_finetune import data

            data.prepare_shard(
                stage.state.dataset,
                stage.state.model,
                stage.data_settings,
                eval_dataset=stage.state.eval_dataset,
                shard_index=int(shard_index),
                shard_count=stage.settings.shard_count,
                store=stage.store,
            )


@component
def prepare(run: str, row_counts: dsl.Output[dsl.Metrics]) -> str:
    """Tokenise the rows, and hold some out."""
    with running_stage("prepare", run, torch=False) as stage:
        from kfp_finetune.data import prepare_dataset

        prepared = prepare_dataset(
            stage.state.dataset,
            stage.state.model,
            stage.data_settings,
            eval_dataset=stage.state.eval_dataset,
            shard_count=stage.settings.shard_count,
            store=stage.store,
        )
        log_row_counts(row_counts, prepared.report)
        if stage.settings.gguf != "none":
            from kfp_finetune.gguf import check_gguf

            check_gguf(stage.store.folder(stage.state.model, "model"), prepared)
        return stage.advance(data=prepared.folder).as_text()


@component
def train(run: str) -> str:
    """Fine-tune the model, after a search if the settings have one."""
    with running_stage("train", run) as stage:
        from kfp_finetune import training
        from kfp_finetune.evaluation.guard import prepare_guard
        from kfp_finetune.runs.start import resolve_init_adapter

        state, settings = stage.state, resolve_init_adapter(stage.settings, stage.store)
        if settings.guard_dataset:  # A bad row there must not cost a training.
            prepare_guard(settings.guard_dataset, state.model, state.data, stage.store)
        options: dict[str, Any] = {
            "output": state.output,
            "tracking": settings,
            **stage.job_options,
        }
        if settings.search:
            from kfp_finetune.search import tune

            tuned = tune(
                state.model,
                state.data,
                search=settings,
                settings=settings,
                answering=settings,
                extra_metrics=settings.extra_metrics,
                dataset=state.dataset,
                eval_dataset=state.eval_dataset,
                **options,
            )
            stage.advance(search=tuned.folder, data=tuned.data)
            trained = tuned.trained
        else:
            trained = training.train(
                state.model, state.data, settings, answering=settings, **options
            )
        return stage.advance(training=trained.folder, tuned_model=trained.tuned).as_text()


@component
def evaluate(run: str, scores: dsl.Output[dsl.Metrics], report: dsl.Output[dsl.HTML]) -> str:
    """Compare the model with its base and with the published one, and write the report."""
    with running_stage("evaluate", run) as stage:
        from kfp_finetune import evaluation
        from kfp_finetune.evaluation.gate import gate
        from kfp_finetune.report import shared_page, write_report

        state, settings = stage.state, stage.settings
        evaluated = evaluation.evaluate(
            state.model, state.tuned_model, state.data, settings, **stage.job_options
        )
        log_scores(scores, Evaluation.read(evaluated))
        state = stage.advance(evaluation=evaluated)
        if settings.gguf != "none" and state.tuned_model:
            from kfp_finetune.gguf import export_gguf

            exported = export_gguf(
                state.tuned_model,
                settings,
                data=state.data,
                evaluation=state.evaluation,
                store=stage.store,
            )
            state = stage.advance(gguf=exported)
        gated = gate(
            state.model,
            state.data,
            state.training,
            state.evaluation,
            stage.name,
            settings,
            output=state.output,
            is_release=settings.is_release,
            compute=settings,
            **stage.job_options,
        )
        state = stage.advance(gate=gated)
        unlisted = {*StepSettings.model_fields, "notify"}
        reported = write_report(
            state.training,
            state.evaluation,
            settings,
            run_settings=settings.model_dump(mode="json", exclude=unlisted),
            gate=state.gate,
            search=state.search,
            gguf=state.gguf,
            store=stage.store,
        )
        page = shared_page(reported, share_rows=settings.share_rows, store=stage.store)
        Path(report.path).write_bytes(page)
        return stage.advance(report=reported).as_text()


@component
def publish(run: str, model: dsl.Output[dsl.Model]) -> str:
    """Make an accepted model the current version."""
    with running_stage("publish", run) as stage:
        from kfp_finetune.publishing.publish import publish

        settings = stage.settings
        report = publish(stage.state.report, settings, compute=settings, **stage.job_options)
        refer_to_published(model, report, stage.store)
        return stage.advance(report=report).as_text()


class Delivered(NamedTuple):
    status: str
    model: str
    report: str


@component
def deliver(run: str, fail_if_rejected: bool) -> Delivered:
    """Fill the output folder, and serve the current version if that is asked for."""
    with running_stage("deliver", run, torch=False) as stage:
        from kfp_finetune.runs.deliver import deliver

        state, settings = stage.state, stage.settings
        result = Result.read(stage.store.folder(state.report, "report"))
        stage.record.update(result=result)
        rejection = None
        try:
            deliver(state.training, state.report, state.output, stage.store)
        except RejectedError as error:
            rejection = error
        if settings.serve_as and not rejection:
            from kfp_finetune.publishing.serving import serve

            serve(result.name, settings, stage.store, replace=not settings.compare_published)
        stage.record.succeed(result)
        # After the UI's Retry the exit task has already run, so this step posts the outcome.
        if stage.record.outcome.was_concluded and settings.notify:
            from kfp_finetune.outcomes.notify import post

            post(stage.record.outcome, settings.notify)
        if rejection and fail_if_rejected:
            raise rejection
        if rejection:
            logs.log.warning("%s", rejection)
        return Delivered(*map(output_text, (result.status, result.published, state.report)))


@accepts_any_field
def clean_up(
    *,
    run_id: str,
    defaults: str,
    settings: dict[str, Any],
    **fields: object,
) -> None:
    """Delete the jobs that the run has left, and complete, post and print its outcome."""
    with step_process(torch=False):
        from kfp_finetune.components._webhook import mark_posted
        from kfp_finetune.outcomes.ending import conclude, delete_jobs

        try:
            delete_jobs(run_id)
        finally:
            form = Form.filled(defaults, fields, settings)
            record, store = open_record(form, run_id, run_id)
            notify = str(form.defaults.get("notify", ""))
            conclude(record, notify)
            if notify and store:
                mark_posted(store, record.key, notify)
            print_outcome(record)


@accepts_any_field
def compare(
    *,
    run_id: str,
    defaults: str,
    settings: dict[str, Any],
    against: str,
    scores: dsl.Output[dsl.Metrics],
    report: dsl.Output[dsl.HTML],
    **fields: object,
) -> str:
    """Score an existing model, alone or against another, and return the floors it has missed."""
    with step_process():
        from kfp_finetune.runs.comparison import evaluate_model, missed_floors
        from kfp_finetune.storage import open_store

        form = Form.filled(defaults, fields, settings)
        places = {*PLACES, *LaunchSettings.model_fields, *COMPILED_IN} - {"name"}
        # A site's defaults may be for training. Any other setting of that kind is a mistake.
        chosen = {**form.fields, **form.others}.keys() | COMPARISON_SETTINGS
        given = {n: value for n, value in form.values.items() if n in chosen and n not in places}
        store = open_store(StorageSettings.from_values(form.values))
        folder = evaluate_model(
            form.values["model"],
            form.values["dataset"],
            form.values.get("output") or f"{store}/outputs/evaluation-{run_id}",
            against=str(parameters.restore(against)),
            launch=LaunchSettings.from_values(form.values),
            run_id=run_id,
            store=store,
            **given,
        )
        result = show_evaluation(folder, scores, report)
        logs.log.info("%s", result.verdict)
        return parameters.protect(missed_floors(result))


@component
def require_floors(failures: str) -> None:
    """Fail if the model has missed a floor. The step before cannot, or it would lose its page."""
    with step_process(torch=False):
        if failures:
            raise RejectedError(str(parameters.restore(failures)))
