"""The held-out rows of prepared data, as evaluations, the gate and published versions need them."""

from collections import Counter
from collections.abc import Container
from pathlib import Path

import numpy as np

from kfp_finetune.data.first_split import may_have_been_trained, prompt_hash
from kfp_finetune.data.held_out_format import (
    PROMPTS_FILE,
    ROWS_FILE,
    HeldOutRow,
    RowsWriter,
    read_rows,
    trained_prompts,
    trained_prompts_file,
    whole_answers,
)
from kfp_finetune.data.prompts import is_in, short_hash
from kfp_finetune.data.rendering_again import render_again
from kfp_finetune.data.shards import PreparedData, ShardWriter, schema_for, to_batch
from kfp_finetune.records import DataReport

__all__ = [
    "HeldOutRow", "held_out_files", "held_out_rows", "render_again", "seen_prompts",
    "selection_sequences", "trained_prompts", "trained_prompts_file", "write_some_rows",
]  # fmt: skip

MIN_PROMPTS_TO_DIVIDE = 300
"""With fewer held-out prompts, the same ones choose the checkpoint and judge the model."""


def held_out_rows(data: PreparedData) -> list[HeldOutRow]:
    """Return the rows that the sequences in ``data.eval`` were made from.

    Data from release 0.1.0 has only tokens. Each sequence is then a row without content or columns.
    """
    if (path := data.folder / ROWS_FILE).is_file():
        return [
            HeldOutRow(**{name: getattr(row, name) for name in HeldOutRow.model_fields})
            for row in read_rows(path)
        ]
    rows = []
    copies: Counter[int] = Counter()
    for index, sequence in enumerate(data.eval):
        copies[hashed := short_hash(sequence.ids.tobytes())] += 1
        row = HeldOutRow(
            row_id=f"{hashed:016x}" if copies[hashed] == 1 else f"{hashed:016x}-{copies[hashed]}",
            prompt_id=prompt_hash(sequence),
            content={},
            columns={},
            answers={index: whole_answers(sequence)},
        )
        rows.append(row)
    return rows


def selection_sequences(data: PreparedData) -> list[int] | None:
    """Return the indices in ``eval`` that choose the checkpoint and the trial, or None for all.

    They are those of a third of the prompts, always the same ones. The gate judges by the others.
    """
    if not (path := data.folder / ROWS_FILE).is_file():
        return None
    prompts = {index: row.prompt_id for row in read_rows(path) for index in row.answers}
    if len(set(prompts.values())) < MIN_PROMPTS_TO_DIVIDE:
        return None
    if data.report.objective == "kto":  # Each part must have both labels, or it can rank nothing.
        kinds = {(prompt % 3 == 0, data.eval[index].is_good) for index, prompt in prompts.items()}
        if len(kinds) < 4:
            return None
    return [index for index, prompt in prompts.items() if prompt % 3 == 0]


def held_out_files(data: PreparedData) -> tuple[dict[str, Path], dict[str, bytes]]:
    """Return the files to link and to write, for a folder that opens as just the held-out rows."""
    # Every machine that has opened prepared data has all its files, also from a bucket.
    paths = [*sorted((data.folder / "eval").glob("*.arrow")), *data.folder.glob(ROWS_FILE)]
    report = data.report.model_copy(update={"train_rows": 0, "examples": [], "mix": []})
    written = {path.name: path.read_bytes() for path in data.folder.glob(PROMPTS_FILE)}
    linked = {path.relative_to(data.folder).as_posix(): path for path in paths}
    return linked, written | {DataReport.file_name: report.as_bytes()}


def seen_prompts(
    today: PreparedData, earlier: Path, earlier_data: Path | None, model: Path
) -> set[int]:
    """Return the held-out prompts of ``today`` that a model was, or may have been, trained on.

    Args:
        today: The data that the model is to be scored on.
        earlier: The model's prepared data, or a folder of :func:`held_out_files`.
        earlier_data: Its whole prepared data, if the store still has it. This is needed only if
            release 0.1.0 made ``earlier``.
        model: A folder with the tokenizer that ``earlier`` was made with.
    """
    rows = held_out_rows(today)
    if (today.folder / ROWS_FILE).is_file():
        for folder in filter(None, (earlier, earlier_data)):
            if (trained := trained_prompts(folder)) is not None:
                prompts = np.array([row.prompt_id for row in rows], np.int64)
                return set(prompts[is_in(prompts, trained)].tolist())
    return may_have_been_trained(today, rows, PreparedData(earlier_data or earlier), model)


def write_some_rows(data: PreparedData, row_ids: Container[str], folder: Path) -> None:
    """Write prepared data that has only some of the held-out rows of other data."""
    schema = schema_for(data.report.objective, is_held_out=True)
    with ShardWriter(folder / "eval", schema) as shards, RowsWriter(folder) as texts:
        for row in read_rows(data.folder / ROWS_FILE):
            if row.row_id in row_ids:
                shards.extend(to_batch([data.eval[index] for index in row.answers]))
                texts.add_again(row, row.answers.values())
    changed = {"train_rows": 0, "eval_rows": shards.rows, "examples": [], "mix": []}
    data.report.model_copy(update=changed).write(folder)
