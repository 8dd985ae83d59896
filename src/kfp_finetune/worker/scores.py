"""Scoring all rows with a reference model or a teacher, so that training holds no second model."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kfp_finetune.core.logs import log
from kfp_finetune.data import PreparedData, TokenRow
from kfp_finetune.data.stored_scores import Values, write_scores
from kfp_finetune.engine.loaded_model import load_model
from kfp_finetune.engine.loss import summarise_tokens
from kfp_finetune.engine.oom import advise_on_oom
from kfp_finetune.engine.progress import SECONDS_BETWEEN_LINES
from kfp_finetune.engine.ranks import Ranks
from kfp_finetune.errors import ModelError
from kfp_finetune.objectives.preference import example, log_probs
from kfp_finetune.records import StoredScores
from kfp_finetune.storage import Store
from kfp_finetune.tasks.specs import CHECKPOINTS, ReferenceTask, TeacherTask
from kfp_finetune.worker.trainable import trainable_for

_ROWS_PER_RANK = 128

Score = Callable[[Sequence[TokenRow], range], list[Values]]
"""Gives an array for each of some rows of one side."""


def score_reference(task: ReferenceTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Load the model as the training will, 4-bit weights and all, and score its examples."""
    training, data = task.training, PreparedData(task.training.data)
    with advise_on_oom():
        replica = load_model(
            training.base.path,
            training.settings,
            ranks,
            train=trainable_for(training.settings, training.adapter, training.untrained_tokens),
            adapter=training.adapter,
            longest_row=data.report.longest_row,
            oom_place=store.place(folder / CHECKPOINTS),
        ).replica

        def score(rows: Sequence[TokenRow], some: range) -> list[Values]:
            examples = [example(data, rows, index) for index in some]
            return list(log_probs(replica, examples).astype(np.float32))

        _write(score, "reference model", data, folder, ranks, store)


def score_teacher(task: TeacherTask, folder: Path, ranks: Ranks, store: Store) -> None:
    """Store the summaries that ``engine.distillation`` describes."""
    data = PreparedData(task.data)
    with advise_on_oom():
        replica = load_model(
            task.teacher,
            task.settings,
            ranks,
            longest_row=data.report.longest_row,
            oom_place=store.place(folder / CHECKPOINTS),
        ).replica
        size = min(task.vocab_size, replica.network.vocab_size)
        summarise = functools.partial(
            summarise_tokens, top_k=min(task.top_k, size), vocab_size=size
        )

        def score(rows: Sequence[TokenRow], some: range) -> list[Values]:
            chosen = [rows[index] for index in some]
            scores = replica.token_scores(chosen, summarise)
            return [each[row.learned] for row, each in zip(chosen, scores, strict=True)]

        _write(score, "teacher", data, folder, ranks, store)


def _write(
    score: Score, who: str, data: PreparedData, folder: Path, ranks: Ranks, store: Store
) -> None:
    size = _ROWS_PER_RANK * ranks.size
    log.info("Scoring %s rows with the %s, once.", f"{len(data.train) + len(data.eval):,}", who)

    def batches(rows: Sequence[TokenRow]) -> Iterator[list[Values]]:
        logged = time.monotonic()
        for start in range(0, len(rows), size):
            if time.monotonic() - logged >= SECONDS_BETWEEN_LINES:
                log.info("Scored %d of %d rows.", start, len(rows))
                logged = time.monotonic()
            batch = score(rows, range(len(rows))[start : start + size])
            if not all(np.isfinite(each).all() for each in batch):
                raise ModelError(
                    f"The {who} gives probabilities that are not finite: its weights hold NaN or "
                    "overflow. Check the checkpoint, and what made it."
                )
            yield batch

    for side, rows in (("train", data.train), ("eval", data.eval)):
        if ranks.is_leader:
            write_scores(folder, side, batches(rows))
        else:
            collections.deque(batches(rows), maxlen=0)
    if ranks.is_leader:
        store.place(folder / CHECKPOINTS).remove()
        StoredScores(train_rows=len(data.train), eval_rows=len(data.eval)).write(folder)
