"""Matrices of segments or counts are recognized in any orientation, as are split pulse lists."""

import numpy as np
import pytest

from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.reader import open_table
from edge.analysis import measure_file
from edge.config.meter import MeterSettings
from edge.errors import InputError
from tests.support.signals import make_damped_sine

RNG = np.random.default_rng(0)
PEAKS = RNG.uniform(40, 100, 100) * RNG.choice([-1, 1], 100)
TIMES_S = np.cumsum(RNG.uniform(1e-4, 1e-2, 100))
SHAPE = make_damped_sine(100e6, 8e6, 0.15e-6)[:150]
WAVEFORMS = RNG.normal(size=(100, 256))
WAVEFORMS[:, 60 : 60 + len(SHAPE)] += np.outer(PEAKS, SHAPE)
PHASES_DEG = np.r_[RNG.normal(45, 20, 2000), RNG.normal(225, 20, 2000)] % 360
AMPLITUDES = np.repeat([-1, 1], 2000) * (8 + RNG.exponential(15, 4000)).clip(max=99)


def measure(path, **options):
    return list(measure_file(path, FileOptions(**options), MeterSettings(supply_hz=50)))


def save_matrix(directory, matrix, header=""):
    np.savetxt(path := directory / "a.csv", matrix, "%.8g", ",", header=header, comments="")
    return path


def count_pulses(shape, is_bipolar):
    values = AMPLITUDES if is_bipolar else np.abs(AMPLITUDES)
    return np.histogram2d(values, PHASES_DEG, shape, [(-100 * is_bipolar, 100), (0, 360)])[0]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("count", [20, 100])
def test_each_waveform_of_a_matrix_is_one_pulse(tmp_path, count, is_transposed):
    matrix = WAVEFORMS[:count].T if is_transposed else WAVEFORMS[:count]
    np.save(tmp_path / "a.npy", matrix)
    for path in (tmp_path / "a.npy", save_matrix(tmp_path, matrix)):
        (window,) = measure(path)
        np.testing.assert_allclose(window.pulses.amplitude, PEAKS[:count], rtol=0.12)
        assert window.pattern is window.summary.rate_hz is None


@pytest.mark.parametrize("header", ["", "time_s," + ",".join(f"s{i}" for i in range(256))], ids=len)
def test_first_column_gives_trigger_times(tmp_path, header):
    (window,) = measure(save_matrix(tmp_path, np.c_[TIMES_S, WAVEFORMS], header))
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS, rtol=0.12)
    expected_deg = (TIMES_S - TIMES_S[0]) * 50 % 1 * 360
    np.testing.assert_allclose(window.pulses.phase_deg, expected_deg, atol=0.01)


def test_named_columns_after_the_samples_are_not_samples(tmp_path):
    header = ",".join(f"s{i}" for i in range(256)) + ",phase_deg,label"
    rows = np.c_[WAVEFORMS, PHASES_DEG[:100], np.full(100, 999)]
    (window,) = measure(save_matrix(tmp_path, rows, header))
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS, rtol=0.12)
    np.testing.assert_allclose(window.pulses.phase_deg, PHASES_DEG[:100], atol=0.01)


def test_time_column_that_restarts_delimits_segments(tmp_path):
    header = "LECROYWP804,1,Waveform\nSegments,5,SegmentSize,256\nSegment,TrigTime,TimeSince\n"
    header += "".join(f"#{i + 1},4 May 2020 9:30:00,{i * 0.021}\n" for i in range(5)) + "Time,Ampl"
    rows = np.c_[np.tile(np.arange(-60, 196) * 1e-8, 5), WAVEFORMS[:5].ravel()]
    (window,) = measure(save_matrix(tmp_path, rows, header))
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS[:5], rtol=0.12)
    np.testing.assert_allclose(window.pulses.phase_deg, np.arange(5) * 18, atol=0.01)


def test_segments_without_a_pulse_are_not_counted(tmp_path):
    noise = np.random.default_rng(1).normal(size=(100, 256))
    (window,) = measure(save_matrix(tmp_path, np.r_[noise, WAVEFORMS[:5]]), layout="segment-rows")
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS[:5], rtol=0.12)


def test_long_blocks_are_searched_at_their_trigger_times(tmp_path):
    blocks, times_s = np.random.default_rng(1).normal(size=(10, 3500)), np.arange(10) ** 2 * 0.0125
    shape = 50 * make_damped_sine(500e3, 60e3, 15e-6)
    for start in (500, 2000):
        blocks[:, start : start + len(shape)] += shape
    np.savez(path := tmp_path / "a.npz", data=blocks, fs=500e3, trigger_times=times_s)
    (window,) = measure(path)
    expected_s = np.add.outer(times_s, [0.001, 0.004]).ravel()
    np.testing.assert_allclose(window.pulses.time_s, expected_s, atol=3e-5)
    assert window.live_s == pytest.approx(0.07)
    np.savez(path, data=blocks, fs=500e3)
    with pytest.raises(InputError, match="phases are unknown"):
        measure(path)


