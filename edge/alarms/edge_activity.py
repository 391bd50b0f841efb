"""The pulse counts on a drive, against those that the errors of the edge model can cause.

The model's errors depend on the drive and its load, and most are smaller than the sensitivity. So
the count that is tolerated depends on the magnitude, and between the tolerance and the count that
proves discharge lies a range in which the condition is unknown.
"""

import math
from typing import NamedTuple, Self

from edge.alarms.distribution import HeightDistribution
from edge.diagnosis.sensitivity import get_sensitivity
from edge.formats.pattern import Pattern
from edge.formats.reading import Reading

TOLERATED_LARGE_PROBABILITY, PROVEN_LARGE_PROBABILITY = 4e-5, 5e-4
"""Per edge, for pulses that reach the sensitivity. The meter's target is 1e-5 false ones."""
_TOLERATED_PROBABILITY, _PROVEN_PROBABILITY = 1e-3, 0.03
"""The same for all pulses. One shape of edge that the model misfits can give a few per cent."""
_MAX_SPARSE_PROBABILITY = 3e-3
_MIN_SENSITIVITY_FRACTION = 1 / 3
"""A smaller pulse proves nothing, since what remains of an edge grows with the sensitivity."""
_MAX_COVERED_FRACTION = 0.5
"""This bounds the estimate of chance coincidences if edges are very dense."""
_POISSON_SIGMAS = 5
_POISSON_OFFSET = 4
"""With these two, a Poisson count of any mean exceeds its bound with a probability under 1e-6."""


def compute_count_bound(expected_count: float) -> float:
    """Return the count that a Poisson process with this mean practically never exceeds."""
    return expected_count + _POISSON_SIGMAS * math.sqrt(expected_count) + _POISSON_OFFSET


class EdgeActivity(NamedTuple):
    """The counts of one window. Only evaluable edges are included."""

    edge_count: float
    edge_rate_hz: float
    on_edge_count: float
    """The accepted pulses that follow an edge."""
    significant_count: float
    """Those of them that reach `_MIN_SENSITIVITY_FRACTION` of the sensitivity."""
    large_count: float
    """Those of them that reach the sensitivity."""
    chance_count: float
    """The mean number of other pulses that fall on an edge."""
    off_edge_count: float
    """The other accepted pulses."""
    large_off_edge_count: float
    is_faint: bool
    """Whether Qm is under `_MIN_SENSITIVITY_FRACTION` of the sensitivity."""
    is_representative: bool
    """Whether enough of the edges are evaluable for a probability."""

    @classmethod
    def from_reading(cls, reading: Reading, pattern: Pattern | None = None) -> Self | None:
        """Return the counts of `reading`, or None if it has no drive."""
        if (inverter := reading.inverter) is None:
            return None
        pulses, sensitivity = reading.pulses, get_sensitivity(reading)

        def count_points(level: float) -> int:
            return sum(n for _, amplitude, n in inverter.delay_points if abs(amplitude) >= level)

        # An edge can have several discharges, which only `delay_points` counts.
        on_edge_count = max(inverter.discharge_count, count_points(0))
        off_edge_count = max(pulses.count - on_edge_count, 0)
        large_count = count_points(sensitivity or math.inf)
        min_magnitude = _MIN_SENSITIVITY_FRACTION * (sensitivity or 0)
        qm = max(pulses.qm_pos or 0, pulses.qm_neg or 0) or math.inf
        large_off_edge_count: float = off_edge_count if qm >= (sensitivity or 0) else 0
        if pattern and sensitivity and sensitivity < pattern.full_scale:
            total = HeightDistribution.from_pattern(pattern).count_above(sensitivity)
            large_off_edge_count = min(max(total - large_count, 0), off_edge_count)
        covered = min(inverter.on_edge_fraction, _MAX_COVERED_FRACTION)
        return cls(
            edge_count=inverter.evaluable_fraction * inverter.edge_count,
            edge_rate_hz=inverter.evaluable_fraction * inverter.edge_rate_hz,
            on_edge_count=on_edge_count,
            significant_count=count_points(min_magnitude),
            large_count=large_count,
            chance_count=(off_edge_count + pulses.rejected) * covered / (1 - covered),
            off_edge_count=off_edge_count,
            large_off_edge_count=large_off_edge_count,
            is_faint=qm < min_magnitude,
            is_representative=inverter.probability is not None,
        )

    def compute_bound(self, probability: float) -> float:
        """Return the bound on the pulses on edges, with `probability` false ones per edge."""
        return compute_count_bound(probability * self.edge_count + self.chance_count)

    @property
    def has_discharge(self) -> bool:
        """Whether more pulses follow the edges than the model's errors and chance can explain."""
        return self.is_representative and (
            self.large_count > self.compute_bound(PROVEN_LARGE_PROBABILITY)
            or self.significant_count > self.compute_bound(_PROVEN_PROBABILITY)
        )

    @property
    def has_quiet_edges(self) -> bool:
        """Whether no more pulses follow the edges than on a healthy motor."""
        return self.on_edge_count <= self.compute_bound(
            _TOLERATED_PROBABILITY
        ) and self.large_count <= self.compute_bound(TOLERATED_LARGE_PROBABILITY)

    @property
    def is_dominant(self) -> bool:
        """Whether most accepted pulses are discharge on edges, which interference cannot be."""
        return self.has_discharge and self.on_edge_count > self.off_edge_count

    @property
    def is_quiet(self) -> bool:
        """Whether a healthy motor can give all accepted pulses, on edges or not."""
        return self.has_quiet_edges and self._limits_off_edge_pulses(
            _TOLERATED_PROBABILITY, TOLERATED_LARGE_PROBABILITY
        )

    @property
    def may_be_residue(self) -> bool:
        """Whether the model's errors, including missed edges, may cause all accepted pulses."""
        probability = math.inf if self.is_faint else _PROVEN_PROBABILITY
        return not self.has_discharge and (
            not self.is_representative
            or self._limits_off_edge_pulses(probability, PROVEN_LARGE_PROBABILITY)
        )

    @property
    def is_sparse(self) -> bool:
        count = self.on_edge_count + self.off_edge_count
        return count <= self.compute_bound(_MAX_SPARSE_PROBABILITY)

    def _limits_off_edge_pulses(self, probability: float, large_probability: float) -> bool:
        return all(
            count <= compute_count_bound(limit * max(self.edge_count, 1))
            for count, limit in (
                (self.off_edge_count, probability),
                (self.large_off_edge_count, large_probability),
            )
        )
