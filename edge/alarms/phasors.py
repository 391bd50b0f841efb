"""Sums of pulse phasors, which show over any number of windows whether pulses follow the supply."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.formats.pattern import Pattern
from edge.measurement.phase_structure import compute_chance_concentration

MIN_CONCENTRATION = 0.15
"""A smaller phase concentration is negligible at any pulse count."""
_SIGNIFICANCE_FACTOR = 1.25
"""Sums are tested in every window for years, so they need a wider margin over chance."""
_PHASORS = np.exp(2j * np.pi * np.outer([1, 2, 3, 6], np.arange(BINS) + 0.5) / BINS)
_SIGNED_PHASORS = _PHASORS[[0, 2]]
"""Polarity alternates with the half-cycle, so it has odd harmonics: three phases give the third."""


class PhasorSum(NamedTuple):
    """The sums of exp(ikφ) over `pulse_count` pulses, as real and imaginary parts in turn."""

    parts: tuple[float, ...] = (0.0,) * 2 * (len(_PHASORS) + len(_SIGNED_PHASORS))
    pulse_count: float = 0

    @classmethod
    def from_columns(cls, positive: NDArray[np.float64], negative: NDArray[np.float64]) -> Self:
        """Sum a pattern, given the counts of each sign in each of its 256 phase columns."""
        sums = np.append(_PHASORS @ (positive + negative), _SIGNED_PHASORS @ (positive - negative))
        return cls(tuple(sums.view(np.float64).tolist()), float(positive.sum() + negative.sum()))

    @classmethod
    def from_pattern(cls, pattern: Pattern, min_magnitude: float) -> Self:
        """Sum the pulses of `pattern` that reach `min_magnitude`, or its outermost rows."""
        half = BINS // 2
        offset = min(int(half * min_magnitude / pattern.full_scale), half - 1)
        halves = pattern.counts[half + offset :], pattern.counts[: half - offset]
        return cls.from_columns(*(rows.sum(axis=0, dtype=np.float64) for rows in halves))

    @property
    def concentration(self) -> float:
        """The largest normalized harmonic: near 1 for narrow lobes, and near 0 for noise."""
        return max(map(math.hypot, self.parts[::2], self.parts[1::2], strict=True)) / max(
            self.pulse_count, 1
        )

    @property
    def chance_concentration(self) -> float:
        """The concentration that as many random pulses practically never reach."""
        return compute_chance_concentration(self.pulse_count)

    @property
    def is_correlated(self) -> bool:
        """Whether the pulses are significantly correlated with the supply phase."""
        return self.concentration >= max(
            MIN_CONCENTRATION, _SIGNIFICANCE_FACTOR * self.chance_concentration
        )

    def add_weighted(self, other: PhasorSum, weight: float = 1) -> PhasorSum:
        """Return these sums times `weight`, plus `other`."""
        parts = (round(weight * a + b, 2) for a, b in zip(self.parts, other.parts, strict=True))
        return PhasorSum(tuple(parts), round(weight * self.pulse_count + other.pulse_count, 2))
