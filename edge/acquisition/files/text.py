"""Read numeric tables of any length from text files."""

import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, compress, count, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cext.text import RowParser
from edge.acquisition.files.columns import Column, find_column, is_pulse_list
from edge.acquisition.files.dialect import SAMPLE_LINE_COUNT, Dialect, detect_dialect
from edge.acquisition.files.headers import (
    Rows,
    find_sample_interval_s,
    find_trigger_times_s,
    parse_columns,
    parse_unit_row,
)
from edge.acquisition.files.lines import BLOCK_BYTES, decode_line, is_data_line, iter_line_blocks
from edge.acquisition.files.table import MAX_COLUMNS, Table, concatenate_blocks
from edge.acquisition.files.units import find_unit_family
from edge.common.progress import track_progress
from edge.errors import InputError
from edge.formats.pulses import MAX_LOADED_PULSES

_MAX_MATRIX_COLUMNS = 2**16
"""A wider table is rejected before it is parsed."""
_MAX_MATRIX_BYTES = 2**30
"""The same applies to a larger file with more than `MAX_COLUMNS` columns."""
_MAX_THREADS = 4
"""The limit on parser threads, and thereby on the blocks held in memory."""
_MIN_PROGRESS_BLOCKS = 100
"""Smaller files are read too quickly to need a progress bar."""
_TYPE_DETECTION_ROWS = 50
"""The number of rows that are inspected to decide whether a column is numeric."""
_MAX_HEADER_ONLY_ROWS = 30
"""A longer file without a numeric row has unreadable data, as opposed to no data."""
_MAX_LABEL_LENGTH = 40
"""Channel names and timestamps are truncated to this length."""

_PULSE_COLUMNS = ("time", "phase", "amplitude", "rejected", "gated", "clipped", "channel")
_BOOLEANS = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")


class _InvalidLineError(Exception):
    def __init__(self, line_offset: int, cause: ValueError) -> None:
        self.line_offset, self.cause = line_offset, cause


