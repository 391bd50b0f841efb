"""Interpret a segmented capture: short segments as one pulse each, and long ones as blocks."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cext.pulses import THRESHOLD_SIGMA
from edge.acquisition.files.columns import parse_header
from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.table import BLOCK_VALUES, Table
from edge.acquisition.files.waveform import read_table_chunks
from edge.common.progress import log_message
from edge.errors import InputError

MIN_BLOCK_S = 5e-3
"""A segment of a quarter cycle or more samples the supply cycle, and not one triggered pulse."""
_LINE_FREQUENCIES_HZ = (50, 60)
_MAX_CYCLE_ERROR = 0.01
"""Blocks within this fraction of a cycle of whole cycles can be joined without trigger times."""
_SIGMA_PER_MAD = 1.4826
_POLARITY_FRACTION = 2 / 3
"""The first lobe to reach this fraction of the peak gives the sign, as in the pulse finder."""


def interpret_segments(path: Path, table: Table, options: FileOptions) -> Table:
    """Return a pulse list for triggered segments, or `table` with the time base of its blocks."""
    count, times_s = table.segment_count, table.trigger_times_s
    length, excess = divmod(len(table), count)
    if excess or not length:
        raise InputError(f"{path} does not hold {count} segments of one length. Export it again.")
    if times_s is not None:
        is_valid = len(times_s) == count and bool((np.diff(times_s) > 0).all())
        times_s = times_s - times_s[0] if is_valid else None
    table = replace(table, trigger_times_s=times_s)
    duration_s = length * (table.interval_s or 1 / (options.sample_rate_hz or math.inf))
    if duration_s < MIN_BLOCK_S:
        log_message(
            f"{path}: {count} triggered segments of {length} samples are read as one pulse each"
            + (", without trigger times." if times_s is None else ".")
        )
        return _build_pulse_list(path, table, options)
    if times_s is not None:
        return table
    errors = (abs(math.remainder(duration_s * hz, 1)) for hz in _LINE_FREQUENCIES_HZ)
    if not min(errors) <= _MAX_CYCLE_ERROR:
        raise InputError(
            f"{path} has {count} segments of {duration_s:g} s without trigger times, so their "
            "phases are unknown. Save whole supply cycles, or add a first column time_s."
        )
    log_message(f"{path}: {count} segments of whole supply cycles are joined without gaps.")
    return replace(table, segment_count=0)


def _build_pulse_list(path: Path, table: Table, options: FileOptions) -> Table:
    if options.reference is not None:
        raise InputError(
            f"{path} has segments that are too short for --reference. "
            "Specify --supply HZ, which gives the phases from the trigger times."
        )
    count, times_s = table.segment_count, table.trigger_times_s
    # Peaks do not depend on the sample rate, so a file need not state it.
    interval_s = table.interval_s or 1 / (options.sample_rate_hz or 1)
    joined = replace(table, segment_count=0, interval_s=interval_s)
    names, chunk_iterator = read_table_chunks(path, joined, options)
    chunks = list(chunk_iterator)
    unknown = np.full(count, np.nan)
    phases_deg = unknown if table.trigger_phases_deg is None else table.trigger_phases_deg
    parts = []
    for index, name in enumerate(names):
        trace = chunks[0].sensors[name]
        codes = np.concatenate([chunk.sensors[name].codes for chunk in chunks]).reshape(count, -1)
        blocks = np.array_split(codes, min(codes.size // BLOCK_VALUES + 1, count))
        peaks, sigmas, extremes = np.concatenate(
            [_measure_peaks(block) for block in blocks], axis=1
        )
        rows = np.column_stack(
            [
                unknown if times_s is None else times_s,
                phases_deg,
                peaks * trace.unit_per_code,
                extremes >= trace.rail_code,
                np.full(count, -1 - index),
            ]
        )
        parts.append(rows[_select_pulses(np.abs(peaks), sigmas, codes.shape[1])])
    headers = "time_s", "phase_deg", f"amplitude ({chunks[0].unit or ''})", "clipped", "channel"
    return replace(
        Table.from_rows(
            np.concatenate(parts), [parse_header(*item) for item in enumerate(headers)]
        ),
        channel_names={-1.0 - index: name for index, name in enumerate(names)},
        # The acquisition waited one mean interval for its first trigger.
        triggered_s=None if times_s is None else float(times_s[-1]) * count / (count - 1),
    )


def _measure_peaks(codes: NDArray[Any]) -> NDArray[np.float64]:
    """Return the signed peak, the noise and the extreme code of each row, in shape (3, rows)."""
    values = codes.astype(np.float32)
    extremes = np.abs(values).max(axis=1)
    values -= np.median(values, axis=1, keepdims=True)
    magnitudes = np.abs(values)
    peaks = magnitudes.max(axis=1)
    first = (magnitudes >= _POLARITY_FRACTION * peaks[:, None]).argmax(axis=1)
    signs = np.sign(values[np.arange(len(values)), first])
    sigmas = _SIGMA_PER_MAD * np.median(magnitudes, axis=1)
    return np.array([signs * peaks, sigmas, extremes], np.float64)


def _select_pulses(
    peaks: NDArray[np.float64], sigmas: NDArray[np.float64], length: int
) -> NDArray[np.bool_]:
    """Return which segments hold a pulse: all, unless another channel was the trigger source."""
    # Ringing raises a segment's estimate, so the quieter segments give the noise.
    sigma = max(float(np.quantile(sigmas, 0.1)), 0.5)
    # The largest of `length` noise samples rarely exceeds this.
    noise_peak = (math.sqrt(2 * math.log(length)) + 0.5) * sigma
    return peaks > (0 if np.median(peaks) > noise_peak else THRESHOLD_SIGMA * sigma)
