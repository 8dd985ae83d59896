"""The back end that runs a job on Kubernetes. It polls, so that there is no watch to expire."""

import math
import time
from datetime import UTC, datetime

from kfp_finetune.core.hashing import digest
from kfp_finetune.core.logs import log
from kfp_finetune.launch.api import EXPERIMENTS, PODS, Api, Object, Resource
from kfp_finetune.launch.checks import plan_job
from kfp_finetune.launch.events import explain_start
from kfp_finetune.launch.inherited import Inherited
from kfp_finetune.launch.job import Backend, Job, Status
from kfp_finetune.launch.kinds import KINDS
from kfp_finetune.launch.pods import RUN_LABEL, run_label
from kfp_finetune.launch.security import isolate
from kfp_finetune.launch.status import read_status, running

SPEC_ANNOTATION = "kfp-finetune/spec"
_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


class ClusterBackend(Backend):
    """Runs the job as one of the :data:`~kfp_finetune.launch.kinds.KINDS`."""

    poll_seconds = 2.0

    def __init__(self, job: Job, api: Api | None = None, assumed: Inherited | None = None) -> None:
        self._job = job
        self._api = api or Api()
        plan = plan_job(job, self._api, assumed)
        for note in plan.notes:
            log.warning("%s", note)
        self._kind = plan.kind
        self._manifest = plan.manifest
        self.saves_when_removed = plan.kind.saves_when_deleted
        # Another run's job is replaced, not followed: our exit handler would not find it.
        self._spec_hash = digest([job.run_id, plan.manifest["spec"]])
        self._manifest["metadata"].setdefault("annotations", {})[SPEC_ANNOTATION] = self._spec_hash
        self._pods: dict[str, Object] = {}
        # For each pod: the timestamp of the last line shown, and how many lines had that one.
        self._log_positions: dict[str, tuple[datetime, int]] = {}
        self._abandoned: set[str] = set()

    def attach(self) -> bool:
        for other in KINDS.values():  # An earlier run may have left the job as another kind.
            if other is not self._kind and self._api.may("delete", other.resource):
                self._api.delete(other.resource, self._job.name)
        found = self._api.get(self._kind.resource, self._job.name)
        if (
            not found
            or found["metadata"].get("annotations", {}).get(SPEC_ANNOTATION) != self._spec_hash
        ):
            return False
        self._create_companions(found)
        return self.status().phase != "failed"

    def submit(self) -> None:
        if created := self._api.create_once(self._kind.resource, self._manifest):
            self._create_companions(created)
        settings = self._job.settings
        shape = f"nodes: {settings.num_nodes}, processes on each: {settings.processes}"
        log.info("Started the %s %s (%s).", self._kind.name, self._job.name, shape)

    def status(self) -> Status:
        # Read the pods first. If the job then reports success, their ending was not a failure.
        pods = {pod["metadata"]["uid"]: pod for pod in self._list_pods()}
        nodes = [
            pod
            for pod in running(list(pods.values()))
            if not (self._kind.extra_pods and self._is_leader(pod))
        ]
        self.gpus_in_use = len(nodes) * (self._job.settings.gpus_per_node or 0)
        job = self._api.get(self._kind.resource, self._job.name)
        if job is None:
            return Status("failed", f"The {self._kind.name} {self._job.name} was deleted.", "lost")
        vanished = [
            pod["metadata"]["name"]
            for uid, pod in self._pods.items()
            if uid not in pods and pod["status"]["phase"] != "Succeeded"
        ]
        self._pods |= pods
        expected = self._job.settings.num_nodes + self._kind.extra_pods
        status = read_status(job, list(self._pods.values()), expected, vanished)
        if status.phase == "queued":
            self._pods = pods  # Pods that a preemption removed must not count as vanished.
        if status.phase == "starting" and not status.detail:
            names = self._kind.object_names(self._job.name)
            return explain_start(self._api, job, names, list(pods.values()))
        return status

    def new_lines(self) -> list[str]:
        if not (leader := self._pod("")):
            return []
        uid = leader["metadata"]["uid"]
        last_time, seen_at_last_time = self._log_positions.get(uid, (_LONG_AGO, 0))
        # sinceTime has whole seconds, so the answer repeats lines that must be skipped.
        since = last_time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        lines, repeats = [], 0
        for line in (self._log(leader, timestamps="true", sinceTime=since) or "").split("\n")[:-1]:
            stamp, _, text = line.partition(" ")
            try:
                when = datetime.fromisoformat(stamp)  # In the node's own time zone.
            except ValueError:
                continue
            if when < last_time:
                continue
            repeats = repeats + 1 if when == last_time else 1
            if when > last_time or repeats > seen_at_last_time:
                lines.append(text)
                last_time, seen_at_last_time = when, repeats
        self._log_positions[uid] = (last_time, seen_at_last_time)
        return lines

    def printed_within(self, seconds: float) -> bool:
        # A log that cannot be read is no proof of silence.
        options = {"sinceSeconds": math.ceil(seconds), "limitBytes": 1}
        return any(self._log(pod, **options) != "" for pod in self._list_pods())

    def last_lines(self, host: str) -> str:
        pod = self._pod(host) or self._pod("")
        return (self._log(pod, tailLines=30) or "").rstrip() if pod else ""

    def remove(self, *, wait: bool) -> None:
        self._api.delete(self._kind.resource, self._job.name)
        deadline = time.monotonic() + self._job.settings.stop_seconds + 60
        while wait and (pods := self._list_pods()):
            if time.monotonic() > deadline:
                # Its node is most likely gone. Such a pod is not part of the next attempt.
                log.warning("The pod %s does not end; going on.", pods[0]["metadata"]["name"])
                self._abandoned = {pod["metadata"]["uid"] for pod in pods} | self._abandoned
                break
            time.sleep(self.poll_seconds / 4)
        self._pods = {}

    def _list_pods(self) -> list[Object]:
        found = self._api.find(PODS, labelSelector=f"{self._kind.name_label}={self._job.name}")
        return [pod for pod in found if pod["metadata"]["uid"] not in self._abandoned]

    def _pod(self, host: str) -> Object | None:
        """Return the pod with a host name, or that of rank 0 if ``host`` is empty."""
        for pod in self._pods.values():
            hostname = pod["spec"].get("hostname", pod["metadata"]["name"])
            if host and host.partition(".")[0] == hostname:
                return pod
            if not host and self._is_leader(pod):
                return pod
        return None

    def _is_leader(self, pod: Object) -> bool:
        return bool(self._kind.leader_labels.items() <= pod["metadata"]["labels"].items())

    def _log(self, pod: Object, **options: object) -> str | None:
        container = pod["spec"]["containers"][0]["name"]
        return self._api.log(pod["metadata"]["name"], container=container, **options)

    def _create_companions(self, job: Object) -> None:
        isolate(job, {"matchLabels": {self._kind.name_label: self._job.name}}, self._api)
        for resource, companion in self._kind.companions(job):
            create_companion(resource, companion, self._api)


def create_companion(resource: Resource, companion: Object, api: Api) -> None:
    """Create an object that a job needs, in place of any that an earlier job of its name left."""
    name, owners = (companion["metadata"][key] for key in ("name", "ownerReferences"))
    found = api.get(resource, name)
    if not found or found["metadata"].get("ownerReferences") != owners:
        api.delete(resource, name)
        api.create_once(resource, companion)


def delete_run_jobs(run_id: str, api: Api | None = None) -> list[str]:
    """Delete every job that a run has left, of any kind, and return their names."""
    if not run_id:  # Jobs that were started without an id belong to no run.
        return []
    api = api or Api(patience=300)
    deleted = []
    # Delete Katib Experiments first, or they would start new trials.
    for resource in (EXPERIMENTS, *(kind.resource for kind in KINDS.values())):
        if api.serves(resource) and api.may("list", resource):
            for job in api.find(resource, labelSelector=f"{RUN_LABEL}={run_label(run_id)}"):
                api.delete(resource, name := job["metadata"]["name"])
                log.info("Deleted %s/%s.", resource.plural, name)
                deleted.append(name)
    return deleted
