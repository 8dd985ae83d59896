"""The handle of a run on a KFP server.

KFP's API does not give a task's outputs. So the task that ends a run prints the run's record as one
line, and the client reads it from that pod's log.
"""

import functools
import itertools
from typing import Any

from kfp_finetune import pipelines
from kfp_finetune.client.runs import Run
from kfp_finetune.client.server import Server
from kfp_finetune.core import logs
from kfp_finetune.errors import ClusterError
from kfp_finetune.records import Outcome
from kfp_finetune.settings import Settings
from kfp_finetune.settings.groups import published_name

_ENDED = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
_STEPS = ("check", "download", "prepare", "train", "evaluate", "publish", "deliver", "serve")
_LOG_ATTEMPTS = 3
"""The server answers alike for a log that is deleted and one that is briefly unavailable."""


class ClusterRun(Run):
    """Polls the server, and logs each step's state as it changes."""

    poll_seconds = 10.0
    outage_seconds = 1800.0

    def __init__(self, server: Server, id: str, settings: Settings) -> None:
        super().__init__(id, settings)
        self._server = server
        self._step_states: dict[str, str] = {}
        self._outage_so_far = 0.0
        self._log_attempts = 0
        self._name = published_name(settings)
        self._label_count = len(settings.step_labels)

    def cancel(self) -> None:
        self._server.terminate(self.id)

    def _poll(self) -> Outcome | None:
        try:
            run = self._server.get(self.id)
            self._log_steps(run)
            outcome = self._outcome_of(run) if run.state in _ENDED else None
        except ClusterError:
            self._outage_so_far += self.poll_seconds
            if self._outage_so_far > self.outage_seconds:
                raise
            return None
        self._outage_so_far = 0.0
        return outcome

    def _log_steps(self, run: Any) -> None:
        for task in _tasks(run):
            name = task.display_name
            if name in _STEPS and task.state and self._step_states.get(name) != task.state:
                self._step_states[name] = task.state
                logs.log.info("%s: %s", name, task.state.lower())

    def _outcome_of(self, run: Any) -> Outcome | None:
        step, nodes = _last_nodes(run)
        template = _argo_template(step, self._label_count)
        texts = (self._server.log(run, node, template) for node in nodes)
        text = next((text for text in texts if "[kfp-finetune " in text), "")
        self._log_attempts += 1
        if not text and self._log_attempts < _LOG_ATTEMPTS:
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
            return known or self._fallback_outcome("terminated")
        if outcome:
            return outcome
        gone = (
            "The log of its last step cannot be read: KFP has deleted it, or does not let you see "
            f"it. The store has the run's record: see kfp-finetune runs {self._name}."
        )
        if run.state == "SUCCEEDED":
            return self._fallback_outcome("succeeded", "" if step == "serve" else gone)
        return self._fallback_outcome("failed", *logs.failure_in(text) or (gone, 1))


def _argo_template(step: str, label_count: int) -> str:
    """Return the name of a step's Argo template, which is part of its pod's name.

    KFP puts the task's numbers of annotations and labels into it, and whether it is retried. Our
    retried steps have one annotation, and the others have none.
    """
    if step in _retried_steps():
        return f"metadata-1-{label_count}-retry-system-container-impl"
    if label_count:
        return f"metadata-0-{label_count}-system-container-impl"
    return "system-container-impl"


@functools.cache
def _retried_steps() -> set[str]:
    return {
        name
        for component in pipelines.finetune.pipeline_spec.components.values()
        for name, task in component.dag.tasks.items()
        if task.HasField("retry_policy")
    }


def _tasks(run: Any) -> list[Any]:
    tasks = (run.run_details and run.run_details.task_details) or []
    return sorted(tasks, key=lambda task: task.start_time.timestamp() if task.start_time else 0)


def _last_nodes(run: Any) -> tuple[str, list[str]]:
    """Return the last step that started, and the Argo nodes that may be its pod, likeliest first.

    A task lists its children's node ids but not its own, so the tree cannot be followed down. The
    pod is a child of a later node called executor or, if the step has no retries, of the step
    itself.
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
