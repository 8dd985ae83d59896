"""Reading Excel workbooks, with each cell's text as the spreadsheet displays it."""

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
    """Yield the records of the sheet that ``sheet`` names, or of the only sheet with data."""
    from openpyxl.reader.excel import ExcelReader  # Slow to import, and seldom needed.

    if file.decompressor:
        raise DataError(f"{file.name} is a zip archive or a workbook, compressed again. Unpack it.")
    with zipfile.ZipFile(file.path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise DataError(
                f"{file.name} is a zip archive, not an xlsx workbook. Unpack it, or save as xlsx."
            )
        if sum(item.file_size for item in archive.infolist()) > file.max_unpacked_bytes:
            raise file.too_compressed()
    warnings.filterwarnings("ignore", module="openpyxl")
    with file.path.open("rb") as stream:
        # load_workbook does just this, but drops the reader, which knows where each sheet's XML is.
        reader = ExcelReader(stream, read_only=True, data_only=True)
        reader.read()
        sheets = {sheet.title: sheet for sheet in reader.wb.worksheets}
        xml_paths = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
        samples = {
            name: list(itertools.islice(_rows(s), tables.SAMPLE_ROWS)) for name, s in sheets.items()
        }
        if name := _choose_sheet(file, samples):
            header = tables.known_header(file, samples[name]) or tables.assumed_header(
                file, samples[name]
            )
            _require_plain_cells(file, reader.archive.read(xml_paths[name]), header)
            yield from tables.records(file, header, _rows(sheets[name]), f"sheet {name}, line")


def _choose_sheet(file: DataFile, samples: dict[str, list[tables.Cells]]) -> str | None:
    used = [name for name in samples if tables.non_empty(samples[name])]
    wanted = file.settings.sheet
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
        yield number, [_displayed_text(cell) for cell in row]


def _displayed_text(cell: Any) -> str:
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
        return _format_number(value, cell.number_format or "")
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _format_number(value: float, number_format: str) -> str:
    """Apply a simple number format, such as ``$#,##0.00`` or ``0%``. Ignore any other format."""
    positive = re.sub(r'_.|\*.|["\\]', "", number_format.partition(";")[0])
    if not (form := re.fullmatch(r"([^#0\[]*)(#,##)?(0+)(?:\.(0+))?([^#0E,/.]*)", positive)):
        return f"{value:.15g}"
    before, grouped, whole, decimals, after = (part or "" for part in form.groups())
    exact = decimal.Decimal(f"{abs(value):.15g}") * (100 if "%" in after else 1)
    width = len(f"{whole}.{decimals}" if decimals else whole)
    grouping = "," if grouped else ""
    sign = "-" if value < 0 else ""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = format(exact, f"0{width}{grouping}.{len(decimals)}f")
    return f"{sign}{before}{digits}{after}".strip()


def _require_plain_cells(file: DataFile, sheet_xml: bytes, header: tables.Header) -> None:
    """Refuse merged rows and formulas without a stored result, which would read as empty cells.

    openpyxl's read-only mode reports neither, so this searches the sheet's XML.
    """
    xml = sheet_xml.decode(errors="replace")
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
