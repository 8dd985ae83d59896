"""The PyTorchJob of the Kubeflow Training Operator 1.x."""

from typing import ClassVar

from kfp_finetune.launch.api import Api, Object, Resource
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.kind import Kind, run_policy
from kfp_finetune.launch.pods import with_container, without_restart_policy


class PyTorchJob(Kind):
    """The operator sets the ``PET_*`` variables, in a container that must be named pytorch."""

    name = "PyTorchJob"
    resource = Resource("kubeflow.org/v1", "pytorchjobs")
    provider = "the Kubeflow Training Operator"
    name_label = "training.kubeflow.org/job-name"
    leader_labels: ClassVar = {"training.kubeflow.org/replica-type": "master"}

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        pod = without_restart_policy(with_container(template, name="pytorch"))
        replica = {"restartPolicy": "Never", "template": pod}
        counts = {"Master": 1, "Worker": job.settings.num_nodes - 1}
        return {
            "nprocPerNode": str(job.settings.processes),
            "runPolicy": run_policy(job),
            "pytorchReplicaSpecs": {
                role: {"replicas": count, **replica} for role, count in counts.items() if count
            },
        }
