"""The TrainJob of Kubeflow Trainer.

Trainer 2.0, 2.1 and 2.2 serve the same API version, but each has another field for overriding the
runtime's pod template. Each of these is a *dialect* here, and a dry run finds the server's.
"""

import copy
from collections.abc import Callable
from typing import ClassVar

from kfp_finetune.launch.api import Api, Object, Refused, Resource
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.indexed_job import INDEX
from kfp_finetune.launch.kinds.kind import Kind, Unusable, deadline_seconds
from kfp_finetune.launch.pods import CONTAINER, merge

RUNTIMES = Resource("trainer.kubeflow.org/v1alpha1", "trainingruntimes")
Dialect = Callable[[Job, Object], Object]

# No dialect can turn the runtime's automountServiceAccountToken on again, but each can mount what
# Kubernetes would have mounted.
_NAMESPACE_FILE = {"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}
_TOKEN_VOLUME = {
    "name": "kfp-finetune-token",
    "projected": {
        "sources": [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [_NAMESPACE_FILE]}},
        ]
    },
}
_TOKEN_MOUNT = {
    "name": _TOKEN_VOLUME["name"],
    "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount",
    "readOnly": True,
}


def _since_2_2(job: Job, pod: Object) -> Object:
    node = {"name": CONTAINER, "template": {"spec": {"template": pod}}}
    patch = {
        "manager": "kfp-finetune.local/launcher",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [node]}}},
    }
    return {"runtimePatches": [patch], "activeDeadlineSeconds": deadline_seconds(job)}


def _in_2_1(job: Job, pod: Object) -> Object:
    override = {"targetJobs": [{"name": CONTAINER}], **pod}
    return {"podTemplateOverrides": [override]}


def _in_2_0(job: Job, pod: Object) -> Object:
    # Pods cannot be labelled here; the nearest is to label their Jobs.
    override = {"targetJobs": [{"name": CONTAINER}], **pod["spec"]}
    return {"podSpecOverrides": [override], **pod.get("metadata", {})}


class TrainJob(Kind):
    """Runs under the TrainingRuntime in manifests/, which leaves restarts to the step."""

    name = "TrainJob"
    resource = Resource("trainer.kubeflow.org/v1alpha1", "trainjobs")
    provider = "Kubeflow Trainer 2"
    name_label = "jobset.sigs.k8s.io/jobset-name"
    leader_labels: ClassVar = {INDEX: "0"}
    extra_rights: ClassVar = {RUNTIMES: ("get",)}

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        dialect = self._dialect(job, api)
        pod = _overrides(job, template, _runtime_pod(job, api), dialect)
        container = pod["spec"]["containers"][0]
        trainer = {
            "numNodes": job.settings.num_nodes,
            "numProcPerNode": job.settings.processes,
            "resourcesPerNode": container.pop("resources", {}),
            **{key: container.pop(key) for key in ("image", "command", "env")},
        }
        return _runtime_ref(job) | {"trainer": trainer} | dialect(job, pod)

    def pod_templates(self, job: Job, template: Object, api: Api) -> list[Object]:
        runtime = _runtime_pod(job, api)
        return [merge(runtime, _overrides(job, template, runtime, self._dialect(job, api)))]

    def object_names(self, name: str) -> list[str]:
        return [name, f"{name}-{CONTAINER}-0"]  # Its JobSet has the TrainJob's own name.

    def _dialect(self, job: Job, api: Api) -> Dialect:
        """Return the newest dialect whose fields the server knows."""
        for dialect in (_since_2_2, _in_2_1):
            probe = {
                "apiVersion": self.resource.api_version,
                "kind": self.name,
                "metadata": {"generateName": "ft-probe-"},
                "spec": _runtime_ref(job) | dialect(job, {"spec": {}}),
            }
            try:
                api.create(self.resource, probe, dry_run=True)
            except Refused as refusal:
                if "unknown field" in refusal.reason:
                    continue
            return dialect
        return _in_2_0


def _runtime_ref(job: Job) -> Object:
    return {"runtimeRef": {"name": job.settings.training_runtime, "kind": "TrainingRuntime"}}


def _runtime_pod(job: Job, api: Api) -> Object:
    """Return the pod template of the runtime's nodes."""
    name = job.settings.training_runtime
    if (runtime := api.get(RUNTIMES, name)) is None:
        raise Unusable(
            f"There is no TrainingRuntime {name} in {api.namespace}. "
            f"Run kubectl apply -k manifests/trainer -n {api.namespace}."
        )
    for each in runtime["spec"].get("template", {}).get("spec", {}).get("replicatedJobs", []):
        if each["name"] == CONTAINER:
            return dict(each["template"]["spec"]["template"])
    raise Unusable(f"The TrainingRuntime {name} has no replicated job that is named {CONTAINER}.")


def _overrides(job: Job, template: Object, runtime: Object, dialect: Dialect) -> Object:
    """Return our pod template without the defaults that only a TrainingRuntime can set."""
    pod = copy.deepcopy(template)
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    for set_by_the_runtime in ("restartPolicy", "terminationGracePeriodSeconds"):
        spec.pop(set_by_the_runtime, None)
    wants_token = spec.pop("automountServiceAccountToken", True)
    if wants_token and runtime["spec"].get("automountServiceAccountToken") is False:
        spec["volumes"].append(_TOKEN_VOLUME)
        container["volumeMounts"].append(_TOKEN_MOUNT)
    # What the user asked for stays, so that a dialect without the field refuses it.
    is_default = not _security_context(job.settings.pod_patch)
    if is_default and (dialect is not _since_2_2 or _security_context(runtime).get("privileged")):
        container.pop("securityContext", None)
    return pod


def _security_context(template: Object) -> Object:
    containers = (template.get("spec") or {}).get("containers") or []
    node: Object = next((each for each in containers if each.get("name") == CONTAINER), {})
    return node.get("securityContext") or {}
