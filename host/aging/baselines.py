"""Standard regressors on pattern statistics, against which the network is compared."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.aging.quantile_map import MagnitudeHistogram

_BASIC_STATISTIC_COUNT = 6
_MAX_PATTERNS = 1500
"""Larger campaigns are subsampled, because the time of an SVR fit is quadratic in this count."""
_EPSILON = 1e-6
"""Added to each bin, so that an empty half-cycle has finite statistics."""


class Baseline(NamedTuple):
    """The best configuration of one regressor."""

    validation_mae: float
    """The cross-validated MAE. The selection of the configuration biases it downwards."""
    regressor: Any
    """A scikit-learn estimator on all statistics, fitted to all specimens."""


def compute_pattern_statistics(
    pulses: MagnitudeHistogram, centre_deg: float
) -> NDArray[np.float64]:
    """Return 22 statistics of `pulses`, whose clusters are near `centre_deg` modulo 180°.

    The first six are the logarithms of the pulse rate and of the mean and 95 % magnitudes, the
    deviation of log magnitude, and the mean and deviation of phase. The others are the skewness and
    kurtosis of magnitude and phase, and the half-cycle differences and phase moments of each half.
    """
    column_count = pulses.counts.shape[1]
    first_column = round((centre_deg - 90) / 360 * column_count)
    first, second = np.hsplit(np.roll(pulses.counts, -first_column, axis=1) + _EPSILON, 2)
    phase_deg = np.linspace(-90, 90, column_count // 2)
    magnitudes = np.exp(pulses.log_magnitude)

    def describe_half(counts: NDArray[np.float64]) -> NDArray[np.float64]:
        rows, total = counts.sum(axis=1), counts.sum()
        _, log_std, *magnitude_shape = _compute_moments(pulses.log_magnitude, rows)
        q95 = np.interp(0.95 * total, np.cumsum(rows), pulses.log_magnitude + pulses.log_width / 2)
        levels = np.log(total / pulses.live_s), np.log(rows @ magnitudes / total), q95, log_std
        return np.array(
            [*levels, *_compute_moments(phase_deg, counts.sum(axis=0)), *magnitude_shape]
        )

    differences = (describe_half(first) - describe_half(second))[:8]
    charge_moments = _compute_moments(phase_deg, magnitudes @ (first + second))
    return np.concatenate([describe_half(first + second), differences, charge_moments])


def _compute_moments(values: NDArray[np.float64], counts: NDArray[np.float64]) -> list[float]:
    """Return the mean, standard deviation, skewness and kurtosis of a histogram."""
    weights = counts / counts.sum()
    mean = weights @ values
    std = np.sqrt(weights @ (values - mean) ** 2) + _EPSILON
    z = (values - mean) / std
    return [float(moment) for moment in (mean, std, weights @ z**3, weights @ z**4)]


def fit_baselines(
    statistics: NDArray[np.float64], labels: NDArray[np.float64], folds: NDArray[np.intp]
) -> dict[str, Baseline]:
    """Tune each regressor by cross-validation over `folds`, which has one fold ID per pattern."""
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    indices = np.unique(np.linspace(0, len(labels) - 1, _MAX_PATTERNS).round().astype(int))
    statistics, labels, split = (
        statistics[indices],
        labels[indices],
        PredefinedSplit(folds[indices]),
    )
    best: dict[str, Baseline] = {}
    for name, regressor in _generate_regressors():
        scores = np.clip(cross_val_predict(regressor, statistics, labels, cv=split), 0, 1)
        mae = float(np.abs(scores - labels).mean())
        if name not in best or mae < best[name].validation_mae:
            best[name] = Baseline(mae, regressor)
    for baseline in best.values():
        baseline.regressor.fit(statistics, labels)
    return best


def _generate_regressors() -> Iterator[tuple[str, Any]]:
    """Yield each configuration of each regressor, on the six basic statistics and on all."""
    from sklearn.ensemble import GradientBoostingRegressor
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, StandardScaler
    from sklearn.svm import SVR

    for count in _BASIC_STATISTIC_COUNT, 22:
        regressors = {
            "Ridge regression": [Ridge(alpha) for alpha in (1, 10, 100)],
            "SVR": [
                SVR(C=c, gamma=gamma / count, epsilon=0.05)
                for c, gamma in ((0.3, 0.1), (3, 0.1), (0.3, 0.3), (1, 1))
            ],
            "Gradient boosting": [
                GradientBoostingRegressor(subsample=0.5, max_features=0.4, random_state=0)
            ],
        }
        for name, configurations in regressors.items():
            for regressor in configurations:
                select = FunctionTransformer(lambda values, count=count: values[:, :count])
                yield name, make_pipeline(select, StandardScaler(), regressor)
