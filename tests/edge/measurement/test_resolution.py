"""A signal that pulse detection cannot represent is flagged, and its quantities are withheld."""

import numpy as np
import pytest

import edge


def analyze_modulated_noise(rate_hz, duration_s, envelope, **options):
    time_s = np.arange(round(rate_hz * duration_s)) / rate_hz
    signal = np.random.default_rng(0).normal(size=len(time_s)) * envelope(time_s)
    return edge.analyze(signal, sample_rate_hz=rate_hz, supply_hz=50, **options)


@pytest.mark.parametrize(
    ("rate_hz", "duration_s", "duty_cycle"), [(96e3, 0.4, 0.7), (1e6, 0.2, 0.85), (25e6, 0.04, 0.4)]
)
def test_dense_bursts_withhold_quantities(rate_hz, duration_s, duty_cycle):
    (reading,) = analyze_modulated_noise(
        rate_hz, duration_s, lambda time_s: np.where(time_s * 100 % 1 < duty_cycle, 4, 1)
    )
    assert "dense_bursts" in reading.quality
    assert reading.pulses.rate_hz is None
    assert "not quiet" in reading.withheld["pulses.qm_pos"]


@pytest.mark.parametrize("duty_cycle", [0.2, 0.4, 0.6, 0.8])
@pytest.mark.parametrize("gain", [3, 10])
@pytest.mark.parametrize("rate_hz", [96e3, 2e6])
def test_bursts_are_either_counted_or_flagged(rate_hz, gain, duty_cycle):
    (reading,) = analyze_modulated_noise(
        rate_hz, 0.2, lambda time_s: np.where(time_s * 100 % 1 < duty_cycle, gain, 1)
    )
    burst_count = 20
    pulse_count = reading.pulses.count + reading.pulses.rejected
    assert "dense_bursts" in reading.quality or pulse_count >= burst_count


def test_bursts_flag_only_their_window():
    readings = analyze_modulated_noise(
        96e3, 3, lambda t: np.where((t > 1.5) & (t * 100 % 1 < 0.85), 4, 1), window_s=1.5
    )
    assert ["dense_bursts" in reading.quality for reading in readings] == [False, True]


@pytest.mark.parametrize("envelope", [np.ones_like, lambda t: np.where(t < 0.2, 1, 5)])
def test_steady_or_stepped_noise_is_not_flagged(envelope):
    (reading,) = analyze_modulated_noise(1e6, 0.4, envelope)
    assert reading.pulses.rate_hz is not None


def test_low_sample_rate_withholds_quantities():
    (reading,) = analyze_modulated_noise(5e3, 2, np.ones_like)
    assert "low_sample_rate" in reading.quality
    assert reading.pulses.rate_hz is None


@pytest.mark.parametrize("label", ["surface", "none"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_only_real_acoustic_discharge_is_flagged(recordings, label, number):
    signal = np.fromfile(recordings / f"acoustic/{label}-{number}.i32", "<i4")
    for samples in (signal, signal[:19_200]):
        (reading,) = edge.analyze(samples, sample_rate_hz=96e3, supply_hz=50)
        assert ("dense_bursts" in reading.quality) == (label == "surface")
