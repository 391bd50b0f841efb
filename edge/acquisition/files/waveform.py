"""Interpret a table as a waveform: the role of each column, the sample rate and the unit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquisition.array_slices import CACHE_BLOCK_SAMPLES, iter_slices
from edge.acquisition.arrays import Samples, iter_array_chunks
from edge.acquisition.files.columns import Column, find_column, format_columns, select_column
from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.table import Table
from edge.acquisition.files.units import MILLIVOLTS, SECONDS
from edge.common.progress import log_message
from edge.errors import InputError
from edge.formats.chunk import Chunk

_INFERENCE_ROWS = 1000
"""The number of leading rows from which an unnamed time or index column is recognized."""
_RATE_TOLERANCE = 0.01
"""The relative difference allowed between --sample-rate and the file's rounded time base."""
_STEP_TOLERANCE = 0.75
"""The relative deviation allowed in a time step. It admits rounding, but not a missing sample."""
_MAX_ASSUMED_STEP_S = 0.01
"""An unnamed column with a larger step is unlikely to be a recording's time in seconds."""
_PULSE_LIST_HINT = "For a pulse list, name its columns, as in --columns time_s,phase_deg,amplitude."


def read_table_chunks(
    path: Path, table: Table, options: FileOptions, sensor_count: int = 1
) -> tuple[list[str], Iterator[Chunk]]:
    """Return the names of the sensor channels in `table`, and an iterator over their chunks.

    Without `options.signal`, exactly `sensor_count` remaining columns are all taken as signals.
    """
    if not len(table):
        raise InputError(f"{path} holds no samples. Provide a recording or a pulse list.")
    reference = find_column(table.columns, "reference")
    if options.reference is not None:
        reference = select_column(table.columns, options.reference, "--reference")
    selectors = [] if options.signal is None else options.signal.split(",")
    signals = [select_column(table.columns, selector, "--signal") for selector in selectors]
    if reference in signals:
        raise InputError(f"Column {reference} is both signal and reference. Select two columns.")
    unassigned = [column for column in table.columns if column not in (*signals, reference)]
    time_column = _find_time_column(table, unassigned, options.sample_rate_hz is None)
    candidates = [column for column in unassigned if column != time_column and not _is_time(column)]
    if time_column is not None and len(table) > 1 and _is_falling(table[time_column]):
        table = _correct_falling_times(path, table, time_column)
    signals = signals or _infer_signal_columns(path, table, candidates, sensor_count)
    unit = "mV" if all(column.unit in MILLIVOLTS for column in signals) else None
    samples = {}
    for column in signals:
        scale = table.scales.get(column.index, 1.0) * (MILLIVOLTS[column.unit or ""] if unit else 1)
        samples[_get_channel_name(column, signals)] = Samples(table[column], scale)
    reference_values = None if reference is None else table[reference]
    rate_hz = _resolve_sample_rate_hz(path, table, time_column, options.sample_rate_hz)
    chunks = iter_array_chunks(samples, reference_values, rate_hz, unit)
    if table.segment_count and table.trigger_times_s is not None:
        chunks = _separate_blocks(chunks, len(table) // table.segment_count, table.trigger_times_s)
    return list(samples), chunks


def _separate_blocks(
    chunks: Iterator[Chunk], length: int, times_s: NDArray[np.float64]
) -> Iterator[Chunk]:
    """Move each block of `length` samples to its trigger time, with a gap before it."""
    next_index = 0
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            block, offset = divmod(chunk.first_index + start, length)
            stop = min(start + length - offset, len(chunk))
            index = max(round(times_s[block] * chunk.sample_rate_hz) + offset, next_index)
            part = chunk.slice_samples(start, stop)
            yield replace(part, first_index=index, gap_samples=index - next_index)
            start, next_index = stop, index + stop - start


def _is_falling(times: NDArray[Any]) -> bool:
    head = times[:_INFERENCE_ROWS]
    return bool(times[-1] < times[0] and (head[1:] <= head[:-1]).all())


def _correct_falling_times(path: Path, table: Table, time_column: Column) -> Table:
    """Make the times rise. The rows are reversed, unless a row index shows them to be in order."""
    arrays = {index: values[::-1] for index, values in table.arrays.items()}
    if any(_is_row_index(values) for values in table.arrays.values()):
        # Owon's software counts the time backwards.
        return replace(table, arrays=table.arrays | {time_column.index: arrays[time_column.index]})
    log_message(f"{path}: column {time_column} falls, so the rows are read in reverse order.")
    return replace(table, arrays=arrays)


def _infer_signal_columns(
    path: Path, table: Table, candidates: list[Column], sensor_count: int
) -> list[Column]:
    candidates = [column for column in candidates if not _is_row_index(table[column])] or candidates
    if len(candidates) in (1, sensor_count):
        return candidates
    if signal := find_column(candidates, "signal"):
        return [signal]
    if not candidates:
        raise InputError(f"{path} has no column left for the signal. Select one with --signal.")
    raise InputError(
        f"{path} has several columns that could be the signal: {format_columns(candidates)}. "
        f"Select them with --signal and --reference. {_PULSE_LIST_HINT}"
    )


def _get_channel_name(column: Column, signals: list[Column]) -> str:
    if len(signals) == 1:
        return column.channel_label or "A"
    names = [signal.channel_label or signal.stem for signal in signals]
    name = column.channel_label or column.stem
    return name if name and names.count(name) == 1 else str(column.index)


def _is_time(column: Column) -> bool:
    return column.unit in SECONDS or column.name == "time"


def _is_row_index(values: NDArray[Any]) -> bool:
    head = values[:_INFERENCE_ROWS].tolist()
    return len(head) > 2 and all(current - previous == 1 for previous, current in pairwise(head))


def _find_time_column(table: Table, columns: list[Column], allow_repeats: bool) -> Column | None:
    """Return the column with a time header, or else the first column if it increases."""
    if time_column := next(filter(_is_time, columns), None):
        return time_column
    if columns and len(table.columns) > 1:
        head = table[columns[0]][:_INFERENCE_ROWS]
        # Times that are printed with too few digits repeat.
        is_rising = head[1:] >= head[:-1] if allow_repeats else head[1:] > head[:-1]
        if len(head) > 2 and is_rising.all() and head[-1] > head[0]:
            return columns[0]
    return None


def _resolve_sample_rate_hz(
    path: Path, table: Table, time_column: Column | None, requested_hz: float | None
) -> float:
    interval_s, is_stated = table.interval_s, table.interval_s is not None
    if time_column is not None and len(table) > 1 and not is_stated:
        step, unit = _measure_time_step(path, time_column, table[time_column]), time_column.unit
        is_stated = unit in SECONDS
        # A header `time` without a unit means seconds, unless the column is only a row index.
        if is_stated or (time_column.name == "time" and unit is None and step != 1):
            interval_s = step * SECONDS.get(unit or "", 1.0)
        elif unit is None and step < _MAX_ASSUMED_STEP_S and requested_hz is None:
            interval_s = step
            log_message(
                f"{path}: column {time_column} is taken as the time in seconds, which gives "
                f"{1 / step:.6g} Hz. Specify --sample-rate HZ if that is wrong."
            )
    if requested_hz is not None:
        if is_stated and interval_s and abs(requested_hz * interval_s - 1) > _RATE_TOLERANCE:
            raise InputError(
                f"{path} states a sample rate of {1 / interval_s:.6g} Hz. "
                f"Omit --sample-rate {requested_hz:g}."
            )
        return requested_hz
    if not interval_s:
        raise InputError(f"{path} does not state its sample rate. Specify --sample-rate HZ.")
    # Printed times are rounded, and sample rates are usually round numbers.
    return float(f"{1 / interval_s:.7g}")


def _measure_time_step(path: Path, column: Column, times: NDArray[Any]) -> float:
    """Return the mean step of `times`. Raise InputError if the steps are not uniform."""
    step = (float(times[-1]) - float(times[0])) / (len(times) - 1)
    limits = (1 - _STEP_TOLERANCE) * step, (1 + _STEP_TOLERANCE) * step
    for span in iter_slices([times], CACHE_BLOCK_SAMPLES, "Checking the times"):
        with np.errstate(all="ignore"):
            steps = np.diff(times[span.start : span.stop + 1].astype(float, copy=False))
        min_step, max_step = (steps.min(), steps.max()) if len(steps) else (step, step)
        # Times that are printed with too few digits repeat, so only their order can be checked.
        low, high = (0, np.inf) if min_step == 0 else limits
        if not (0 < step < np.inf and low <= min_step <= max_step <= high):
            index = span.start + np.argmin((steps >= low) & (steps <= high)) + 1
            raise InputError(
                f"{path}: column {column} does not increase uniformly at sample {index}. "
                f"Provide one continuous recording. {_PULSE_LIST_HINT}"
            )
    return step
