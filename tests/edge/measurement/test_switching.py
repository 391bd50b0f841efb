"""Recognition of a drive and of its fundamental's phase, on an independent modulator."""

import numpy as np
import pytest

from cext import reference
from cext.phase import interpolate_phase_deg
from edge.measurement.inverter.phase import track_switching_phase
from edge.measurement.inverter.recognition import count_likely_edges, recognize_switching
from edge.measurement.inverter.suppression import SCREENING_S
from harness.switching_patterns import (
    Modulator,
    simulate_dense_discharge,
    simulate_thyristor_bridge,
)
from host.simulation.defects import DEFECTS

DURATION_S = 0.4
MODULATORS = {
    "two-level": Modulator(),
    "locked to 50 Hz": Modulator(2000, 50),
    "16 kHz": Modulator(16_000, 33, third_harmonic=1 / 6),
    "250 Hz": Modulator(250, 11.3, modulation_index=0.5),
    "synchronous": Modulator(21 * 41.0, 41),
    "slow": Modulator(2000, 8, modulation_index=0.2),
    "accelerating": Modulator(3000, 20, ramp_hz_per_s=8, modulation_index=0.5),
    "randomized": Modulator(period_spread=0.2),
    "three-level": Modulator(2000, level_count=3),
    "five-level": Modulator(4000, 35, level_count=5),
}


def detect_edges(modulator, rng, duration_s=DURATION_S, front_end="bipolar"):
    """Return the pulses of unequal legs, of which those within a microsecond merge."""
    time_s, signs, legs = modulator.simulate_edges(duration_s, rng)
    amplitude = 60 * signs * np.array([1, 0.8, 1.15])[legs] * rng.normal(1, 0.1, len(legs))
    is_detected = np.diff(time_s, prepend=-1) > 1e-6
    if front_end == "lossy":
        is_detected &= rng.random(len(legs)) > 0.05
    elif front_end == "one leg":
        is_detected = legs == 0
    amplitude = np.abs(amplitude) if front_end == "unipolar" else amplitude
    return time_s[is_detected], amplitude[is_detected]


def compute_phase_errors_deg(modulator, time_s, spans):
    phase_deg = interpolate_phase_deg(time_s, spans, 0)
    errors = np.exp(2j * np.pi * (phase_deg / 360 - modulator.compute_cycles(time_s)))
    return np.angle(errors / np.nanmean(errors), deg=True)


@pytest.mark.parametrize("front_end", ["bipolar", "unipolar", "lossy"])
@pytest.mark.parametrize("name", MODULATORS)
def test_drive_has_carrier_and_phase(name, front_end):
    modulator = MODULATORS[name]
    time_s, amplitude = detect_edges(modulator, np.random.default_rng(0), front_end=front_end)
    assert count_likely_edges(*(values[time_s < SCREENING_S] for values in (time_s, amplitude)))
    switching = recognize_switching(time_s, amplitude)
    # Without the polarity, these have sidebands that are as strong as the carrier.
    if not switching.is_carrier_certain:
        assert (front_end, name) in {("unipolar", "synchronous"), ("unipolar", "three-level")}
        return
    assert switching.carrier_hz == pytest.approx(modulator.carrier_hz, rel=0.02)
    spans = track_switching_phase(time_s, switching.carrier_hz)
    assert np.abs(compute_phase_errors_deg(modulator, time_s, spans)).max() < 10


@pytest.mark.parametrize(("disposition", "factor"), [("alternating", 1), ("phase_shifted", 2)])
def test_suppressed_carrier_is_found(disposition, factor):
    modulator = Modulator(2000, 31, level_count=3, disposition=disposition)
    switching = recognize_switching(*detect_edges(modulator, np.random.default_rng(0)))
    assert switching.carrier_hz == pytest.approx(factor * 2000, rel=0.02)


def test_single_leg_has_carrier_and_supply_frequency():
    time_s, amplitude = detect_edges(Modulator(), np.random.default_rng(0), front_end="one leg")
    carrier_hz = recognize_switching(time_s, amplitude).carrier_hz
    assert carrier_hz == pytest.approx(4000, rel=0.01)
    spans = track_switching_phase(time_s, carrier_hz)
    assert np.median(spans[:, reference.SPAN_FREQUENCY]) == pytest.approx(47.3, rel=0.01)


