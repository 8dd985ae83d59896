"""What Kubernetes knows of the KFP run that this step's pod belongs to."""

import os

from kfp_finetune.core import logs
from kfp_finetune.core.credentials import redact
from kfp_finetune.core.locations import POD_NAME
from kfp_finetune.errors import ClusterError
from kfp_finetune.launch.api import PODS, Api, Object, Refused, Resource

WORKFLOWS = Resource("argoproj.io/v1alpha1", "workflows")
_RUN_LABEL, _WORKFLOW_LABEL = "pipeline/runid", "workflows.argoproj.io/workflow"


class Workflow:
    """The Argo Workflow that owns this pod, and its other pods."""

    def __init__(self, api: Api | None = None) -> None:
        self._api = api or Api(patience=300)
        own = self._api.get(PODS, os.environ[POD_NAME]) or {"metadata": {}}
        self._labels: dict[str, str] = own["metadata"].get("labels", {})

    @property
    def run_id(self) -> str:
        """KFP's id of the run, for a component that was not given it."""
        if _RUN_LABEL not in self._labels:
            raise ClusterError(
                f"run_id is empty, and this pod has no label {_RUN_LABEL}, so this run's jobs "
                "cannot be told from others. Pass run_id=dsl.PIPELINE_JOB_ID_PLACEHOLDER."
            )
        return self._labels[_RUN_LABEL]

    def has_pod(self, uid: str) -> bool:
        """Return whether a pod of this run still exists."""
        return any(pod["metadata"]["uid"] == uid for pod in self._pods())

    def was_terminated(self) -> bool:
        """Return whether the run was terminated, which KFP does by setting a deadline of 0."""
        name = self._labels.get(_WORKFLOW_LABEL)
        try:
            found = self._api.get(WORKFLOWS, name) if name else None
        except Refused as refusal:
            logs.log.warning("Cannot tell whether the run was terminated. %s", refusal)
            return False
        return bool(found and found["spec"].get("activeDeadlineSeconds") == 0)

    def last_failure(self) -> tuple[str, int] | None:
        """Return the message and exit status of the last pod that failed, if it still exists."""
        failed = [pod for pod in self._pods() if pod["status"]["phase"] == "Failed"]
        if not failed:
            return None
        pod = max(failed, key=lambda pod: pod["metadata"]["creationTimestamp"])
        name, status = pod["metadata"]["name"], pod["status"]
        text = self._api.log(name, container="main", tailLines=200) or ""
        if explained := logs.failure_in(text):
            return explained
        ends = (each["state"].get("terminated", {}) for each in status.get("containerStatuses", []))
        if any(end.get("reason") == "OOMKilled" for end in ends):
            return f"The pod {name} was OOMKilled. Raise step_memory.", 1
        cause = status.get("message") or "\n".join(text.splitlines()[-5:])
        return redact(f"The pod {name} failed: {cause:.2000}"), 1

    def _pods(self) -> list[Object]:
        if _RUN_LABEL not in self._labels:
            return []
        return self._api.find(PODS, labelSelector=f"{_RUN_LABEL}={self.run_id}")
