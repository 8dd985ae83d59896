"""The steps of our own pipelines.

Each costs two of KFP's pods, so some do the work of several public components. They hand each
other one text, a :class:`Progress`, which makes the graph a straight line.
"""

import contextlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kfp import dsl

from kfp_finetune.components._component import Component, component
from kfp_finetune.components._running import body_of, output_text, step_process
from kfp_finetune.core import logs
from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import FinetuneError, RejectedError, SettingsError
from kfp_finetune.records import Result, Value
from kfp_finetune.settings import Settings, StepSettings, StorageSettings, parameters
from kfp_finetune.settings.form import Form
from kfp_finetune.settings.groups import published_name

if TYPE_CHECKING:
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import Store

NAME_LABEL = "kfp-finetune.local/name"
IDENTITY = ("model", "dataset", "name", "output", *StorageSettings.model_fields)
"""The settings that say where a run's record and output are, even if its others are wrong."""


class Progress(Value):
    """A run's settings, and the locations that its steps have made so far."""

    run_id: str
    record: str
    """Its folder under ``runs/`` in the store."""
    settings: dict[str, Any]
    """Those that are not at their default."""
    output: str = ""
    dataset: str = ""
    eval_dataset: str = ""
    model: str = ""
    data: str = ""
    search: str = ""
    training: str = ""
    tuned_model: str = ""
    evaluation: str = ""
    gate: str = ""
    report: str = ""


class _Stage:
    """What a step works with."""

    def __init__(self, run: str) -> None:
        from kfp_finetune.outcomes.record import RunRecord
        from kfp_finetune.storage import open_store

        self.so_far = Progress.model_validate_json(run)
        self.settings = Settings(**self.so_far.settings)
        self.store = open_store(self.settings)
        self.record = RunRecord(self.store, self.so_far.record, self.so_far.run_id)

    def call(self, body: str, /, **inputs: object) -> Any:
        """Run a public component's body, with the run's settings for every group that it takes."""
        name = published_name(self.settings)[:63].rstrip("._-")
        labels = {NAME_LABEL: name} | self.settings.labels
        function, settings = body_of(body), self.settings.model_copy(update={"labels": labels})
        for parameter in inspect.signature(function).parameters.values():
            if parameter.name == "run_id":
                inputs["run_id"] = self.so_far.run_id
            elif parameter.annotation in Settings.__mro__:
                inputs[parameter.name] = settings
        return function(**inputs)

    def locations(self, *names: str) -> dict[str, str]:
        """Some of what the earlier steps have made."""
        return {name: getattr(self.so_far, name) for name in names}

    def note(self, **made: Path | str | None) -> str:
        """Add what this step has made, and give the text for the next."""
        texts = {
            n: self.store.address(x) if isinstance(x, Path) else x or "" for n, x in made.items()
        }
        self.so_far = self.so_far.model_copy(update=texts)
        return parameters.protected_json(self.so_far.model_dump(exclude_defaults=True))


@contextlib.contextmanager
def _stage(name: str, run: str, *, torch: bool = True) -> Iterator[_Stage]:
    with step_process(torch=torch):
        stage = _Stage(run)
        with _recorded(name, stage.record):
            yield stage


@contextlib.contextmanager
def _recorded(name: str, record: "RunRecord") -> Iterator[None]:
    # After the UI's Retry, Argo does not run the exit task again, so any step may be the last.
    try:
        with record.step(name):
            yield
    finally:
        if record.outcome.status != "running":
            _print_outcome(record)


def _print_outcome(record: "RunRecord") -> None:
    """KFP's API gives no output of a task, so a client reads this line in the last pod's log."""
    print(logs.tag("outcome", json.dumps(record.outcome.model_dump(mode="json"))), flush=True)


def _taking_boxes(
    function: Callable[..., object], boxes: Iterable[str], site: Mapping[str, object] | None = None
) -> Callable[..., object]:
    """A function with ``**boxes`` as one whose signature, which is all KFP reads, names them."""

    def named(**arguments: object) -> object:
        return function(**arguments)

    signature = inspect.signature(function)
    own = [
        p for p in signature.parameters.values() if p.name not in (*Settings.model_fields, "boxes")
    ]
    named.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*own, *parameters.signature_of(boxes, site)]
    )
    named.__name__, named.__doc__ = function.__name__, function.__doc__
    return named


def with_boxes(
    function: Callable[..., object], boxes: Iterable[str], site: Mapping[str, object]
) -> Component:
    """``check`` or ``clean_up`` as a component with an input for each box of one form."""
    return component(_taking_boxes(function, boxes, site))


def _any_boxes(function: Callable[..., object]) -> Callable[..., object]:
    return _taking_boxes(function, Settings.model_fields)


def _open_record(form: Form, key: str, run_id: str) -> "tuple[RunRecord, Store | None]":
    """A run's record under its name, as far as a form that may be wrong tells where and which."""
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import open_store

    store, name = None, str(form.values.get("name", ""))
    with contextlib.suppress(FinetuneError):
        store = open_store(StorageSettings.from_values(form.values))
        name = published_name(_identity(form))
    record = RunRecord(store, key, run_id)
    if record.outcome.name not in ("", name):  # Another fine-tune, earlier in the same KFP run.
        record = RunRecord(store, f"{run_id}.{digest(name)[:8]}", run_id)
    record.outcome = record.outcome.model_copy(update={"name": name})
    return record, store


def _identity(form: Form) -> Settings:
    return Settings(**{name: value for name, value in form.values.items() if name in IDENTITY})


