"""A search as a Katib Experiment whose trials are our training jobs.

The Experiment is a job like any other to the routine that follows it, so it has the same heartbeat,
deadline and clean-up.
"""

import dataclasses
import json
import math
import os
import re
import time
from collections import Counter
from typing import Any

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.dispatch.jobs import job_on
from kfp_finetune.errors import FinetuneError
from kfp_finetune.launch import run_job
from kfp_finetune.launch.api import EXPERIMENTS, PODS, Api, Object, Refused
from kfp_finetune.launch.canonical import canonical
from kfp_finetune.launch.checks import plan_job, require_rights
from kfp_finetune.launch.cluster import SPEC_ANNOTATION, create_companion
from kfp_finetune.launch.control import Control
from kfp_finetune.launch.events import explain_start
from kfp_finetune.launch.job import Backend, Status
from kfp_finetune.launch.kinds import KINDS, Unusable
from kfp_finetune.launch.pods import JOB_LABEL, job_metadata
from kfp_finetune.launch.security import isolate
from kfp_finetune.launch.status import running, true_conditions, why_pending
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.settings import SearchSettings
from kfp_finetune.settings.search import Dimension
from kfp_finetune.storage import Store
from kfp_finetune.tasks.trials import (
    MIN_COMPLETED_TRIALS,
    MIN_EVALUATIONS,
    SearchPlan,
    Trials,
    Values,
    katib_name,
)

FOLDER_VARIABLE = "KFP_FINETUNE_SEARCH"
_TRIAL = "${trialParameters.trial}"
# Katib puts it on a trial's pods. Its suggestion pod has all of the Experiment's labels, too.
_TRIAL_LABEL = "katib.kubeflow.org/trial"
_ALGORITHMS = {"bayesian": "bayesianoptimization"}
_CONDITION = 'status.conditions.#(type=="{}")#|#(status=="True")#'


def parameter(name: str, dimension: Dimension, algorithm: str) -> Object:
    """Describe a dimension to Katib. :func:`values_of` undoes the rescaling that is done here."""
    if dimension.kind == "choice":
        choices = dimension.choices
        listed = choices if _need_no_quoting(choices) else map(str, range(len(choices)))
        return {
            "name": name,
            "parameterType": "categorical",
            "feasibleSpace": {"list": list(listed)},
        }
    low, high = dimension.low, dimension.high
    if dimension.kind == "int":
        space = {"min": str(int(low)), "max": str(int(high)), "step": "1"}
        return {"name": name, "parameterType": "int", "feasibleSpace": space}
    is_log = dimension.kind == "log"
    if is_log and algorithm == "cmaes":  # Katib's CMA-ES service ignores distributions.
        low, high, is_log = math.log10(low), math.log10(high), False
    elif not is_log and algorithm == "bayesian":
        # Katib's Bayesian service may sample any range on a log scale. This one is nearly linear.
        low, high = 1000, 1001
    space = {
        "min": repr(low),
        "max": repr(high),
        "distribution": "logUniform" if is_log else "uniform",
    }
    return {"name": name, "parameterType": "double", "feasibleSpace": space}


def values_of(assigned: dict[str, str], search: SearchSettings) -> Values:
    """Turn Katib's parameter assignments back into the values of settings."""
    values = {}
    for name, dimension in search.space.items():
        text = assigned[name]
        if dimension.kind == "choice" and not _need_no_quoting(dimension.choices):
            text = dimension.choices[int(text)]
        elif dimension.kind == "log":
            text = f"{10 ** float(text) if search.algorithm == 'cmaes' else float(text):.4g}"
        elif dimension.kind == "uniform":
            between = dimension.low + (float(text) - 1000) * (dimension.high - dimension.low)
            text = f"{between if search.algorithm == 'bayesian' else float(text):.4g}"
        values[name] = text
    return values


def _need_no_quoting(choices: tuple[str, ...]) -> bool:
    """Katib pastes a value into JSON, and the command into a shell, both unquoted."""
    return all(re.fullmatch(r"[\w.+-]+", choice, re.ASCII) for choice in choices)


