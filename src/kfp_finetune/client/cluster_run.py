"""A run on a KFP server.

KFP's API gives no output of a task. So the task that ends a run prints its record as one line, and
this reads that pod's log.
"""

import itertools
from typing import Any

from kfp_finetune.client.runs import Run
from kfp_finetune.client.server import Server
from kfp_finetune.core import logs
from kfp_finetune.errors import ClusterError
from kfp_finetune.records import Outcome
from kfp_finetune.settings import Settings
from kfp_finetune.settings.groups import published_name

_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_STEPS = ("check", "download", "prepare", "train", "evaluate", "publish", "deliver", "serve")
_READINGS = 3
"""A server that cannot give a log just now answers as it does for one that is gone."""
_RETRIED = ("download", "prepare", "train", "evaluate", "publish")
"""The steps that have a retry policy and an annotation."""


class ClusterRun(Run):
    """Logs each step's state as it changes."""

    poll_seconds = 10.0
    outage_seconds = 1800.0

    def __init__(self, server: Server, id: str, settings: Settings) -> None:
        super().__init__(id, settings)
        self._server, self._steps, self._unanswered = server, dict[str, str](), 0.0
        self._name, self._readings = published_name(settings), 0
        self._labels = len(settings.step_labels)

    def cancel(self) -> None:
        self._server.terminate(self.id)

    def _look(self) -> Outcome | None:
        try:
            run = self._server.get(self.id)
            self._log_steps(run)
            outcome = self._outcome_of(run) if run.state in _ENDED else None
        except ClusterError:
            self._unanswered += self.poll_seconds
            if self._unanswered > self.outage_seconds:
                raise
            return None
        self._unanswered = 0.0
        return outcome

    def _log_steps(self, run: Any) -> None:
        for task in _tasks(run):
            name = task.display_name
            if name in _STEPS and task.state and self._steps.get(name) != task.state:
                self._steps[name] = task.state
                logs.log.info("%s: %s", name, task.state.lower())

    def _outcome_of(self, run: Any) -> Outcome | None:
        step, nodes = _last_nodes(run)
        # Argo names a pod after its template, and KFP names that after what the task has.
        metadata = f"metadata-0-{self._labels}-" if self._labels else ""
        prefix = f"metadata-1-{self._labels}-retry-" if step in _RETRIED else metadata
        texts = (self._server.log(run, node, f"{prefix}system-container-impl") for node in nodes)
        text = next((text for text in texts if "[kfp-finetune " in text), "")
        self._readings += 1
        if not text and self._readings < _READINGS:
            return None
        printed = logs.tagged(text, "outcome")
        outcome = (
            Outcome.parse(printed[-1].encode(), f"The outcome of {self.id}") if printed else None
        )
        earlier = [each.state for each in run.state_history or []][-2::-1]
        # A run that was retried in the UI also has the states of its first ending.
        was_terminated = "CANCELING" in itertools.takewhile(lambda s: s not in _ENDED, earlier)
        if was_terminated and run.state != "SUCCEEDED" and not (outcome and outcome.result):
            known = outcome if outcome and outcome.status == "terminated" else None
            return known or self._unrecorded("terminated")
        if outcome:
            return outcome
        gone = (
            "The log of its last step cannot be read: KFP has deleted it, or does not let you see "
            f"it. The store has the run's record: see kfp-finetune runs {self._name}."
        )
        if run.state == "SUCCEEDED":
            return self._unrecorded("succeeded", "" if step == "serve" else gone)
        return self._unrecorded("failed", *logs.failure_in(text) or (gone, 1))


def _tasks(run: Any) -> list[Any]:
    tasks = (run.run_details and run.run_details.task_details) or []
    return sorted(tasks, key=lambda task: task.start_time.timestamp() if task.start_time else 0)


def _last_nodes(run: Any) -> tuple[str, list[str]]:
    """The last step to start, and the ids of the Argo nodes that may be its pod, likeliest first.

    A task names its children but not itself, so the tree cannot be followed down. The pod is a
    child of a later node called executor, or, where nothing is retried, of the step itself.
    """
    tasks = _tasks(run)
    steps = [task for task in tasks if task.display_name in (*_STEPS, "clean-up")]
    if not (started := [task for task in steps if task.state not in ("SKIPPED", None)]):
        return "", []
    last = started[-1]
    executors = [
        t for t in tasks if t.display_name == "executor" and t.start_time >= last.start_time
    ]
    children = (child for task in (*executors, last) for child in reversed(task.child_tasks or []))
    return last.display_name, [child.pod_name for child in children if child.pod_name]
