"""Read Excel and OpenDocument workbooks. A sheet is interpreted like its CSV export."""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory

from python_calamine import CalamineWorkbook

from edge.acquisition.files.isolation import call_isolated
from edge.acquisition.files.table import Table
from edge.acquisition.files.text import read_text
from edge.common.progress import log_message
from edge.errors import InputError

_MAX_MEMORY_BYTES = 2**31
"""The library allocates the rectangle around a sheet's cells, however few they are."""


def read_spreadsheet(path: Path) -> Table:
    """Return the numeric columns of the largest sheet."""
    with TemporaryDirectory() as directory:
        csv_path = Path(directory, "sheet.csv")
        name, sheet_count = call_isolated(
            _export_sheet, path, csv_path, max_bytes=_MAX_MEMORY_BYTES
        )
        if sheet_count > 1:
            log_message(f"{path}: reading {name!r}, the largest of its {sheet_count} sheets.")
        try:
            return read_text(csv_path)
        except InputError as error:
            raise InputError(str(error).replace(str(csv_path), str(path))) from None


def _export_sheet(path: Path, csv_path: Path) -> tuple[str, int]:
    """Write the largest sheet as CSV, and return its name and the number of sheets with cells."""
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    sheets = [s for s in map(workbook.get_sheet_by_name, workbook.sheet_names) if s.height]
    if not sheets:
        raise InputError(f"{path} has only empty sheets. Export it again.")
    sheet = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    with csv_path.open("w", encoding="utf-8", newline="") as output:
        # The empty last cell gives a single column a delimiter too.
        rows = ([*map(_format_cell, row), ""] for row in sheet.iter_rows())
        csv.writer(output, delimiter="\t").writerows(rows)
    return sheet.name, len(sheets)


def _format_cell(value: object) -> str:
    """Write a number with an exponent, so that its decimal mark is unambiguous."""
    return f"{value:.16e}" if isinstance(value, float) else " ".join(str(value).split())
