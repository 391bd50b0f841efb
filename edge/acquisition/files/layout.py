"""Decide what a table of many similar columns holds: channels in rows, segments, or counts."""

import re
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.acquisition.files.columns import Column, is_pulse_list
from edge.acquisition.files.counts import convert_count_matrix, is_uniform_axis
from edge.acquisition.files.options import FileOptions, Layout
from edge.acquisition.files.table import MAX_COLUMNS, Table
from edge.acquisition.files.units import DEGREES, SECONDS
from edge.errors import InputError

MAX_MATRIX_VALUES = 2**27
"""A matrix is loaded into memory."""
_MAX_UNNAMED_CHANNELS = 8
"""No oscilloscope has more analog channels."""
_MAX_INFERRED_LENGTH = 2**16
"""Longer columns of a narrow table are channels, unless --layout says otherwise."""
_MIN_ZERO_FRACTION = 0.05
"""A PRPD pattern has more empty cells than this, and unsigned samples have fewer zeros."""
_MIN_SMOOTHNESS_MARGIN = 0.3
"""Waveforms are taken to be in rows unless the other axis is smoother by this correlation."""
_MIN_TRIGGER_RATIO = 1.5
"""The RMS of aligned segments peaks at more than this multiple of its median."""
_MAX_NOISE_DEVIATION = 2.0
"""Noise adds this to the ratio, divided by the square root of the segment count."""
_MAX_SEARCHED_ROWS = 2**18
"""A time column is searched this far for the start of a second segment."""
_IGNORED_COLUMNS = ("index", "id", "label", "class", "segment", "amplitude")
"""These describe the waveform in their row, and are not among its samples."""
_SEGMENT_LAYOUTS = {Layout.SEGMENT_ROWS, Layout.SEGMENT_COLUMNS}


def interpret_layout(path: Path, table: Table, options: FileOptions) -> Table:
    """Return `table` as named columns, as joined segments, or as a count matrix."""
    layout = options.parse_layout()
    matrix, columns = table.matrix, table.matrix_columns
    if is_narrow := matrix is None:
        if table.segment_count:
            return table
        if not (layout or _may_be_matrix(table, options)):
            return _split_at_time_resets(table)
        _limit_size(path, len(table) * len(table.columns))
        columns = table.columns
        matrix = np.column_stack([table[c] * table.scales.get(c.index, 1) for c in columns])
        if table.is_transposed:
            matrix, columns = matrix.T, [Column(0, unit=columns[-1].unit)]
    assert matrix is not None
    _limit_size(path, matrix.size)
    if not layout and len(matrix) <= _MAX_UNNAMED_CHANNELS and not is_narrow:
        return replace(Table.from_rows(matrix.T), interval_s=table.interval_s)
    is_sampled = table.interval_s or options.sample_rate_hz
    if not layout & _SEGMENT_LAYOUTS and (layout or _has_counts(matrix, bool(is_sampled))):
        return Table([], {}, matrix=convert_count_matrix(path, matrix, layout))
    segments = _join_segments(path, table, matrix, columns, layout)
    if is_narrow and not layout and len(table.columns) <= MAX_COLUMNS:
        waveforms = segments.arrays[0].reshape(segments.segment_count, -1)
        profile = _compute_rms_profile(waveforms)
        min_ratio = _MIN_TRIGGER_RATIO + _MAX_NOISE_DEVIATION / np.sqrt(len(waveforms))
        if not profile.max() > min_ratio * np.median(profile):
            return table
    return segments


def _split_at_time_resets(table: Table) -> Table:
    """Mark the segments of a waveform whose time column restarts at equal intervals."""
    column = next((column for column in table.columns if column.name == "time"), None)
    if column is None or is_pulse_list(table.columns) or len(table) < 2:
        return table
    head = table[column][:_MAX_SEARCHED_ROWS]
    length = int((head[1:] < head[:-1]).argmax()) + 1
    if len(table) % length or not is_uniform_axis(head[:length]):
        return table
    times = table[column].reshape(-1, length)
    if not (times[1:, 0] < times[:-1, -1]).all():
        return table
    step = float(head[length - 1] - head[0]) / (length - 1)
    interval_s = table.interval_s or step * SECONDS.get(column.unit or "", 1)
    return replace(table, segment_count=len(times), interval_s=interval_s)


def _limit_size(path: Path, value_count: int) -> None:
    if value_count > MAX_MATRIX_VALUES:
        raise InputError(
            f"{path} exceeds the limit of {MAX_MATRIX_VALUES:,} values in a matrix. Split it."
        )


