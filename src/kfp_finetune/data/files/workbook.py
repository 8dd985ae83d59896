"""Excel workbooks, with cells as the sheet shows them."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from kfp_finetune.data.files import tables
from kfp_finetune.data.files.source import DataFile, RawRecord
from kfp_finetune.errors import DataError, suggestion


def read(file: DataFile) -> Iterator[RawRecord]:
    """The rows of the one sheet that has them, or of the sheet that is named."""
    import openpyxl  # Slow to import, and seldom needed.

    with zipfile.ZipFile(file.path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise DataError(
                f"{file.name} is a zip archive, not an xlsx workbook. Unpack it, or save as xlsx."
            )
        if sum(item.file_size for item in archive.infolist()) > file.most_bytes:
            raise file.too_compressed()
    warnings.filterwarnings("ignore", module="openpyxl")
    with file.path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        samples = {
            name: list(itertools.islice(_rows(s), tables.SAMPLE_ROWS)) for name, s in sheets.items()
        }
        if name := _choose(file, samples):
            header = tables.known_header(file, samples[name]) or tables.assumed_header(
                file, samples[name]
            )
            yield from tables.records(file, header, _rows(sheets[name]), f"sheet {name}, line")


def _choose(file: DataFile, samples: dict[str, list[tables.Cells]]) -> str | None:
    used, wanted = [name for name in samples if tables.filled(samples[name])], file.settings.sheet
    if wanted and wanted not in used:
        raise DataError(
            f"{file.name} has no rows in a sheet {wanted}; it has: {', '.join(used)}. "
            f"Correct sheet.{suggestion(wanted, used)}"
        )
    chosen = (
        [wanted] if wanted else [n for n in used if tables.known_header(file, samples[n])] or used
    )
    if len(chosen) > 1:
        raise DataError(f"{file.name} has rows in {' and '.join(chosen)}. Name one with --sheet.")
    return chosen[0] if chosen else None


def _rows(sheet: Any) -> Iterator[tables.Cells]:
    sheet.reset_dimensions()  # Some writers state a size that is too small.
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # An error, such as #REF!, is no answer.
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, int | float):
        if not (form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format or "")):
            return f"{value:.15g}"
        grouped, whole, decimals, percent = (part or "" for part in form.groups())
        width = len(whole) + len(decimals) + bool(decimals)
        spec = f"0{width}{',' * bool(grouped)}.{len(decimals)}f"
        return format(value * (100 if percent else 1), spec) + percent
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")