def test_many_noisy_channels_are_not_taken_for_segments(tmp_path):
    with pytest.raises(InputError, match="--signal"):
        measure(save_matrix(tmp_path, np.random.default_rng(1).normal(size=(500, 12))))


def test_channels_in_rows_are_columns(tmp_path):
    (window,) = measure(save_matrix(tmp_path, WAVEFORMS[:2]), signal="1", sample_rate_hz=100e6)
    assert window.live_s == pytest.approx(256 / 100e6)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_bipolar", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (32, 128), (100, 360), (512, 300)])
def test_count_matrix_of_any_layout_gives_the_same_pattern(
    tmp_path, shape, is_bipolar, is_transposed
):
    counts = count_pulses(shape, is_bipolar)
    np.save(path := tmp_path / "a.npy", counts.T if is_transposed else counts)
    rows, columns = np.indices((256, 256))
    pattern = open_table(path, FileOptions()).matrix
    assert pattern.sum() == 4000
    for half, selected in ((slice(128), slice(2000)), (slice(128, None), slice(2000, None))):
        row, column = (np.average(axis[half], weights=pattern[half]) for axis in (rows, columns))
        assert (row - 127.5) * 100 / 128 == pytest.approx(AMPLITUDES[selected].mean(), abs=1)
        assert column * 360 / 256 == pytest.approx(PHASES_DEG[selected].mean(), abs=2)


def test_labels_and_option_define_the_layout(tmp_path):
    counts = count_pulses((40, 72), is_bipolar=True)
    expected = open_table(save_matrix(tmp_path, counts), FileOptions()).matrix
    flipped = counts[::-1].T
    labelled = np.r_[[np.r_[0, 97.5:-100:-5]], np.c_[0:360:5, flipped]]
    assert (open_table(save_matrix(tmp_path, labelled), FileOptions()).matrix == expected).all()
    options = FileOptions(layout="phase-rows,descending")
    assert (open_table(save_matrix(tmp_path, flipped), options).matrix == expected).all()


@pytest.mark.parametrize("layout", ["rows", "unipolar,bipolar", "segment-rows,unipolar"])
def test_invalid_layout_is_refused(layout):
    with pytest.raises(InputError, match="--layout"):
        FileOptions(layout=layout)


def test_split_pulse_list_is_joined(tmp_path):
    for part, values in {"A": PEAKS, "P": PHASES_DEG[:100], "Ti": TIMES_S}.items():
        np.savetxt(tmp_path / f"run-{part}.txt", values[None], "%.6E", "\t")
    (window,) = measure(tmp_path / "run-P.txt")
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS, rtol=1e-5)
    np.testing.assert_allclose(window.pulses.time_s, TIMES_S, rtol=1e-5)
    np.savetxt(tmp_path / "run-Ti.txt", TIMES_S[:99])
    with pytest.raises(InputError, match="each of the 100 pulses"):
        measure(tmp_path / "run-A.txt")


@pytest.mark.parametrize("header", ["phase,time,amplitude", "amplitude,phase,time"])
def test_swapped_time_column_is_refused(tmp_path, header):
    with pytest.raises(InputError, match=r"steps backwards .* swapped"):
        measure(save_matrix(tmp_path, np.c_[TIMES_S, PHASES_DEG[:100], PEAKS], header))


def test_list_sorted_by_phase_is_read_with_a_message(tmp_path, capsys):
    rows = np.c_[TIMES_S, PHASES_DEG[:100], PEAKS][np.argsort(PHASES_DEG[:100])]
    (window,) = measure(save_matrix(tmp_path, rows, "time,phase,amplitude"))
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS, rtol=1e-5)
    assert "steps backwards" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("segments/DataBusbar.mat", 50),
        ("segments/pulse_sequence.trc", 20),
        ("ntu/waveform.csv", 1000),
        ("rugged/motor-ch2-A.txt", 2000),
    ],
)
def test_real_capture_has_one_pulse_for_each_trigger(recordings, name, count):
    assert sum(len(window.pulses) for window in measure(recordings / name)) == count


def test_real_corona_matrix_has_its_largest_pulses_near_270_degrees(recordings):
    pattern = open_table(recordings / "corona-matrices/corona1_PRPD.csv", FileOptions()).matrix
    assert pattern[128 + 64 :].sum(axis=0).argmax() * 360 / 256 == pytest.approx(270, abs=20)
