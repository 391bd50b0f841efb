"""Read a count matrix: a PRPD pattern that another instrument has already accumulated."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.acquisition.files.options import Layout
from edge.common.progress import log_message
from edge.errors import InputError
from edge.formats.pulses import Pulses

_MAX_AXIS_BINS = 4096
_PROFILE_BINS = 32
"""Profiles are compared at this resolution, at which few counts suffice."""
_MIN_ORIENTATION_MARGIN = 0.4
"""Phase runs along a row unless that axis looks more like a magnitude axis by this score."""
_NEGATIVE_START_DEG = -30
"""Pulses are negative for 180° from this phase, which is about while the voltage rises."""


def convert_count_matrix(
    path: Path, matrix: NDArray[Any], layout: set[Layout]
) -> NDArray[np.uint32]:
    """Return a matrix of any size and orientation as a pattern of shape (BINS, BINS).

    What `layout` leaves open is inferred from axis labels, and else from the counts.
    """
    if max(matrix.shape) > _MAX_AXIS_BINS + 1 or min(matrix.shape) < 2:
        raise InputError(
            f"{path} has {matrix.shape[0]} rows and {matrix.shape[1]} columns. A count matrix has "
            f"2 to {_MAX_AXIS_BINS} of each. For waveforms, specify --layout segment-rows."
        )
    matrix, row_labels, column_labels = _split_labels(matrix)
    counts = validate_count_matrix(path, matrix).astype(np.int64)
    # This size is the product's own pattern, whose layout is documented.
    is_standard = counts.shape == (BINS, BINS) and not len(row_labels) + len(column_labels)
    if _is_phase_axis(row_labels) != _is_phase_axis(column_labels):
        looks_transposed = _is_phase_axis(row_labels)
    else:
        scores = [_score_magnitude_axis(counts.sum(axis=axis)) for axis in (0, 1)]
        looks_transposed = scores[0] > scores[1] + _MIN_ORIENTATION_MARGIN
    is_transposed = Layout.PHASE_ROWS in layout or (
        looks_transposed and not is_standard and Layout.PHASE_COLUMNS not in layout
    )
    labels = column_labels if is_transposed else row_labels
    counts = counts.T if is_transposed else counts
    profile = _rebin_profile(counts.sum(axis=1))
    if len(labels):
        looks_bipolar, looks_descending = labels.min() < 0, labels[0] > labels[-1]
    else:
        looks_bipolar = is_standard or _is_bipolar(profile)
        looks_descending = not looks_bipolar and _peaks_at_end(profile)
    is_bipolar = Layout.BIPOLAR in layout or (looks_bipolar and Layout.UNIPOLAR not in layout)
    is_descending = Layout.DESCENDING in layout or (
        looks_descending and Layout.ASCENDING not in layout
    )
    if not layout and (looks_transposed or not is_standard):
        keywords = (
            Layout.PHASE_ROWS if is_transposed else Layout.PHASE_COLUMNS,
            Layout.BIPOLAR if is_bipolar else Layout.UNIPOLAR,
            Layout.DESCENDING if is_descending else Layout.ASCENDING,
        )
        log_message(
            f"{path} is read as a count matrix with --layout {','.join(keywords)}. "
            "Specify --layout if that is wrong."
        )
    counts = _resample_counts(counts[::-1] if is_descending else counts, BINS)
    counts = _resample_counts(counts.T, BINS if is_bipolar else BINS // 2).T
    if not is_bipolar:
        is_negative = ((np.arange(BINS) + 0.5) * 360 / BINS - _NEGATIVE_START_DEG) % 360 < 180
        counts = np.vstack([counts[::-1] * is_negative, counts * ~is_negative])
    return validate_count_matrix(path, counts)


def validate_count_matrix(path: Path, matrix: NDArray[Any]) -> NDArray[np.uint32]:
    """Return `matrix` as counts. Raise InputError if it holds other values."""
    is_fractional = matrix.dtype.kind == "f" and (np.floor(matrix) != matrix).any()
    if is_fractional or not 0 <= float(matrix.min()) <= float(matrix.max()) < 2**32:
        raise InputError(
            f"{path} holds values that are not counts. Save non-negative integers. "
            "For waveforms, specify --layout segment-rows."
        )
    return np.ascontiguousarray(matrix, np.uint32)


def is_uniform_axis(values: NDArray[Any]) -> bool:
    """Return whether `values` rise or fall in equal steps, apart from rounding."""
    if len(values) < 8 or not np.isfinite(values).all():
        return False
    steps = np.diff(values.astype(float))
    return bool((np.abs(steps - steps.mean()) < 0.5 * abs(steps.mean())).all())


def _split_labels(matrix: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the cells, the row labels and the column labels. Mere indices are not labels."""
    row_start, column_start = (
        int(is_uniform_axis(matrix[0, 1:])),
        int(is_uniform_axis(matrix[1:, 0])),
    )
    labels = []
    for axis in (
        matrix[row_start:, :column_start].ravel(),
        matrix[:row_start, column_start:].ravel(),
    ):
        is_index = len(axis) and axis[0] in (0, 1) and (np.diff(axis) == 1).all()
        labels.append(axis[:0] if is_index else axis)
    return matrix[row_start:, column_start:], labels[0], labels[1]


