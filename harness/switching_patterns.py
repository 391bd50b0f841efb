"""Pulse trains of drives and of sinusoidal supplies, independent of `edge.simulation.inverter`.

These modulators use natural sampling, and carriers that the product's simulator does not have.
"""

from dataclasses import dataclass

import numpy as np

_STEPS_PER_PERIOD = 128


@dataclass(frozen=True)
class Modulator:
    """A three-phase modulator that compares each leg's command with `level_count - 1` carriers."""

    carrier_hz: float = 4000.0
    supply_hz: float = 47.3
    ramp_hz_per_s: float = 0.0
    modulation_index: float = 0.9
    level_count: int = 2
    disposition: str = "in_phase"
    """Of the carriers: "in_phase", "alternating", or "phase_shifted" as in cascaded bridges."""
    third_harmonic: float = 0.0
    period_spread: float = 0.0
    """Each carrier period is drawn uniformly within this fraction of the mean."""

    def compute_cycles(self, time_s):
        return time_s * (self.supply_hz + self.ramp_hz_per_s * time_s / 2)

    def simulate_edges(self, duration_s, rng):
        """Return the sorted times of the edges, their signs and their legs."""
        period_count, count = int(duration_s * self.carrier_hz) + 1, self.level_count - 1
        periods = 1 + self.period_spread * rng.uniform(-1, 1, period_count)
        position = np.arange(period_count * _STEPS_PER_PERIOD) / _STEPS_PER_PERIOD
        starts_s = np.cumulative_sum(periods, include_initial=True) / self.carrier_hz
        time_s = np.interp(position, np.arange(period_count + 1), starts_s)
        shift = {"in_phase": 0, "alternating": 0.5, "phase_shifted": 1 / count}[self.disposition]
        position += rng.random()
        parts = []
        for leg in range(3):
            angle = 2 * np.pi * (self.compute_cycles(time_s) - leg / 3)
            command = np.sin(angle) + self.third_harmonic * np.sin(3 * angle)
            for index in range(count):
                carrier = np.abs(2 * ((position + index * shift) % 1) - 1)
                if self.disposition != "phase_shifted":
                    carrier = (carrier + index) / count
                error = (1 + self.modulation_index * command) / 2 - carrier
                steps = np.flatnonzero(np.diff(error > 0))
                fraction = error[steps] / (error[steps] - error[steps + 1])
                crossing_s = time_s[steps] + fraction * (time_s[steps + 1] - time_s[steps])
                parts.append([crossing_s, np.sign(error[steps + 1]), np.full(len(steps), leg)])
        edges = np.hstack(parts)
        time_s, signs, legs = edges[:, np.argsort(edges[0])]
        is_inside = time_s < duration_s
        return time_s[is_inside], signs[is_inside], legs[is_inside].astype(int)


def simulate_thyristor_bridge(rng, duration_s, pulse_number, supply_hz=50.0, pulses_per_notch=2):
    """Return the times and amplitudes of the pulses from the commutation notches of a bridge."""
    count = int(duration_s * supply_hz * pulse_number)
    asymmetry = np.resize(rng.normal(0, 0.03, pulse_number), count)
    starts = np.arange(count) + asymmetry + rng.normal(0, rng.uniform(0.002, 0.04), count)
    offsets = np.arange(pulses_per_notch) * rng.uniform(0.05, 0.9 / pulses_per_notch)
    gains = np.resize(rng.uniform(0.5, 1, pulse_number), count)
    signs = np.resize(np.repeat([1, -1], rng.choice([1, pulse_number // 2])), count)
    amplitude = 60 * np.outer(gains * signs, (-1.0) ** np.arange(pulses_per_notch))
    time_s = np.add.outer(starts, offsets).ravel() / (supply_hz * pulse_number)
    return _sort_pulses(time_s, amplitude.ravel())


def simulate_dense_discharge(rng, duration_s, pulses_per_cycle, phase_count, scatter):
    """Return a void on each phase that discharges whenever the voltage has changed by a step.

    Such pulses are far more regular than random ones. `scatter` is that of the step.
    """
    times_s, amplitudes = [], []
    for phase in range(phase_count):
        steps = rng.lognormal(0, scatter, int(2 * duration_s * 50 * pulses_per_cycle))
        # The voltage travels 2 in each half cycle.
        half_cycles, travel = np.divmod(np.cumsum(steps) * 4 / pulses_per_cycle, 2)
        times_s.append((half_cycles + np.arccos(1 - travel) / np.pi) / 100 + phase / 150)
        amplitudes.append(40 * steps * (-1) ** half_cycles)
    time_s, amplitude = _sort_pulses(np.concatenate(times_s), np.concatenate(amplitudes))
    return time_s[time_s < duration_s], amplitude[time_s < duration_s]


def _sort_pulses(time_s, amplitude):
    order = np.argsort(time_s)
    return time_s[order], amplitude[order]
