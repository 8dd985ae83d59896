"""What the steps of a built-in pipeline share: the run's state, and its record."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from kfp_finetune.components._running import step_process
from kfp_finetune.core import logs
from kfp_finetune.core.credentials import hide_variables
from kfp_finetune.core.hashing import digest
from kfp_finetune.errors import FinetuneError
from kfp_finetune.records import Value
from kfp_finetune.settings import (
    Settings,
    StorageSettings,
    parameters,
)
from kfp_finetune.settings.form import Form
from kfp_finetune.settings.groups import TASK_SETTINGS, published_name

if TYPE_CHECKING:
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import Store

NAME_LABEL = "kfp-finetune.local/name"
PLACES = ("model", "dataset", "name", "output", *StorageSettings.model_fields)
IDENTITY = (*PLACES, *TASK_SETTINGS)
"""These settings locate a run's record and output, even if its other settings are invalid."""


class RunState(Value):
    """A run's settings, and the locations that its steps have made so far."""

    run_id: str
    record: str
    """The run's folder under ``runs/`` in the store."""
    settings: dict[str, Any]
    """The settings that are not at their default."""
    output: str = ""
    dataset: str = ""
    eval_dataset: str = ""
    mix: list[dict[str, Any]] = Field(default=[])
    """The entries of the setting, with the locations of their downloads."""
    model: str = ""
    data: str = ""
    search: str = ""
    training: str = ""
    tuned_model: str = ""
    evaluation: str = ""
    gguf: str = ""
    gate: str = ""
    report: str = ""

    def as_text(self) -> str:
        """Return the JSON that the next step receives."""
        return parameters.protected_json(self.model_dump(exclude_defaults=True))


class Stage:
    """The state, settings, store and record of the run that a step belongs to."""

    def __init__(self, run: str) -> None:
        from kfp_finetune.outcomes.record import RunRecord
        from kfp_finetune.storage import open_store

        self.state = RunState.model_validate_json(run)
        self.settings = Settings(**self.state.settings)
        hide_variables(self.state.settings)
        self.store = open_store(self.settings)
        self.record = RunRecord(self.store, self.state.record, self.state.run_id)

    @property
    def name(self) -> str:
        """The name that the run is for."""
        from kfp_finetune.storage.names import name_in

        return name_in(self.store, self.settings)

    @property
    def job_options(self) -> dict[str, Any]:
        """The arguments of every function that starts jobs, which get the run's name as a label."""
        name = self.name[:63].rstrip("._-")
        labels = {NAME_LABEL: name} | self.settings.labels
        launch = self.settings.model_copy(update={"labels": labels})
        return {"launch": launch, "run_id": self.state.run_id, "store": self.store}

    @property
    def data_settings(self) -> Settings:
        """The settings, with ``mix`` pointing at what the download step has stored."""
        return self.settings.model_copy(update={"mix": self.state.mix})

    def advance(self, **made: Path | None) -> RunState:
        """Add the locations that this step has made to the state, and return it."""
        addresses = {name: self.store.address(path) if path else "" for name, path in made.items()}
        self.state = self.state.model_copy(update=addresses)
        return self.state


@contextlib.contextmanager
def running_stage(name: str, run: str, *, torch: bool = True) -> Iterator[Stage]:
    """Set up a step's process, and record how the step ends."""
    with step_process(torch=torch):
        stage = Stage(run)
        with recorded(name, stage.record):
            yield stage


@contextlib.contextmanager
def recorded(name: str, record: "RunRecord") -> Iterator[None]:
    """Record how a step ends, and print the outcome if the run ends with it."""
    # After the UI's Retry, Argo does not run the exit task again, so any step may be the last.
    try:
        with record.step(name):
            yield
    finally:
        if record.outcome.status != "running":
            print_outcome(record)


def print_outcome(record: "RunRecord") -> None:
    """Log the outcome for the client, which cannot get a task's outputs from KFP's API."""
    print(logs.tag("outcome", json.dumps(record.outcome.model_dump(mode="json"))), flush=True)


def open_record(form: Form, key: str, run_id: str) -> "tuple[RunRecord, Store | None]":
    """Open a run's record and store, as far as a form that may be invalid allows."""
    from kfp_finetune.outcomes.record import RunRecord
    from kfp_finetune.storage import open_store
    from kfp_finetune.storage.names import name_in

    store = None
    name = str(form.values.get("name", ""))
    with contextlib.suppress(FinetuneError):
        store = open_store(StorageSettings.from_values(form.values))
        name = published_name(identity := identity_of(form))
        name = name_in(store, identity)  # The first stands if the store cannot be read.
    record = RunRecord(store, key, run_id)
    if record.outcome.name not in ("", name):  # An earlier fine-tune of this KFP run has the key.
        record = RunRecord(store, f"{run_id}.{digest(name)[:8]}", run_id)
    record.outcome = record.outcome.model_copy(update={"name": name})
    return record, store


def identity_of(form: Form) -> Settings:
    """Return the settings in :data:`IDENTITY` alone."""
    places = Settings(**{name: value for name, value in form.values.items() if name in PLACES})
    # These are not validated, since a run whose columns are wrong needs a record too.
    task = {name: str(form.values[name]) for name in TASK_SETTINGS if form.values.get(name)}
    return places.model_copy(update=task)
