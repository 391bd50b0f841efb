"""Aging campaigns from generators that are independent of the product's simulator.

They prevent the default search from overfitting to one model of aging. Their datasets do not state
the detection threshold.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext.pattern import count_pattern
from edge.formats.pattern import Pattern
from host.datasets.dataset import Dataset, Row, group_by_specimen

_INTERVAL_S = 600.0
_LIVE_S = 10.0

type Pulses = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Phases in degrees and amplitudes in mV."""


class Deviates(NamedTuple):
    """The standard normal deviates that distinguish one specimen from another."""

    gain: float
    rate: float
    aging_exponent: float
    phase: float
    shape: float
    stress: float


def _draw_weibull_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw Gaussian lobes that widen and advance in phase, with decreasing Weibull magnitudes."""
    stress, exponent = np.exp(0.2 * z.stress), np.exp(0.2 * z.aging_exponent)
    age = 0.2 * -np.expm1(-life / 0.05) + 0.8 * life**exponent + rng.normal(0, 0.02)
    rate = 4000 * stress**1.5 * (1 + 3 * age) * np.exp(0.3 * z.rate + rng.normal(0, 0.1))
    count = rng.poisson(rate)
    is_second_half = rng.random(count) < 0.5
    centre_deg = 55 - 15 * age - 10 * stress + 6 * z.phase
    phase_deg = rng.normal(centre_deg, 14 + 9 * age + 3 * stress, count)
    phase_deg[is_second_half] += 180
    scale = 150 * stress**0.7 * (1 - 0.55 * age) * np.exp(0.25 * z.gain + rng.normal(0, 0.05))
    magnitudes = rng.weibull(2.2 - 0.6 * age + 0.08 * z.shape, count)
    return phase_deg, magnitudes * scale * np.where(is_second_half, -1.1, 1)


def _draw_sparse_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw few pulses. Only rate and magnitude change with age, and both vary between specimens."""
    age = life ** np.exp(0.1 * z.aging_exponent)
    count = rng.poisson(600 * np.exp(1.6 * age + 0.15 * z.rate + rng.normal(0, 0.1)))
    is_second_half = rng.random(count) < 0.45
    scale = 12 * np.exp(0.12 * z.gain - 0.8 * age + rng.normal(0, 0.06))
    amplitudes = rng.lognormal(0, 0.45, count) * np.where(is_second_half, 1, -1)
    phase_deg = rng.normal(120 + 10 * z.phase, 22, count)
    phase_deg[is_second_half] += 180
    return phase_deg, amplitudes * scale


def _draw_growing_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw unsigned, growing pulses with a peaking rate, a late second lobe, and interference."""
    age = max(life ** np.exp(0.15 * z.aging_exponent) + rng.normal(0, 0.03), 0)
    count = rng.poisson(1500 * (1 + np.sin(2.4 * age)) * np.exp(0.5 * z.rate + rng.normal(0, 0.2)))
    is_second_half = rng.random(count) < 0.5 + 0.12 * age
    is_second_lobe = rng.random(count) < 0.3 * age**2
    main_lobe_deg = rng.gamma(4, (9 + 4 * age) * np.exp(0.06 * z.shape), count)
    phase_deg = np.where(is_second_lobe, rng.normal(20, 7, count), main_lobe_deg) + 15 * z.phase
    phase_deg[is_second_half] += 180
    magnitudes = rng.lognormal(0.45 * z.gain, 0.3 + 0.15 * age, count)
    magnitudes *= np.where(is_second_lobe, 88, 40)
    interference_count = rng.poisson(100 * np.exp(0.5 * z.rate))
    return (
        np.r_[phase_deg, rng.uniform(0, 360, interference_count)],
        np.r_[magnitudes * (1 + 0.6 * age), 5 + rng.exponential(6, interference_count)],
    )


def _draw_linear_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw pulses whose statistics are linear in life, which favours a linear regression."""
    count = rng.poisson(2500 * np.exp(1.2 * life + 0.15 * z.rate + rng.normal(0, 0.08)))
    is_second_half = rng.random(count) < 0.5
    centre_deg = 50 - 20 * life + 3 * z.phase + rng.normal(0, 1.5)
    width_deg = 15 + 7 * life + 0.7 * z.stress + rng.normal(0, 0.5)
    phase_deg = rng.normal(centre_deg, width_deg, count) + 180 * is_second_half
    scale = 60 * np.exp(0.1 * z.gain - 0.5 * life + rng.normal(0, 0.05))
    magnitudes = scale * rng.lognormal(0, 0.4 + 0.02 * z.shape, count)
    return phase_deg, magnitudes * np.where(is_second_half, -1, 1)


