"""A second simulator of discharge and interference sources, for testing the source model.

It shares no code or parameters with `host.simulation`, on which the model is trained. Its value
is that independence: do not train the starter model on it, and do not change it to suit a model.

Fields are in units of the inception field, and rates are per supply cycle. A pulse has the sign
of the field that it discharges.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

type Array = NDArray[np.float64]

_STEPS_PER_CYCLE = 240


class Events(NamedTuple):
    """The pulses of one source, in any order."""

    time_cycles: Array
    amplitude: Array


type Source = Callable[[Generator, int], Events]
"""Draws a specimen, and returns its pulses in the given number of cycles."""


@dataclass(frozen=True)
class Gap:
    """Discharge sites in series with a capacitance, after Niemeyer's void model.

    A site discharges when its field exceeds the inception field and a first electron appears. The
    deposited charge reduces the field to the residual field, and the pulse is proportional to that
    drop. A pair of values is for the positive and the negative field.
    """

    stresses: Array
    """The peak of each site's applied field."""
    sizes: Array
    """Each site's pulse magnitude per unit of field drop."""
    electron_rates: tuple[float, float]
    residual: float
    scatter: float
    """The standard deviation of the log magnitude, since the discharged area varies."""
    gains: tuple[float, float] = (1, 1)
    reversal_factor: float = 1
    """The factor on the electron rate after a field reversal. A low one makes a "rabbit ear"."""
    decay_rate: float = 0
    """The rate at which surface conduction removes the deposited charge."""

    def simulate(self, rng: Generator, cycle_count: int) -> Events:
        """Simulate all cycles in parallel, each after a warm-up cycle of its own."""
        stresses, sizes = np.repeat(self.stresses, cycle_count), np.repeat(self.sizes, cycle_count)
        charge_field, last_sign = rng.uniform(-0.3, 0.3, len(sizes)), np.zeros(len(sizes))
        remaining_hazard = rng.exponential(size=len(sizes))
        rates, gains = np.array(self.electron_rates) / _STEPS_PER_CYCLE, np.array(self.gains)
        parts = [Events(np.empty(0), np.empty(0))]
        for step in range(-_STEPS_PER_CYCLE, _STEPS_PER_CYCLE):
            charge_field *= 1 - self.decay_rate / _STEPS_PER_CYCLE
            field = stresses * np.sin(2 * np.pi * step / _STEPS_PER_CYCLE) + charge_field
            sites = np.flatnonzero(np.abs(field) > 1)
            field = field[sites]
            hazard = rates[(field < 0).astype(int)] * np.abs(field)
            hazard[field * last_sign[sites] < 0] *= self.reversal_factor
            remaining_hazard[sites] -= hazard
            is_fired = remaining_hazard[sites] < 0
            if not is_fired.any():
                continue
            sites, field = sites[is_fired], field[is_fired]
            last_sign[sites] = np.sign(field)
            remaining_hazard[sites] = rng.exponential(size=len(sites))
            drop = field - np.sign(field) * self.residual * rng.uniform(0.9, 1.1, len(sites))
            charge_field[sites] -= drop
            if step >= 0:
                time = sites % cycle_count + (step + rng.random(len(sites))) / _STEPS_PER_CYCLE
                parts.append(Events(time, drop * sizes[sites] * gains[(field < 0).astype(int)]))
        time, amplitude = join_events(*parts)
        return Events(time, amplitude * rng.lognormal(0, self.scatter, len(time)))


def join_events(*parts: Events) -> Events:
    return Events(*map(np.concatenate, zip(*parts, strict=True)))


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _draw_times(
    rng: Generator, cycle_count: int, rate: float, density: Callable[[Array], Array]
) -> Array:
    """Return Poisson times whose density is proportional to `density` of the angle in radians."""
    bins = np.arange(1440)
    weights = np.maximum(density(2 * np.pi * (bins + 0.5) / len(bins)), 0)
    count = rng.poisson(rate * cycle_count)
    phase = (rng.choice(bins, count, p=weights / weights.sum()) + rng.random(count)) / len(bins)
    return np.asarray(rng.integers(cycle_count, size=count) + phase)


