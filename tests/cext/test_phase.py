from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cext.phase import PhaseTracker, interpolate_phase_deg
from cext.reference import make_spans
from tests.cext import oracle
from tests.support.signals import quantize

TABLE_SIZE = 2**16
"""Under emulation, a wavetable is much faster than `np.sin`. Its phase error is below 0.006°."""
ANGLES = 2 * np.pi * (np.arange(TABLE_SIZE) + 0.5) / TABLE_SIZE
SINE = np.sin(ANGLES)
DISTORTED_SINE = SINE + 0.1 * sum(np.sin(order * ANGLES + order) for order in (2, 3, 5)) + 0.3
"""A sine with an offset and three harmonics of 10 % each."""


def sample_table(table, cycles):
    return table[(cycles * TABLE_SIZE).astype(np.int64) & (TABLE_SIZE - 1)]


@cache
def get_unit_noise():
    """Return enough Gaussian noise for the longest test, so that it is drawn only once."""
    return np.random.default_rng(0).standard_normal(3_000_000)


def make_chirp(rate_hz, duration_s, start_hz, stop_hz=None):
    """Return the sample times and the phase in cycles, which starts at an arbitrary value."""
    time_s = np.arange(round(rate_hz * duration_s)) / rate_hz
    if stop_hz is None:
        return time_s, 0.37 + start_hz * time_s
    return time_s, 0.37 + time_s * (start_hz + (stop_hz - start_hz) / duration_s / 2 * time_s)


def make_distorted_reference(cycles, sigma=0.03):
    noise = sigma * get_unit_noise()[: len(cycles)]
    return quantize(sample_table(DISTORTED_SINE, cycles) + noise, np.int8, 60)


def make_pwm_reference(time_s, cycles, carrier_hz, modulation_index, level_count=2):
    carrier_cycles = time_s * carrier_hz
    carrier = 1 - 4 * np.abs(carrier_cycles - np.rint(carrier_cycles))
    modulation = sample_table(modulation_index * SINE, cycles)
    codes = np.where(modulation > carrier, np.int8(50), np.int8(-50))
    if level_count == 2:
        return 2 * codes
    return codes - np.where(-modulation > carrier, np.int8(50), np.int8(-50))


def track_phase(codes, rate_hz, split_indices=()):
    tracker, spans = PhaseTracker(rate_hz), []
    for chunk in np.split(codes, sorted(split_indices)):
        tracker.feed(chunk.copy())
        spans.append(tracker.take_spans())
    return np.concatenate([*spans, tracker.take_spans(len(codes) / rate_hz)])


