"""Infers the measurement setup of a campaign from its patterns."""

import statistics
from dataclasses import replace

import numpy as np

from edge.common.progress import track_progress
from edge.diagnosis.aging.quantile_map import build_magnitude_histogram
from edge.errors import InputError
from edge.formats.aging_bundle import MeasurementSetup
from edge.formats.pattern import Pattern
from host.datasets.dataset import Dataset, InvalidPattern, Row

_SETUP_SAMPLE_SIZE = 8
"""The number of patterns per specimen from which the measurement setup is inferred."""
_THRESHOLD_TOLERANCE = 1.02
"""Undetected pulses within this factor of the noise threshold barely change the score."""
_THRESHOLD_OUTLIER_FACTOR = 1.3
"""A detection threshold above this multiple of the 90th percentile is an outlier. Its pattern is
excluded, so that one noisy window does not hide all small pulses from the model."""
_THRESHOLD_HEADROOM = 1.05
"""Detection thresholds that follow the noise will slightly exceed the highest one in training."""


def load_training_pattern(
    dataset: Dataset, row: Row, unit: str | None = None
) -> Pattern | InvalidPattern:
    """Load the pattern of `row`. Raise `InputError` if it has no live time or is not in `unit`."""
    pattern = dataset.load_pattern(row)
    if isinstance(pattern, Pattern) and not pattern.live_s:
        raise InputError(f"{row.location}: the file has no live time. Specify `live_s`.")
    if isinstance(pattern, Pattern) and pattern.unit and unit and pattern.unit != unit:
        raise InputError(
            f"{row.location} is in {pattern.unit}, and others in {unit}. Use one unit."
        )
    return pattern


def infer_setup(dataset: Dataset, groups: list[list[Row]]) -> MeasurementSetup:
    """Infer the campaign's measurement setup from a sample of each specimen's patterns.

    `floor` is the highest detection threshold, so that all specimens are counted from one level.
    """
    thresholds = [row.threshold_mv for rows in groups for row in rows if row.threshold_mv]
    threshold_bounds, full_scales, units, phase_moment = [], [], [], 0j
    frequencies_hz = []
    for rows in track_progress(groups, "Inferring the measurement setup"):
        specimen_bounds = []
        for index in np.unique(np.linspace(0, len(rows) - 1, _SETUP_SAMPLE_SIZE).astype(int)):
            pattern = load_training_pattern(dataset, rows[index])
            if isinstance(pattern, InvalidPattern) or not pattern.counts.any():
                continue
            full_scales.append(pattern.full_scale)
            if pattern.supply_hz:
                frequencies_hz.append(pattern.supply_hz)
            if pattern.unit:
                units.append(pattern.unit)
            lower, upper = _find_lowest_row_edges(pattern)
            if pattern.threshold:
                thresholds.append(pattern.threshold)
            else:
                specimen_bounds.append((lower, upper))
            pulses = build_magnitude_histogram(replace(pattern, threshold=None), lower)
            phase_moment += pulses.phase_moment
        if specimen_bounds:
            threshold_bounds.append(min(specimen_bounds))
    if not full_scales:
        pattern = dataset.load_pattern(row := groups[0][0])
        cause = pattern.reason.message if isinstance(pattern, InvalidPattern) else "no pulses"
        raise InputError(
            f"{dataset.name} has no usable patterns ({row.location}: {cause}). "
            "Check the files with `edge analyze`."
        )

    # An unstated threshold lies within the lowest row that contains pulses.
    floor, max_threshold = np.median(threshold_bounds, axis=0) if threshold_bounds else (0.0, 0.0)
    if thresholds:
        limit = _THRESHOLD_OUTLIER_FACTOR * np.quantile(thresholds, 0.9)
        highest = max(threshold for threshold in thresholds if threshold <= limit)
        floor = max(floor, highest * _THRESHOLD_HEADROOM if highest > min(thresholds) else highest)
    return MeasurementSetup(
        unit=statistics.mode(units) if units else None,
        floor=floor,
        max_threshold=max(max_threshold, floor * _THRESHOLD_TOLERANCE),
        full_scale=max(full_scales),
        centre_deg=round(float(np.degrees(np.angle(phase_moment))) / 2, 3),
        reference_hz=statistics.median_low(frequencies_hz) if frequencies_hz else None,
    )


def _find_lowest_row_edges(pattern: Pattern) -> tuple[float, float]:
    """Return the lower and upper magnitude of the non-empty row nearest to zero, both positive."""
    half_bins = len(pattern.counts) / 2
    row_centre = np.abs(np.flatnonzero(pattern.counts.any(axis=1)) + 0.5 - half_bins).min()
    row_height = pattern.full_scale / half_bins
    return max(row_centre - 0.5, 0.5) * row_height, (row_centre + 0.5) * row_height
