"""What differs between the kinds of job."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

from kfp_finetune.errors import InputError
from kfp_finetune.launch.api import Api, Object, Resource
from kfp_finetune.launch.job import Job

KEPT_SECONDS = 3600
"""How long a finished job stays if no step deletes it. It holds no GPU by then."""


class Unusable(InputError):
    """This cluster cannot run the job, or not as this kind."""


class Kind(ABC):
    """How to write a job as one kind of object, and how to find its pods."""

    name: ClassVar[str]
    resource: ClassVar[Resource]
    provider: ClassVar[str]
    """What to install to get it."""
    name_label: ClassVar[str]
    """The label that its pods carry the job's name in."""
    leader_labels: ClassVar[dict[str, str]]
    """The labels of the pod whose log is rank 0's."""
    further_rights: ClassVar[dict[Resource, tuple[str, ...]]] = {}
    extra_pods: ClassVar[int] = 0
    """Pods beside those of the nodes. They have the leader's labels, and no GPU."""
    saves_when_deleted: ClassVar[bool] = True
    """Whether its ranks outlive their pod's SIGTERM, and so can save in the grace period."""

    @abstractmethod
    def spec(self, job: Job, template: Object, api: Api) -> Object:
        """The object's ``spec``, given the pod template of one node."""

    def pod_templates(self, job: Job, template: Object, api: Api) -> list[Object]:
        """Each different pod that the cluster will be asked to admit."""
        return [template]

    def object_names(self, name: str) -> list[str]:
        """The job's name, then those of the objects between it and its pods."""
        return [name]

    def companions(self, created: Object) -> list[tuple[Resource, Object]]:
        """Objects of the same name that the job owns."""
        return []


def deadline_seconds(job: Job) -> int:
    """The cluster's own limit, for when no step is left to enforce ours, a little before it."""
    return math.ceil(job.settings.deadline_hours * 3600) + job.settings.stop_seconds


def run_policy(job: Job) -> Object:
    """For the Training and MPI operators, which by default leave a finished job's pods running."""
    return {
        "cleanPodPolicy": "Running",
        "activeDeadlineSeconds": deadline_seconds(job),
        "ttlSecondsAfterFinished": KEPT_SECONDS,
    }
