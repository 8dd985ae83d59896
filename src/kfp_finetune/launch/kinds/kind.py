"""The interface of a kind of job, such as TrainJob or PyTorchJob."""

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
    """What to install to get this kind."""
    name_label: ClassVar[str]
    """The pod label that holds the job's name."""
    leader_labels: ClassVar[dict[str, str]]
    """The labels of the pod whose log is rank 0's."""
    extra_rights: ClassVar[dict[Resource, tuple[str, ...]]] = {}
    """The RBAC verbs that it needs on other resources than its own."""
    extra_pods: ClassVar[int] = 0
    """How many pods it has beside one per node. They have the leader's labels, and no GPU."""
    saves_when_deleted: ClassVar[bool] = True
    """Whether its ranks outlive their pod's SIGTERM, and so can save in the grace period."""

    @abstractmethod
    def spec(self, job: Job, template: Object, api: Api) -> Object:
        """Return the object's ``spec``, given the pod template of one node."""

    def pod_templates(self, job: Job, template: Object, api: Api) -> list[Object]:
        """Return each distinct pod template that the cluster will be asked to admit."""
        return [template]

    def object_names(self, name: str) -> list[str]:
        """Return the job's name, then those of the objects between it and its pods."""
        return [name]

    def companions(self, created: Object) -> list[tuple[Resource, Object]]:
        """Return further objects to create, which have the job's name and are owned by it."""
        return []


def deadline_seconds(job: Job) -> int:
    """Return the deadline for the cluster to enforce if the step is gone. It is just after ours."""
    return math.ceil(job.settings.deadline_hours * 3600) + job.settings.stop_seconds


def run_policy(job: Job) -> Object:
    """Return the ``runPolicy`` for the Training and MPI operators, which makes them clean up."""
    return {
        "cleanPodPolicy": "Running",
        "activeDeadlineSeconds": deadline_seconds(job),
        "ttlSecondsAfterFinished": KEPT_SECONDS,
    }
