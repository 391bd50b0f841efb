"""The second simulator follows the physics that it states, and its trials are scored correctly."""

import numpy as np
import pytest

from edge.diagnosis.sources.classification import SourceEstimate
from edge.formats.pulses import Pulses
from harness.calibration_trials import score_estimates
from harness.independent_recordings import Recording, accumulate_matrix, draw_recording
from harness.independent_sources import SOURCES, Gap


def test_gap_without_time_lag_matches_capacitive_model():
    # The applied field travels 4 × 5 per cycle. Each of the two reversals takes 1 + 0.5, and each
    # further discharge takes 0.5 plus an overshoot of up to one time step.
    gap = Gap(np.array([5.0]), np.ones(1), (1e6, 1e6), residual=0.5, scatter=0)
    _, amplitude = gap.simulate(np.random.default_rng(0), 100)
    assert np.abs(amplitude).sum() / 100 == pytest.approx(20 - 2 * 1.5, rel=0.05)
    assert 0.45 <= np.abs(amplitude).min() < np.abs(amplitude).max() < 0.7


@pytest.mark.parametrize(
    ("name", "low", "high"), [("cavity", 0.7, 1.4), ("slot", 1.5, 6), ("oil_corona", 0.1, 0.6)]
)
def test_half_cycle_asymmetry_matches_source(name, low, high):
    for seed in range(5):
        _, amplitude = SOURCES[name](np.random.default_rng(seed), 100)
        assert low < -amplitude[amplitude < 0].mean() / amplitude[amplitude > 0].mean() < high


def test_recordings_are_reproducible_and_matrix_keeps_all_pulses():
    for index in range(5):
        recording = draw_recording(0, index)
        assert np.array_equal(recording.pulses.amplitude, draw_recording(0, index).pulses.amplitude)
        assert accumulate_matrix(np.random.default_rng(0), recording).sum() == len(recording.pulses)


@pytest.mark.parametrize(
    ("counts", "expected_outcome", "expected_flags"),
    [
        ({"cavity": 100, "interference": 100}, "named", [True]),
        ({"unknown": 200}, "unknown", []),
        ({"slot": 100, "unknown": 100}, "missed", [False]),
        ({"floating": 20, "unknown": 180}, "unknown", [False]),
    ],
)
def test_scoring_uses_families_and_pulse_counts(counts, expected_outcome, expected_flags):
    pulses = Pulses.from_phase_and_amplitude(np.zeros(200), np.ones(200))
    names, indices = ["multi_cavity", "thyristor"], np.repeat([0, 1], 100)
    recording = Recording(pulses, names, indices, frozenset(), 1, 1)
    estimates = [SourceEstimate(label, 0.9, count, []) for label, count in counts.items()]
    trial = score_estimates(recording, estimates)
    assert trial.outcomes == {"multi_cavity": expected_outcome}
    assert [answer.is_right for answer in trial.answers] == expected_flags