def _draw_lobe(
    rng: Generator, cycle_count: int, rate: float, centre_deg: float, sigma_deg: float
) -> Array:
    count = rng.poisson(rate * cycle_count)
    return rng.integers(cycle_count, size=count) + rng.normal(centre_deg, sigma_deg, count) / 360


def _compute_voltage(time_cycles: Array) -> Array:
    return np.sin(2 * np.pi * time_cycles)


def _draw_void(rng: Generator) -> Gap:
    """Draw a spherical void, which is one site, or a flat one, which has several similar sites."""
    site_count = 1 if rng.random() < 0.5 else int(rng.integers(2, 7))
    rate = draw_log_uniform(rng, 8, 120)
    return Gap(
        stresses=rng.uniform(1.3, 3.2) * rng.uniform(0.85, 1.15, site_count),
        sizes=rng.lognormal(0, 0.2, site_count),
        electron_rates=(rate, rate * rng.lognormal(0, 0.2)),
        residual=rng.uniform(0.2, 0.6),
        scatter=rng.uniform(0.08, 0.25) if site_count == 1 else rng.uniform(0.2, 0.5),
        gains=(1, rng.lognormal(0, 0.08)),
        reversal_factor=draw_log_uniform(rng, 0.1, 1),
        decay_rate=rng.uniform(0, 1),
    )


def simulate_cavity(rng: Generator, cycle_count: int) -> Events:
    return _draw_void(rng).simulate(rng, cycle_count)


def simulate_multi_cavity(rng: Generator, cycle_count: int) -> Events:
    """Simulate two or three voids whose pulses differ in size by a factor of 2 to 4."""
    scales = np.cumprod(rng.uniform(2, 4, rng.integers(2, 4)))
    voids = [(_draw_void(rng), scale) for scale in scales]
    return join_events(
        *(replace(v, sizes=v.sizes * scale).simulate(rng, cycle_count) for v, scale in voids)
    )


def simulate_slot(rng: Generator, cycle_count: int) -> Events:
    """Simulate an air gap between the core and the insulation.

    In the negative half-cycle the insulation is the cathode, so electrons are scarce and pulses
    are large. The overvoltage follows the voltage slope, which gives a triangle with a steep front.
    """
    site_count, rate = int(rng.integers(3, 9)), draw_log_uniform(rng, 25, 90)
    return Gap(
        stresses=rng.uniform(1.3, 2.2) * rng.uniform(0.85, 1.15, site_count),
        sizes=rng.lognormal(0, 0.3, site_count),
        electron_rates=(rate * rng.uniform(1.2, 2), rate),
        residual=rng.uniform(0.65, 0.9),
        scatter=rng.uniform(0.25, 0.5),
        gains=(1, rng.uniform(1.6, 3.5)),
    ).simulate(rng, cycle_count)


def simulate_surface(rng: Generator, cycle_count: int) -> Events:
    """Simulate streamers along a surface, whose length grows with the instantaneous voltage.

    Deposited charge extinguishes them soon after the crest. Streamers from a positive electrode
    are longer and fewer, and the electrode is the conductor or the earthed stress grading.
    """
    onset_deg, end_deg = rng.uniform(5, 40), rng.uniform(85, 120)
    rate, exponent, shape = draw_log_uniform(rng, 2, 20), rng.uniform(1, 2.5), rng.uniform(1, 2.5)
    asymmetry, parts = draw_log_uniform(rng, 1.1, 3), []
    for start_cycles, gain in zip((0, 0.5), rng.permutation([asymmetry, 1]), strict=True):
        count = rng.poisson(rate * cycle_count / gain**0.5)
        phase = (onset_deg + (end_deg - onset_deg) * rng.beta(2.5, 2.5, count)) / 360
        time = rng.integers(cycle_count, size=count) + start_cycles + phase
        voltage = _compute_voltage(time)
        magnitude = gain * np.abs(voltage) ** exponent * rng.weibull(shape, count)
        parts.append(Events(time, np.sign(voltage) * magnitude))
    return join_events(*parts)


