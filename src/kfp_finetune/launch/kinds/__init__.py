"""The kinds of Kubernetes object that can run a job, in the order that ``auto`` tries them."""

from kfp_finetune.launch.kinds.indexed_job import IndexedJob
from kfp_finetune.launch.kinds.kind import Kind, Unusable
from kfp_finetune.launch.kinds.mpijob import MPIJob
from kfp_finetune.launch.kinds.pytorchjob import PyTorchJob
from kfp_finetune.launch.kinds.trainjob import TrainJob

KINDS: dict[str, Kind] = {
    "trainjob": TrainJob(),
    "pytorchjob": PyTorchJob(),
    "job": IndexedJob(),
    "mpijob": MPIJob(),
}

__all__ = ["KINDS", "Kind", "Unusable"]
