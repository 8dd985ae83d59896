"""Checkpoints in torch's distributed format, which any number of ranks can write and read.

A checkpoint is complete once it has its ``state.json``, which is written last and holds the SHA-256
of its files. Older ones are removed only after that, so a crash at any moment leaves a usable one.
"""

import functools
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor import DTensor

from kfp_finetune.core.logs import is_disk_full, log
from kfp_finetune.core.machine import main_memory
from kfp_finetune.engine.checkpoint_io import Writer, open_reader
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.engine.stopping import EarlyStopper
from kfp_finetune.errors import CheckpointError, DamagedRecordError, FinetuneError, TransferError
from kfp_finetune.models.network import local_shard
from kfp_finetune.planning.limits import CHECKPOINTS_KEPT, MAX_STAGED_BYTES
from kfp_finetune.records import Record, RewardLog
from kfp_finetune.storage.places import Folder, Place

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class LoopState(Record):
    """The state of a training, apart from its tensors.

    The rows of a step, its learning rate and its random numbers follow from ``step`` and the seed.
    """

    file_name = "state.json"

    step: int
    evaluated_step: int
    stopper: EarlyStopper
    base_loss: float
    seconds: float
    metrics_bytes: int
    """The length of ``metrics.jsonl`` at this step."""
    dtype: str
    selection: list[int] | None = None
    """The held-out sequences that the evaluations are on, or None for all."""
    loss_scale: float | None = None
    rewards: RewardLog | None = None
    files: dict[str, str] = {}  # noqa: RUF012
    """The SHA-256 of each of the checkpoint's other files."""