def simulate_floating(rng: Generator, cycle_count: int) -> Events:
    """Simulate a spark gap between metal parts, which discharges fully at a fixed voltage."""
    rate = draw_log_uniform(rng, 100, 1000)
    return Gap(
        stresses=np.array([draw_log_uniform(rng, 1.2, 5)]),
        sizes=np.ones(1),
        electron_rates=(rate, rate),
        residual=rng.uniform(0, 0.15),
        scatter=rng.uniform(0.01, 0.07),
        gains=(1, rng.lognormal(0, 0.1)),
        decay_rate=rng.uniform(0, 2),
    ).simulate(rng, cycle_count)


def simulate_air_corona(rng: Generator, cycle_count: int) -> Events:
    """Simulate Trichel pulses at the negative crest, and at high stress positive streamers.

    The Trichel rate is proportional to the overvoltage, and the pulses shrink as it rises.
    """
    stress, shrinkage = rng.uniform(1.04, 1.7), rng.uniform(0, 0.5)
    rate = draw_log_uniform(rng, 5, 60)
    time = _draw_times(rng, cycle_count, rate, lambda angle: -stress * np.sin(angle) - 1)
    overvoltage = -stress * _compute_voltage(time) - 1
    scatter = rng.lognormal(0, rng.uniform(0.04, 0.2), len(time))
    trichel = Events(time, -scatter / (1 + shrinkage * overvoltage))
    if stress < 1.5:
        return trichel
    time = _draw_lobe(rng, cycle_count, rng.uniform(0.2, 2), 90, rng.uniform(5, 12))
    streamers = Events(time, rng.uniform(3, 10) * rng.lognormal(0, 0.15, len(time)))
    return join_events(trichel, streamers)


def simulate_oil_corona(rng: Generator, cycle_count: int) -> Events:
    """Simulate streamers at both crests: large scattered positive ones, and small negative ones."""
    sigma_deg, lead_deg = rng.uniform(10, 22), rng.uniform(0, 10)
    rate = draw_log_uniform(rng, 0.5, 5)
    positive = _draw_lobe(rng, cycle_count, rate, 90 - lead_deg, sigma_deg)
    negative = _draw_lobe(rng, cycle_count, rate * rng.uniform(1, 4), 270 - lead_deg, sigma_deg)
    parts = [
        (positive, rng.uniform(2, 6), rng.uniform(0.4, 0.8)),
        (negative, 1, rng.uniform(0.2, 0.5)),
    ]
    return join_events(
        *(
            Events(time, gain * _compute_voltage(time) * rng.lognormal(0, scatter, len(time)))
            for time, gain, scatter in parts
        )
    )


def simulate_treeing(rng: Generator, cycle_count: int) -> Events:
    """Simulate an electrical tree: channels of many lengths, the longer ones at higher voltage."""
    lengths = rng.uniform(0.1, 1, 10)
    return Gap(
        stresses=rng.uniform(1.1, 1.4) / lengths**0.6,
        sizes=lengths ** rng.uniform(1.5, 2.5),
        electron_rates=(60, 60),
        residual=0.3,
        scatter=rng.uniform(0.3, 0.6),
        decay_rate=rng.uniform(2, 8),
    ).simulate(rng, cycle_count)


def simulate_phase_gap(rng: Generator, cycle_count: int) -> Events:
    """Simulate a gap between two phases: flat bands that follow the line voltage, 30° away."""
    rate, shift_deg = draw_log_uniform(rng, 0.5, 4), rng.choice([-30, 30])
    sigma_deg, scatter, parts = rng.uniform(10, 18), rng.uniform(0.1, 0.25), []
    for centre_deg, sign in ((45, 1), (225, -1)):
        time = _draw_lobe(rng, cycle_count, rate, centre_deg + shift_deg, sigma_deg)
        parts.append(Events(time, sign * rng.lognormal(0, scatter, len(time))))
    return join_events(*parts)


