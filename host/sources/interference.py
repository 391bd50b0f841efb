"""Training samples of signals that are not partial discharge, as instruments record them."""

import numpy as np
from numpy.random import Generator

from host.simulation.defects import draw_log_uniform
from host.sources.lobes import FloatArray, Lobes, draw_normal

_SECTOR_DEG = 10
"""The phase resolution at which interference rejection separates a background from the lobes."""


def draw_stray_pulses(count: int, rng: Generator) -> Lobes:
    """Draw the residue of interference rejection, which retains all ambiguous pulses."""
    octaves = draw_normal(count, rng) * rng.uniform(0.15, 1.3) + rng.normal(-0.8, 1)
    return Lobes.from_unstructured(_draw_uniform_phases(count, rng), octaves)


def draw_interference(count: int, rng: Generator) -> Lobes:
    """Draw one interference source of a random type, with a median magnitude of about 1."""
    draw_pulses = _INTERFERENCE_TYPES[int(rng.random() * len(_INTERFERENCE_TYPES))]
    return Lobes.from_unstructured(*draw_pulses(count, rng))


def draw_noise_band(source: Lobes, count: int, rng: Generator) -> Lobes:
    """Draw a band of noise triggers at a magnitude of about 1, below the lobes of `source`.

    Interference rejection often removes the band except at the phases of the lobes.
    """
    phase_deg = _draw_uniform_phases(count, rng)
    if (selector := rng.random()) < 0.25:
        phase_deg = source.phase_deg[rng.integers(source.pulse_count, size=count)]
        phase_deg += draw_normal(count, rng) * rng.uniform(2, 15)
    elif selector < 0.65:
        sector_counts = np.bincount((source.phase_deg % 360 // _SECTOR_DEG).astype(np.intp))
        sectors = np.flatnonzero(sector_counts >= rng.uniform(0.03, 0.4) * sector_counts.max())
        phase_deg = (rng.choice(sectors, count) + rng.random(count, np.float32)) * _SECTOR_DEG
    if rng.random() < 0.5:
        octaves = _draw_tail(count, rng) * draw_log_uniform(rng, 0.08, 0.45)
    else:
        magnitude = 1 + draw_normal(count, rng) * draw_log_uniform(rng, 0.06, 0.3)
        octaves = np.log2(np.maximum(magnitude, 0.1))
    return Lobes.from_unstructured(phase_deg, octaves)


def _draw_uniform_phases(count: int, rng: Generator) -> FloatArray:
    return rng.random(count, np.float32) * 360


def _draw_tail(count: int, rng: Generator) -> FloatArray:
    """Draw the excess over a trigger level, which is exponential or half-normal."""
    if rng.random() < 0.7:
        return rng.standard_exponential(count, np.float32)
    return np.abs(draw_normal(count, rng))


def _draw_octaves(count: int, max_spread: float, rng: Generator) -> FloatArray:
    values = draw_normal(count, rng) if rng.random() < 0.6 else _draw_tail(count, rng) - 0.7
    return values * draw_log_uniform(rng, 0.03, max_spread)


def _draw_half_cycles_deg(count: int, rng: Generator) -> FloatArray:
    """Draw 0° or 180° for each pulse, in nearly equal numbers."""
    return (rng.random(count, np.float32) < rng.uniform(0.35, 0.65)) * np.float32(180)


def _draw_unlocked_noise(count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Draw uniform phases. The sectors of retained lobes may be missing, as in rejected pulses."""
    phase_deg = _draw_uniform_phases(count, rng)
    if rng.random() < 0.25:
        width_deg, start_deg = rng.uniform(100, 160), rng.uniform(80, 120)
        phase_deg = phase_deg * (width_deg / 360) + start_deg + _draw_half_cycles_deg(count, rng)
    return phase_deg, _draw_octaves(count, 1.5, rng)


def _draw_commutation_lines(count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Draw the equally spaced phase lines of a rectifier or a dimmer."""
    line_count = (1, 2, 2, 3, 4, 6, 6, 6, 12)[rng.integers(9)]
    line = rng.integers(line_count, size=count)
    jitter_deg = draw_log_uniform(rng, 0.3, min(30 / line_count, 4) if line_count > 2 else 2.5)
    phase_deg = line * 360 / line_count + rng.uniform(0, 360) + draw_normal(count, rng) * jitter_deg
    levels = rng.normal(0, rng.choice([0.02, 0.4]), line_count)
    return phase_deg, levels[line] + _draw_octaves(count, 1, rng)


def _draw_locked_band(count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Draw a switching supply's burst: constant magnitude over a part of the cycle.

    A smooth band at a crest would be corona, and a smooth pair on the rising slopes would be a
    floating potential, so those are drawn only as combs of phase lines.
    """
    position, width_deg = rng.random(count, np.float32), draw_log_uniform(rng, 8, 140)
    is_paired, is_comb = rng.random() < 0.35, rng.random() < 0.4
    if is_comb:
        line_count = int(rng.integers(2, 13))
        width_deg = line_count * rng.uniform(7, 14 if line_count > 6 else 25)
        position = (position * line_count // 1 / line_count).astype(np.float32)
        centre_deg = rng.uniform(0, 180)
    elif is_paired:
        width_deg, centre_deg = min(width_deg, 50), rng.uniform(115, 165)
    else:
        centre_deg = rng.uniform(-50, 50)
    phase_deg = centre_deg + (position - 0.5) * width_deg + 180 * int(rng.integers(2))
    phase_deg += draw_normal(count, rng) * draw_log_uniform(rng, 0.3, 1.5 if is_comb else 5)
    if is_paired:
        phase_deg += _draw_half_cycles_deg(count, rng)
    return phase_deg, _draw_octaves(count, 0.3, rng)


def _draw_modulated_noise(count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Draw pulses over the whole cycle whose rate and magnitude follow the supply.

    Arcs, brushes, bouncing particles and a drive's edges cause them.
    """
    harmonic, start_deg = rng.choice([0.5, 1, 1, 1]), rng.choice([0, rng.uniform(0, 180)])
    grid_deg = np.linspace(0, 360, 145)
    rate = np.abs(np.sin(np.radians(grid_deg) * harmonic)) ** max(rng.uniform(-0.5, 1.2), 0) + 0.02
    cumulative = rate.cumsum()
    phase_deg = np.interp(rng.uniform(cumulative[0], cumulative[-1], count), cumulative, grid_deg)
    envelope = np.abs(np.sin(np.radians(phase_deg) * harmonic)) + draw_log_uniform(rng, 0.02, 2)
    return phase_deg + start_deg, np.log2(envelope / envelope.mean()) + _draw_octaves(count, 1, rng)


def _draw_contact_noise(count: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Draw a poor contact, which sparks around the zero crossings, where the current peaks."""
    offset_deg = draw_normal(count, rng) * rng.uniform(3, 22)
    phase_deg = rng.normal(-4, 6) + offset_deg + _draw_half_cycles_deg(count, rng)
    return phase_deg, draw_normal(count, rng) * rng.uniform(0.25, 1.3)


_INTERFERENCE_TYPES = (
    _draw_unlocked_noise,
    _draw_unlocked_noise,
    _draw_commutation_lines,
    _draw_commutation_lines,
    _draw_locked_band,
    _draw_locked_band,
    _draw_locked_band,
    _draw_modulated_noise,
    _draw_modulated_noise,
    _draw_contact_noise,
)
"""A type that is listed more often is drawn more often."""
