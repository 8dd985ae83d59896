"""The only calls from a step into the code that ranks run.

Each function imports that code, and so torch, when it is called. A step that finds its result in
the store, or that only starts a job, does not pay the seconds that the import takes.
"""

import contextlib
import importlib
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from kfp_finetune.errors import FinetuneError
from kfp_finetune.model_info.backend import choose_backend
from kfp_finetune.planning.sizing import Sizing
from kfp_finetune.records import DataReport
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.settings.training import ComputeSettings
from kfp_finetune.tasks.specs import Assignment, Generate


def run_in_process(assignment: Assignment) -> None:
    """Do an assignment in this process, as its only rank."""
    from kfp_finetune.worker.run import work

    work(assignment)


def import_ahead(model: Path, backend: str | None) -> None:
    """Import what the tasks on a model will need, with its back end under that setting, if any."""
    names = [f"kfp_finetune.worker.{name}" for name in ("run", "sizing", "train", "evaluate")]
    if backend:
        with contextlib.suppress(FinetuneError):  # The step reports it, or trusts the model's code.
            names.append(f"kfp_finetune.models.{choose_backend(model, backend).name}_backend")
    for name in names:
        importlib.import_module(name)
    from transformers import AutoTokenizer  # noqa: F401


def estimate_run(
    model: Path,
    data: DataReport,
    settings: TrainingSettings,
    launch: LaunchSettings,
    *,
    locally: bool,
    adapter: Path | None = None,
    new_tokens: int | None = None,
) -> Sizing:
    """Estimate a run's memory from a network without weights, and refuse one that cannot fit."""
    from kfp_finetune.worker.sizing import size_run

    return size_run(
        model, data, settings, launch, locally=locally, adapter=adapter, new_tokens=new_tokens
    )


def load_generator(
    model: Path,
    adapter: Path | None,
    settings: ComputeSettings,
    *,
    longest_row: int,
    stops: Collection[int],
    max_new_tokens: int,
) -> AbstractContextManager[Generate]:
    """Keep a model loaded in this process for the length of a ``with`` block."""
    from kfp_finetune.worker.answer import generator

    return generator(
        model,
        adapter,
        settings,
        longest_row=longest_row,
        stops=stops,
        max_new_tokens=max_new_tokens,
    )


def local_gpu_count() -> int:
    """Count the GPUs that a rank on this machine could use."""
    import torch

    return torch.cuda.device_count()


def check_device(gpus: int | None) -> None:
    """Check the gradients and the speed of this machine's first GPU, or of its CPU."""
    from kfp_finetune.worker.device_check.run import check_devices

    check_devices(gpus, is_launched=False)
