"""Training data from the simulated defects."""

from collections.abc import Sequence

import numpy as np
from joblib import Parallel, delayed
from numpy.random import Generator

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.label_groups import find_cavity_indices
from host.simulation import instrument
from host.simulation.defects import DEFECTS, MAX_STRESS, MIN_STRESS, PulseSeries, draw_log_uniform
from host.sources.batches import BatchGenerator
from host.sources.lobes import Lobes, compute_lobe_means, draw_normal, draw_skewed

TRAINING_STRESSES = ((MIN_STRESS, 1.6), (2.1, MAX_STRESS))
TEST_STRESSES = ((1.7, 2.0),)
"""These voltages lie in the gap of `TRAINING_STRESSES`, so the model is never trained on them."""

_AUGMENTATION_STRENGTH = 0.45
_THREE_PHASE_PROBABILITY = 0.12
_UNREFERENCED_PROBABILITY = 0.03
"""The fraction of scenes with an arbitrary phase origin, as from a fixed supply frequency."""
_NARROW_SPREAD_OCTAVES = 0.25
"""Smoothing shrinks a wider spread of magnitudes towards this value."""
_MIN_PULSES = 100
"""A specimen with fewer pulses is redrawn."""
_MAX_PULSES = 2000


def create_simulated_generator(
    labels: Sequence[str], specimen_count: int, seed: int
) -> BatchGenerator:
    """Simulate `specimen_count` specimens of each label, which must be a key of `DEFECTS`."""
    jobs = (delayed(_simulate_specimens)(label, specimen_count, seed) for label in labels)
    return BatchGenerator(
        specimens=Parallel(-1)(jobs),
        augmentation_strength=_AUGMENTATION_STRENGTH,
        draw_phase_error_deg=_draw_phase_error_deg,
        apply_instrument=_apply_instrument,
        oriented=False,
        group_indices=find_cavity_indices(labels),
        three_phase_probability=_THREE_PHASE_PROBABILITY,
    )


def _simulate_specimens(label: str, count: int, seed: int) -> list[list[Lobes]]:
    rng, specimens = np.random.default_rng([seed, *label.encode()]), list[list[Lobes]]()
    while len(specimens) < count:
        stress = draw_log_uniform(rng, *TRAINING_STRESSES[int(rng.integers(2))])
        series = instrument.simulate_pulses(DEFECTS[label](rng), stress, _MAX_PULSES, rng)
        if series.pulse_count < _MIN_PULSES:
            continue
        series = series.select_pulses(rng.permutation(series.pulse_count)[:_MAX_PULSES])
        lobes = Lobes.from_points(PrpdPoints(series.phase_deg, np.abs(series.amplitude)))
        # A steep front identifies slot discharge, and distinct magnitudes identify several voids.
        if label != "slot" and rng.random() < 0.5:
            lobes = _smooth_phases(lobes, rng)
        if label not in ("slot", "multi_cavity") and rng.random() < 0.4:
            lobes = _smooth_magnitudes(lobes, rng)
        if label == "slot" and rng.random() < 0.35:
            lobes = _make_triangular(lobes, rng)
        if label == "air_corona" and rng.random() < 0.25:
            lobes = _add_onset_streamers(lobes, rng)
        if label == "floating" and rng.random() < 0.45:
            lobes = _make_rectangular(lobes, rng)
        # A gap that retains none of its charge discharges closer to the voltage crest.
        if label == "floating" and rng.random() < 0.5:
            lobes = lobes._replace(axis_deg=lobes.axis_deg + rng.uniform(0, 35))
        specimens.append([lobes])
    return specimens


def _smooth_phases(lobes: Lobes, rng: Generator) -> Lobes:
    """Blend in normal or uniform phases, as from sites that are many or drift during a window."""
    correlation, count = max(rng.uniform(-0.3, 0.9), 0), lobes.pulse_count
    noise = draw_normal(count, rng) if rng.random() < 0.75 else 3.5 * rng.random(count, "f4") - 1.75
    noise_deg = noise * min(float(lobes.offset_deg.std()), 29)
    offset_deg = correlation * lobes.offset_deg + (1 - correlation**2) ** 0.5 * noise_deg
    return lobes._replace(offset_deg=offset_deg * rng.uniform(0.45, 1))


