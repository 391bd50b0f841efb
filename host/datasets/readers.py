"""Read the file of a dataset row: a count matrix, a pulse list or a recording."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.acquisition.files.counts import sample_pulses_from_counts, validate_count_matrix
from edge.acquisition.files.reader import open_table
from edge.analysis import measure_file, measure_table
from edge.config.meter import MeterSettings
from edge.config.validation import validate_settings
from edge.diagnosis.sources.count_matrix import MAX_CLUSTERED_PULSES, cluster_matrix_pulses
from edge.errors import InputError
from edge.formats.pattern import Pattern
from edge.formats.reading import Origin
from edge.formats.reasons import Reason, ReasonCode
from edge.measurement.interference.rejection import Cluster
from edge.measurement.measurement import Measurement
from host.datasets.dataset import InvalidPattern, Row

_MAX_WINDOW_S = 3600.0
"""A file that is shorter than this is measured as a single window."""
_EMPTY_FILE = Reason(ReasonCode.NO_SIGNAL, "the file is empty")


def read_pattern(directory: Path, origin: Origin, row: Row) -> Pattern | InvalidPattern:
    """Return the sum of the valid patterns in the file of `row`.

    `origin` is that of the dataset. The row supplies any metadata that the file lacks.
    """
    if isinstance(pattern := _read_total_pattern(directory, row), InvalidPattern):
        return pattern
    return replace(
        pattern,
        supply_hz=pattern.supply_hz or row.supply_hz,
        unit=pattern.unit or row.unit or ("mV" if row.full_scale_mv or row.threshold_mv else None),
        origin="simulated" if origin == "simulated" else pattern.origin,
    )


def read_clusters(directory: Path, row: Row) -> list[Cluster]:
    """Return the clusters of the file's window with the most pulses, without interference."""
    if isinstance(content := _read_row(directory, row), list):
        windows = [window for window in content if window.pattern]
        return max(windows, key=lambda window: window.summary.count).clusters if windows else []
    return cluster_matrix_pulses(sample_pulses_from_counts(content, BINS / 2, MAX_CLUSTERED_PULSES))


def _read_total_pattern(directory: Path, row: Row) -> Pattern | InvalidPattern:
    if not isinstance(content := _read_row(directory, row), list):
        return _build_pattern(content, row)
    patterns = [window.pattern for window in content if window.pattern]
    if not patterns:
        return InvalidPattern(content[0].withheld["pattern"] if content else _EMPTY_FILE)
    full_scale = max(pattern.full_scale for pattern in patterns)
    if any(pattern.full_scale != full_scale for pattern in patterns):
        return _read_total_pattern(directory, replace(row, full_scale_mv=full_scale))
    live_times_s = [pattern.live_s for pattern in patterns if pattern.live_s]
    return replace(
        patterns[0],
        counts=np.sum([pattern.counts for pattern in patterns], axis=0, dtype=np.uint32),
        live_s=sum(live_times_s) if len(live_times_s) == len(patterns) else None,
        threshold=max(pattern.threshold or 0 for pattern in patterns) or None,
    )


def _build_pattern(counts: NDArray[np.uint32], row: Row) -> Pattern:
    if row.full_scale_mv is None:
        raise InputError(f"{row.location}: a count matrix has no full scale. Set `full_scale_mv`.")
    return Pattern(
        counts=counts,
        live_s=row.live_s,
        full_scale=row.full_scale_mv,
        threshold=row.threshold_mv,
        supply_hz=row.supply_hz,
        unit=row.unit or "mV",
        origin="measured",
    )


def _read_row(directory: Path, row: Row) -> NDArray[np.uint32] | list[Measurement]:
    """Read the file of `row`, and prefix any error with the row's location."""
    with row.locate_errors(path := directory / row.file):
        return _read_file(path, row)


def _read_file(path: Path, row: Row) -> NDArray[np.uint32] | list[Measurement]:
    """Return the count matrix in `path`, or else the measured windows of the row's channel."""
    options = row.build_file_options()
    table = None if path.is_dir() else open_table(path, options)
    if table is not None and table.matrix is not None:
        return validate_count_matrix(path, table.matrix)
    values = {"window_s": _MAX_WINDOW_S}
    if row.supply_hz:
        values["supply_hz"] = row.supply_hz
    settings = validate_settings(MeterSettings, values, path.name)
    if table is None:
        windows = list(measure_file(path, options, settings))
    else:
        windows = list(measure_table(path, table, options, settings))
    if len({window.channel for window in windows}) > 1:
        windows = [window for window in windows if window.channel == row.signal]
        if not windows:
            raise InputError(f"{path} has several channels. Select one in the column `signal`.")
    return windows