@pytest.mark.parametrize("discharge_count", [0, 800])
def test_single_leg_at_a_low_sample_rate_is_interference(discharge_count):
    time_s, amplitude = detect_edges(Modulator(), rng := np.random.default_rng(0), 0.4, "one leg")
    time_s = np.rint(np.append(time_s, rng.uniform(0, 0.4, discharge_count)) * 5e6) / 5e6
    amplitude = np.append(amplitude, rng.choice([-50, 50], discharge_count))
    order = np.argsort(time_s)
    assert recognize_switching(time_s[order], amplitude[order]) is None


def test_two_level_phase_is_right_to_a_multiple_of_60_degrees():
    time_s, _ = detect_edges(modulator := Modulator(), np.random.default_rng(0))
    phase_deg = interpolate_phase_deg(time_s, track_switching_phase(time_s, 4000), 0)
    errors_deg = (phase_deg - 360 * modulator.compute_cycles(time_s) + 30) % 60 - 30
    assert np.abs(errors_deg).max() < 3


@pytest.mark.parametrize("gap_s", [0.01, 0.4])
def test_phase_does_not_slip_over_a_ramp_and_a_gap(gap_s):
    modulator = Modulator(1000, 15, ramp_hz_per_s=6, modulation_index=0.7)
    time_s, _ = detect_edges(modulator, np.random.default_rng(0), duration_s=4)
    time_s = time_s[(time_s < 0.6) | (time_s > 0.6 + gap_s)]
    errors_deg = compute_phase_errors_deg(modulator, time_s, track_switching_phase(time_s, 1000))
    assert np.isfinite(errors_deg).mean() > 0.8
    assert np.nanmax(np.abs(errors_deg)) < 10


@pytest.mark.parametrize("seed", range(5))
def test_random_intervals_have_no_phase(seed):
    time_s = np.cumsum(np.random.default_rng(seed).gamma(3, 1 / 36_000, 6000))
    assert not len(track_switching_phase(time_s, 2000))


def assert_no_drive(*parts):
    time_s, amplitude = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(time_s)
    assert recognize_switching(time_s[order], amplitude[order]) is None
    assert recognize_switching(time_s[order], np.abs(amplitude[order])) is None


@pytest.mark.parametrize("pulses_per_notch", [1, 2])
@pytest.mark.parametrize("pulse_number", [6, 12, 24])
@pytest.mark.parametrize("supply_hz", [50, 60])
def test_thyristor_bridge_is_no_drive(supply_hz, pulse_number, pulses_per_notch):
    rng = np.random.default_rng(pulse_number + supply_hz)
    bridge = simulate_thyristor_bridge(rng, DURATION_S, pulse_number, supply_hz, pulses_per_notch)
    assert_no_drive(bridge)
    assert_no_drive(bridge, (rng.uniform(0, DURATION_S, 150), rng.normal(0, 50, 150)))
    assert_no_drive(bridge, simulate_dense_discharge(rng, DURATION_S, 12, 3, 0.2))


@pytest.mark.parametrize("scatter", [0.05, 0.3])
@pytest.mark.parametrize("phase_count", [1, 3])
@pytest.mark.parametrize("pulses_per_cycle", [8, 24, 100, 1000])
def test_regular_discharge_is_no_drive(pulses_per_cycle, phase_count, scatter):
    rng = np.random.default_rng(0)
    assert_no_drive(simulate_dense_discharge(rng, 0.4, pulses_per_cycle, phase_count, scatter))


@pytest.mark.parametrize("label", DEFECTS)
def test_defect_on_three_phases_is_no_drive(label):
    defect = DEFECTS[label](rng := np.random.default_rng(0))
    series = [defect(3, 20, rng) for _ in range(3)]
    assert_no_drive(
        *(((s.time_cycles + i / 3) % 20 / 50, s.amplitude) for i, s in enumerate(series))
    )


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_power_supply_is_no_drive(jitter):
    time_s = (np.arange(1500) + np.random.default_rng(0).normal(0, jitter, 1500)) / 20e3
    assert_no_drive((time_s, np.full(1500, 40.0)), (time_s + 17e-6, np.full(1500, -40.0)))