def _may_be_matrix(table: Table, options: FileOptions) -> bool:
    """Return whether the columns are many, and differ only by a number that is not a channel's."""
    columns = table.columns
    if options.signal or options.reference or options.columns or is_pulse_list(columns):
        return False
    stems = {re.sub(r"[\d.\s]", "", column.stem.lower()) for column in columns[1:]}
    is_uniform = len(stems) == 1 and not any(column.channel_label for column in columns)
    is_large = len(columns) > _MAX_UNNAMED_CHANNELS + 1 and len(table) > 2
    is_short = len(table) <= _MAX_INFERRED_LENGTH or len(columns) > MAX_COLUMNS
    return is_uniform and is_large and is_short


def _has_counts(matrix: NDArray[Any], is_sampled: bool) -> bool:
    # The first row and column may be labels.
    cells = matrix[1:, 1:]
    if cells.min() < 0 < cells.max():
        return False
    if set(matrix.shape) <= {BINS, BINS + 1} and not is_sampled:
        return True
    return not is_sampled and bool(
        (cells == 0).mean() >= _MIN_ZERO_FRACTION or cells.min() == cells.max()
    )


def _compute_rms_profile(waveforms: NDArray[Any]) -> NDArray[np.float64]:
    """Return the RMS across the rows of `waveforms`, about their common baseline."""
    values = waveforms[:: len(waveforms) // 256 + 1].astype(float)
    values[~(np.abs(values) < np.finfo(np.float32).max / 10)] = 0  # Missing or over range.
    profile: NDArray[np.float64] = np.sqrt(np.mean((values - np.median(values)) ** 2, axis=0))
    return profile


def _measure_smoothness(waveforms: NDArray[Any]) -> float:
    """Return the correlation of adjacent values of the RMS profile, which is high along time."""
    profile = _compute_rms_profile(waveforms)
    profile -= profile.mean()
    return float(profile[1:] @ profile[:-1] / (profile @ profile or 1))


def _join_segments(
    path: Path, table: Table, matrix: NDArray[Any], columns: list[Column], layout: set[Layout]
) -> Table:
    """Return the waveforms in the rows or columns of `matrix`, end to end in one column."""
    if min(matrix.shape) < 2:
        raise InputError(f"{path} has shape {matrix.shape}, so it has no segments. Omit --layout.")
    first = columns[0] if columns else Column(0)
    is_first_time = first.name == "time" or first.unit in SECONDS
    if layout:
        is_in_columns = Layout.SEGMENT_COLUMNS in layout
    else:
        margin = _measure_smoothness(matrix[1:, 2:].T) - _measure_smoothness(matrix[1:, 2:])
        is_tall = len(matrix) > matrix.shape[1] and matrix.shape[1] <= MAX_COLUMNS
        is_in_columns = margin > (-1 if is_tall else 1) * _MIN_SMOOTHNESS_MARGIN
    interval_s, times_s, phases_deg = table.interval_s, table.trigger_times_s, None
    if is_in_columns:
        matrix = matrix.T
    else:
        is_sample = np.ones(matrix.shape[1], bool)
        for index, column in enumerate(columns):
            if (name := column.name) == "phase":
                phases_deg = matrix[:, index] * DEGREES.get(column.unit or "", 1)
            elif name == "time" or name.replace(" ", "") in ("trigger", "triggertime"):
                times_s = matrix[:, index] * SECONDS.get(column.unit or "", 1)
            elif name not in _IGNORED_COLUMNS:
                continue
            is_sample[index] = False
        if not is_sample.all():
            matrix, columns = matrix[:, is_sample], list(compress(columns, is_sample))
    # An unnamed first row can be the time axis, and an unnamed first column an index or a time.
    if is_uniform_axis(matrix[0, 1:]) and (step := float(np.diff(matrix[0, 1:]).mean())) > 0:
        if (is_in_columns and is_first_time) or step < 1:
            interval_s = interval_s or step * (
                SECONDS.get(first.unit or "", 1) if is_in_columns else 1
            )
        matrix = matrix[1:]
    if len(matrix) > _MAX_UNNAMED_CHANNELS and (matrix[1:, 0] > matrix[:-1, 0]).all():
        if times_s is None and (matrix[:, 0] % 1).any():
            times_s = matrix[:, 0].astype(float)
        matrix = matrix[:, 1:]
    unit = columns[-1].unit if columns else table.matrix_unit
    return Table(
        [Column(0, unit=None if unit in SECONDS else unit)],
        {0: matrix.ravel()},
        interval_s,
        segment_count=len(matrix),
        trigger_times_s=times_s,
        trigger_phases_deg=phases_deg,
    )