@_any_boxes
def check(
    *,
    run_id: str,
    defaults: str,
    settings: dict[str, Any],
    kind: str,
    **boxes: object,
) -> str:
    """Read the form, and refuse what is wrong before any download."""
    with step_process():
        from kfp_finetune.outcomes.notify import webhook_url
        from kfp_finetune.runs.start import start_run, take_output

        form = Form.filled(defaults, boxes, settings)
        # A KFP run may hold several of these fine-tunes, as in a loop.
        key = f"{run_id}.{digest(form.values)[:8]}" if kind == "finetune_steps" else run_id
        record, store = _open_record(form, key, run_id)
        with _recorded("check", record):
            with contextlib.suppress(FinetuneError):  # start_run says what is wrong.
                record.update(output=str(take_output(_identity(form), store)) if store else "")
            chosen = form.settings()
            if kind == "tune_and_finetune" and not chosen.search:
                raise SettingsError("search is empty. Name what to vary, or run finetune.")
            if chosen.notify:
                webhook_url(chosen.notify)
            output = start_run(chosen)
        given = chosen.model_dump(mode="json", exclude_defaults=True)
        progress = Progress(run_id=run_id, record=record.key, settings=given, output=str(output))
        return parameters.protected_json(progress.model_dump(exclude_defaults=True))


@component
def download(run: str) -> str:
    """Download the dataset and then the model, so that a wrong dataset costs no gigabytes."""
    with _stage("download", run) as stage:
        rows = stage.call("download_dataset")
        how = stage.settings.model_dump(include={"backend", "trust_remote_code"})
        weights = stage.call("download_model", only_if_trainable=True, **how)
        return stage.note(**rows._asdict(), model=weights.model)


@component
def list_shards(run: str) -> list[int]:
    """Number the shares of the dataset."""
    with step_process():
        return list(range(Settings(**json.loads(run)["settings"]).shard_count))


@component
def prepare_shard(run: str, shard_index: int) -> None:
    """Tokenise one share of the dataset."""
    with step_process(torch=False):
        stage = _Stage(run)
        with stage.record.noting_failure("prepare"):
            inputs = stage.locations("dataset", "eval_dataset", "model")
            stage.call("prepare_dataset", **inputs, shard_index=shard_index, metrics=None)


@component
def prepare(run: str, row_counts: dsl.Output[dsl.Metrics]) -> str:
    """Tokenise the rows, and hold some out."""
    with _stage("prepare", run, torch=False) as stage:
        inputs = stage.locations("dataset", "eval_dataset", "model")
        return stage.note(data=stage.call("prepare_dataset", **inputs, metrics=row_counts).data)


@component
def train(run: str) -> str:
    """Fine-tune the model, after a search if the settings have one."""
    with _stage("train", run) as stage:
        inputs = stage.locations("model", "data", "output") | {"tuned_model_artifact": None}
        if not stage.settings.search:
            return stage.note(**stage.call("train", **inputs)._asdict())
        inputs |= stage.locations("dataset", "eval_dataset")
        extras = json.dumps(stage.settings.extra_metrics)
        return stage.note(**stage.call("tune", **inputs, extra_metrics=extras)._asdict())


@component
def evaluate(run: str, scores: dsl.Output[dsl.Metrics], report: dsl.Output[dsl.HTML]) -> str:
    """Compare the model with its base and with the published one, and write the report."""
    with _stage("evaluate", run) as stage:
        models, settings = stage.locations("model", "data", "tuned_model"), stage.settings
        stage.note(evaluation=stage.call("evaluate", **models, metrics=scores).evaluation)
        made = stage.locations("training", "evaluation")
        inputs = stage.locations("model", "data") | made
        stage.note(gate=stage.call("gate", **inputs, name=published_name(settings)).gate)
        written = stage.call(
            "report",
            **made,
            gate=stage.so_far.gate,
            trials=stage.so_far.search,
            run_settings=settings.model_dump_json(exclude={*StepSettings.model_fields, "notify"}),
            html=report,
        )
        return stage.note(report=written.report)


@component
def publish(run: str, model: dsl.Output[dsl.Model]) -> str:
    """Make an accepted model the current version."""
    with _stage("publish", run) as stage:
        published = stage.call("publish", report=stage.so_far.report, model_artifact=model)
        return stage.note(report=published.report)


class Delivered(NamedTuple):
    status: str
    model: str
    report: str


@component
def deliver(run: str, fail_if_rejected: bool) -> Delivered:
    """Fill the output folder, and serve the current version if that is asked for."""
    with _stage("deliver", run, torch=False) as stage:
        result = Result.read(stage.store.folder(stage.so_far.report, "report"))
        stage.record.update(result=result)
        rejection = None
        try:
            stage.call("deliver", **stage.locations("training", "report", "output"))
        except RejectedError as error:
            rejection = error
        if stage.settings.serve_as and not rejection:
            stage.call("serve", name=result.name)
        stage.record.succeed(result)
        if stage.record.outcome.was_concluded and stage.settings.notify:
            from kfp_finetune.outcomes.notify import post

            post(stage.record.outcome, stage.settings.notify)
        if rejection and fail_if_rejected:
            raise rejection
        if rejection:
            logs.log.warning("%s", rejection)
        return Delivered(*map(output_text, (result.status, result.published, stage.so_far.report)))


@_any_boxes
def clean_up(
    *,
    run_id: str,
    defaults: str,
    settings: dict[str, Any],
    **boxes: object,
) -> None:
    """Delete the jobs that the run has left, and complete, post and print its outcome."""
    with step_process(torch=False):
        from kfp_finetune.outcomes.ending import conclude, delete_jobs

        try:
            delete_jobs(run_id)
        finally:
            form = Form.filled(defaults, boxes, settings)
            record, _ = _open_record(form, run_id, run_id)
            conclude(record, str(form.defaults.get("notify", "")))
            _print_outcome(record)
