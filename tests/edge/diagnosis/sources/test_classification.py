"""The starter model on textbook patterns, simulated defects and real recordings."""

from itertools import combinations

import numpy as np
import pytest
from joblib import parallel_config

import edge
from edge.diagnosis.reading import FixedModel, diagnose_measurement
from edge.diagnosis.sources.classification import classify_clusters, classify_sources
from edge.diagnosis.sources.input_grid import PrpdPoints, build_input_grid
from edge.diagnosis.sources.model import MIN_PROBABILITY, load_starter_source_model
from edge.formats.pulses import Pulses
from edge.measurement.interference.rejection import Cluster
from edge.measurement.summary import summarize_window
from harness.source_trials import measure_real_recordings, predict_labels
from host.simulation.defects import DEFECTS
from host.simulation.scenes import (
    measure_as_pulse_list,
    measure_as_samples,
    simulate_discharge,
    simulate_interference,
)
from host.sources.simulated_data import create_simulated_generator
from host.sources.synthetic_unknowns import synthesize_unknown
from tests.support.source_patterns import (
    TEXTBOOK_PATTERNS,
    concatenate_lobes,
    draw_air_corona,
    draw_cavity,
    draw_lobe,
    draw_slot,
)
from tests.support.windows import make_pulses, make_window

MODEL = load_starter_source_model()


def classify_lobes(lobes, *, gain=1.0, shift_deg=0.0, clipped=False, **window_fields):
    """Return the `sources` of the reading for a pulse list that consists of `lobes`."""
    phase_deg, magnitude = concatenate_lobes(lobes)
    amplitude = gain * magnitude * np.where((phase_deg + 45) % 360 < 180, 1, -1)
    pulses = make_pulses(amplitude, np.nan, (phase_deg + shift_deg) % 360, clipped=clipped)
    measurement = summarize_window(make_window(**window_fields), pulses)
    return diagnose_measurement(measurement, FixedModel(MODEL)).reading.sources


@pytest.mark.parametrize("label", TEXTBOOK_PATTERNS)
@pytest.mark.parametrize("shift_deg", [-30, 0, 30, 180, 205])
def test_textbook_pattern_is_classified_at_any_gain_polarity_and_phase_error(label, shift_deg):
    lobes = TEXTBOOK_PATTERNS[label](np.random.default_rng(0))
    sources = classify_lobes(lobes, shift_deg=shift_deg)
    assert sources[0].label == label
    assert sources[0].share > 0.9
    assert classify_lobes(lobes, shift_deg=shift_deg, gain=-1024, supply_hz=400) == sources


@pytest.mark.parametrize("label", ["air_corona", "floating"])
def test_overlapping_sources_get_their_shares_in_pulse_list(label):
    rng = np.random.default_rng(1)
    sources = classify_lobes(draw_cavity(rng) + TEXTBOOK_PATTERNS[label](rng))
    shares = {source.label: source.share for source in sources}
    assert shares == pytest.approx({"cavity": 0.625, label: 0.375}, abs=0.1)


def test_two_pulse_shapes_are_classified_despite_interference():
    rng, correct_count = np.random.default_rng(0), 0
    for labels in [("cavity", "air_corona"), ("slot", "floating"), ("surface", "air_corona")] * 3:
        discharges = [simulate_discharge(label, 2, rng) for label in labels]
        scene = measure_as_samples([*discharges, simulate_interference("thyristor", rng)], rng)
        correct_count += len(set(labels) & predict_labels(scene.measurement, MODEL))
    assert correct_count >= 15


def test_new_simulated_specimens_are_classified():
    rng, is_correct = np.random.default_rng(0), []
    for label in list(DEFECTS) * 20:
        scene = measure_as_pulse_list([simulate_discharge(label, rng.uniform(1.2, 3), rng)], rng)
        is_correct.append(predict_labels(scene.measurement, MODEL) == {label})
    assert np.mean(is_correct) > 0.85


