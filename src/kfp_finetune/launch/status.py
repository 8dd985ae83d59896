"""Deriving a job's status from its Kubernetes object and its pods."""

from collections.abc import Iterator
from typing import Literal

from kfp_finetune.launch.api import Object
from kfp_finetune.launch.job import DEADLINE_PASSED, Status

_NEVER_STARTS = ("InvalidImageName", "ErrImageNeverPull")
_CANNOT_RUN = (126, 127)
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff")
_NORMAL_WAITING = ("", "ContainerCreating", "PodInitializing")
_CAUSES_BY_PRIORITY = ("fatal", "input", "evicted", "", "lost")


def read_status(job: Object, pods: list[Object], expected_pods: int, vanished: list[str]) -> Status:
    """Return a job's status. ``vanished`` names the pods that it had and that are gone."""
    conditions = true_conditions(job)
    if conditions.keys() & {"Complete", "Succeeded"}:
        return Status("succeeded")
    failed = conditions.get("Failed") or conditions.get("FailureTarget")
    if failed and "DeadlineExceeded" in failed.get("reason", ""):
        return Status("failed", DEADLINE_PASSED, "fatal")
    if is_suspended(job) and not failed:  # Kueue also suspends a job that it preempts.
        alive = any(pod["metadata"]["name"] not in vanished for pod in pods)
        return Status("queued", "the job is suspended until its queue admits it.", has_pods=alive)
    if faults := [fault for pod in pods for fault in _faults(pod)]:
        return min(faults, key=lambda fault: _CAUSES_BY_PRIORITY.index(fault.cause))
    if vanished:
        return Status("failed", f"The pod {vanished[0]} is gone.", "lost")
    if failed:
        return Status("failed", f"The job failed: {failed.get('message', failed.get('reason'))}")

    pending = [pod for pod in pods if pod["status"]["phase"] not in ("Running", "Succeeded")]
    if pending or len(pods) < expected_pods:
        return Status("starting", why_pending(pending))
    return Status("running")


def why_pending(pods: list[Object]) -> str:
    """Return the first reason that a pod's status gives for not running yet."""
    return next(filter(None, map(_why_pending, pods)), "")


def running(pods: list[Object]) -> list[Object]:
    """Return the pods that are in the phase Running."""
    return [pod for pod in pods if pod["status"]["phase"] == "Running"]


def is_suspended(job: Object) -> bool:
    """Return whether a job is suspended, which is how Kueue holds it in a queue."""
    return bool(job["spec"].get("suspend") or job["spec"].get("runPolicy", {}).get("suspend"))


def true_conditions(item: Object) -> dict[str, Object]:
    """Return an object's conditions that are true, by type."""
    conditions = item.get("status", {}).get("conditions") or []
    return {each["type"]: each for each in conditions if each["status"] == "True"}


def _faults(pod: Object) -> Iterator[Status]:
    name, status = pod["metadata"]["name"], pod["status"]
    if status["phase"] == "Succeeded":
        return
    disruption = true_conditions(pod).get("DisruptionTarget")
    # A pod that failed with a reason of its own was ended by its node, not by its command.
    eviction = disruption or (
        status if status["phase"] == "Failed" and status.get("reason") else None
    )
    is_lost = eviction or "deletionTimestamp" in pod["metadata"]
    if is_lost:
        why = f"{eviction.get('reason')}: {eviction.get('message', '')}" if eviction else "deleted"
        yield Status(
            "failed", f"The pod {name} was lost ({why}).", "evicted" if eviction else "lost"
        )
    else:
        yield from _init_faults(pod)
    for container in status.get("containerStatuses", []):
        ended, waiting = (container["state"].get(state, {}) for state in ("terminated", "waiting"))
        if ended.get("reason") == "OOMKilled":
            advice = "Raise memory, or lower micro_batch_tokens."
            yield Status("failed", f"The pod {name} was OOMKilled. {advice}", "fatal")
        elif waiting.get("reason") in _NEVER_STARTS or ended.get("reason") == "StartError":
            message = (waiting or ended).get("message")
            advice = "Check image, which needs sh, and pod_patch."
            yield Status("failed", f"The pod {name} cannot start: {message}. {advice}", "input")
        elif "runAsNonRoot" in waiting.get("message", ""):
            advice = "Give the image a numeric USER, or set runAsUser in pod_patch."
            message = waiting["message"]
            yield Status("failed", f"The pod {name} cannot start: {message}. {advice}", "input")
        elif ended.get("exitCode") and not is_lost:
            cause: Literal["input", ""] = "input" if ended["exitCode"] in _CANNOT_RUN else ""
            yield Status("failed", f"The pod {name} ended with status {ended['exitCode']}.", cause)


def _init_faults(pod: Object) -> Iterator[Status]:
    name, status = pod["metadata"]["name"], pod["status"]
    # A sidecar is an init container too, and is stopped by a signal after the command has ended.
    has_run = any("terminated" in each["state"] for each in status.get("containerStatuses", []))
    for container in status.get("initContainerStatuses", []):
        ended, waiting = (container["state"].get(state, {}) for state in ("terminated", "waiting"))
        who = f"The init container {container['name']} of the pod {name}"
        if waiting.get("reason") in _NEVER_STARTS:
            yield Status("failed", f"{who} cannot start: {waiting.get('message')}.", "input")
        elif ended.get("exitCode") and status["phase"] == "Failed" and not has_run:
            yield Status("failed", f"{who} ended with status {ended['exitCode']}.")


def _why_pending(pod: Object) -> str:
    name = pod["metadata"]["name"]
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"the pod {name} cannot be scheduled: {condition.get('message')}"
    initial = pod["status"].get("initContainerStatuses", [])
    for container in (*initial, *pod["status"].get("containerStatuses", [])):
        waiting, image = container["state"].get("waiting", {}), container["image"]
        reason = waiting.get("reason", "")
        if reason in _PULL_FAILED and container in initial:
            return (
                f"the image {image} of the init container {container['name']} cannot be pulled. "
                "If an operator adds it, mirror that image, or use job_kind=job."
            )
        if reason in _PULL_FAILED:
            return f"the image {image} cannot be pulled. Check image and image_pull_secrets."
        if (
            reason not in _NORMAL_WAITING
        ):  # Such as CreateContainerConfigError, for a missing Secret.
            return f"the pod {name} has {reason}: {waiting.get('message', container['name'])}"
    return ""