class Experiment(Backend):
    """A Katib Experiment. Creating one raises ``Unusable`` if Katib cannot run the search."""

    poll_seconds = 5.0

    def __init__(
        self,
        plan: SearchPlan,
        trials: Trials,
        seed: int,
        store: Store,
        run_id: str,
        api: Api | None = None,
    ) -> None:
        self._plan, self._trials, self._api = plan, trials, api or Api()
        _check(plan, store, self._api)
        # Katib adds 9 characters to name a trial, and a TrainJob's name may have only 47.
        job = job_on(store, f"ft-tune-{digest(str(plan.folder))[:12]}", plan.launch)
        self.job = dataclasses.replace(job, run_id=run_id, env={FOLDER_VARIABLE: str(job.folder)})
        planned = plan_job(self.job, self._api)
        self._kind, self._notes = planned.kind, planned.notes
        template = self._trial_template(planned.manifest)
        metadata = job_metadata(self.job)
        metadata["labels"].pop("kueue.x-k8s.io/queue-name", None)
        self._identity = digest([run_id, template])
        metadata.setdefault("annotations", {})[SPEC_ANNOTATION] = self._identity
        self.manifest = {
            "apiVersion": EXPERIMENTS.api_version,
            "kind": "Experiment",
            "metadata": metadata,
            "spec": self._spec(seed, store) | {"trialTemplate": template},
        }
        try:
            self._api.create(EXPERIMENTS, self.manifest, dry_run=True)
        except Refused as refusal:
            if refusal.status != 409:
                raise Unusable(f"Katib refuses the Experiment: {refusal.reason}.") from None

    def run(self) -> None:
        """Follow the Experiment to its end."""
        for note in self._notes:
            log.warning("%s", note)
        Control(self.job.folder).place.save(self._plan)
        run_job(self.job, self)
        for trial in self._trials.all():
            if trial.status == "running":  # Katib ended it, or its pod was lost.
                self._trials.update(trial, status="stopped")

    def attach(self) -> bool:
        found = self._api.get(EXPERIMENTS, self.job.name) or {"metadata": {}}
        is_ours = found["metadata"].get("annotations", {}).get(SPEC_ANNOTATION) == self._identity
        if is_ours:
            self._create_companions(found)
        return is_ours and self.status().phase != "failed"

    def submit(self) -> None:
        if created := self._api.create_once(EXPERIMENTS, self.manifest):
            self._create_companions(created)
        log.info(
            "Started the Katib Experiment %s, whose trials are %ss.", self.job.name, self._kind.name
        )

    def status(self) -> Status:
        pods = self._api.find(PODS, labelSelector=f"{JOB_LABEL}={self.job.name}")
        of_trials = [pod for pod in pods if _TRIAL_LABEL in pod["metadata"]["labels"]]
        self.gpus_in_use = len(running(of_trials)) * (self.job.settings.gpus_per_node or 0)
        try:
            self._trials.review(self._plan.search.max_failed_trials)
        except FinetuneError as error:
            return Status("failed", str(error), "fatal")
        if not (found := self._api.get(EXPERIMENTS, self.job.name)):
            return Status("failed", f"The Experiment {self.job.name} was deleted.", "lost")
        reached = true_conditions(found)
        if "Failed" in reached:
            message = reached["Failed"].get("message", "")
            return Status(
                "failed", f"The Katib Experiment failed: {message}\n{self.last_lines('')}", "fatal"
            )
        if "Succeeded" in reached:
            return Status("succeeded")
        if self._has_running_trial(of_trials):
            return Status("running")
        return self._why_waiting(found, pods)

    def new_lines(self) -> list[str]:
        return []

    def last_lines(self, host: str) -> str:
        for pod in (pod for pod in self._pods() if pod["status"]["phase"] == "Failed"):
            name, container = pod["metadata"]["name"], pod["spec"]["containers"][-1]["name"]
            return self._api.log(name, container=container, tailLines=30) or ""
        return ""

    def remove(self, *, wait: bool) -> None:
        self._api.delete(EXPERIMENTS, self.job.name)
        patience = time.monotonic() + self.job.settings.stop_seconds + 60
        while wait and time.monotonic() < patience:
            if not self._pods() and not self._api.get(EXPERIMENTS, self.job.name):
                return
            time.sleep(self.poll_seconds / 4)

    def _pods(self) -> list[Object]:
        """List the trials' pods."""
        return self._api.find(PODS, labelSelector=f"{JOB_LABEL}={self.job.name},{_TRIAL_LABEL}")

    def _has_running_trial(self, pods: list[Object]) -> bool:
        """Whether a trial has all of its nodes. With fewer, its ranks only wait for the others."""
        started = Counter(
            pod["metadata"]["labels"][_TRIAL_LABEL]
            for pod in pods
            if pod["status"]["phase"] != "Pending"
        )
        return any(
            started[pod["metadata"]["labels"][_TRIAL_LABEL]] >= self.job.settings.num_nodes
            for pod in running(pods)
        )

    def _why_waiting(self, experiment: Object, pods: list[Object]) -> Status:
        """Say why no trial runs. ``pods`` includes the suggestion pod, which must start first."""
        pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
        if reason := why_pending(pending):
            return Status("starting", reason)
        lists = experiment.get("status", {})
        trials = [*lists.get("runningTrialList", []), *lists.get("pendingTrialList", [])]
        names = [name for trial in trials[:1] for name in self._kind.object_names(trial)]
        status = explain_start(self._api, experiment, [self.job.name, *names], pending)
        if status.phase == "failed":
            return status
        # A queue holds back a trial's job, which then has no pods.
        is_queued = self.job.settings.queue and trials and not pending
        detail = "no trial is running" if trials else "Katib has not made the next trial yet"
        return Status("queued" if is_queued else "starting", status.detail or detail)

    def _create_companions(self, experiment: Object) -> None:
        # The suggestion pod stays open, because Katib's controller calls it.
        of_trials = {
            "matchLabels": {JOB_LABEL: self.job.name},
            "matchExpressions": [{"key": _TRIAL_LABEL, "operator": "Exists"}],
        }
        isolate(experiment, of_trials, self._api)
        for resource, companion in self._kind.companions(experiment):
            # One Service for all trials: it gives every pod of the Experiment its name.
            companion["spec"]["selector"] = {JOB_LABEL: self.job.name}
            create_companion(resource, companion, self._api)

    def _spec(self, seed: int, store: Store) -> Object:
        search = self._plan.search
        objective, *others = (
            Metric(m, store) for m in (search.objective, *self._plan.extra_metrics)
        )
        names = dict.fromkeys(katib_name(name) for name in ("loss", *(m.name for m in others)))
        names.pop(katib_name(objective.name), None)
        ended = sum(trial.status != "running" for trial in self._trials.all())
        # Katib's other algorithms repeat values, and would leave some of a small space untried.
        algorithm = "grid" if 0 < search.size <= search.max_trials else search.algorithm
        count = max(1, search.max_trials - ended)
        settings = {"random_state": (seed + ended) % 2**31}
        if algorithm == "grid":  # A resumed grid starts over; finished trials end at once.
            count, settings = min(search.size, search.max_trials), {}
        if algorithm == "bayesian":
            settings["n_initial_points"] = search.random_trials
        spec = {
            "objective": {
                "type": "minimize" if objective.sign > 0 else "maximize",
                "objectiveMetricName": katib_name(objective.name),
                "additionalMetricNames": list(names),
            },
            "algorithm": _algorithm(_ALGORITHMS.get(algorithm, algorithm), settings),
            "parameters": [
                parameter(n, each, search.algorithm) for n, each in search.space.items()
            ],
            "maxTrialCount": count,
            "parallelTrialCount": min(count, search.parallel_trials),
            "maxFailedTrialCount": min(count, search.max_failed_trials + 1),
        }
        # Katib judges by the objective, and only the loss is reported while a trial runs.
        # Its rule also compares all trials, which is unfair if some have cut rows.
        if search.stop_trials and search.objective == "loss" and not self._plan.scored_data:
            rule = {"min_trials_required": MIN_COMPLETED_TRIALS, "start_step": MIN_EVALUATIONS}
            spec["earlyStopping"] = _algorithm("medianstop", rule)
        return spec

    def _trial_template(self, manifest: Object) -> Object:
        space, name = self._plan.search.space, self.job.name
        assignments = [f"{key}=${{trialParameters.{key}}}" for key in space]
        command = ["python3", "-m", "kfp_finetune.search.node", _TRIAL, *assignments]
        # Katib can be set to copy our securityContext to its collector, whose image runs as root.
        # Without capabilities, that can signal a trial only as the same user.
        has_user = '"runAsUser"' in json.dumps(manifest)
        user = {} if has_user or not os.getuid() else {"runAsUser": os.getuid()}

        def as_trial(value: Any) -> Any:
            if isinstance(value, list):
                is_command = value[:2] == ["sh", "-c"] and "supervise" in value
                return command if is_command else list(map(as_trial, value))
            if isinstance(value, dict) and "allowPrivilegeEscalation" in value:
                return value | user
            if isinstance(value, dict):
                return {key: as_trial(item) for key, item in value.items()}
            return f"{_TRIAL}-0.{name}" if value == f"{name}-0.{name}" else value

        trial = as_trial(manifest)
        del trial["metadata"]["name"]
        if self._kind is KINDS["job"]:
            trial = canonical(trial)
        is_pytorch = self._kind is KINDS["pytorchjob"]
        return {
            "primaryContainerName": "pytorch" if is_pytorch else "node",
            "primaryPodLabels": self._kind.leader_labels,
            "successCondition": _CONDITION.format("Succeeded" if is_pytorch else "Complete"),
            "failureCondition": _CONDITION.format("Failed"),
            "trialParameters": [
                {"name": "trial", "reference": "${trialSpec.Name}"},
                *({"name": key, "reference": key} for key in space),
            ],
            "trialSpec": trial,
        }


def _algorithm(name: str, settings: dict[str, int]) -> Object:
    listed = [{"name": key, "value": str(value)} for key, value in settings.items()]
    return {"algorithmName": name, "algorithmSettings": listed}


def _check(plan: SearchPlan, store: Store, api: Api) -> None:
    ranges = sum(dimension.kind != "choice" for dimension in plan.search.space.values())
    obstacles = {
        "This cluster has no Katib.": not api.serves(EXPERIMENTS),
        "Katib's trials need a shared volume, and the store is a bucket.": not store.is_folder,
        "Katib's trials cannot be MPIJobs.": plan.launch.needs_mpi
        or plan.launch.job_kind == "mpijob",
        "Katib's cmaes needs two ranges.": plan.search.algorithm == "cmaes" and ranges < 2,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise Unusable(obstacle)
    require_rights(api, {EXPERIMENTS: ("create", "get", "list", "delete")})
