"""Why a job is still starting, where only an event says so: a failed mount, or a refused pod."""

from collections.abc import Iterator

from kfp_finetune.launch.admission import lasting_refusal
from kfp_finetune.launch.api import EVENTS, Api, Object
from kfp_finetune.launch.job import Status

# Each look costs a request, and the pods of one job mostly wait for the same reason.
_PODS_LOOKED_AT = 3
# Operators report these when their cache lags behind, and then succeed.
_HARMLESS = ("already exists", "the object has been modified")


def explain_start(api: Api, job: Object, names: list[str], pods: list[Object]) -> Status:
    """The status of a job that is starting. ``names``: of it, and the objects that make its pods.

    A pod's warning comes before the job's, because the job's may be from before the pod was made.
    """
    pending = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
    for pod in pending[:_PODS_LOOKED_AT]:
        for event in _warnings(api, f"uid={pod['metadata']['uid']}"):
            if event["reason"] != "FailedScheduling" or "nodeName" not in pod["spec"]:
                return Status("starting", f"the pod {pod['metadata']['name']}: {_text(event)}")
    for name in reversed(names):
        for event in _warnings(api, f"name={name}"):
            # An earlier attempt had the same names, and its events outlive it.
            if event["metadata"]["creationTimestamp"] < job["metadata"]["creationTimestamp"]:
                continue
            if refusal := lasting_refusal(event["message"]):
                return Status("failed", refusal, "input")
            return Status("starting", _text(event))
    return Status("starting")


def _warnings(api: Api, about: str) -> Iterator[Object]:
    """The newest first."""
    found = api.find(EVENTS, fieldSelector=f"involvedObject.{about},type=Warning")
    for event in sorted(found, key=_last_seen, reverse=True):
        event = {"reason": "Warning", "message": ""} | event
        if not any(words in event["message"] for words in _HARMLESS):
            yield event


def _last_seen(event: Object) -> tuple[str, str]:
    """Times are in whole seconds; a name ends in the nanosecond at which its event was made."""
    repeated = event.get("lastTimestamp") or event.get("series", {}).get("lastObservedTime")
    return repeated or event["metadata"]["creationTimestamp"], event["metadata"]["name"]


def _text(event: Object) -> str:
    return f"{event['reason']}: {event['message']}"