def read_text(path: Path) -> Table:
    """Detect the dialect and the headers of `path`, and parse its numeric columns."""
    blocks, size_bytes = iter_line_blocks(path), path.stat().st_size
    head = next(blocks)
    lines = [match[0] for match in islice(_LINE.finditer(head), SAMPLE_LINE_COUNT)]
    sample = {i: text for i, text in enumerate(map(decode_line, lines)) if is_data_line(text)}
    dialect = detect_dialect(path, list(sample.values()))
    rows = [dialect.split_line(line) for line in sample.values()]
    data_start, is_numeric = _locate_data(path, rows, dialect, size_bytes)
    width, line_index = len(is_numeric), [*sample, len(lines)][data_start]
    comments = []
    if data_start == 0 and line_index:
        # `numpy.savetxt` writes the header as a comment.
        comment = dialect.split_line(decode_line(lines[line_index - 1]).lstrip("# "))
        comments = [comment] if len(comment) == width else []
    columns = parse_columns(comments + rows, len(comments) + data_start, width, dialect)
    if data_start == len(rows):
        return Table.from_rows(np.empty((0, len(columns))), columns)

    required = []
    if is_pulse_list(columns):
        # These columns must not be dropped for containing text.
        required = [find_column(columns, name) for name in _PULSE_COLUMNS]
        if size_bytes * len(lines) / sum(map(len, lines)) > 2 * MAX_LOADED_PULSES:
            raise InputError(f"{path} exceeds the limit of {MAX_LOADED_PULSES:,} pulses. Split it.")
    columns = [column for column in columns if is_numeric[column.index] or column in required]
    parser = _TableParser(dialect, columns, width, rows[data_start])
    body: Iterable[bytes] = chain([head[sum(map(len, lines[:line_index])) :]], blocks)
    if (block_count := size_bytes // BLOCK_BYTES) >= _MIN_PROGRESS_BLOCKS:
        body = track_progress(body, "Reading", block_count + 1)
    values = concatenate_blocks(path, parser.parse_blocks(path, body, line_index + 1))
    return replace(
        Table.from_rows(values, parser.columns),
        interval_s=find_sample_interval_s(rows, data_start, dialect),
        trigger_times_s=find_trigger_times_s(rows[:data_start], dialect),
        channel_names={channel_id: name for name, channel_id in parser.channel_ids.items()},
    )


def _locate_data(
    path: Path, rows: Rows, dialect: Dialect, size_bytes: int
) -> tuple[int, list[bool]]:
    """Return the index of the first data row, and whether each column is numeric."""
    sample = rows[len(rows) // 2 :]
    sample = sample[:: len(sample) // _TYPE_DETECTION_ROWS + 1]
    width = max((index + 1 for row in sample for index, cell in enumerate(row) if cell), default=0)
    if width > _MAX_MATRIX_COLUMNS or (width > MAX_COLUMNS and size_bytes > _MAX_MATRIX_BYTES):
        raise InputError(f"{path} has {width} columns. Save one row per sample or pulse.")
    columns = ([row[index] for row in sample if index < len(row)] for index in range(width))
    is_numeric = [(_compute_numeric_fraction(cells, dialect) or 0) >= 0.5 for cells in columns]
    start = _find_first_data_row(rows, dialect, is_numeric)
    if start == len(rows) > _MAX_HEADER_ONLY_ROWS:
        example = dialect.delimiter.join(rows[-1])[:60]
        raise InputError(
            f"{path} has no numeric rows, only rows like {example!r}. Export it again."
        )
    # Trailing columns that have a header are retained even if they are empty.
    if 0 < start < len(rows) and all(rows[start - 1][width:]) and not any(rows[start][width:]):
        is_numeric += [False] * (min(len(rows[start - 1]), len(rows[start])) - width)
    return start, is_numeric


def _find_first_data_row(rows: Rows, dialect: Dialect, is_numeric: list[bool]) -> int:
    """Return the index of the first data row, or ``len(rows)`` if there is none.

    A partly numeric row is an instrument setting above the header, and invalid data below it.
    """
    start, has_header = len(rows), False
    for index, (row, next_row) in enumerate(zip(rows, [*rows[1:], [""]], strict=True)):
        fraction = _compute_numeric_fraction(compress(row, is_numeric), dialect)
        if len(row) < len(is_numeric) or fraction is None or parse_unit_row(next_row):
            continue
        if fraction == 0:
            start, has_header = len(rows), True
        elif has_header or fraction > 0.5:
            start = min(start, index)
        if fraction == 1:
            break
    return start


def _compute_numeric_fraction(cells: Iterable[str], dialect: Dialect) -> float | None:
    """Return the fraction of non-empty `cells` that are numbers, or None if all are empty."""
    is_number = [dialect.is_number(cell) for cell in cells if cell]
    return is_number.count(True) / len(is_number) if is_number else None


class _TableParser:
    """Parse plain numeric rows with the compiled kernel, and all other rows in Python."""

    def __init__(self, dialect: Dialect, columns: list[Column], width: int, row: list[str]) -> None:
        """A column without a unit takes the unit of its cell in `row`, the first data row."""
        self._dialect, self._width = dialect, width
        self.columns = [
            replace(column, unit=dialect.parse_quantity(row[column.index])[1])
            if not column.unit and dialect.is_number(row[column.index])
            else column
            for column in columns
        ]
        self._names = [column.name for column in columns]
        self.channel_ids: dict[str, float] = {}
        self._unused_ids = count(-1, -1)
        indices = {column.index for column in columns}
        column_mask = [index in indices for index in range(width)]
        self._kernel = RowParser(dialect.delimiter, dialect.decimal_mark, column_mask)

    def parse_blocks(
        self, path: Path, blocks: Iterable[bytes], line_number: int
    ) -> Iterator[NDArray[np.float64]]:
        """Yield the rows of each block in order. The first block starts at `line_number`."""
        thread_count = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        pending: deque[Future[tuple[NDArray[np.float64], int]]] = deque()
        with ThreadPoolExecutor(thread_count) as executor:
            for block in chain(blocks, [None]):
                if block:
                    pending.append(executor.submit(self._parse_block, block))
                while len(pending) > (0 if block is None else thread_count):
                    try:
                        values, line_count = pending.popleft().result()
                    except _InvalidLineError as error:
                        raise InputError(
                            f"{path}, line {line_number + error.line_offset}: {error.cause}. "
                            "Correct or remove that line."
                        ) from None
                    line_number += line_count
                    yield values

    def _parse_block(self, block: bytes) -> tuple[NDArray[np.float64], int]:
        """Return the rows of `block` and its number of lines."""
        # A row needs at least one byte per cell plus one digit. Untouched pages use no memory.
        values = np.empty((len(block) // (self._width + 1) + 2, len(self.columns)))
        offset = row_count = line_count = 0
        while True:
            offset, new_rows, new_lines = self._kernel.parse(block, offset, values[row_count:])
            row_count, line_count = row_count + new_rows, line_count + new_lines
            if (line := _LINE.match(block, offset)) is None:
                return values[:row_count], line_count
            if is_data_line(text := decode_line(line[0])):
                try:
                    values[row_count] = self._parse_row(text)
                except ValueError as error:
                    raise _InvalidLineError(line_count, error) from None
                row_count += 1
            offset, line_count = line.end(), line_count + 1

    def _parse_row(self, line: str) -> list[float]:
        cells = self._dialect.split_line(line)
        if len(cells) < self._width or any(cells[self._width :]):
            raise ValueError(f"found {len(cells)} cells, expected {self._width}")
        pairs = zip(self.columns, self._names, strict=True)
        return [self._parse_cell(cells[column.index], column, name) for column, name in pairs]

    def _parse_cell(self, cell: str, column: Column, name: str) -> float:
        if not cell:
            return math.nan
        if name in ("rejected", "gated", "clipped") and cell.lower() in _BOOLEANS:
            return _BOOLEANS[cell.lower()]
        if name == "channel" and cell[0].isalpha():
            return self.channel_ids.setdefault(cell[:_MAX_LABEL_LENGTH], next(self._unused_ids))
        if name == "time" and ":" in cell and column.unit in (None, "s"):
            moment = datetime.fromisoformat(cell[:_MAX_LABEL_LENGTH])
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        value, unit = self._dialect.parse_quantity(cell)
        if unit in (None, column.unit):
            return value
        family = find_unit_family(column.unit)
        if family is None or unit not in family:
            raise ValueError(f"the unit of {cell[:40]!r} is incompatible with column {column}")
        return value * family[unit] / family[column.unit or ""]