def compute_errors_deg(codes, time_s, expected_cycles):
    """Return the phase error at up to 5000 evenly spaced times, and NaN where there is no lock."""
    subset = slice(None, None, len(codes) // 5000 + 1)
    actual_deg = interpolate_phase_deg(time_s[subset], track_phase(codes, 1 / time_s[1]))
    return np.abs((actual_deg - 360 * expected_cycles[subset] + 180) % 360 - 180)


@pytest.mark.parametrize("supply_hz", [5, 16.7, 49.9, 60, 400, 1000])
def test_tracker_is_accurate_with_harmonics_offset_and_noise(supply_hz):
    time_s, cycles = make_chirp(1e6, max(0.6, 12 / supply_hz), supply_hz)
    assert compute_errors_deg(make_distorted_reference(cycles), time_s, cycles).max() < 0.5


@pytest.mark.parametrize(
    ("duration_s", "start_hz", "stop_hz"), [(5, 5, 35), (5, 35, 5), (1, 45, 65), (2, 200, 1000)]
)
def test_tracker_is_accurate_during_frequency_ramp(duration_s, start_hz, stop_hz):
    time_s, cycles = make_chirp(5e5, duration_s, start_hz, stop_hz)
    assert compute_errors_deg(make_distorted_reference(cycles, 0.01), time_s, cycles).max() < 0.5


@pytest.mark.parametrize("level_count", [2, 3])
@pytest.mark.parametrize(
    ("rate_hz", "duration_s", "supply_hz", "carrier_hz", "modulation_index"),
    [(1e6, 2, 5, 2e3, 0.15), (2e6, 0.6, 50, 4e3, 0.9), (62.5e6, 0.03, 1000, 16.3e3, 0.8)],
)
def test_tracker_is_accurate_on_pwm_reference(
    rate_hz, duration_s, supply_hz, carrier_hz, modulation_index, level_count
):
    time_s, cycles = make_chirp(rate_hz, duration_s, supply_hz)
    codes = make_pwm_reference(time_s, cycles, carrier_hz, modulation_index, level_count)
    assert compute_errors_deg(codes, time_s, cycles).max() < 0.5


@pytest.mark.parametrize("supply_hz", [50, 1000])
def test_decimator_does_not_alias_ripple_at_high_sample_rate(supply_hz):
    time_s, cycles = make_chirp(31.25e6, 0.16, supply_hz)
    # This ripple would alias onto the supply frequency if each block were probed at one offset.
    ripple = sample_table(0.05 * np.cos(ANGLES), (31.25e6 / 256 + supply_hz) * time_s)
    codes = quantize(sample_table(SINE, cycles) + ripple, np.int16, 20000)
    assert compute_errors_deg(codes, time_s, cycles).max() < 0.5


@pytest.mark.parametrize("cycle_count", [2.2, 3, 4.5, 6, 8])
def test_tracker_locks_on_few_cycles(cycle_count):
    time_s, cycles = make_chirp(2e6, cycle_count / 50, 50)
    assert compute_errors_deg(make_distorted_reference(cycles), time_s, cycles).max() < 0.5


def test_tracker_locks_on_one_undistorted_cycle():
    time_s, cycles = make_chirp(2e6, 0.0201, 50)
    codes = quantize(sample_table(SINE, cycles), np.int16, 9000)
    assert compute_errors_deg(codes, time_s, cycles).max() < 0.5


@pytest.mark.parametrize("duration_s", [0.00001, 0.02, 3])
@pytest.mark.parametrize("sigma", [0, 20])
def test_tracker_does_not_lock_on_noise_or_constant_input(duration_s, sigma):
    noise = 7 + sigma * get_unit_noise()[: int(1e6 * duration_s)]
    assert len(track_phase(quantize(noise, np.int8), 1e6)) == 0


def test_tracker_loses_and_regains_lock_around_interruption():
    time_s, cycles = make_chirp(2e5, 6, 50)
    codes = make_distorted_reference(cycles)
    codes[(time_s > 1.4) & (time_s < 4.1)] = 18
    errors = compute_errors_deg(codes, time_s, cycles)
    error_time_s = np.linspace(0, 6, len(errors))
    assert np.isnan(errors[(error_time_s > 1.4) & (error_time_s < 4.1)]).all()
    assert errors[(error_time_s < 1.3) | (error_time_s > 4.2)].max() < 0.5
    assert np.nanmax(errors) < 0.5


@pytest.mark.parametrize("jump_cycles", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("supply_hz", [50, 500])
def test_tracker_gives_no_phase_around_phase_jump(jump_cycles, supply_hz):
    time_s, cycles = make_chirp(1e6, 1, supply_hz)
    cycles[time_s > 0.6123] += jump_cycles
    errors = compute_errors_deg(make_distorted_reference(cycles, 0.01), time_s, cycles)
    assert np.nanmax(errors) < 1
    assert np.isnan(errors).mean() < 0.2


@settings(max_examples=15)
@given(st.sampled_from([2e5, 26e6]), st.floats(20, 900), st.booleans(), st.data())
def test_tracker_is_independent_of_chunking(rate_hz, supply_hz, is_pwm, data):
    time_s, cycles = make_chirp(rate_hz, 1.1 if rate_hz < 1e6 else 0.03, supply_hz)
    if is_pwm:
        codes = make_pwm_reference(time_s, cycles, 16e3, 0.8)
    else:
        codes = make_distorted_reference(cycles)
    split_indices = data.draw(st.lists(st.integers(0, len(codes)), max_size=20))
    expected = track_phase(codes, rate_hz)
    np.testing.assert_array_equal(track_phase(codes, rate_hz, split_indices), expected)


@settings(max_examples=10)
@given(st.floats(20, 900))
def test_tracker_matches_oracle(supply_hz):
    time_s, cycles = make_chirp(5e5, 0.6, supply_hz)
    codes = make_distorted_reference(cycles, 0.01)
    expected_cycles = oracle.compute_start_phase(codes, 5e5, supply_hz) + supply_hz * time_s
    assert compute_errors_deg(codes, time_s, expected_cycles).max() < 0.3


@pytest.mark.parametrize("distortion", ["none", "harmonics", "pwm"])
@pytest.mark.slow
def test_sparse_probing_is_accurate_and_independent_of_chunking(distortion):
    time_s, cycles = make_chirp(25.6e6, 0.02, 50)
    clean = quantize(sample_table(SINE, cycles), np.int8, 100)
    distorted = {
        "none": clean,
        "harmonics": make_distorted_reference(cycles),
        "pwm": make_pwm_reference(time_s, cycles, 4e3, 0.8),
    }[distortion]
    # Probing becomes sparse after 13 clean cycles.
    codes = np.concatenate([np.tile(clean, 20), np.tile(distorted, 20)])
    spans = track_phase(codes, 25.6e6)
    split_indices = np.random.default_rng(0).integers(0, len(codes), 300)
    np.testing.assert_array_equal(track_phase(codes, 25.6e6, split_indices), spans)
    time_s = np.r_[0:330, 480:800] / 1000  # The change of waveform interrupts the lock.
    errors_deg = interpolate_phase_deg(time_s, spans) - 360 * (0.37 + 50 * time_s)
    assert np.abs((errors_deg + 180) % 360 - 180).max() < 0.3


@pytest.mark.parametrize("stop_hz", [35, 100])
@pytest.mark.slow
def test_tracker_follows_ramp_after_steady_frequency(stop_hz):
    time_s = np.arange(400_000) / 1e5
    cycles = np.cumsum(np.interp(time_s, [1.6, 3.1], [50, stop_hz])) / 1e5
    assert compute_errors_deg(make_distorted_reference(cycles), time_s, cycles).max() < 0.5


def test_interpolate_phase_wraps_offset_and_gives_nan_outside_spans():
    spans = make_spans(start=1.0, stop=2.0, phase=0.25, frequency=1.0)
    phase_deg = interpolate_phase_deg(np.array([0.5, 1.0, 1.5, 2.0]), spans, -120)
    np.testing.assert_allclose(phase_deg, [np.nan, 330, 150, np.nan], rtol=1e-6)
