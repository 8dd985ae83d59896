"""The MPIJob of the Kubeflow MPI Operator."""

from typing import ClassVar

from kfp_finetune.launch.api import Api, Object, Resource
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.kind import Kind, run_policy
from kfp_finetune.launch.pods import variables, with_container

# Where the images in images/ have them. They are not root, so the operator's defaults do not fit.
SSH_FOLDER = "/home/trainer/.ssh"
SSHD = ["/usr/sbin/sshd", "-De", "-f", "/etc/kfp-finetune/sshd_config"]


class MPIJob(Kind):
    """A small pod runs the command, which starts the ranks in the worker pods over SSH."""

    name = "MPIJob"
    resource = Resource("kubeflow.org/v2beta1", "mpijobs")
    provider = "the Kubeflow MPI Operator (the Training Operator's v1 MPIJob is another kind)"
    name_label = "training.kubeflow.org/job-name"
    leader_labels: ClassVar = {"training.kubeflow.org/job-role": "launcher"}
    extra_pods = 1

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        nodes, processes = job.settings.num_nodes, job.settings.processes
        shape = {"PET_NNODES": str(nodes), "PET_NPROC_PER_NODE": str(processes)}
        # A rank that is started over SSH gets only the variables that mpirun is told to pass on.
        names = (variable["name"] for variable in template["spec"]["containers"][0]["env"])
        env = variables(shape | {"KFP_FINETUNE_FORWARDED": ",".join(names)})
        launcher = with_container(template, env=env, resources=None)
        worker = with_container(template, command=SSHD if job.is_ours else None)
        return {
            **({"sshAuthMountPath": SSH_FOLDER} if job.is_ours else {}),
            "slotsPerWorker": processes,
            "launcherCreationPolicy": "WaitForWorkersReady",
            "runPolicy": run_policy(job) | {"backoffLimit": 0},
            "mpiReplicaSpecs": {
                "Launcher": {"replicas": 1, "restartPolicy": "Never", "template": launcher},
                "Worker": {"replicas": nodes, "restartPolicy": "Never", "template": worker},
            },
        }
