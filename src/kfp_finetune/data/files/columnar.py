"""Reading Parquet and Arrow files."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kfp_finetune.data.files.source import DataFile, RawRecord

MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH_ROWS = 256


def read(file: DataFile) -> Iterator[RawRecord]:
    """Yield the records, holding one batch in memory at a time."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if file.decompressor:  # The footer is at the end, so the reader must be able to seek.
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            stream = unpacked
        if file.start.startswith(b"PAR1"):
            reader = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            schema = reader.schema_arrow
            batches = reader.iter_batches(_BATCH_ROWS)
        elif file.start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            schema = reader.schema
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
            schema = batches.schema
        labels = _class_labels(schema)
        parts = (b.slice(i, _BATCH_ROWS) for b in batches for i in range(0, len(b), _BATCH_ROWS))
        rows = (
            row for part in parts for row in _widen_floats(part).to_pylist(maps_as_pydicts="lossy")
        )
        for number, row in enumerate(rows, 1):
            cells = {
                column: _drop_null_fields(value)
                for column, value in row.items()
                if not column.startswith("__index_level_")
            }
            cells |= {column: names.get(row[column]) for column, names in labels.items()}
            yield RawRecord(f"{file.name}, row {number}", cells)


def _class_labels(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Return the names of each ``ClassLabel`` column, which ``datasets`` keeps in the metadata."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in ((described.get("info") or {}).get("features") or {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if column in schema.names and pa.types.is_integer(schema.field(column).type)
    }


def _widen_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Convert float32 to float64 by way of text, so that 0.1 does not become 0.10000000149."""
    for index, column in enumerate(batch.columns):
        if pa.types.is_float32(column.type):
            widened = column.cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, batch.schema.names[index], widened)
    return batch


def _drop_null_fields(value: Any) -> Any:
    """Drop null fields from structs.

    An Arrow struct has every field that any row has, so a call of one tool would otherwise get
    the arguments of all other tools, set to null.
    """
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    return [_drop_null_fields(item) for item in value] if isinstance(value, list) else value
