"""Parse the rows above a table's data, including the PicoScope, Rigol and Tektronix formats."""

import re
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from edge.acquisition.files.columns import Column, parse_header
from edge.acquisition.files.dialect import Dialect
from edge.acquisition.files.units import SECONDS, normalize_unit, parse_unit

type Rows = list[list[str]]

_INTERVAL_SETTING = re.compile(r"(tinc|xinc|dt) ?= ?(?P<value>.+)")
_SETTINGS_ROW_COUNT = 20
"""Older Tektronix scopes write a block of settings beside the first samples of each channel."""
_TIME_OFFSET, _VALUE_OFFSET = 3, 4
"""The positions of the time and value columns relative to such a block."""


def parse_columns(rows: Rows, data_start: int, width: int, dialect: Dialect) -> list[Column]:
    """Return the `width` columns of a table whose data begins at row index `data_start`."""
    rows = [row + [""] * (width - len(row)) for row in rows[: data_start + _SETTINGS_ROW_COUNT]]
    if data_start == 0 and rows and rows[0][0].lower() == "record length":
        return _parse_settings_blocks(rows, width)
    preamble = [row for row in rows[:data_start] if any(row)]
    units: list[str | None] = [None] * width
    for row in preamble:
        if row[0].lower() == "vertical units":
            units = [_parse_unit_cell(cell) for cell in row]
    if len(preamble) > 1 and (unit_row := parse_unit_row(preamble[-1])):
        units, preamble = unit_row, preamble[:-1]
    headers = preamble[-1] if preamble else [""] * width
    if dialect.delimiter == " " and preamble:
        headers = _join_header_tokens(headers, width)
    return [parse_header(index, headers[index], units[index]) for index in range(width)]


def find_sample_interval_s(rows: Rows, data_start: int, dialect: Dialect) -> float | None:
    """Return the sample interval that the instrument's settings state, if any."""
    with suppress(ValueError, IndexError):
        for index, row in enumerate(rows[: data_start + _SETTINGS_ROW_COUNT]):
            names = [cell.lower() for cell in row]
            if names[:1] == ["sample interval"]:
                return dialect.parse_number(row[1])
            if match := next(filter(None, map(_INTERVAL_SETTING.fullmatch, names)), None):
                value, unit = dialect.parse_quantity(match["value"])
                return value * SECONDS.get(unit or "", 1)
            if "increment" in names and index + 1 < data_start:
                return dialect.parse_number(rows[index + 1][names.index("increment")])
    return None


def find_trigger_times_s(preamble: Rows, dialect: Dialect) -> NDArray[np.float64] | None:
    """Return the times in LeCroy's rows of segments, such as `#2,4 May 2020 9:30:00,0.0125`."""
    rows = [row for row in preamble if len(row) > 2 and re.fullmatch(r"#\d+", row[0])]
    times_s = [dialect.parse_quantity(row[2])[0] for row in rows if dialect.is_number(row[2])]
    return np.array(times_s) if times_s else None


def parse_unit_row(row: list[str]) -> list[str | None] | None:
    """Return the unit of each cell, or None if `row` is not a row of units."""
    if row[0] == "Second":  # Rigol's DS1000E names the quantity in place of the unit.
        row = [cell.replace("Voltage", "V") for cell in row]
    units = [_parse_unit_cell(cell) or _parse_bracketed_text(cell) for cell in row]
    pairs = zip(units, row, strict=True)
    is_complete = any(units) and all(unit or cell in ("", "-", "[]", "()") for unit, cell in pairs)
    return units if is_complete or row[0].lower() == "sequence" else None


def _parse_unit_cell(cell: str) -> str | None:
    return parse_unit(cell.strip("()[]"))


def _parse_bracketed_text(cell: str) -> str | None:
    return (normalize_unit(cell[1:-1]).strip("-") or None) if cell.startswith(("(", "[")) else None


def _join_header_tokens(tokens: list[str], width: int) -> list[str]:
    """Rejoin the headers of a space-delimited file, which are split at every space."""
    headers: list[str] = []
    for token in filter(None, tokens):
        is_suffix = token[0] in "([" or (headers and parse_header(0, headers[-1]).name == "channel")
        if headers and (width == 1 or (is_suffix and len(tokens) > width)):
            headers[-1] += f" {token}"
        else:
            headers.append(token)
    return headers if len(headers) == width else [""] * width


def _parse_settings_blocks(rows: Rows, width: int) -> list[Column]:
    columns = [Column(index) for index in range(width)]
    for index in range(width - _VALUE_OFFSET):
        if rows[0][index].lower() == "record length":
            settings = {row[index].lower(): row[index + 1] for row in rows}
            time_index, value_index = index + _TIME_OFFSET, index + _VALUE_OFFSET
            columns[time_index] = parse_header(time_index, "Time", "s")
            unit = _parse_unit_cell(settings.get("vertical units", ""))
            columns[value_index] = parse_header(value_index, settings.get("source", ""), unit)
    return columns