def _smooth_magnitudes(lobes: Lobes, rng: Generator) -> Lobes:
    """Reduce each lobe's magnitudes to a mean, a spread and a skew, as such sites also do."""
    octaves, skew, retention = lobes.octaves.copy(), rng.uniform(-0.35, 0.1), rng.uniform(0.45, 1)
    for mask in (lobes.lobe_index == 1, lobes.lobe_index == 0):
        if (count := int(mask.sum())) > 1:
            spread = float(octaves[mask].std())
            spread -= (1 - retention) * max(spread - _NARROW_SPREAD_OCTAVES, 0)
            octaves[mask] = octaves[mask].mean() + spread * draw_skewed(count, skew, rng)
    return lobes._replace(octaves=octaves)


def _add_onset_streamers(lobes: Lobes, rng: Generator) -> Lobes:
    """Move a few pulses to the other crest, as streamers of nearly constant, larger magnitude."""
    count, main_index = lobes.pulse_count, int(np.bincount(lobes.lobe_index).argmax())
    lobes = _smooth_magnitudes(lobes, rng) if rng.random() < 0.5 else lobes
    octaves = lobes.octaves + draw_normal(count, rng) * max(rng.uniform(-0.2, 0.45), 0)
    is_streamer = (rng.random(count) < rng.uniform(0.02, 0.2)) | (lobes.lobe_index != main_index)
    streamer_octaves = rng.uniform(0.5, 2) + draw_normal(count, rng) * rng.uniform(0.04, 0.2)
    return lobes._replace(
        lobe_index=np.where(is_streamer, 1 - main_index, main_index).astype(np.int8),
        offset_deg=np.where(is_streamer, draw_normal(count, rng) * 10, lobes.offset_deg),
        octaves=np.where(is_streamer, streamer_octaves, octaves),
    )


def _make_rectangular(lobes: Lobes, rng: Generator) -> Lobes:
    """Imitate a gap that sparks at any time of the rising slopes: two flat, sharp-edged bars."""
    count = lobes.pulse_count
    offset_deg = (rng.random(count, np.float32) - 0.5) * rng.uniform(45, 95)
    octaves = draw_normal(count, rng) * draw_log_uniform(rng, 0.015, 0.09)
    octaves += lobes.lobe_index * np.float32(rng.normal(0, 0.05))
    return Lobes(rng.uniform(20, 50), lobes.lobe_index, offset_deg, octaves)


def _make_triangular(lobes: Lobes, rng: Generator) -> Lobes:
    """Imitate many gaps along a slot: a filled triangle with the largest pulses at its front."""
    count, peak = lobes.pulse_count, rng.uniform(0.02, 0.3)
    phase = rng.triangular(0, peak, 1, count) if rng.random() < 0.6 else rng.beta(1.4, 3.5, count)
    envelope = (rng.uniform(1.03, 1.5) - phase) * np.minimum(phase / peak + rng.uniform(0.2, 2), 1)
    fill = rng.uniform(0, 1, count) if rng.random() < 0.5 else rng.weibull(2.5, count)
    octaves = np.log2(envelope * (fill + rng.uniform(0.05, 0.4)))
    octaves += compute_lobe_means(lobes) - octaves.mean()
    offset_deg = ((phase - phase.mean()) * rng.uniform(55, 110)).astype(np.float32)
    axis_deg = lobes.axis_deg + rng.uniform(0, 15)
    return Lobes(axis_deg, lobes.lobe_index, offset_deg, octaves.astype(np.float32))


def _apply_instrument(lobes: Lobes, rng: Generator) -> Lobes:
    series = PulseSeries(lobes.phase_deg / np.float64(360), np.exp2(lobes.octaves, dtype=float))
    time_cycles, magnitude = instrument.apply_instrument_response(series, rng)
    return Lobes.from_axis(lobes.axis_deg, PrpdPoints(360 * time_cycles, magnitude))


def _draw_phase_error_deg(rng: Generator) -> float:
    """Draw an error that is often small, with jitter so that its range has no sharp limit."""
    if rng.random() < _UNREFERENCED_PROBABILITY:
        return rng.uniform(0, 360)
    has_error, error_deg = rng.random() < 0.65, 360 * instrument.draw_phase_error_cycles(rng)
    return (error_deg if has_error else 0.0) + rng.normal(0, 7)
