"""An Indexed Job with a headless Service, which every cluster can run."""

from typing import ClassVar

from kfp_finetune.launch.api import JOBS, SERVICES, Api, Object, Resource, owned_by
from kfp_finetune.launch.job import Job
from kfp_finetune.launch.kinds.kind import KEPT_SECONDS, Kind, deadline_seconds
from kfp_finetune.launch.pods import merge, variables, with_container

INDEX = "batch.kubernetes.io/job-completion-index"


class IndexedJob(Kind):
    """The Service gives pod 0 the DNS name that the other pods use for the rendezvous."""

    name = "Job"
    resource = JOBS
    provider = "Kubernetes 1.28 or later"
    name_label = "batch.kubernetes.io/job-name"
    leader_labels: ClassVar = {INDEX: "0"}
    extra_rights: ClassVar = {SERVICES: ("create", "get", "delete")}

    def spec(self, job: Job, template: Object, api: Api) -> Object:
        nodes = job.settings.num_nodes
        shape = {
            "PET_NNODES": str(nodes),
            "PET_NPROC_PER_NODE": str(job.settings.processes),
            "PET_MASTER_ADDR": f"{job.name}-0.{job.name}",
            "PET_MASTER_PORT": "29500",
        }
        index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
        env = [*variables(shape), {"name": "PET_NODE_RANK", "valueFrom": index}]
        return {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # Kubernetes would replace a single pod, but all ranks must restart together.
            "backoffLimit": 0,
            "activeDeadlineSeconds": deadline_seconds(job),
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "template": merge(with_container(template, env=env), {"spec": {"subdomain": job.name}}),
        }

    def companions(self, created: Object) -> list[tuple[Resource, Object]]:
        name = created["metadata"]["name"]
        service = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "ownerReferences": owned_by(created)},
            "spec": {
                "clusterIP": "None",
                "publishNotReadyAddresses": True,
                "selector": {self.name_label: name},
            },
        }
        return [(SERVICES, service)]