def _draw_staged_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw three stages: large pulses, a swarm of small ones, and then asymmetric treeing."""
    age = life ** np.exp(0.12 * z.aging_exponent) + rng.normal(0, 0.025)
    knots = 0, 0.3, 0.65, 1
    log_rate = np.interp(age, knots, (0, 1.1, 1.4, 0.6)) + 0.25 * z.rate + rng.normal(0, 0.15)
    log_scale = np.interp(age, knots, (0, -0.5, -0.9, -0.3)) + 0.2 * z.gain + rng.normal(0, 0.07)
    count = rng.poisson(1200 * np.exp(log_rate))
    is_second_half = rng.random(count) < 0.5 + 0.02 * z.stress
    is_treeing = rng.random(count) < np.interp(age, (0.6, 1), (0, 0.15)) * (1 + is_second_half)
    position = rng.beta(np.interp(age, knots, (3.5, 2.6, 2, 2)) * np.exp(0.06 * z.shape), 3, count)
    phase_deg = np.where(is_treeing, rng.normal(80, 10, count), 110 * position - 15)
    magnitudes = rng.gamma(4, 20 * np.exp(log_scale), count) * (0.6 + 0.8 * position)
    magnitudes[is_treeing] *= 2
    phase_deg += 180 * is_second_half + 5 * z.phase
    return phase_deg, magnitudes * np.where(is_second_half, 1, -1)


def _draw_runaway_pulses(z: Deviates, life: float, rng: np.random.Generator) -> Pulses:
    """Draw pulses that change slowly at first and rapidly before breakdown, with a noisy gain."""
    age = 0.35 * life + 0.65 * life ** (4 * np.exp(0.25 * z.aging_exponent))
    log_rate = 0.5 * np.sqrt(life) + age + 0.2 * z.rate + 0.15 * z.stress + rng.normal(0, 0.12)
    count = rng.poisson(1000 * np.exp(log_rate))
    is_second_half = rng.random(count) < 0.5
    phase_deg = np.degrees(rng.vonmises(0, 9 / (1 + age + 0.05 * z.stress), count))
    phase_deg += 45 - 18 * life + 4 * z.phase + rng.normal(0, 2) + 180 * is_second_half
    scale = 25 * np.exp(1.3 * age + 0.2 * z.gain + 0.1 * z.stress + 0.1 * rng.standard_t(4))
    magnitudes = scale * rng.weibull(1.9 - 0.5 * age + 0.06 * z.shape, count)
    return phase_deg, magnitudes * np.where(is_second_half, -1 - 0.25 * life - 0.05 * z.shape, 1)


class Generator(NamedTuple):
    """A pulse model with its acquisition settings."""

    draw_pulses: Callable[[Deviates, float, np.random.Generator], Pulses]
    threshold_mv: float
    full_scale_mv: float
    supply_hz: float


GENERATORS = {
    "weibull": Generator(_draw_weibull_pulses, threshold_mv=15, full_scale_mv=1000, supply_hz=500),
    "sparse": Generator(_draw_sparse_pulses, threshold_mv=2, full_scale_mv=50, supply_hz=50),
    "growing": Generator(_draw_growing_pulses, threshold_mv=5, full_scale_mv=500, supply_hz=60),
    "linear": Generator(_draw_linear_pulses, threshold_mv=8, full_scale_mv=256, supply_hz=500),
    "staged": Generator(_draw_staged_pulses, threshold_mv=10, full_scale_mv=400, supply_hz=50),
    "runaway": Generator(_draw_runaway_pulses, threshold_mv=6, full_scale_mv=600, supply_hz=50),
}


def generate_independent_dataset(generator_name: str, specimen_count: int, seed: int) -> Dataset:
    """Return a campaign of one of `GENERATORS`, whose patterns are drawn on demand."""
    generator = GENERATORS[generator_name]
    rows, parameters = [], {}
    for specimen_id in range(specimen_count):
        rng = np.random.default_rng([seed, specimen_id])
        deviates, last_step = Deviates(*rng.standard_normal(6)), int(rng.integers(45, 78))
        for step in range(last_step + 1):
            name = f"{specimen_id}/{step}"
            row = Row(
                location=name,
                file=name,
                specimen=f"{specimen_id:03}",
                time_s=_INTERVAL_S * step,
                breakdown_s=_INTERVAL_S * last_step,
            )
            rows.append(row)
            parameters[name] = deviates, [seed, specimen_id, step + 1]

    def load_pattern(row: Row) -> Pattern:
        deviates, pattern_seed = parameters[row.file]
        rng = np.random.default_rng(pattern_seed)
        phase_deg, amplitude_mv = generator.draw_pulses(deviates, row.life_fraction, rng)
        mask = np.abs(amplitude_mv) > generator.threshold_mv
        return Pattern(
            counts=count_pattern(
                phase_deg[mask] % 360, amplitude_mv[mask], generator.full_scale_mv
            ),
            live_s=_LIVE_S,
            full_scale=generator.full_scale_mv,
            threshold=None,
            supply_hz=generator.supply_hz,
            unit="mV",
            origin="simulated",
        )

    return Dataset(generator_name, rows, load_pattern)


def censor_specimens(dataset: Dataset, labelled_count: int, seed: int) -> Dataset:
    """Stop each specimen after the first `labelled_count` at 15 to 85 % of its life."""
    rng = np.random.default_rng(seed)
    originals = {row.file: row for row in dataset.rows}
    rows = []
    for index, group in enumerate(group_by_specimen(dataset.rows).values()):
        if index < labelled_count:
            rows += group
            continue
        end = rng.uniform(0.15, 0.85)
        rows += [replace(row, breakdown_s=None) for row in group if row.life_fraction <= end]
    return Dataset(dataset.name, rows, lambda row: dataset.load_pattern(originals[row.file]))
