"""The MPIJob of the Kubeflow MPI Operator."""

from typing import ClassVar

from kubernetes.utils import parse_quantity

from kfp_finetune.launch.api import Api, Object, Resource
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.kind import Kind, run_policy
from kfp_finetune.launch.pods import variables, with_container, without_restart_policy

# These are the paths in our images, which do not run as root as the operator's defaults assume.
SSH_FOLDER = "/home/trainer/.ssh"
SSHD = ["/usr/sbin/sshd", "-De", "-f", "/etc/kfp-finetune/sshd_config"]
_LAUNCHER_REQUESTS = {"cpu": "100m", "memory": "256Mi"}


class MPIJob(Kind):
    """A small pod runs the command, which starts the ranks in the worker pods over SSH."""

    name = "MPIJob"
    resource = Resource("kubeflow.org/v2beta1", "mpijobs")
    provider = "the Kubeflow MPI Operator (the Training Operator's v1 MPIJob is another kind)"
    name_label = "training.kubeflow.org/job-name"
    leader_labels: ClassVar = {"training.kubeflow.org/job-role": "launcher"}
    extra_pods = 1
    saves_when_deleted = False  # sshd ends at SIGTERM, and its container with it.

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        nodes, processes = job.settings.num_nodes, job.settings.processes
        shape = {"PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": str(processes)}
        # A rank that is started over SSH gets only the variables that mpirun is told to pass on.
        names = (variable["name"] for variable in template["spec"]["containers"][0]["env"])
        env = variables(shape | {"KFP_FINETUNE_FORWARDED": ",".join(names)})
        template = without_restart_policy(template)
        launcher = with_container(template, env=env, resources=None)
        if resources := _launcher_resources(template["spec"]["containers"][0].get("resources", {})):
            launcher = with_container(launcher, resources=resources)
        worker = with_container(template, command=SSHD if job.runs_worker else None)
        return {
            **({"sshAuthMountPath": SSH_FOLDER} if job.runs_worker else {}),
            "slotsPerWorker": processes,
            "launcherCreationPolicy": "WaitForWorkersReady",
            "runPolicy": run_policy(job) | {"backoffLimit": 0},
            "mpiReplicaSpecs": {
                "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": launcher},
                "Worker": {"replicas": nodes, "restartPolicy": "Never", "template": worker},
            },
        }


def _launcher_resources(worker: Object) -> Object:
    """Return small requests and no GPU. A quota refuses a pod that omits a resource it counts."""
    limits = {k: v for k, v in worker.get("limits", {}).items() if k in _LAUNCHER_REQUESTS}
    requests = {
        name: min(_LAUNCHER_REQUESTS[name], amount, key=parse_quantity)
        for name, amount in (limits | worker.get("requests", {})).items()
        if name in _LAUNCHER_REQUESTS
    }
    return {key: value for key, value in (("requests", requests), ("limits", limits)) if value}
