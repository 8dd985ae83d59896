"""The interface of an outside trainer: prepared data in, and weights and metrics out.

A trainer is a program that runs on every rank of a job. It knows nothing of the store, and what it
leaves is no export yet: ``training/outside.py`` runs it, and makes one of its weights.
"""

import math
import shlex
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kfp_finetune.data import PreparedData
from kfp_finetune.dispatch.in_process import local_gpu_count
from kfp_finetune.errors import SettingsError
from kfp_finetune.launch import runs_locally
from kfp_finetune.planning.schedule import WARMUP_SHARE
from kfp_finetune.settings import LaunchSettings, TrainingSettings
from kfp_finetune.storage import Store

IMPORTS_NEIGHBOURS = {"PYTHONSAFEPATH": ""}
"""A local run sets this variable, under which a program could not import ``prepared_rows``."""
_MICRO_BATCH_TOKENS = 4096
"""What ``micro_batch_tokens=auto`` means here, since we cannot estimate another loop's memory."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a trainer is to do."""

    model: Path
    data: PreparedData
    """Its ``eval`` has only the held-out rows that may choose a checkpoint."""
    settings: TrainingSettings
    """The steps, the batch, the learning rate, the warm-up and the dtype are worked out."""
    untrained_tokens: list[int]
    """The tokens to be learned whose rows the base model never trained."""
    folder: Path
    """Where the program's files are put."""
    output: Path
    """The trainer's own folder. After a restart it holds what the trainer has saved."""

    @property
    def rows(self) -> int:
        """The number of rows in all the steps together."""
        assert self.settings.max_steps
        return self.settings.max_steps * self.settings.rows_per_step()

    def micro_batch(self, ranks: int) -> int:
        """Return the most rows for one pass that divide a rank's share of a step evenly."""
        share, rest = divmod(self.settings.rows_per_step(), ranks)
        if rest:
            raise SettingsError(
                f"batch_size is {self.settings.rows_per_step()}, but backend="
                f"{self.settings.backend} gives each of its {ranks} processes the same number of "
                f"rows. Set batch_size to {(share + 1) * ranks}."
            )
        tokens = self.settings.micro_batch_tokens or _MICRO_BATCH_TOKENS
        most = max(1, tokens // self.data.report.longest_row)
        return max(rows for rows in range(1, min(most, share) + 1) if share % rows == 0)

    def require_trained_tokens(self) -> None:
        """Refuse an adapter that could never learn a token, such as the one that ends an answer."""
        if self.untrained_tokens and self.settings.method != "full":
            raise SettingsError(
                f"The base model never trained the token id {self.untrained_tokens[0]}, which the "
                f"rows teach, and an adapter of backend={self.settings.backend} cannot learn it. "
                "Use method=full, the model's instruct version, or backend=auto."
            )


@dataclass(frozen=True, kw_only=True)
class Program:
    """What every rank runs."""

    arguments: list[str]
    """Those of ``python`` or of ``torchrun``: a file, or ``-m`` and a module, and what it takes."""
    files: dict[str, bytes]
    """These are written into the request's ``folder``."""
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """The weights that a trainer has left."""

    folder: Path
    """A whole model in Transformers' layout, or a PEFT adapter."""
    step: int | None = None
    """The step that they are of, if it may not be the last."""


class Trainer(ABC):
    """A program that trains in place of our loop."""

    title: ClassVar[str]
    """How a sentence names it."""
    validates: ClassVar[bool] = True
    """Whether it may choose a checkpoint by held-out rows."""
    has_our_nf4 = True
    """Whether, under a 4-bit method, it trains on the very weights that our export rounds to."""

    def __init__(self, settings: TrainingSettings, launch: LaunchSettings, store: Store) -> None:
        self.settings, self.launch, self.store = settings, launch, store
        self.arguments = shlex.split(settings.trainer_args)
        self.ranks = launch.num_nodes * launch.processes

    @cached_property
    def on_gpu(self) -> bool:
        """Whether its job has GPUs."""
        if self.launch.gpus_per_node is None and runs_locally(self.launch):
            return local_gpu_count() > 0
        return bool(self.launch.gpus_per_node)

    @property
    def python(self) -> str:
        """The interpreter that runs it."""
        own = sys.executable if runs_locally(self.launch) else "python3"
        return self.settings.trainer_python or own

    def check(self) -> None:
        """Refuse all that the settings alone show it cannot do."""
        if not self.store.is_folder:
            raise SettingsError(
                f"The store is {self.store}, but {self.title} reads and writes a shared folder. "
                "Keep the store on a volume, or use backend=auto."
            )
        if runs_locally(self.launch) and not shutil.which(self.python):
            raise SettingsError(f"trainer_python is {self.python}, and there is no such program.")
        problems = [
            f"{name} is set, but {self.title} {cause}. Change it, or use backend=auto."
            for name, cause in self.unsupported()
        ]
        if problems:
            raise SettingsError("\n".join(problems))

    def unsupported(self) -> Iterator[tuple[str, str]]:
        """Yield each setting that it cannot honour, and the end of a sentence that says why."""
        yield from self.if_set(["init_adapter"], "starts from the base model")
        yield from self.if_set(["stop_metric"], "does not generate answers while it trains")
        if self.launch.launcher != "torchrun":
            yield f"launcher={self.launch.launcher}", "is started by torchrun"

    def if_set(self, names: Iterable[str], cause: str) -> Iterator[tuple[str, str]]:
        """Pair a cause with those of some settings that are not at their default."""
        return ((name, cause) for name in names if not self.settings.is_default(name))

    def resolve(self, settings: TrainingSettings) -> TrainingSettings:
        """Work out the settings that our own loop leaves to its ranks."""
        assert settings.max_steps
        update: dict[str, object] = {}
        if settings.warmup_steps is None:
            update["warmup_steps"] = math.ceil(settings.max_steps * WARMUP_SHARE)
        if settings.dtype == "auto":
            update["dtype"] = "bf16" if self.on_gpu else "fp32"
        return settings.model_copy(update=update)

    def identity(self) -> dict[str, str]:
        """Give what counts in the training's key beside the settings."""
        return {}

    @abstractmethod
    def program(self, request: Request) -> Program:
        """Describe what to run, and refuse a model or data that it cannot train as asked."""

    @abstractmethod
    def metrics(self, output: Path) -> Iterator[Mapping[str, object]]:
        """Yield the records that it has logged so far, in the names of ``metrics.jsonl``."""

    @abstractmethod
    def checkpoint(self, request: Request) -> Checkpoint:
        """Say where the finished program's weights should be."""


class Recipe(Trainer):
    """A framework's own recipe, whose config we write. It runs all its steps."""

    def unsupported(self) -> Iterator[tuple[str, str]]:
        yield from super().unsupported()
        stopping = ["min_delta", "patience"] if self.settings.patience else ["min_delta"]
        yield from self.if_set(stopping, "does not stop early")
        yield from self.if_set(["router_aux_loss_coef"], "does not take that coefficient")
        if self.settings.dtype == "fp16":
            yield "dtype=fp16", "has no loss scaling"

    def resolve(self, settings: TrainingSettings) -> TrainingSettings:
        return super().resolve(settings).model_copy(update={"patience": 0})


def optimizer_config(settings: TrainingSettings, class_key: str) -> dict[str, Any]:
    """Give torch's optimiser as a config's section. ``class_key`` is the key that names a class."""
    shared = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        return {class_key: "torch.optim.SGD", **shared, "momentum": settings.momentum}
    betas = [settings.adam_beta1, settings.adam_beta2]
    return {class_key: "torch.optim.AdamW", **shared, "betas": betas, "eps": settings.adam_epsilon}


def require_unchanged_keys(
    before: Mapping[str, Any], after: Mapping[str, Any], keys: Iterable[str]
) -> None:
    """Refuse an override of what the settings decide, since the run's record would be untrue."""
    for key in keys:
        if key not in after or after[key] != before[key]:
            raise SettingsError(
                f"trainer_args changes {key}, which follows from the run's settings. Remove it, "
                "and change the setting."
            )
