"""The plan of a search, and the records of its trials, which the step and the ranks share.

A trial is a training that exports nothing. Its folder is named after its values, so a search that
is started again finds the finished ones and continues the others.
"""

import contextlib
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import Field, TypeAdapter, field_serializer

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData
from kfp_finetune.errors import TrainingError
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.planning.resolve import resolve
from kfp_finetune.records import Record, Trial
from kfp_finetune.settings import (
    DataSettings,
    EvaluationSettings,
    LaunchSettings,
    SearchSettings,
    Settings,
    StorageSettings,
    TrainingSettings,
)
from kfp_finetune.settings.training import with_values
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import CHECKPOINTS, TRIAL_DONE, TrainTask, TrialTask

MIN_EVALUATIONS = 2
"""The median rule may prune a trial only after this many evaluations of it."""
MIN_COMPLETED_TRIALS = 3
"""The median rule applies only once this many other trials have completed."""

Values = Mapping[str, str]
"""A trial's settings, as the text that a flag would give."""


class SearchPlan(Record):
    """Everything that is needed to turn a point of the search space into a trial."""

    file_name = "plan.json"

    folder: Path
    """This holds a folder for each trial."""
    tasks: dict[str, TrainTask]
    """A task for each :func:`data_variant`, whose settings are not resolved yet."""
    scored_data: dict[str, Path] = Field(default={})
    """The data to score trials on, for each variant whose own held-out rows are cut."""
    search: SearchSettings
    extra_metrics: list[str]
    answering: EvaluationSettings
    launch: LaunchSettings
    storage: StorageSettings

    @field_serializer("launch")
    def _without_secrets(self, launch: LaunchSettings) -> dict[str, Any]:
        """Keep what may hold a secret out of the store. A trial's pod has been made from it."""
        names = LaunchSettings.model_fields.keys() - {"env", "pod_patch", "annotations"}
        return launch.model_dump(mode="json", include=names)

    def on_all_rows(self) -> Self:
        """Give the same plan, with no held-out rows set aside for the gate."""
        changed = {"chooses_on_all_rows": True}
        tasks = {name: task.model_copy(update=changed) for name, task in self.tasks.items()}
        return self.model_copy(update={"tasks": tasks})

    def trial_folder(self, values: Values) -> Path:
        """Give the folder in which a trial works."""
        return self.folder / digest([self.folder.name, dict(values)])[:24]

    def settings(self, values: Values) -> TrainingSettings:
        """Give the run's settings, with a trial's values in their place."""
        own = self.tasks[data_variant(values)].settings.model_dump()
        return with_values(own | self.search.shortened, values)

    def task(self, values: Values, *, stops_itself: bool = True) -> TrialTask:
        """Give the task for a trial's ranks."""
        task = self.tasks[data_variant(values)]
        data = PreparedData(task.data).report
        settings = resolve(self.settings(values), data, task.adapter, gpus=self.launch.gpus)
        return TrialTask(
            training=task.model_copy(update={"settings": settings}),
            metrics=[self.search.objective, *self.extra_metrics],
            answering=self.answering,
            stops_itself=stops_itself and self.search.prunes,
            scored_data=self.scored_data.get(data_variant(values)),
        )


def data_variant(values: Values) -> str:
    """Name the prepared data that a trial's values call for."""
    return digest(
        {name: text for name, text in values.items() if name in DataSettings.model_fields}
    )


def typed_values(values: Values) -> dict[str, Any]:
    """Convert a trial's values from text to the types of their settings."""
    found: dict[str, Any] = dict(values)
    for name, text in values.items():
        if (kind := Settings.model_fields[name].annotation or str) is not str:
            with contextlib.suppress(ValueError):  # auto stays as it is.
                found[name] = TypeAdapter(kind).validate_python(text)
    return found


class Trials:
    """The trials of one search."""

    def __init__(self, folder: Path, objective: str, store: Store) -> None:
        self._folder = folder
        self._store = store
        self.metric = Metric(objective, store)
        self._announced: set[str] = set()

    def all(self) -> list[Trial]:
        """Read every trial, in the order in which they began."""
        place = self._store.place(self._folder)
        names = (name for name in place.names() if name.endswith(f"/{Trial.file_name}"))
        found = ((place / name.partition("/")[0]).load(Trial) for name in names)
        return sorted(filter(None, found), key=lambda trial: trial.started)

    def begin(self, folder: Path, values: Values) -> Trial:
        """Read a trial's record, or create it if the trial is new."""
        place = self._store.place(folder)
        if not (trial := place.load(Trial)):
            trial = Trial(
                folder=folder.name,
                values=dict(values),
                settings=typed_values(values),
                started=time.time(),
                chose_on_all_rows=False,
            )
            place.save(trial)
        return trial

    def update(self, trial: Trial, **changes: object) -> Trial:
        """Change a trial's record. Any status but ``running`` also marks its task as done."""
        trial = trial.model_copy(update=changes)
        place = self._store.place(self._folder / trial.folder)
        place.save(trial)
        if trial.status != "running":
            place.write(TRIAL_DONE, b"")
        return trial

    def adopt(self, earlier: list[Trial], plan: SearchPlan) -> None:
        """Take over the ended trials of other searches, as far as ``max_trials`` has room."""
        own = self.all()
        known = {trial.folder for trial in own}
        count = len(known)
        on_all_rows = any(trial.chose_on_all_rows for trial in own or earlier)
        for trial in earlier:
            if trial.status != "failed" and trial.chose_on_all_rows != on_all_rows:
                continue  # Its figures are of other rows.
            name = plan.trial_folder(trial.values).name
            if name not in known and len(known) < plan.search.max_trials:
                known.add(name)
                self.update(trial, folder=name)
        if len(known) > count:
            log.info("Reusing %d trials of an earlier search.", len(known) - count)

    def best(self, trials: list[Trial]) -> Trial | None:
        """Pick the completed trial with the best objective. The lower loss breaks a tie.

        A trial that never beat the base model has no model to export, so it comes last.
        """
        completed = [trial for trial in trials if trial.status == "completed"]
        name, sign = self.metric.name, self.metric.sign
        return min(
            completed,
            key=lambda t: (not t.best_step, sign * t.metrics[name], t.loss or 0),
            default=None,
        )

    def review(self, max_failed: int) -> list[Trial]:
        """Log the trials that have ended, keep only the best one's checkpoints, and give all.

        Raises:
            TrainingError: if too many have failed.
        """
        trials = self.all()
        best = self.best(trials)
        for number, trial in enumerate(trials, 1):
            if trial.status == "running":
                continue
            if trial is not best:
                self._store.place(self._folder / trial.folder / CHECKPOINTS).remove()
            if trial.folder not in self._announced:
                self._announced.add(trial.folder)
                figures = ", ".join(f"{name} {value:.4g}" for name, value in trial.metrics.items())
                log.info(
                    "Trial %d (%s) %s: %s",
                    number,
                    trial.label,
                    trial.status,
                    trial.message or figures,
                )
        failed = [trial for trial in trials if trial.status == "failed"]
        if len(failed) > max_failed:
            raise TrainingError(
                f"{len(failed)} trials have failed, more than max_failed_trials. Narrow the "
                f"search, or raise it. The last ({failed[-1].label}): {failed[-1].message}"
            )
        return trials


def katib_name(name: str) -> str:
    """Give the name by which Katib knows a metric."""
    return "eval_loss" if name == "loss" else name


def print_metrics(figures: dict[str, float]) -> None:
    """Print metrics in the format that Katib's collector reads."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    for name, value in figures.items():
        print(f"{now} {katib_name(name)}={value:.8e}", flush=True)
