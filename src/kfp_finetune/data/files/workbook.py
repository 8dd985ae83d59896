"""Excel workbooks, with cells as the sheet shows them."""

import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from kfp_finetune.core.logs import log
from kfp_finetune.data.files import tables
from kfp_finetune.data.files.source import DataFile, ErrorCell, RawRecord
from kfp_finetune.errors import DataError, suggestion


def read(file: DataFile) -> Iterator[RawRecord]:
    """The rows of the one sheet that has them, or of the sheet that is named."""
    import openpyxl  # Slow to import, and seldom needed.

    if file.decompressor:
        raise DataError(f"{file.name} is a zip archive or a workbook, compressed again. Unpack it.")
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
            _require_plain_cells(file, sheets[name], header)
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
    if unread := [name for name in used if name not in chosen and not wanted]:
        log.warning("Sheets of %s that are not read: %s.", file.name, ", ".join(unread))
    return chosen[0] if chosen else None


def _rows(sheet: Any) -> Iterator[tables.Cells]:
    sheet.reset_dimensions()  # Some writers state a size that is too small.
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [_shown(cell) for cell in row]


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ErrorCell(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _number(value: float, number_format: str) -> str:
    """A number in a format of digits with text round them. In any other format, its value."""
    positive = re.sub(r'_.|\*.|["\\]', "", number_format.partition(";")[0])
    if not (form := re.fullmatch(r"([^#0\[]*)(#,##)?(0+)(?:\.(0+))?([^#0E,/.]*)", positive)):
        return f"{value:.15g}"
    before, grouped, whole, decimals, after = (part or "" for part in form.groups())
    exact = decimal.Decimal(f"{abs(value):.15g}") * (100 if "%" in after else 1)
    width = len(whole) + len(decimals) + bool(decimals)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = format(exact, f"0{width}{',' * bool(grouped)}.{len(decimals)}f")
    return f"{'-' * (value < 0)}{before}{digits}{after}".strip()


def _require_plain_cells(file: DataFile, sheet: Any, header: tables.Header) -> None:
    """Refuse what would read as empty although it is not. A read-only sheet shows neither."""
    with zipfile.ZipFile(file.path) as archive:
        xml = archive.read(sheet._worksheet_path).decode(errors="replace")
    if cell := re.search(
        r'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^<]*</f>(<v ?/>|<v></v>)?</c>', xml
    ):
        raise DataError(
            f"{file.name}, cell {cell[1]}: the formula has no stored result. Open the file in a "
            "spreadsheet and save it."
        )
    for cells, top, bottom in re.findall(r'<mergeCell ref="([A-Z]+(\d+):[A-Z]+(\d+))"', xml):
        if top != bottom and int(bottom) > header.row:
            raise DataError(f"{file.name}: {cells} is merged over several rows. Fill each row in.")
