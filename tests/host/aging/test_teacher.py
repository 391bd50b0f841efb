"""The random-effects model and its use of censored specimens, on features with a known optimum."""

import numpy as np
import pytest

from host.aging.censoring import fit_censored_teacher, is_censored_set_harmful
from host.aging.teacher import Samples, fit_teacher

SLOPES = np.r_[1.0, -1.0, 1.0, np.zeros(9)]
OFFSET_STDS = np.r_[0.05, 0.2, 0.4, np.full(9, 0.2)]
NOISE_STD = 0.05


def draw_samples(specimen_count, seed, end_life=1.0, start_life=0.0):
    """Return samples whose labels run from 0 to 1 while life runs from start to end."""
    rng = np.random.default_rng(seed)
    specimen_ids = np.repeat(np.arange(specimen_count), 20)
    labels = np.tile(np.linspace(0, 1, 20), specimen_count)
    life = start_life + labels * (end_life - start_life)
    offsets = rng.normal(0, OFFSET_STDS, (specimen_count, len(SLOPES)))[specimen_ids]
    features = life[:, None] * SLOPES + rng.normal(offsets, NOISE_STD)
    return Samples(features, labels, specimen_ids + 1000 * seed)


def compute_test_mae(teacher):
    samples = draw_samples(100, seed=99)
    return np.abs(teacher.predict_scores(samples.features) - samples.labels).mean()


def test_teacher_of_nine_specimens_is_near_optimal_linear_estimate():
    optimal_std = (SLOPES**2 / (OFFSET_STDS**2 + NOISE_STD**2)).sum() ** -0.5
    maes = [compute_test_mae(fit_teacher(draw_samples(9, seed))) for seed in range(5)]
    assert np.mean(maes) < 1.15 * optimal_std * np.sqrt(2 / np.pi)


def test_censored_specimens_reduce_error():
    ratios = []
    for seed in range(5):
        labelled, censored = draw_samples(3, seed), draw_samples(12, seed + 10, end_life=0.4)
        teachers = fit_censored_teacher(labelled, censored), fit_teacher(labelled)
        ratios.append(np.divide(*map(compute_test_mae, teachers)))
    assert np.mean(ratios) < 0.85


@pytest.mark.parametrize(("start_life", "expected"), [(0, False), (0.5, True)])
def test_censored_specimens_that_were_not_new_are_harmful(start_life, expected):
    censored = draw_samples(30, seed=1, start_life=start_life, end_life=start_life + 0.4)
    assert is_censored_set_harmful(draw_samples(8, seed=0), censored) is expected


@pytest.mark.parametrize("constant", ["features", "labels"])
def test_teacher_of_constant_data_gives_finite_scores(constant):
    samples = draw_samples(3, seed=0)
    samples = samples._replace(**{constant: np.full_like(getattr(samples, constant), 0.5)})
    assert fit_teacher(samples).predict_scores(samples.features) == pytest.approx(0.5, abs=0.01)