@pytest.mark.parametrize("count", [5, 20, 60, 300, 5000])
def test_noise_gets_no_discharge_label_even_if_not_rejected(count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        noise = rng.uniform(0, 360, count), rng.lognormal(0, rng.uniform(0.05, 1), count)
        sources = classify_lobes([noise], quality=("fixed_frequency",))
        assert {source.label for source in sources} <= {"unknown", "interference"}
        assert sum(source.share for source in sources) == pytest.approx(1, abs=1e-3)


def test_single_burst_is_not_classified_as_corona():
    ((phase_deg, magnitude),) = draw_air_corona(np.random.default_rng(0))
    phase_deg.sort()
    burst = make_pulses(magnitude, 0.5 + phase_deg / 360 / 50, phase_deg)
    assert predict_labels(summarize_window(make_window(), burst), MODEL) == set()


def test_clipped_pulses_are_not_classified_as_floating():
    cavity = draw_cavity(np.random.default_rng(0))
    lobes = [(phase_deg, np.full(500, 5.0)) for phase_deg, _ in cavity]
    assert [source.label for source in classify_lobes(lobes, clipped=True)] == ["unknown"]


def test_pulses_truncated_by_threshold_are_not_classified_as_floating():
    rng = np.random.default_rng(0)

    def classify_tail(phase_deg):
        return classify_lobes([(phase_deg, 10 + rng.exponential(0.6, len(phase_deg)))])

    for label in ["cavity", "floating"] * 10:
        sources = classify_tail(simulate_discharge(label, 2.5, rng).phase_deg)
        assert "floating" not in {source.label for source in sources}
    assert classify_tail(concatenate_lobes(draw_air_corona(rng)).phase_deg)[0].label == "air_corona"


def test_sources_are_withheld_without_phase_reference():
    signal = np.random.default_rng(0).normal(size=100_000)
    signal[::1000] = 50
    (reading,) = edge.analyze(signal, sample_rate_hz=1e6)
    assert reading.pulses.count > 90
    assert reading.sources == []
    assert "no phase" in reading.withheld["sources"]


def test_classification_is_invariant_to_reference_polarity_and_pulse_order():
    rng = np.random.default_rng(0)
    lobes = draw_slot(rng) + draw_air_corona(rng)
    expected = classify_lobes(lobes)
    assert {source.label for source in expected} >= {"slot", "air_corona"}
    for actual in (classify_lobes(lobes, shift_deg=180), classify_lobes(lobes[::-1])):
        assert [source.label for source in actual] == [source.label for source in expected]
        assert [[source.share, source.probability] for source in actual] == pytest.approx(
            np.array([[source.share, source.probability] for source in expected]), abs=0.005
        )


def test_recall_exceeds_80_percent_with_three_sources_in_pulse_list():
    rng, hits = np.random.default_rng(0), []
    for labels in list(combinations(list(DEFECTS)[1:], 3)) * 2:
        discharges = [simulate_discharge(label, 1.85, rng) for label in labels]
        scene = measure_as_pulse_list(discharges, rng)
        predicted = predict_labels(scene.measurement, MODEL)
        fractions = np.bincount(scene.series_index) / len(scene.series_index)
        for label, fraction in zip(labels, fractions, strict=True):
            if fraction >= 0.1:
                hits.append(label in predicted)
    assert np.mean(hits) > 0.8


def test_source_is_merged_when_split_across_clusters_by_magnitude():
    phase_deg, magnitude = concatenate_lobes(draw_slot(np.random.default_rng(0)))
    pulses = Pulses.from_phase_and_amplitude(phase_deg, magnitude)
    is_large = magnitude > np.median(magnitude)
    clusters = [Cluster(500, pulses[mask]) for mask in (is_large, ~is_large)]
    dominant = classify_clusters(clusters, MODEL)[0]
    assert dominant.label == "slot"
    assert dominant.count > 900


@pytest.mark.parametrize("centres_deg", [(20, 110), (30, 150, 270)])
def test_unphysical_lobe_positions_are_unknown(centres_deg):
    rng = np.random.default_rng(0)
    lobes = [draw_lobe(rng, centre, 6, rng.lognormal(0, 0.9, 400)) for centre in centres_deg]
    assert {source.label for source in classify_lobes(lobes)} <= {"unknown", "interference"}


def compute_unknown_fraction(classifier, sources):
    points = [source.points for source in sources]
    grids = [build_input_grid(PrpdPoints(phase % 360, magnitude)) for phase, magnitude in points]
    _, probabilities = classifier.predict_grids(grids)
    return np.mean(probabilities.max(axis=1) < MIN_PROBABILITY)


def test_synthetic_unknowns_are_rejected_and_known_sources_are_not():
    rng = np.random.default_rng(0)
    # Starting worker processes would take longer than simulating so few specimens.
    with parallel_config(backend="sequential"):
        generator = create_simulated_generator(list(DEFECTS), 15, seed=99)
    known = [generator.draw_source(index, 800, rng) for index in list(range(len(DEFECTS))) * 30]
    unknown = [synthesize_unknown(lobes, rng) for lobes in known]

    assert compute_unknown_fraction(MODEL.classifier, unknown) > 0.5
    assert compute_unknown_fraction(MODEL.classifier, known) < 0.05


def test_real_recordings_get_expected_labels(recordings):
    windows = measure_real_recordings(recordings)
    predicted = {name: predict_labels(window, MODEL) for name, window in windows.items()}
    assert predicted["southampton/Corona1"] == predicted["rugged/corona-ch1"] == {"air_corona"}
    assert predicted["southampton/Surface2"] == {"surface"}
    assert set() < predicted["rugged/motor-ch2"] <= {"cavity", "slot", "surface"}
    for name in ("rugged/corona-ch1", "rugged/motor-ch2"):
        assert classify_sources(windows[name], MODEL)[1].label == "interference"
    assert not any(labels for name, labels in predicted.items() if name.startswith("antenna"))
