"""Explaining a slow start from Kubernetes events, such as a failed mount or a refused pod."""

from collections.abc import Iterator

from kfp_finetune.launch.admission import permanent_refusal
from kfp_finetune.launch.api import EVENTS, Api, Object
from kfp_finetune.launch.job import Status

# Each pod costs a request, and the pods of one job mostly wait for the same reason.
_MAX_PODS_CHECKED = 3
# Operators report these when their cache lags behind, and then succeed.
_HARMLESS = ("already exists", "the object has been modified")


def explain_start(api: Api, job: Object, names: list[str], pods: list[Object]) -> Status:
    """Return the status of a starting job, with the latest warning event as its detail.

    ``names`` are those of the job and of the objects that create its pods. A pod's warning takes
    precedence over the job's, which may date from before the pod was created.
    """
    pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
    for pod in pending[:_MAX_PODS_CHECKED]:
        for event in _warnings(api, f"uid={pod['metadata']['uid']}"):
            if event["reason"] != "FailedScheduling" or "nodeName" not in pod["spec"]:
                return Status("starting", f"the pod {pod['metadata']['name']}: {_text(event)}")
    for name in reversed(names):
        for event in _warnings(api, f"name={name}"):
            # An earlier attempt had the same names, and its events outlive it.
            if event["metadata"]["creationTimestamp"] < job["metadata"]["creationTimestamp"]:
                continue
            if refusal := permanent_refusal(event["message"]):
                return Status("failed", refusal, "input")
            return Status("starting", _text(event))
    return Status("starting")


def _warnings(api: Api, about: str) -> Iterator[Object]:
    """Yield the warning events about an object, newest first."""
    found = api.find(EVENTS, fieldSelector=f"involvedObject.{about},type=Warning")
    for event in sorted(found, key=_last_seen, reverse=True):
        event = {"reason": "Warning", "message": ""} | event
        if not any(words in event["message"] for words in _HARMLESS):
            yield event


def _last_seen(event: Object) -> tuple[str, str]:
    """Return a sort key. Times have whole seconds, so the name's nanosecond suffix breaks ties."""
    repeated = event.get("lastTimestamp") or event.get("series", {}).get("lastObservedTime")
    return repeated or event["metadata"]["creationTimestamp"], event["metadata"]["name"]


def _text(event: Object) -> str:
    return f"{event['reason']}: {event['message']}"
