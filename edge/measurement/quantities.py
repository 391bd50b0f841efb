"""The standard PD quantities of a window, following IEC 60034-27-2, IEEE 1434 and IEC 60270."""

import math

import numpy as np
from numpy.typing import NDArray

from cext.quantities import compute_quasi_peak
from edge.formats.pulses import Pulses
from edge.formats.window import Window

QM_RATE_HZ = 10
"""The pulse repetition rate that defines Qm."""
NQN_BIN_COUNT = 16
"""The number of magnitude bins over which NQN is integrated."""
_MIN_SELECTION_STRIDE = 16
"""A denser subsample saves less time than its extra pass takes."""


def compute_qm(amplitude: NDArray[np.float32], polarity: int, live_s: float) -> float | None:
    """Return the magnitude that pulses of `polarity` (1 or −1) reach ten times per second.

    The result is None if pulses of that polarity are less frequent.
    """
    rank = max(math.ceil(round(QM_RATE_HZ * live_s, 6)), 1)
    if rank > len(amplitude):
        return None
    magnitude = float(select_largest(amplitude, polarity, rank).min())
    return magnitude if magnitude > 0 else None


def select_largest(
    amplitude: NDArray[np.float32], polarity: int, count: int
) -> NDArray[np.float32]:
    """Return the `count` largest values of `polarity` × `amplitude`, in any order."""
    # The same rank in a subsample is a lower bound, which leaves few values to partition.
    if (stride := math.isqrt(len(amplitude) // count)) >= _MIN_SELECTION_STRIDE:
        bound = polarity * select_largest(amplitude[::stride], polarity, count).min()
        is_large = amplitude >= bound if polarity > 0 else amplitude <= bound
        amplitude = amplitude[np.flatnonzero(is_large)]  # Faster than a sparse boolean index.
    return np.partition(polarity * amplitude, -count)[-count:]


def compute_nqn(counts: NDArray[np.integer], full_scale: float, live_s: float) -> float:
    """Return the area under log10(pulse rate) against magnitude.

    `counts` holds the pulses of one polarity in equal bins from 0 to `full_scale`.
    """
    rates_hz = counts.reshape(NQN_BIN_COUNT, -1).sum(axis=1) / live_s
    heights = np.log10(np.maximum(rates_hz, 1))
    return float(full_scale / NQN_BIN_COUNT * (heights.sum() - (heights[0] + heights[-1]) / 2))


def compute_discharge_power(pulses: Pulses, voltage_v: float, live_s: float) -> float:
    """Return the sum of amplitude times instantaneous voltage per second, for an RMS `voltage_v`.

    The result is an absolute value, because its sign depends only on the sensor's orientation.
    """
    terms = pulses.amplitude * np.sin(np.radians(pulses.phase_deg))
    return abs(float(np.nansum(terms, dtype=np.float64))) * math.sqrt(2) * voltage_v / live_s


def compute_repeating_magnitude(pulses: Pulses, window: Window, live_s: float) -> float:
    """Return the largest repeatedly occurring magnitude: the mean output of a quasi-peak detector.

    Gaps are removed from the time axis, so the detector holds its value through them.
    """
    time_s, start_s = pulses.time_s, window.start_s
    if window.gaps_s:
        gap_starts_s, gap_stops_s = np.array(window.gaps_s).T
        skipped_s = np.r_[0, np.cumsum(gap_stops_s - gap_starts_s)]
        time_s = time_s - skipped_s[np.searchsorted(gap_stops_s, time_s, "right")]
    if len(time_s) and window.window_s is None:
        # The timestamps of a pulse list without window metadata have an arbitrary origin.
        start_s = float(time_s[0])
    stop_s = max(start_s + live_s, time_s[-1] if len(time_s) else start_s)
    return compute_quasi_peak(time_s, pulses.amplitude, start_s, stop_s)