def _is_phase_axis(labels: NDArray[Any]) -> bool:
    return len(labels) > 1 and 0 <= labels[0] <= 45 and 315 <= labels[-1] <= 360


def _rebin_profile(profile: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return `profile` in `_PROFILE_BINS` bins, relative to the largest."""
    edges = np.linspace(0, len(profile), _PROFILE_BINS + 1)
    bins = np.diff(np.interp(edges, np.arange(len(profile) + 1), np.r_[0, np.cumsum(profile)]))
    return bins / (float(bins.max()) or 1)


def _score_magnitude_axis(counts: NDArray[np.int64]) -> float:
    """Score a profile by a threshold's sharp edge, its narrowness, and unequal half-cycles."""
    profile = _rebin_profile(counts)
    edge = np.abs(profile - np.roll(profile, 1)).max()
    overlap = np.minimum(profile, np.roll(profile, _PROFILE_BINS // 2)).sum() / (profile.sum() or 1)
    return float(edge - profile.mean() - overlap)


def _is_bipolar(profile: NDArray[np.float64]) -> bool:
    """Return whether the middle of `profile` looks like zero amplitude, and neither end does."""
    middle = _PROFILE_BINS // 2
    lower, upper = profile[middle - 1 :: -1], profile[middle:]
    if _peaks_at_end(profile) or _peaks_at_end(profile[::-1]):
        return False
    # Counts fall away from a central noise band. A unipolar cloud there falls more gently.
    center = max(lower[:2].max(), upper[:2].max())
    has_band = center == 1 and max(lower[3], upper[3]) < 0.5
    has_gap = max(lower[0], upper[0]) < 0.5 * min(lower.max(), upper.max())
    # No threshold is as high as half the scale, so an empty lower half is a missing polarity.
    return bool(has_band or has_gap or not lower.any() or min(lower[0], upper[0]) > 0.7)


def _peaks_at_end(profile: NDArray[np.float64]) -> bool:
    """Return whether `profile` peaks in its last eighth, as the smallest pulses would."""
    return bool(profile.argmax() >= _PROFILE_BINS * 7 // 8)


def _resample_counts(counts: NDArray[np.int64], bin_count: int) -> NDArray[np.int64]:
    """Spread each row of `counts` over `bin_count` bins, and preserve its sum."""
    positions = np.linspace(0, width := counts.shape[1], bin_count + 1)
    indices = np.minimum(positions.astype(int), width - 1)
    cumulative = np.cumsum(counts, axis=1)[:, indices] - counts[:, indices] * (
        indices + 1 - positions
    )
    # Rounding with a random offset for each row is unbiased, and keeps every count non-negative.
    offsets = np.random.default_rng(0).uniform(0.001, 0.999, (len(counts), 1))
    rounded: NDArray[np.int64] = np.floor(cumulative + offsets).astype(np.int64)
    return np.diff(rounded, axis=1)


def sample_pulses_from_counts(
    counts: NDArray[np.uint32], full_scale: float, max_count: int
) -> Pulses:
    """Draw up to `max_count` pulses from `counts`, each at a random position within its cell."""
    rng, total = np.random.default_rng(0), int(counts.sum())
    indices = rng.choice(total, max_count, replace=False) if total > max_count else np.arange(total)
    rows, columns = np.divmod(np.searchsorted(np.cumsum(counts), indices, "right"), BINS)
    row_offsets, column_offsets = rng.uniform(0.01, 0.99, (2, len(indices)))
    phase_deg = (columns + column_offsets) * (360 / BINS)
    amplitude = (rows - BINS / 2 + row_offsets) * (2 * full_scale / BINS)
    pulses = Pulses.from_phase_and_amplitude(phase_deg, amplitude)
    return replace(pulses, clipped=(rows == 0) | (rows == BINS - 1))
