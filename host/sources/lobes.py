"""A two-lobe representation of a source's pulses, and label-preserving augmentation of it."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import PrpdPoints

type FloatArray = NDArray[np.floating]


class Lobes(NamedTuple):
    """A source's pulses, in random order, so that any slice is an unbiased sample."""

    axis_deg: float
    lobe_index: NDArray[np.int8]
    """0 for a pulse of the lobe at `axis_deg`, and 1 for a pulse of the opposite lobe."""
    offset_deg: FloatArray
    """Each pulse's phase relative to the axis of its lobe."""
    octaves: FloatArray
    """Each pulse's log2 magnitude."""

    @classmethod
    def from_points(cls, points: PrpdPoints) -> Self:
        """Estimate the lobe axis, and normalize the median magnitude to 1."""
        axis_deg = np.angle(np.exp(2j * np.radians(points.phase_deg)).sum(), deg=True) / 2
        relative = points.magnitude / (np.median(points.magnitude) + 1e-30)
        return cls.from_axis(float(axis_deg), PrpdPoints(points.phase_deg, relative))

    @classmethod
    def from_axis(cls, axis_deg: float, points: PrpdPoints) -> Self:
        """Assign each pulse to the nearer lobe of a known axis."""
        offset_deg = points.phase_deg.astype(np.float32) - axis_deg
        half_cycles = np.rint(offset_deg / 180)
        octaves = np.log2(points.magnitude.astype(np.float32).clip(1e-6, 1e6))
        lobe_index = half_cycles.astype(np.int8) & 1
        return cls(axis_deg, lobe_index, offset_deg - 180 * half_cycles, octaves)

    @classmethod
    def from_unstructured(cls, phase_deg: FloatArray, octaves: FloatArray) -> Self:
        """Represent pulses that have no lobe structure."""
        return cls(0.0, np.zeros(len(octaves), np.int8), phase_deg, octaves)

    @property
    def pulse_count(self) -> int:
        return len(self.lobe_index)

    @property
    def phase_deg(self) -> FloatArray:
        """The phases, not wrapped to one cycle."""
        return self.offset_deg + self.lobe_index * np.float32(180) + self.axis_deg

    @property
    def points(self) -> PrpdPoints:
        return PrpdPoints(self.phase_deg % 360, np.exp2(self.octaves))

    def select_pulses(self, selection: slice | NDArray[np.bool_]) -> Lobes:
        axis_deg, lobe_index, offset_deg, octaves = self
        return Lobes(axis_deg, lobe_index[selection], offset_deg[selection], octaves[selection])

    def draw_subset(self, count: int, rng: Generator) -> Lobes:
        """Return a random subset of at most `count` pulses."""
        start = int(rng.random() * max(self.pulse_count - count, 0))
        return self.select_pulses(slice(start, start + count))


def draw_normal(count: int, rng: Generator) -> FloatArray:
    """Draw standard normal values as float32."""
    return rng.standard_normal(count, np.float32)


def draw_skewed(count: int, skew: float, rng: Generator) -> FloatArray:
    """Draw shifted log-normal values with a mean of 0 and a standard deviation of about 1."""
    return np.asarray((np.exp(draw_normal(count, rng) * skew - skew**2 / 2) - 1) / skew)


def compute_lobe_means(lobes: Lobes) -> FloatArray:
    """Return, for each pulse, the mean `octaves` of its lobe."""
    index = lobes.lobe_index.astype(np.intp)
    means = np.bincount(index, lobes.octaves) / np.maximum(np.bincount(index), 1)
    return means.astype(np.float32)[index]


def augment_lobes(lobes: Lobes, strength: float, rng: Generator) -> Lobes:
    """Imitate another specimen of the same class. At `strength` 1, properties vary by 20 %."""
    axis_deg, lobe_index, offset_deg, octaves = lobes
    spread, width, asymmetry, slope, blur = (0.2 * strength * rng.standard_normal(5)).tolist()
    octaves = octaves * float(np.exp(spread)) + lobe_index * np.float32(asymmetry)
    octaves = octaves + offset_deg * math.radians(slope)
    jitter_deg = draw_normal(lobes.pulse_count, rng) * (15 * blur)
    offset_deg = offset_deg * float(np.exp(0.75 * width)) + jitter_deg
    return Lobes(axis_deg, lobe_index, offset_deg, octaves)


def spread_over_phases(lobes: Lobes, rng: Generator) -> Lobes:
    """Distribute the pulses over two or three phases, as one sensor sees a defect in each."""
    rates, gains = np.ones(3), rng.normal(0, 0.1, 3)
    if rng.random() < 0.7:
        rates, gains[1:] = rng.uniform(0.4, 1, 3), np.log2(rng.uniform(0.25, 1, 2))
        rates[2] *= rng.random() < 0.75
    phase_index = rng.choice(3, lobes.pulse_count, p=rates / rates.sum())
    shifts_deg = 120 * rng.permutation(3) + rng.normal(0, 3, 3)
    return lobes._replace(
        offset_deg=lobes.offset_deg + shifts_deg[phase_index],
        octaves=lobes.octaves + gains[phase_index],
    )
