"""What a job is, and what a place that runs jobs must offer."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Literal

from kfp_finetune.core.locations import in_step_pod
from kfp_finetune.errors import SettingsError
from kfp_finetune.settings import JobSettings

RENDEZVOUS_VARIABLE = "KFP_FINETUNE_RENDEZVOUS"
"""Names the folder in which the ranks of a local job meet. torch's TCPStore would listen on every
interface, whatever address it is given, and has no authentication."""
DEADLINE_PASSED = (
    "The job reached its deadline (deadline_hours). The same run again continues from the last "
    "checkpoint."
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One command on every node, with the store at the same path as in the step."""

    name: str
    run_id: str = ""
    folder: Path
    """Its control folder, in the store."""
    store_root: Path
    claim: str
    """Empty if the store is a bucket: each node then has a disk of its own at ``store_root``."""
    command: list[str]
    settings: JobSettings
    env: dict[str, str] = field(default_factory=dict)
    secret_env: dict[str, str] = field(default_factory=dict)
    """Variables to take from the key of the same name in a Secret, if it exists."""
    needs_mpi: bool = False
    is_ours: bool = False
    """Whether it runs our ranks in our image. They resume, so any crash is worth a restart."""
    result: Path | None = None
    """A file that exists once the work is done."""

    @property
    def supervised_command(self) -> list[str]:
        """The command inside the script that stops it when it is told to, or is abandoned."""
        script = files("kfp_finetune.launch").joinpath("supervise.sh").read_text()
        limits = (math.ceil(self.settings.orphan_minutes * 60), self.settings.stop_seconds)
        arguments = [str(self.folder), *map(str, limits), *self.command]
        relay = [self.command[0], "-m", "kfp_finetune.launch.relay", str(self.folder)]
        return [*([] if self.claim else relay), "sh", "-c", script, "supervise", *arguments]

    @property
    def environment(self) -> dict[str, str]:
        """The variables of every node, apart from those that say which node it is."""
        return {
            "PYTHONUNBUFFERED": "1",
            # torchrun would wait 15 minutes for a late node, and give its ranks 30 seconds to save.
            "PET_RDZV_CONF": f"timeout={math.ceil(self.settings.start_minutes * 60) + 600}",
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(self.settings.stop_seconds),
            **self.settings.env,
            **self.env,
        }


@dataclass(frozen=True)
class Status:
    """A job at one moment."""

    phase: Literal["queued", "starting", "running", "succeeded", "failed"]
    detail: str = ""
    cause: Literal["", "lost", "taken", "final", "input"] = ""
    """Of a failure. lost: a pod is gone, perhaps only because another failed. taken: the cluster
    took a pod away. final: a restart cannot help. input: the settings are at fault."""
    has_pods: bool = True


class Backend(ABC):
    """Where one job runs."""

    poll_seconds: float
    outlives_step = True
    """Whether the job would go on if its step were killed."""
    saves_when_removed = True
    """Whether the job's processes still get their time to save after :meth:`remove`."""
    gpus_in_use = 0
    """The GPUs that the job's running processes held at the last :meth:`status`."""

    @abstractmethod
    def attach(self) -> bool:
        """Whether this very job is under way already."""

    @abstractmethod
    def submit(self) -> None:
        """Start the job."""

    @abstractmethod
    def status(self) -> Status:
        """Look at the job."""

    @abstractmethod
    def new_lines(self) -> list[str]:
        """What the first node has printed since the last call."""

    def printed_within(self, seconds: float) -> bool:
        """Whether any other node may have printed something lately."""
        return False

    @abstractmethod
    def last_lines(self, host: str) -> str:
        """The end of one node's output, or of the first node's if that one is unknown."""

    @abstractmethod
    def remove(self, *, wait: bool) -> None:
        """End the job if there is one. With ``wait``, return only when no process of it is left."""


def runs_locally(settings: JobSettings) -> bool:
    """Whether a job runs on this machine, or in this pod."""
    if settings.job_kind == "local" or in_step_pod():
        return settings.job_kind == "local"
    if settings.job_kind != "auto" or settings.num_nodes > 1:
        name = "num_nodes" if settings.job_kind == "auto" else "job_kind"
        raise SettingsError(
            f"{name} is {getattr(settings, name)}, which needs a cluster, and this is no step on "
            f"one. Upload the compiled pipeline to KFP, or remove {name} and use procs_per_node."
        )
    return True
