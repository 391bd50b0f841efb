"""Decide which of the pulses that the canceller has left are discharges.

A second edge under the first, or a shape that the model lacks, leaves a residual like a discharge.
So a pulse is *clear* only if its edge fits well and the timing shows no edge missing nearby. The
other pulses count only if the clear ones prove that there are discharges, and of that size.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.measurement.inverter import recognition
from edge.measurement.inverter.edge_classes import CLEAR_RATIO, is_added_pulse
from edge.measurement.inverter.suppression import CandidateRecords, EdgeRecords

MAX_DELAY_S = 3e-6
"""A later pulse is not attributed to the edge. Most discharges come within a microsecond."""
_MAX_MISFIT = 1.7
"""The edge of a clear pulse leaves at most this multiple of the noise energy around it."""
_MISFIT_PER_SQUARED_RATIO = 0.01
"""The tail of a large pulse adds to that."""
_SMALL_EDGE_FRACTION = 0.5
"""Edges below this part of the median are rare, so their classes are incomplete."""
_MIN_CLEAR_COUNT, _MIN_CLEAR_FRACTION = 4, 1e-4
"""Fewer clear pulses, in all and per edge and class, may be shapes between the classes."""
_LEAK_FRACTION = 0.025
"""So may this fraction of the other pulses of their size, which are mostly coincident edges."""
_MISFIT_LEAK_FRACTION = 0.4
"""So may this fraction of those that show a misfit where no edge is missing."""
_MAX_MISFIT_FRACTION = 0.05
"""If more edges fit well but for one pulse, that pulse is clear even on a lobe of the edge."""
_SIZE_TOLERANCE = 1.1
_MAX_FALSE_FRACTION = 0.06
"""Pulses near a missing edge count, unless their surplus is this part of all discharges."""
_MIN_DISTINCT_RATIO = 2.0
"""The roughness of a pulse that is nearer to the limit is too noisy to prove it alone."""
_MAX_COINCIDENT_COUNT = 3
"""A pulse that is larger than this many edges is not made of edges."""
_MIN_MINORITY_FRACTION = 0.1
"""With fewer edges of the rarer polarity, the signal is unipolar."""
_MIN_REGULAR_FRACTION = 0.4
"""A test for missing edges is used if this fraction of the edges passes it."""
_MAX_COUNT_DEVIATION = 0.55
_MAX_REGULAR_DEVIATION = 0.15
_SAMPLE_COUNT = 2048
"""Fractions of all edges are estimated from about this many."""

type _Mask = NDArray[np.bool_]
type _Indices = NDArray[np.intp]


class ModelTraits(NamedTuple):
    """The properties of an edge model on which the rules depend."""

    class_count: int
    head_s: float
    duration_s: float
    min_magnitude: float
    max_magnitude: float
    distinct_roughness: float
    """From this roughness on, the spectrum of a pulse shows that it is not made of edges."""
    retention: float
    """The part of a discharge's peak that remains in the residual, at unfavorable delays."""
    is_unipolar: bool


class Verdict(NamedTuple):
    """The result of `vet_pulses`, for each pulse."""

    is_discharge: _Mask
    is_edge: _Mask
    """Whether the pulse is an edge that the model has not explained."""


def is_unipolar(amplitude: NDArray[np.float32]) -> bool:
    positive_fraction = float(np.mean(amplitude > 0))
    return min(positive_fraction, 1 - positive_fraction) < _MIN_MINORITY_FRACTION


