"""The starter model on what instruments record: noise, interference, matrices and arcs."""

from dataclasses import replace

import numpy as np
import pytest

import edge
from cext.pattern import count_pattern
from edge.acquisition.files.options import FileOptions
from edge.analysis import measure_file
from edge.config.meter import MeterSettings
from edge.diagnosis.reading import FixedModel, diagnose_measurement
from edge.diagnosis.sources.classification import classify_sources
from edge.diagnosis.sources.model import load_starter_source_model
from edge.formats.reading import Reading
from edge.measurement.summary import summarize_window
from edge.reporting.formatting import format_source_names
from harness.source_trials import predict_labels
from host.simulation.scenes import measure_as_pulse_list, simulate_discharge
from tests.support.source_patterns import (
    TEXTBOOK_PATTERNS,
    concatenate_lobes,
    draw_air_corona,
    draw_cavity,
)
from tests.support.windows import make_pulses, make_window

MODEL = load_starter_source_model()


def measure_lobes(lobes, reject_interference=True, **columns):
    phase_deg, magnitude = concatenate_lobes(lobes)
    pulses = make_pulses(magnitude, np.nan, phase_deg % 360, **columns)
    return summarize_window(make_window(), pulses, reject_interference=reject_interference)


def get_shares(measurement):
    estimates = classify_sources(measurement, MODEL)
    total = sum(estimate.count for estimate in estimates)
    return {estimate.label: estimate.count / total for estimate in estimates}


def measure_matrix_and_list(directory, phase_deg, magnitude, full_scale):
    np.save(directory / "matrix.npy", count_pattern(phase_deg, magnitude, full_scale))
    table, header = np.column_stack([phase_deg, magnitude]), "phase_deg,amplitude"
    np.savetxt(directory / "list.csv", table, "%.4f", ",", header=header, comments="")
    paths = directory / "matrix.npy", directory / "list.csv"
    return [next(iter(measure_file(path, FileOptions(), MeterSettings()))) for path in paths]


@pytest.mark.parametrize("bands_deg", [[(-50, 50)], [(190, 215)], [(140, 165), (320, 345)]])
def test_phase_locked_band_beside_corona_adds_no_label(bands_deg):
    rng = np.random.default_rng(0)
    count = 350 // len(bands_deg)
    bands = [(rng.uniform(*band, count), rng.normal(25, 1.5, count)) for band in bands_deg]
    shares = get_shares(measure_lobes(draw_air_corona(rng) + bands))
    assert shares.keys() - {"unknown", "interference"} == {"air_corona"}


def test_noise_band_is_not_counted_as_discharge_even_if_not_rejected():
    rng = np.random.default_rng(0)
    band = rng.uniform(0, 360, 1000), rng.normal(5, 0.5, 1000)
    shares = get_shares(measure_lobes([*draw_cavity(rng), band], reject_interference=False))
    assert shares == pytest.approx({"cavity": 0.5, "unknown": 0.5}, abs=0.1)


@pytest.mark.parametrize("label", TEXTBOOK_PATTERNS)
def test_unipolar_pattern_over_noise_has_same_main_label_as_matrix_and_as_list(tmp_path, label):
    rng = np.random.default_rng(0)
    phase_deg, magnitude = concatenate_lobes(TEXTBOOK_PATTERNS[label](rng))
    phase_deg = np.append(phase_deg % 360, rng.uniform(0, 360, 2000))
    magnitude = np.append(magnitude, np.quantile(magnitude, 0.05) * rng.normal(0.6, 0.07, 2000))
    matrix, pulse_list = measure_matrix_and_list(tmp_path, phase_deg, magnitude, magnitude.max())
    for shares in map(get_shares, (matrix, pulse_list)):
        assert next(each for each in shares if each not in ("unknown", "interference")) == label
    assert get_shares(matrix)[label] == pytest.approx(get_shares(pulse_list)[label], abs=0.05)
    assert matrix.summary.count == len(magnitude)


def test_real_corona_matrices_have_air_corona_over_noise(recordings):
    for path in sorted(recordings.glob("corona-matrices/*.csv")):
        (measurement,) = measure_file(path, FileOptions(), MeterSettings())
        assert list(get_shares(measurement))[:2] == ["unknown", "air_corona"]


def test_slow_pulses_get_no_label():
    lobes = draw_cavity(np.random.default_rng(0))
    for bandwidth_hz, expected in ((1e3, set()), (1e5, {"cavity"})):
        shape = {"bandwidth_hz": bandwidth_hz, "width_s": 0.5 / bandwidth_hz}
        assert predict_labels(measure_lobes(lobes, **shape), MODEL) == expected


def test_real_arcs_get_no_label(recordings):
    table = np.loadtxt(recordings / "with-reference/inclined-plane-arcs.csv", delimiter=",")
    for reference in ({"reference": table[:, 1]}, {"supply_hz": 50}):
        (reading,) = edge.analyze(table[:, 2], sample_rate_hz=5000, **reference)
        assert {source.label for source in reading.sources} <= {"unknown", "interference"}


def test_rejected_pulses_are_probably_interference_even_if_they_resemble_a_source():
    pulses = measure_lobes(draw_cavity(np.random.default_rng(0))).pulses
    measurement = summarize_window(make_window(), replace(pulses, rejected=~pulses.rejected))
    (estimate,) = classify_sources(measurement, MODEL)
    assert estimate.label == "interference"
    assert 0.7 < estimate.probability < 0.99


def test_reading_gives_both_labels_if_they_cannot_be_told_apart():
    rng, readings = np.random.default_rng(0), []
    for label in ["cavity", "multi_cavity"] * 12:
        scene = measure_as_pulse_list([simulate_discharge(label, 2, rng)], rng)
        readings.append(diagnose_measurement(scene.measurement, FixedModel(MODEL)).reading)
    ambiguous = [reading for reading in readings if reading.sources[0].alternatives]
    assert 0 < len(ambiguous) < len(readings) / 2
    for reading in ambiguous:
        assert reading.sources[0].label not in reading.sources[0].alternatives
        assert "(possibly " in format_source_names(reading.sources)
        assert Reading.model_validate_json(reading.model_dump_json()).sources == reading.sources
