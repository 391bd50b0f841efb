"""Training on right-censored specimens, which have not broken down.

The label of a censored pattern is an upper bound: its life fraction if the specimen had broken down
at its last pattern. The true labels of a specimen are these bounds times one unknown factor of at
most 1, which is estimated by expectation maximization.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from host.aging.teacher import LIFE_GRID, Samples, Teacher, fit_teacher

_ITERATION_COUNT = 2
_MAX_PATTERNS = 24
"""The number of a specimen's patterns from which its factor is estimated."""
_EFFECTIVE_PATTERNS = 8
"""Consecutive patterns are correlated, so a specimen has the weight of this many at most."""
_VALIDATION_FOLDS = 4
_MAX_ERROR_RATIO = 1.2
"""The censored specimens are not used if they raise the cross-validated MAE by this factor."""


def fit_censored_teacher(labelled: Samples, censored: Samples) -> Teacher:
    """Fit a teacher to both sets, which must not share a specimen ID."""
    teacher = fit_teacher(labelled)
    specimens = [
        censored.select_rows(censored.specimen_ids == i) for i in np.unique(censored.specimen_ids)
    ]
    for _ in range(_ITERATION_COUNT if specimens else 0):
        imputed = [s._replace(labels=s.labels * _estimate_factor(teacher, s)) for s in specimens]
        teacher = fit_teacher(Samples(*map(np.concatenate, zip(labelled, *imputed, strict=True))))
    return teacher


def is_censored_set_harmful(labelled: Samples, censored: Samples) -> bool:
    """Return whether `censored` raises the error on held-out specimens of `labelled`.

    It does if its specimens age differently, or were not new at a `time_s` of 0.
    """
    specimen_ids, ranks = np.unique(labelled.specimen_ids, return_inverse=True)
    if len(specimen_ids) < 3 or not len(censored.labels):
        return False
    folds = ranks % _VALIDATION_FOLDS
    errors = np.zeros(2)
    for fold in np.unique(folds):
        training, test = labelled.select_rows(folds != fold), labelled.select_rows(folds == fold)
        teachers = fit_teacher(training), fit_censored_teacher(training, censored)
        errors += [np.abs(t.predict_scores(test.features) - test.labels).sum() for t in teachers]
    return bool(errors[1] > _MAX_ERROR_RATIO * errors[0])


def _estimate_factor(teacher: Teacher, specimen: Samples) -> float:
    """Return the posterior mean of the life fraction at the last pattern of `specimen`."""
    step = -(-len(specimen.labels) // _MAX_PATTERNS)
    features, bounds = specimen.features[::step], specimen.labels[::step]
    residuals = features - teacher.interpolate_curve(LIFE_GRID[:, None] * bounds)
    means = residuals.mean(axis=1)
    # The offset is constant, so it affects the mean of the residuals but not their deviations.
    deviations = _compute_squared_distances(residuals - means[:, None], teacher.noise_covariance)
    distances = deviations.mean(axis=1) * min(len(bounds), _EFFECTIVE_PATTERNS)
    distances += _compute_squared_distances(means, teacher.covariances.mean(axis=0))
    return min(float(softmax(-distances / 2) @ LIFE_GRID), 1.0)


def _compute_squared_distances(
    vectors: NDArray[np.float64], covariance: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the squared Mahalanobis norms along the last axis of `vectors`."""
    return np.asarray((vectors @ np.linalg.inv(covariance) * vectors).sum(axis=-1))