def select_sample(edge_count: int) -> _Indices:
    """Return the indices of some edges. Their stride is prime to the edges per period."""
    return np.arange(0, edge_count, 1 + 6 * (edge_count // (6 * _SAMPLE_COUNT)))


def _find_complete_edges(
    edges: EdgeRecords,
    is_small: _Mask,
    carrier_hz: float | None,
    indices: _Indices,
    sample: _Indices,
) -> tuple[_Mask, float] | None:
    """Return whether no edge is missing near each of `indices`, and that fraction of `sample`.

    Return None if the timing cannot tell.
    """
    if len(edges.time_s) < recognition.MIN_EDGE_COUNT:
        return None
    indices, sample_count, tests = np.r_[sample, indices], len(sample), []
    if not is_unipolar(edges.amplitude):
        # All legs switch one way in one half of a carrier period, and back in the other.
        starts = np.flatnonzero(np.diff(edges.amplitude > 0)) + 1
        run_lengths = np.diff(starts, prepend=0, append=len(edges.time_s))
        run_lengths = run_lengths[np.searchsorted(starts, indices, "right")]
        counts = np.bincount(run_lengths[:sample_count])
        if counts.max() >= _MIN_REGULAR_FRACTION * sample_count and counts.argmax() > 1:
            tests.append(run_lengths == counts.argmax())
    if carrier_hz:
        # The two corners of a slow edge may be two small edges, which would hide a missing one.
        is_corner = is_small[1:] & is_small[:-1] & (np.diff(edges.time_s) < MAX_DELAY_S)
        time_s = edges.time_s[np.r_[True, ~is_corner]]
        neighbor_counts = recognition.count_neighbors(time_s, edges.time_s[indices], 1 / carrier_hz)
        typical_count = 2 * round(float(np.median(neighbor_counts[:sample_count])) / 2)
        deviations = neighbor_counts - typical_count
        is_regular = np.abs(deviations[:sample_count]) < _MAX_REGULAR_DEVIATION
        if is_regular.mean() >= _MIN_REGULAR_FRACTION:
            tests.append(deviations > -_MAX_COUNT_DEVIATION)
    if not tests:
        return None
    is_complete = np.all(tests, axis=0)
    return is_complete[sample_count:], float(is_complete[:sample_count].mean())


def vet_pulses(
    edges: EdgeRecords,
    pulses: CandidateRecords,
    parents: _Indices,
    traits: ModelTraits,
    carrier_hz: float | None,
) -> Verdict:
    """Judge `pulses`, each of which follows the edge at its index in `parents`."""
    edge_count, sample = len(edges.time_s), select_sample(len(edges.time_s))
    delay_s, magnitude = pulses.start_s - edges.time_s[parents], np.abs(pulses.amplitude)
    is_attached = np.abs(delay_s) <= max(traits.duration_s, MAX_DELAY_S)
    following = np.where(pulses.is_on_edge, parents, np.minimum(parents + 1, edge_count - 1))
    sizes = np.abs(edges.amplitude)
    is_small = sizes < _SMALL_EDGE_FRACTION * np.median(sizes[sample])
    indices = np.r_[parents, following]
    if timing := _find_complete_edges(edges, is_small, carrier_hz, indices, sample):
        is_complete, complete_fraction = timing[0].reshape(2, -1).all(axis=0), timing[1]
        is_missing, coincident_count = ~is_complete, 0
    else:
        # Any pulse of an edge's size may be one. Coincidences are as frequent as near misses.
        is_missing = ~is_attached & (magnitude > _SMALL_EDGE_FRACTION * traits.min_magnitude)
        is_complete, complete_fraction = ~is_missing, 1.0
        coincident_count = int(np.count_nonzero(np.diff(edges.time_s) < 2 * traits.head_s))

    is_explained = ~is_attached | (edges.class_index[parents] >= 0)
    is_distinct = pulses.roughness >= traits.distinct_roughness
    is_proven = is_distinct & is_explained & (pulses.ratio >= _MIN_DISTINCT_RATIO)
    is_proven |= magnitude > _MAX_COINCIDENT_COUNT * traits.max_magnitude
    # Overlapping edges are fitted with the errors of both.
    gaps_s = np.diff(edges.time_s, prepend=-np.inf, append=np.inf)
    has_clear_edge = (
        (edges.misfit[parents] < _MAX_MISFIT + _MISFIT_PER_SQUARED_RATIO * pulses.ratio**2)
        & ~is_small[parents]
        & (np.minimum(gaps_s[parents], gaps_s[parents + 1]) > traits.duration_s)
        & (np.bincount(parents, is_attached)[parents] == 1)
    )
    is_fitting = is_complete & (pulses.ratio >= CLEAR_RATIO) & (has_clear_edge | ~is_attached)
    is_clear = is_fitting & is_added_pulse(pulses.ratio, pulses.added_fraction)
    is_clear |= is_distinct & (pulses.ratio >= CLEAR_RATIO) & has_clear_edge
    if np.count_nonzero(is_fitting) > _MAX_MISFIT_FRACTION * edge_count:
        is_clear |= is_fitting

    is_discharge = is_proven.copy()
    for is_member in (is_attached, ~is_attached):
        is_evidence = is_member & (is_clear | is_proven)
        if not is_evidence.any():
            continue
        median, largest = np.quantile(magnitude[is_evidence], [0.5, 0.99])
        is_rival = is_member & ~is_evidence & (median / 2 < magnitude) & (magnitude < 2 * median)
        min_count = _MIN_CLEAR_COUNT + _MIN_CLEAR_FRACTION * edge_count * traits.class_count
        min_count += _LEAK_FRACTION * np.count_nonzero(is_rival)
        min_count += _MISFIT_LEAK_FRACTION * np.count_nonzero(is_rival & is_complete & ~is_fitting)
        if median > _SMALL_EDGE_FRACTION * traits.min_magnitude:
            min_count += 2 * coincident_count
        if np.count_nonzero(is_evidence) < min_count:
            continue
        is_similar = magnitude <= _SIZE_TOLERANCE * largest
        is_similar &= pulses.roughness >= np.quantile(pulses.roughness[is_evidence], 0.05) / 2
        is_likely = is_member & is_similar & (is_complete & is_explained | is_distinct)
        is_discharge |= is_evidence | is_likely
        expected_count = np.count_nonzero(is_likely & is_complete) / complete_fraction
        # A discharge can hide a small edge, so that it seems to be between the edges.
        for is_doubtful in (is_member & is_similar, (is_member | is_missing) & is_similar):
            if np.count_nonzero(is_doubtful) <= (1 + _MAX_FALSE_FRACTION) * expected_count:
                is_discharge |= is_doubtful & is_explained
    is_edge = is_missing & ~pulses.is_on_edge & ~is_discharge & ~is_distinct
    return Verdict(is_discharge, is_edge)
