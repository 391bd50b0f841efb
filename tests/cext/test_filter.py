import numpy as np
import pytest

from cext.filter import fit_filter, quantize_weights
from tests.support.signals import (
    apply_band_limit,
    count_pulses_by_slot,
    detect_pulses,
    embed_in_noise,
    make_damped_sine,
    quantize,
)

RATE_HZ = 62.5e6
SLOT_SIZE = 4096
CARRIER_PERIOD = 625
"""Every multiple of 100 kHz repeats after this many samples."""


def make_carriers(count, frequencies_hz, amplitude):
    time_s = np.arange(CARRIER_PERIOD) / RATE_HZ
    # The frequency also serves as an arbitrary phase.
    period = sum(amplitude * np.sin(2 * np.pi * hz * time_s + hz) for hz in frequencies_hz)
    return np.resize(period, count)


def make_pulse_signal(pulse_count, amplitude):
    rng = np.random.default_rng(0)
    delays = rng.random(pulse_count)
    waves = [amplitude * make_damped_sine(RATE_HZ, 10e6, 80e-9, delay, 22e6) for delay in delays]
    return embed_in_noise(waves, SLOT_SIZE, rng)


@pytest.fixture(scope="module")
def signal_with_carriers():
    signal = make_pulse_signal(200, 30)
    return signal + make_carriers(len(signal), (0.7e6, 1.3e6, 6.1e6, 15e6), 12)


@pytest.mark.parametrize(("dtype", "scale"), [(np.int8, 1), (np.int16, 100)])
def test_filter_recovers_pulse_amplitudes_under_carriers(signal_with_carriers, dtype, scale):
    codes = quantize(signal_with_carriers, dtype, scale)
    unfiltered, _ = detect_pulses(codes, RATE_HZ, radio_filter="off")
    assert len(unfiltered.time_s) == 0
    pulses, frames = detect_pulses(codes, RATE_HZ)
    assert frames["filtered"].all()
    np.testing.assert_array_equal(count_pulses_by_slot(pulses, RATE_HZ, SLOT_SIZE, 200), 1)
    assert np.median(pulses.amplitude) == pytest.approx(30 * scale, rel=0.05)


@pytest.mark.slow
def test_filter_preserves_amplitudes_when_enabled_or_refitted():
    signal = make_pulse_signal(3 * 1024, 60).reshape(3, -1)
    signal[1] += make_carriers(signal.shape[1], (1e6, 10e6), 15)
    signal[2] += make_carriers(signal.shape[1], (4e6, 7e6, 13e6), 15)
    pulses, frames = detect_pulses(quantize(signal.ravel(), np.int16, 100), RATE_HZ)
    assert frames["filtered"].reshape(3, -1)[:, -1].tolist() == [0, 1, 1]
    counts = count_pulses_by_slot(pulses, RATE_HZ, SLOT_SIZE, 3 * 1024).reshape(3, -1)
    np.testing.assert_array_equal(counts[:, 160:], 1)
    sections = (pulses.time_s * RATE_HZ // signal.shape[1]).astype(int)
    medians = [np.median(pulses.amplitude[sections == section]) for section in range(3)]
    np.testing.assert_allclose(medians, 6000, rtol=0.03)


@pytest.mark.parametrize("rate_hz", [62.5e6, 250e6, 1e9])
def test_filter_stays_off_for_noise_that_fills_sensor_band(rate_hz):
    noise = apply_band_limit(np.random.default_rng(0).normal(size=2**17), rate_hz, 20e6, 3e6)
    pulses, frames = detect_pulses(quantize(noise / noise.std(), np.int8, 4), rate_hz)
    assert not frames["filtered"].any()
    assert len(pulses.time_s) == 0


def test_filter_recovers_pulses_under_mains_hum_at_low_sample_rate():
    rng = np.random.default_rng(0)
    signal = embed_in_noise([25 * make_damped_sine(500e3, 60e3, 8e-6)] * 200, 1000, rng)
    hum = 30 * np.sin(2 * np.pi * 50 * np.arange(len(signal)) / 500e3)
    pulses, _ = detect_pulses(quantize(signal + hum, np.int16, 100), 500e3)
    np.testing.assert_array_equal(count_pulses_by_slot(pulses, 500e3, 1000, 200), 1)
    assert np.median(pulses.amplitude) == pytest.approx(2500, rel=0.05)


@pytest.mark.parametrize(
    ("dtype", "noise_codes", "baseline"),
    [(np.int8, 0.7, 0), (np.int8, 0.7, -40.3), (np.int16, 4, 0), (np.int16, 4, 12000.4)],
)
def test_fixed_point_adds_no_noise_or_pulses_at_full_scale(dtype, noise_codes, baseline):
    rng, count = np.random.default_rng(0), 2**16
    carriers = make_carriers(count, (0.7e6, 1.3e6, 6.1e6, 15e6), 1)
    carriers *= (np.iinfo(dtype).max - abs(baseline) - 5 * noise_codes) / np.abs(carriers).max()
    codes = quantize(baseline + carriers + rng.normal(0, noise_codes, count), dtype)
    pulses, frames = detect_pulses(codes, RATE_HZ)
    fit = fit_filter(codes, baseline, codes.std(), True, sample_rate_hz=RATE_HZ, force=True)
    exact_residual = np.convolve(codes, np.r_[1.0, -fit.forecast[::-1, 0]], "valid")
    assert frames["filtered"].all()
    assert len(pulses.time_s) == 0
    assert frames["noise"][0] * fit.gain == pytest.approx(exact_residual.std(), rel=0.03)


@pytest.mark.parametrize("magnitude", [0.01, 0.1, 1, 30, 1000])
def test_quantized_weights_cannot_overflow_kernel(magnitude):
    weights = np.random.default_rng(0).normal(0, magnitude, 24)
    taps = np.r_[1, quantize_weights(weights, np.eye(24))]
    scale = max(tap.as_integer_ratio()[1] for tap in taps)
    assert np.abs(taps).max() * scale < 2**15
    assert np.abs(taps).sum() * scale * 2**15 + scale < 2**31
    np.testing.assert_allclose(taps[1:], weights, atol=0.5 / scale)


def test_weights_too_large_for_fixed_point_are_refused():
    assert quantize_weights(np.full(24, 2000.0), np.eye(24)) is None


def test_quantized_weights_keep_suppression_of_strong_carriers():
    rng = np.random.default_rng(0)
    signal = make_carriers(8192, (0.7e6, 1.3e6, 6.1e6, 15e6), 8000) + rng.normal(0, 4, 8192)
    windows = np.lib.stride_tricks.sliding_window_view(signal, 25)
    past, present = windows[:, -2::-1], windows[:, -1]
    weights = np.linalg.lstsq(past, present)[0]
    quantized = quantize_weights(weights, past.T @ past)
    assert np.std(present - past @ quantized) < 1.05 * np.std(present - past @ weights)


@pytest.mark.parametrize("noise_steps", [0.4, 0.7, 1.0, 1.5])
@pytest.mark.parametrize(("dtype", "step"), [(np.int8, 1), (np.int16, 256)])
@pytest.mark.slow
def test_forced_filter_finds_no_pulses_in_coarsely_quantized_noise(dtype, step, noise_steps):
    steps = np.rint(np.random.default_rng(0).normal(0, noise_steps, 2**18))
    pulses, frames = detect_pulses(quantize(steps, dtype, step), RATE_HZ, radio_filter="on")
    assert len(pulses.time_s) == 0
    np.testing.assert_allclose(frames["noise"], steps.std() * step, rtol=0.15)
