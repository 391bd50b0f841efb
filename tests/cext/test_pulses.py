import threading
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cext.pulses import PulseFinder
from tests.cext import oracle
from tests.support.signals import (
    compute_slot_indices,
    count_pulses_by_slot,
    detect_pulses,
    embed_in_noise,
    make_damped_sine,
    quantize,
)

RATE_HZ = 62.5e6


def make_dense_codes(seed, count, dtype):
    """Return noise with an offset and with pulses of many lengths, which often overlap."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(rng.uniform(-5, 5), rng.uniform(0.3, 2), count + 8000)
    for start in rng.integers(0, count, count // rng.integers(100, 2000) + 1):
        decay = rng.choice([1.5, 5, 20, 200], p=[0.5, 0.3, 0.19, 0.01])
        # At a rate of 1, times are in samples and the wave suits any sample rate.
        wave = make_damped_sine(1, 1 / rng.uniform(3.1, 30), decay, rng.random())
        signal[start : start + len(wave)] += rng.uniform(-70, 70) * wave
    return quantize(signal[:count], dtype, 1 if dtype is np.int8 else 37)


DENSE_CODES = st.builds(
    cache(make_dense_codes),
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 40, 3000, 65536, 65537, 66047, 66048, 140_000, 200_001]),
    dtype=st.sampled_from([np.int8, np.int16]),
)
SAMPLE_RATES = st.sampled_from([500e3, 62.5e6, 250e6, 2e9])
FRAME_BOUNDARIES = st.builds(
    lambda frame, offset: max(65536 * frame + offset, 0), st.integers(0, 3), st.integers(-700, 700)
)


@given(DENSE_CODES, SAMPLE_RATES, st.sampled_from(["off", "on"]), st.data())
def test_finder_is_independent_of_chunking(codes, rate_hz, radio_filter, data):
    split_indices = data.draw(st.lists(st.integers(0, len(codes)) | FRAME_BOUNDARIES, max_size=12))
    expected, expected_frames = detect_pulses(codes, rate_hz, (), radio_filter, rail_code=60)
    actual, actual_frames = detect_pulses(codes, rate_hz, split_indices, radio_filter, rail_code=60)
    np.testing.assert_equal(tuple(actual), tuple(expected))
    np.testing.assert_equal(actual_frames, expected_frames)
    assert (np.diff(expected.time_s) > 0).all()


def test_finder_gives_same_pulses_for_single_sample_chunks():
    codes = make_dense_codes(1, 70_000, np.int8)
    expected, _ = detect_pulses(codes, RATE_HZ)
    actual, _ = detect_pulses(codes, RATE_HZ, range(len(codes)))
    assert len(expected.time_s) > 20
    np.testing.assert_equal(tuple(actual), tuple(expected))


@settings(max_examples=25)
@given(DENSE_CODES, SAMPLE_RATES)
def test_finder_matches_oracle(codes, rate_hz):
    pulses, frames = detect_pulses(codes, rate_hz, radio_filter="off")
    indices, amplitudes, sigmas = oracle.find_pulses(codes, rate_hz)
    np.testing.assert_allclose(frames["noise"], sigmas, rtol=1e-5)
    np.testing.assert_array_equal(np.rint(pulses.time_s * rate_hz), indices)
    np.testing.assert_allclose(pulses.amplitude, amplitudes, rtol=1e-4)


def test_finder_matches_oracle_after_noise_falls():
    # The scan of the second frame uses the first one's noise, which is above these pulses.
    rng = np.random.default_rng(0)
    waves = [10 * make_damped_sine(RATE_HZ, 8e6, 60e-9)] * 20
    codes = quantize(np.r_[rng.normal(0, 5, 65536), embed_in_noise(waves, 2000, rng)], np.int16, 50)
    pulses, _ = detect_pulses(codes, RATE_HZ, radio_filter="off")
    assert len(pulses.time_s) == 20
    expected_indices, _, _ = oracle.find_pulses(codes, RATE_HZ)
    np.testing.assert_array_equal(np.rint(pulses.time_s * RATE_HZ), expected_indices)


def test_no_point_in_tail_that_peak_search_skips_exceeds_largest_sample():
    min_peak_fraction = 0.52
    largest_samples = np.r_[1, 1, np.full(6, min_peak_fraction)]
    assert (largest_samples @ np.abs(oracle.TAPS)).max() < 1


@pytest.mark.parametrize("rate_hz", [62.5e6, 125e6])
def test_finder_has_high_recall_and_precision_at_ten_sigma(rate_hz, subtests):
    rng = np.random.default_rng(0)
    shapes = [
        make_damped_sine(
            rate_hz, rng.uniform(3e6, 20e6), rng.uniform(20e-9, 300e-9), rng.random(), 22e6
        )
        for _ in range(200)
    ]
    waves = [10 * sign * shape for shape in shapes for sign in (1, -1) * 5]
    signal = embed_in_noise(waves, 1500, rng)
    for dtype, sigma in [(np.int8, 1.5), (np.int16, 200)]:
        with subtests.test(dtype=dtype.__name__):
            pulses, _ = detect_pulses(quantize(signal, dtype, sigma), rate_hz)
            counts = count_pulses_by_slot(pulses, rate_hz, 1500, len(waves))
            assert np.mean(counts > 0) >= 0.995
            assert np.count_nonzero(counts) / counts.sum() >= 0.995


@pytest.mark.slow
def test_finder_gives_under_one_false_pulse_per_hundred_million_samples():
    rng = np.random.default_rng(0)
    finders = {case: PulseFinder() for case in [(np.int8, 0.3), (np.int8, 1.1), (np.int16, 300)]}
    for (dtype, _), finder in finders.items():
        finder.start(RATE_HZ, dtype)
    # The cases share their noise, because drawing it takes most of the time.
    for _ in range(2000):
        noise = rng.standard_normal(10**5, np.float32)
        for (dtype, sigma), finder in finders.items():
            finder.feed(quantize(0.3 + sigma * noise, dtype))
    for case, finder in finders.items():
        finder.flush()
        assert len(finder.take_pulses().time_s) < 2, case


@pytest.mark.parametrize("rate_hz", [62.5e6, 125e6, 1e9])
def test_finder_resolves_short_pulses_200_ns_apart(rate_hz, subtests):
    rng, spacing = np.random.default_rng(0), 200e-9 * rate_hz
    pairs = []
    for delay, frequency_hz in zip(rng.random(300), rng.uniform(8e6, 20e6, 300), strict=True):
        first = make_damped_sine(rate_hz, frequency_hz, 20e-9, delay)
        second = make_damped_sine(rate_hz, frequency_hz, 20e-9, (delay + spacing) % 1)
        padding = np.zeros(int(delay + spacing))
        pairs.append(np.array([np.append(first, padding), np.append(padding, second)]))
    slot_size = round(20e-6 * rate_hz)
    noise = rng.normal(size=(len(pairs), slot_size))
    codes = quantize(noise, np.int16, 50)
    for amplitudes in [(20, 20), (100, 100), (80, 15), (15, -80)]:
        with subtests.test(amplitudes=amplitudes):
            for index, pair in enumerate(pairs):
                region = np.s_[index, slot_size // 4 : slot_size // 4 + pair.shape[1]]
                codes[region] = quantize(noise[region] + amplitudes @ pair, np.int16, 50)
            pulses, _ = detect_pulses(codes.ravel(), rate_hz)
            counts = count_pulses_by_slot(pulses, rate_hz, slot_size, len(pairs))
            assert np.mean(counts == 2) >= 0.995


@pytest.mark.parametrize(
    ("rate_hz", "frequency_hz", "decay_s", "beat_hz"),
    [
        (62.5e6, 15e6, 25e-9, 0),
        (62.5e6, 5e6, 500e-9, 1.5e6),
        (62.5e6, 8e6, 2e-6, 0.4e6),
        (125e6, 10e6, 15e-6, 0),
        (62.5e6, 10e6, 15e-6, 0.1e6),
        (62.5e6, 1e6, 15e-6, 0.15e6),
        (62.5e6, 0.1e6, 15e-6, 0),
        (500e3, 60e3, 15e-6, 0),
    ],
)
def test_finder_counts_ringing_as_one_pulse(rate_hz, frequency_hz, decay_s, beat_hz, subtests):
    shape = make_damped_sine(rate_hz, frequency_hz, decay_s, 0.3, beat_hz=beat_hz)
    slot_size = 4 * len(shape) + 500
    noise = np.random.default_rng(0).normal(size=(60, slot_size))
    codes = quantize(noise, np.int16, 50)
    region = np.s_[:, slot_size // 4 : slot_size // 4 + len(shape)]
    for amplitude in [12, 30, 120]:
        with subtests.test(amplitude=amplitude):
            wave = amplitude * shape
            codes[region] = quantize(noise[region] + wave, np.int16, 50)
            pulses, _ = detect_pulses(codes.ravel(), rate_hz)
            np.testing.assert_array_equal(count_pulses_by_slot(pulses, rate_hz, slot_size, 60), 1)
            ringing_s = np.ptp(np.flatnonzero(np.abs(wave) > 4.4)) / rate_hz
            assert 0.8 * ringing_s < pulses.dead_s / 60 < 4 * ringing_s + 4 / rate_hz + 200e-9


def test_finder_splits_pile_up_at_low_sample_rate():
    wave = np.pad(100 * make_damped_sine(500e3, 45e3, 14e-6), (0, 30))
    signal = embed_in_noise([wave + np.roll(wave, 24)] * 20, 900, np.random.default_rng(0))
    pulses, _ = detect_pulses(quantize(signal), 500e3)
    assert len(pulses.time_s) == 40


@pytest.mark.parametrize("period", [3.1, 3.5, 4, 5, 8, 30])
@pytest.mark.parametrize("width_cycles", [0.8, 3])
def test_peak_is_within_five_percent_for_gaussian_burst(period, width_cycles):
    time = np.arange(-400, 400) - np.linspace(0, 1, 50)[:, None]
    waves = np.exp(-0.5 * (time / width_cycles / period) ** 2) * np.cos(2 * np.pi * time / period)
    signal = embed_in_noise(waves, 8000, np.random.default_rng(0), 0.001)
    pulses, _ = detect_pulses(quantize(signal, np.int16, 20000), RATE_HZ)
    assert len(pulses.time_s) == 50
    np.testing.assert_allclose(np.abs(pulses.amplitude), 20000, rtol=0.05)


def test_peak_is_within_five_percent_for_band_limited_hfct_pulse():
    delays = np.linspace(0, 1, 50)
    waves = [make_damped_sine(RATE_HZ, RATE_HZ / 3.1, 100e-9, delay, 20e6) for delay in delays]
    signal = embed_in_noise(waves, 2000, np.random.default_rng(0), 0.002)
    pulses, _ = detect_pulses(quantize(signal, np.int16, 20000), RATE_HZ)
    np.testing.assert_allclose(np.abs(pulses.amplitude), np.full(50, 20000), rtol=0.05)


@pytest.mark.parametrize("lobe_ratio", [0.9, 1.0, 1.1])
@pytest.mark.parametrize("period", [3.3, 6, 40])
def test_polarity_is_stable_when_two_lobes_are_nearly_equal(lobe_ratio, period):
    rng = np.random.default_rng(0)
    time = np.arange(-60, 60) - rng.random(400)[:, None]
    shapes = np.exp(-((time / period / 0.45) ** 2)) * np.sin(2 * np.pi * time / period)
    shapes /= np.abs(shapes).max(axis=1, keepdims=True)
    signal = embed_in_noise(40 * shapes * np.where(shapes > 0, lobe_ratio, 1), 1000, rng)
    pulses, _ = detect_pulses(quantize(signal, np.int16, 50), RATE_HZ)
    np.testing.assert_array_equal(np.sign(pulses.amplitude), np.full(400, -1))


def test_noise_estimate_tracks_drifting_noise_and_baseline(subtests):
    unit_signal = np.random.default_rng(0).standard_normal(2**23) + 5
    rising = np.linspace(1, 4, 2**23)
    for direction, sigma in {"rising": rising, "falling": rising[::-1]}.items():
        with subtests.test(direction):
            pulses, frames = detect_pulses(quantize(unit_signal * sigma, np.int16, 100), RATE_HZ)
            assert len(pulses.time_s) == 0
            np.testing.assert_allclose(frames["noise"], 100 * sigma[2**15 :: 2**16], rtol=0.12)


@pytest.mark.parametrize("pulse_rate_hz", [2e5, 2e6, 4e6])
def test_noise_estimate_is_unbiased_at_high_pulse_rate(pulse_rate_hz):
    rng, count = np.random.default_rng(0), 2**20
    starts = np.flatnonzero(rng.random(count) < pulse_rate_hz / 125e6)
    amplitudes = rng.uniform(-100, 100, count)[starts]
    wave = make_damped_sine(125e6, 12e6, 30e-9)
    pulse_train = np.zeros(count + len(wave))
    for offset, value in enumerate(wave):
        pulse_train[starts + offset] += value * amplitudes
    signal = pulse_train[(len(wave) - 1) // 2 :][:count] + rng.normal(0, 1, count)
    _, frames = detect_pulses(quantize(signal, np.int16, 100), 125e6)
    np.testing.assert_allclose(frames["noise"], 100, rtol=0.08)
    assert not frames["filtered"].any()


def test_finder_gives_same_pulses_for_int8_scaled_to_int16():
    codes = make_dense_codes(3, 200_000, np.int8)
    expected, _ = detect_pulses(codes, RATE_HZ)
    actual, _ = detect_pulses(codes * np.int16(256), RATE_HZ)
    np.testing.assert_array_equal(actual.time_s, expected.time_s)
    np.testing.assert_allclose(actual.amplitude, 256 * expected.amplitude, rtol=1e-5)


def test_finder_flags_clipped_pulse_and_reports_lower_bound():
    waves = [amplitude * make_damped_sine(RATE_HZ, 8e6, 60e-9) for amplitude in (100, 160, -400)]
    codes = quantize(embed_in_noise(waves, 2000, np.random.default_rng(0)), np.int8)
    pulses, _ = detect_pulses(codes, RATE_HZ, rail_code=127)
    assert pulses.clipped.tolist() == [False, True, True]
    np.testing.assert_allclose(pulses.amplitude[1:], [127, -127], atol=0.2)


def test_finder_supports_sample_indices_beyond_32_bits():
    wave = 50 * make_damped_sine(RATE_HZ, 8e6, 60e-9)
    codes = quantize(embed_in_noise([wave], 4000, np.random.default_rng(0)))
    early, _ = detect_pulses(codes, RATE_HZ)
    late, _ = detect_pulses(codes, RATE_HZ, index=2**45)
    shift = compute_slot_indices(late, RATE_HZ, 1) - compute_slot_indices(early, RATE_HZ, 1)
    assert shift.tolist() == [2**45]


@pytest.mark.slow
def test_feed_releases_gil():
    codes = np.tile(make_dense_codes(0, 2**16, np.int8), 2**10)
    finder = PulseFinder("on")
    finder.start(RATE_HZ, codes.dtype)
    worker = threading.Thread(target=finder.feed, args=[codes])
    observed_s = set()
    worker.start()
    while worker.is_alive():
        observed_s.add(finder.settled_s)
    # If `feed` held the GIL, this thread would observe only the start, the filter fit and the end.
    assert len(observed_s) > 5


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        pytest.param(np.zeros(9), "got 1-D with buffer format 'd'", id="float"),
        pytest.param(np.zeros(9, np.int8), "has type int8, expected int16", id="int8"),
        pytest.param(np.zeros((3, 3), np.int16), "got 2-D", id="2-D"),
        pytest.param(np.zeros(9, ">i2"), "buffer format '>h'", id="big-endian"),
    ],
)
def test_feed_rejects_unsupported_array(codes, message):
    finder = PulseFinder()
    finder.start(RATE_HZ, np.int16)
    with pytest.raises(TypeError, match=message):
        finder.feed(codes)