class Checkpoints:
    """The checkpoints of one training. Every rank must make every call."""

    def __init__(self, place: Place, ranks: Ranks) -> None:
        self._place = place
        # The writing thread makes collectives while the training makes its own.
        self._ranks = ranks.with_new_group()
        self._newest: LoopState | None = None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.seconds_to_write = 0.0
        """How long the last checkpoint took this rank."""

    def save(self, state: LoopState, tensors: dict[str, Tensor]) -> None:
        """Write a checkpoint, and remove those that are no longer needed.

        If main memory has room for a copy of the tensors, the copy is written in the background.
        """
        self.finish()
        ranks = self._ranks
        tensors = _own_share(tensors, ranks)
        size = sum(local_shard(tensor).nbytes for tensor in tensors.values())
        if ranks.any(size > _room_to_stage(ranks)):
            return self._save(state, [tensors])
        staged: Any = BlockingAsyncStager().stage(tensors)
        self._writing = self._writer.submit(self._save, state, [staged])

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, and raise its failure if it had one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _save(self, state: LoopState, staged: list[dict[str, Tensor]]) -> None:
        """The tensors come in a list, so that popping them frees a staged copy early."""
        place = self._path(state.step)
        if self._newest and self._newest.step == state.step:
            files = self._newest.files  # Only an evaluation has happened, which changes no tensor.
        else:
            started = time.monotonic()
            files = self._write(place, staged.pop())
            self.seconds_to_write = time.monotonic() - started
        self._newest = state.model_copy(update={"files": files})
        if self._ranks.is_leader:
            try:
                place.save(self._newest)
            except OSError as error:
                raise self._cannot_write(error) from None
            self._prune()
        self._ranks.barrier()

    def dtype(self) -> str | None:
        """Return the precision in which the training began, if it has a checkpoint."""
        states = map(self._state, self._steps()) if self._ranks.is_leader else ()
        return self._ranks.all_gather(next((each.dtype for each in states if each), None))[0]

    def latest(self) -> LoopState | None:
        """Return the newest intact state whose best checkpoint is intact too. Remove newer ones."""
        intact = functools.cache(self._intact)
        for step in self._ranks.all_gather(self._steps())[0]:
            state = intact(step)
            if state and (not state.stopper.best_step or intact(state.stopper.best_step)):
                self._newest = state
                return state
            damaged = state.stopper.best_step if state else step
            if damaged == step:
                log.warning(
                    "The checkpoint of step %d is damaged or unfinished; going back further.", step
                )
            else:
                log.warning(
                    "Skipping the checkpoint of step %d, because its best one, of step %d, is "
                    "damaged.",
                    step,
                    damaged,
                )
            if self._ranks.is_leader:
                self._path(step).remove()
        return None

    def load(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Load a checkpoint into tensors, however they are sharded now."""
        with self._ranks.reporting_progress():
            _load(tensors, open_reader(self._path(step)), no_dist=self._ranks.size == 1)

    def weights(self, step: int) -> Mapping[str, Tensor]:
        """Return a checkpoint's trained weights, which are read one at a time if they are large."""
        if not self._intact(step):
            raise CheckpointError(
                f"The best checkpoint, {self._path(step)}, was damaged after it was written. "
                "Check the volume, and run again to continue from an earlier checkpoint."
            )
        return _SavedWeights(self._path(step))

    def _write(self, place: Place, tensors: dict[str, Tensor]) -> dict[str, str]:
        ranks = self._ranks
        if ranks.is_leader:
            place.remove()
        ranks.barrier()
        writer = Writer(place)
        try:
            with ranks.reporting_progress():
                dcp.save(
                    tensors,
                    storage_writer=writer,
                    process_group=ranks.group,
                    no_dist=ranks.size == 1,
                )
        except dcp.CheckpointException as error:  # torch raises this on every rank.
            failure = self._cannot_write(next(iter(error.failures.values()))[0])
            if isinstance(place, Folder):
                place.remove()
            raise failure from None
        written = ranks.merge(writer.hashes)
        names = ranks.all_gather(place.names() if ranks.is_leader else [])[0]
        # Only the small index is read again, because torch renames it.
        renamed = self._hashes(place, [name for name in names if name not in written])
        return {n: value for n, value in written.items() if not n.endswith(".tmp")} | renamed

    def _path(self, step: int) -> Place:
        return self._place / f"step-{step}"

    def _steps(self) -> list[int]:
        folders = {name.partition("/")[0] for name in self._place.names()}
        return sorted(
            (int(name.removeprefix("step-")) for name in folders if name.startswith("step-")),
            reverse=True,
        )

    def _state(self, step: int) -> LoopState | None:
        try:
            return self._path(step).load(LoopState)
        except DamagedRecordError:
            return None

    def _intact(self, step: int) -> LoopState | None:
        state = self._ranks.all_gather(self._state(step))[0]
        if state and self._hashes(self._path(step), list(state.files)) == state.files:
            return state
        return None

    def _hashes(self, place: Place, names: list[str]) -> dict[str, str]:
        """Hash some files, a share on each rank. The hash of a missing file is empty."""
        ranks = self._ranks
        found = {}
        for name in ranks.all_gather(names)[0][ranks.rank :: ranks.size]:
            with ranks.reporting_progress():
                found[name] = place.sha256(name)
            ranks.note_progress()
        return ranks.merge(found)

    def _prune(self) -> None:
        steps = self._steps()
        best = {
            state.stopper.best_step for state in map(self._state, steps[:CHECKPOINTS_KEPT]) if state
        }
        for step in set(steps[CHECKPOINTS_KEPT:]) - best:
            self._path(step).remove()

    def _cannot_write(self, error: BaseException) -> Exception:
        if not isinstance(self._place, Folder):
            unknown = TransferError(f"Cannot write a checkpoint to {self._place} ({error!r}).")
            return _our_error(error) or unknown
        free = shutil.disk_usage(self._place.path.parent).free
        while not isinstance(error, OSError) and error.__context__:
            error = error.__context__
        if free >= 1 << 20 and not is_disk_full(error):
            # The disk is not full, so the fault may be temporary, and the job may be restarted.
            return error if isinstance(error, Exception) else RuntimeError(error)
        return CheckpointError(
            f"Cannot write a checkpoint to {self._place}: the disk is full. Earlier ones are "
            "unharmed: free some space or enlarge the volume, and the same run continues from them."
        )


def _own_share(tensors: dict[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """Divide the tensors among the ranks that hold the same values, so that each is copied once."""
    first = next(iter(tensors.values()))
    shards = first.device_mesh.size(-1) if isinstance(first, DTensor) else 1
    return dict(list(tensors.items())[ranks.rank // shards :: ranks.size // shards])


def _room_to_stage(ranks: Ranks) -> float:
    """A rank on a GPU may take half of what is left of its share of main memory."""
    if ranks.device.type != "cuda":
        return MAX_STAGED_BYTES
    return float(main_memory() / ranks.local_size - psutil.Process().memory_info().rss) / 2


def _load(tensors: dict[str, Tensor], reader: dcp.FileSystemReader, *, no_dist: bool) -> None:
    try:
        dcp.load(tensors, storage_reader=reader, no_dist=no_dist)
    except dcp.CheckpointException as error:
        raise _our_error(next(iter(error.failures.values()))[0]) or error from None


def _our_error(error: BaseException | None) -> FinetuneError | None:
    """Return the bucket's own error, if torch has raised another while it handled that."""
    while error and not isinstance(error, FinetuneError):
        error = error.__context__
    return error if isinstance(error, FinetuneError) else None


class _SavedWeights(Mapping[str, Tensor]):
    def __init__(self, place: Place) -> None:
        self._reader = open_reader(place)
        self._shapes = {
            key.removeprefix("weight/"): item.size
            for key, item in self._reader.read_metadata().state_dict_metadata.items()
            if key.startswith("weight/") and isinstance(item, dcp.TensorStorageMetadata)
        }
        is_small = 4 * sum(shape.numel() for shape in self._shapes.values()) <= MAX_STAGED_BYTES
        self._preloaded = self._read(list(self._shapes)) if is_small else {}

    def _read(self, names: list[str]) -> dict[str, Tensor]:
        weights = {f"weight/{name}": torch.empty(self._shapes[name]) for name in names}
        _load(weights, self._reader, no_dist=True)
        return dict(zip(names, weights.values(), strict=True))

    def __getitem__(self, name: str) -> Tensor:
        return (self._preloaded or self._read([name]))[name]

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