def simulate_particle(rng: Generator, cycle_count: int) -> Events:
    """Simulate a bouncing particle, which lands at any phase and takes the voltage's charge."""
    time = rng.uniform(0, cycle_count, rng.poisson(rng.uniform(0.7, 3) * cycle_count))
    scatter = rng.lognormal(0, rng.uniform(0.1, 0.4), len(time))
    return Events(time, _compute_voltage(time) * scatter)


def simulate_contact_noise(rng: Generator, cycle_count: int) -> Events:
    """Simulate a bad contact, which sparks with the capacitive current, at the zero crossings."""
    exponent, rate = rng.uniform(2, 8), draw_log_uniform(rng, 4, 40)
    time = _draw_times(rng, cycle_count, rate, lambda angle: np.abs(np.cos(angle)) ** exponent)
    return Events(time, np.cos(2 * np.pi * time) * rng.weibull(1.5, len(time)))


def simulate_thyristor(rng: Generator, cycle_count: int) -> Events:
    """Simulate the commutations of a converter with 2, 6 or 12 pulses per cycle."""
    line_count = rng.choice([2, 6, 6, 12])
    index = np.arange(line_count * cycle_count)
    jitter = rng.normal(0, rng.uniform(0.3, 2.5) / 360, len(index))
    gains = rng.lognormal(0, 0.3, line_count) * np.repeat([1, -1], line_count // 2)
    amplitude = gains[index % line_count] * rng.lognormal(0, rng.uniform(0.03, 0.2), len(index))
    return Events(index / line_count + rng.random() + jitter, amplitude)


def simulate_rectifier(rng: Generator, cycle_count: int) -> Events:
    """Simulate a switched supply, whose pulses pass only while its rectifier conducts."""
    centre_deg, width_deg = rng.uniform(0, 360), rng.uniform(8, 50)
    count = rng.poisson(draw_log_uniform(rng, 4, 30) * cycle_count)
    half_cycle = rng.integers(2 * cycle_count, size=count)
    time = half_cycle / 2 + (centre_deg + width_deg * rng.uniform(-0.5, 0.5, count)) / 360
    magnitude = rng.lognormal(0, rng.uniform(0.03, 0.2), count)
    return Events(time, rng.choice([-1, 1], count) * magnitude)


def simulate_oscillator(rng: Generator, cycle_count: int) -> Events:
    """Simulate periodic pulses of constant magnitude that are not locked to the supply."""
    time = np.arange(0, cycle_count, 1 / draw_log_uniform(rng, 2, 40))
    return Events(time, rng.lognormal(0, rng.uniform(0.02, 0.15), len(time)))


def simulate_arcing(rng: Generator, cycle_count: int) -> Events:
    """Simulate brushes or a welder: bursts of pulses of any magnitude, at random times."""
    starts = rng.uniform(0, cycle_count, rng.integers(5, 100))
    count = int(draw_log_uniform(rng, 300, 5000))
    time = rng.choice(starts, count) + rng.exponential(draw_log_uniform(rng, 0.02, 2), count)
    return Events(time, rng.choice([-1, 1], count) * rng.lognormal(0, rng.uniform(0.4, 1), count))


TAUGHT_SOURCES: dict[str, Source] = {
    "cavity": simulate_cavity,
    "multi_cavity": simulate_multi_cavity,
    "slot": simulate_slot,
    "surface": simulate_surface,
    "floating": simulate_floating,
    "air_corona": simulate_air_corona,
    "oil_corona": simulate_oil_corona,
}
UNTAUGHT_DISCHARGES: dict[str, Source] = {
    "treeing": simulate_treeing,
    "phase_gap": simulate_phase_gap,
    "particle": simulate_particle,
}
INTERFERENCE_SOURCES: dict[str, Source] = {
    "contact_noise": simulate_contact_noise,
    "thyristor": simulate_thyristor,
    "rectifier": simulate_rectifier,
    "oscillator": simulate_oscillator,
    "arcing": simulate_arcing,
}
SOURCES = TAUGHT_SOURCES | UNTAUGHT_DISCHARGES | INTERFERENCE_SOURCES
