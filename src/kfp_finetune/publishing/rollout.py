"""What an InferenceService and its predictor pods say about the model that is being served.

The service's own status cannot tell: in KServe's Standard mode it stays Ready throughout a
roll-out, and its ``observedGeneration`` is that of the Deployment or the Knative service. In both
modes every predictor pod is annotated with the storage URI that it loads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kfp_finetune.launch.api import EVENTS, PODS, Api, Object, Resource

SERVICES = Resource("serving.kserve.io/v1beta1", "inferenceservices")
REPLACES_ANNOTATION = "kfp-finetune/replaces"
"""The service's :attr:`Rollout.revision` at the time when its storage URI was last changed."""

_PREDICTORS = "serving.kserve.io/inferenceservice={},component=predictor"
_SOURCE_ANNOTATION = "internal.serving.kserve.io/storage-initializer-sourceuri"
_REVISION_LABEL = "serving.knative.dev/revision"
_STILL_STARTING = ("PodInitializing", "ContainerCreating")


@dataclass(frozen=True)
class Rollout:
    """A service and its predictor pods at one moment."""

    service: Object
    pods: list[Object]

    @classmethod
    def read(cls, api: Api, name: str) -> "Rollout | None":
        """Read the service and its pods from the cluster. Return None if it does not exist."""
        if not (service := api.get(SERVICES, name)):
            return None
        return cls(service, api.find(PODS, labelSelector=_PREDICTORS.format(name)))

    @property
    def uri(self) -> str:
        """The storage URI in the service's spec."""
        return str(self.service["spec"]["predictor"].get("model", {}).get("storageUri", ""))

    @property
    def url(self) -> str:
        """The URL at which the service answers."""
        return str(self._status.get("url", ""))

    @property
    def revision(self) -> str:
        """Knative's revision, or else a generation. Either changes when a spec is applied."""
        created = self._predictor.get("latestCreatedRevision")
        return str(created or self._status.get("observedGeneration", ""))

    @property
    def uris_in_use(self) -> set[str]:
        """The spec's URI, and that of every pod that may still read its model."""
        ended = ("Succeeded", "Failed")
        return {self.uri, *(_source(p) for p in self.pods if p["status"]["phase"] not in ended)}

    @property
    def is_ready(self) -> bool:
        """Whether the service is Ready, with this model or an earlier one."""
        return _is_ready(self.service)

    @property
    def answers(self) -> bool:
        """Whether requests reach a Ready pod that has loaded :attr:`uri`."""
        routed = self._predictor.get("latestReadyRevision")
        return _is_ready(self.service) and any(
            _is_ready(pod) and pod["metadata"]["labels"].get(_REVISION_LABEL) in (None, routed)
            for pod in self._new_pods
        )

    @property
    def is_scaled_to_zero(self) -> bool:
        """Whether the controller has applied :attr:`uri`, and no pod is wanted until a request."""
        replaced = self.service["metadata"].get("annotations", {}).get(REPLACES_ANNOTATION)
        return (
            self.service["spec"]["predictor"].get("minReplicas") == 0
            and _is_ready(self.service)
            and self.revision not in ("", replaced)
            and self._predictor.get("latestReadyRevision") in (None, self.revision)
            and all(map(_is_terminating, self.pods))
        )

    @property
    def is_complete(self) -> bool:
        """Whether the new model has all the traffic, so no earlier revision can start again."""
        routed = {target.get("revisionName") for target in self._predictor.get("traffic", [])}
        is_split = routed - {self._predictor.get("latestReadyRevision")}
        return (self.answers or self.is_scaled_to_zero) and not is_split

    def why_not_ready(self, api: Api) -> str:
        """Return the cause that the new pods report, or else the one that the service does."""
        waiting = [pod for pod in self._new_pods if not _is_ready(pod)]
        for pod in waiting:
            if cause := next(_pod_faults(pod, api), ""):
                return f"the pod {pod['metadata']['name']} {cause}"
        if waiting:
            return f"the pod {waiting[0]['metadata']['name']} is still starting"
        failure = self._status.get("modelStatus", {}).get("lastFailureInfo", {})
        ready = {} if _is_ready(self.service) else _condition(self.service, "Ready")
        message = ready.get("message") or failure.get("message") or ready.get("reason")
        state = "its pod is Ready, but gets no requests" if self._new_pods else "it has no pod yet"
        return f"{state}. KServe says: {message}" if message else state

    @property
    def _status(self) -> Object:
        return dict(self.service.get("status", {}))

    @property
    def _predictor(self) -> Object:
        return dict(self._status.get("components", {}).get("predictor", {}))

    @property
    def _new_pods(self) -> list[Object]:
        return [pod for pod in self.pods if _source(pod) == self.uri and not _is_terminating(pod)]


def _source(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(_SOURCE_ANNOTATION, ""))


def _is_terminating(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def _is_ready(item: Object) -> bool:
    return _condition(item, "Ready").get("status") == "True"


def _pod_faults(pod: Object, api: Api) -> Iterator[str]:
    """Yield the reasons why a pod is not Ready, the most specific first."""
    status = pod["status"]
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":
        yield f"cannot be scheduled: {scheduled.get('message')}"
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        name, state = container["name"], container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
        waiting = state.get("waiting", {})
        if ended.get("reason") == "OOMKilled":
            yield f"had its container {name} OOMKilled. Raise serve_memory"
        elif ended.get("exitCode"):
            logs = f"kubectl logs {pod['metadata']['name']} -c {name}"
            yield f"had its container {name} end with status {ended['exitCode']}; see {logs}"
        elif waiting and waiting.get("reason") not in _STILL_STARTING:
            cause = f"{waiting.get('reason')}: {waiting.get('message', '')}"
            yield f"cannot start its container {name}: {cause}"
    # A volume that cannot be mounted and a probe that fails show only as events.
    selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
    if api.may("list", EVENTS) and (events := api.find(EVENTS, fieldSelector=selector)):
        yield f"reports {events[-1]['reason']}: {events[-1]['message']}"
