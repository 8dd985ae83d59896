"""The TrainJob of Kubeflow Trainer. One API version has had three ways to shape the pod."""

import copy
from collections.abc import Callable
from typing import ClassVar

from kfp_finetune.launch.api import Api, Object, Refused, Resource
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.indexed_job import INDEX
from kfp_finetune.launch.kinds.kind import Kind, Unusable, deadline_seconds
from kfp_finetune.launch.pods import CONTAINER

RUNTIMES = Resource("trainer.kubeflow.org/v1alpha1", "trainingruntimes")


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
    further_rights: ClassVar = {RUNTIMES: ("get",)}

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        runtime = job.settings.training_runtime
        if api.get(RUNTIMES, runtime) is None:
            raise Unusable(
                f"There is no TrainingRuntime {runtime} in {api.namespace}. "
                f"Run kubectl apply -k manifests/trainer -n {api.namespace}."
            )
        pod = copy.deepcopy(template)
        for set_by_the_runtime in ("restartPolicy", "terminationGracePeriodSeconds"):
            pod["spec"].pop(set_by_the_runtime, None)
        container = pod["spec"]["containers"][0]
        trainer = {
            "numNodes": job.settings.num_nodes,
            "numProcPerNode": job.settings.processes,
            "resourcesPerNode": container.pop("resources", {}),
            **{key: container.pop(key) for key in ("image", "command", "env")},
        }
        base = {"runtimeRef": {"name": runtime, "kind": "TrainingRuntime"}, "trainer": trainer}
        return base | self._dialect(job, base, api)(job, pod)

    def _dialect(self, job: Job, base: Object, api: Api) -> Callable[[Job, Object], Object]:
        """The first way that the server knows the fields of."""
        for dialect in (_since_2_2, _in_2_1):
            probe = {
                "apiVersion": self.resource.api_version,
                "kind": self.name,
                "metadata": {"generateName": "ft-probe-"},
                "spec": base | dialect(job, {"spec": {}}),
            }
            try:
                api.create(self.resource, probe, dry_run=True)
            except Refused as refusal:
                if "unknown field" in refusal.reason:
                    continue
            return dialect
        return _in_2_0
