"""The network's input: PRPD histograms of one cluster and of the window's other pulses.

The input is invariant to gain, polarity and supply frequency. A phase error changes only the
global features.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edge.formats.pulses import Pulses

ROW_COUNT = 64
COLUMN_COUNT = 48
COARSE_COLUMN_COUNT = 24
GLOBAL_FEATURE_COUNT = 4

_ROWS_PER_OCTAVE = 8
_DOUBLE_ANGLE_PHASORS = np.exp(2j * np.radians(np.arange(361) + 0.5))
_REFERENCE_PULSES = 1000
"""Each cluster's histogram is scaled to this total."""
_MAX_PULSES = 2000
"""The pulse-count feature saturates at this count."""
_TINY = np.float32(1e-30)


class PrpdPoints(NamedTuple):
    """The coordinates of pulses in a PRPD pattern."""

    phase_deg: NDArray[np.floating]
    """The phases, from 0 to 360."""
    magnitude: NDArray[np.floating]

    @classmethod
    def from_pulses(cls, pulses: Pulses) -> Self:
        return cls(pulses.phase_deg, np.abs(pulses.amplitude))


class InputGrid(NamedTuple):
    """The network's input for one cluster."""

    log_counts: NDArray[np.float32]
    """The histograms, indexed [log magnitude, phase] and centred on the cluster's median magnitude.

    `COLUMN_COUNT` columns for the cluster precede `COARSE_COLUMN_COUNT` for the other pulses.
    """
    global_features: NDArray[np.float32]
    """The cosine and sine of twice the lobe axis, the log pulse count, and a pulse-shape flag."""
    cell_indices: NDArray[np.intp]
    """Each pulse's flat index in the output grid, which has half the rows and coarse columns."""
    points: PrpdPoints


def build_input_grid(
    points: PrpdPoints,
    others: PrpdPoints | None = None,
    weights: NDArray[np.floating] | None = None,
    count_factor: float = 1.0,
) -> InputGrid:
    """Bin a cluster and the window's other pulses.

    Parameters
    ----------
    points
        The cluster's sampled pulses. There must be at least one.
    others
        The sampled pulses of the other clusters, or None if pulses have no shapes to cluster by.
    weights
        The number of pulses that each of `others` represents, relative to one of `points`.
    count_factor
        The factor on the pulse-count feature, which tells the network how reliable details are.
    """
    pulse_count = len(points.magnitude)
    phase_counts = np.bincount(points.phase_deg.astype(np.intp), minlength=361)
    axis_rad = np.angle(phase_counts @ _DOUBLE_ANGLE_PHASORS)
    # The phase axis starts between the lobes, with the positive half-cycle's lobe first.
    start_deg = float((np.degrees(axis_rad) / 2 + 25) % 180 - 115)
    median = max(np.partition(points.magnitude, pulse_count // 2)[pulse_count // 2], _TINY)

    def find_bins(pulses: PrpdPoints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        octaves = np.log2(np.maximum(pulses.magnitude / median, _TINY))
        row = (octaves * _ROWS_PER_OCTAVE + (ROW_COUNT + 1) / 2).clip(0, ROW_COUNT - 1)
        column = (pulses.phase_deg + (360 - start_deg)) * (COLUMN_COUNT / 360)
        return row.astype(np.intp), column.astype(np.intp) % COLUMN_COUNT

    width = COLUMN_COUNT + COARSE_COLUMN_COUNT
    row, column = find_bins(points)
    counts = np.bincount(row * width + column, minlength=ROW_COUNT * width).astype(np.float32)
    if others is not None:
        other_row, other_column = find_bins(others)
        other_bins = other_row * width + COLUMN_COUNT + other_column // 2
        counts += np.bincount(other_bins, weights, ROW_COUNT * width)
    counts *= _REFERENCE_PULSES / pulse_count
    size = np.log(count_factor * min(pulse_count, _MAX_PULSES) / _REFERENCE_PULSES) / 2 + 0.5
    features = np.array([np.cos(axis_rad), np.sin(axis_rad), size, others is not None], np.float32)
    cell_indices = row // 2 * COARSE_COLUMN_COUNT + column // 2
    return InputGrid(np.log1p(counts).reshape(ROW_COUNT, width), features, cell_indices, points)


def get_half_cycle_permutation(column_count: int) -> NDArray[np.intp]:
    """Return the column order that shifts a phase axis by 180°."""
    return (np.arange(column_count) + column_count // 2) % column_count


REVERSED_COLUMN_ORDER = np.r_[
    get_half_cycle_permutation(COLUMN_COUNT),
    COLUMN_COUNT + get_half_cycle_permutation(COARSE_COLUMN_COUNT),
]
"""The column order of `log_counts` that corresponds to a reversed phase reference."""
