"""Causal filtering of a channel's aging scores, and estimation of its remaining life.

The filter assumes no typical lifetime, either in patterns or in time. Constant scores give a
constant tracked score, however many of them there are.
"""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from edge.formats.aging_bundle import Calibration, TrackingParameters

Z_90 = 1.645
"""The half-width of a 90 % normal interval, in standard deviations."""

_MAX_SCORES = 36
"""The number of scores that a track stores, which is at least three decay lengths."""
_SLOPE_SHRINKAGE = 3.0
"""A slope is halved when its square is this many times its variance."""
_CHANGE_POINT_SIGMAS = {2: 2.5, 3: 1.7}
"""By run length, the residual that all scores of a run must exceed, with one sign, at a change."""
_SCATTER_PRIOR_WEIGHT = 3
"""The model's scatter is a prior for the channel's, with the weight of this many differences."""
_MIN_SCATTER = 0.005
"""A lower bound on the scatter, so that the change-point limit stays positive."""
_REPLACEMENT_DROP = 0.4
"""Insulation does not recover, so a larger drop in score indicates a new winding or specimen."""
_NEW_SPECIMEN_PRIOR = 0.25
"""The prior probability that a channel has been monitored since its first discharge."""
_MAX_SPANS = 48
"""The number of spans that a trend stores, which bounds its serialized size."""
_MIN_SPANS = 8
"""No remaining life is estimated from fewer spans."""
_MIN_SCORE_INCREASE = 0.2
"""No remaining life is estimated until the fitted score has increased by this much."""
_MIN_SLOPE_SIGMAS = 4.0
"""No remaining life is estimated until the slope is this many times its standard error."""
_AGING_RATE_LOG_STD = 0.2
"""The assumed standard deviation of log(future aging rate / past aging rate)."""


class Span(NamedTuple):
    """The mean time and mean score of consecutive readings."""

    time_s: float
    score: float
    reading_count: int


class Trend(BaseModel):
    """A complete score history, compressed to a bounded number of spans."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    spans: tuple[Span, ...] = ()

    def add_score(self, time_s: float, score: float) -> Self:
        """Return a copy that includes `score`. Beyond `_MAX_SPANS`, the closest two spans merge."""
        # The clock can go backwards, as on a board that boots without network time.
        if self.spans and time_s <= self.spans[-1].time_s:
            return self
        spans = [*self.spans, Span(time_s, score, reading_count=1)]
        if len(spans) > _MAX_SPANS:
            index = min(range(_MAX_SPANS), key=lambda i: spans[i + 1].time_s - spans[i].time_s)
            spans[index : index + 2] = [_merge_spans(spans[index], spans[index + 1])]
        return self.model_copy(update={"spans": tuple(spans)})

    def estimate_remaining_life_s(
        self, score: float, half_width: float
    ) -> tuple[float, float] | None:
        """Return the minimum and maximum plausible time to breakdown, in seconds.

        The trend is extrapolated linearly from the current `score` ± `half_width`. The result is
        None until the score has increased significantly.
        """
        if len(self.spans) < _MIN_SPANS:
            return None
        time_s, scores, _ = np.array(self.spans).T
        time_s -= time_s.mean()
        sum_of_squares = time_s @ time_s
        slope = time_s @ scores / sum_of_squares
        residuals = scores - scores.mean() - slope * time_s
        slope_error = math.sqrt(residuals @ residuals / (len(scores) - 2) / sum_of_squares)
        if slope * np.ptp(time_s) < _MIN_SCORE_INCREASE or slope < _MIN_SLOPE_SIGMAS * slope_error:
            return None
        rate_factor = math.exp(Z_90 * math.hypot(slope_error / slope, _AGING_RATE_LOG_STD))
        min_s = max(1 - score - half_width, 0) / (slope * rate_factor)
        max_s = min(1 - score + half_width, 1) * rate_factor / slope
        return float(min_s), float(max_s)


class Track(BaseModel):
    """The filter state of one channel. Its size is bounded, and it is stored as JSON."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    model: str
    """The name of the model that produced the scores."""
    scores: tuple[float, ...] = ()
    """The most recent scores since the last change point."""
    baseline: tuple[float, ...] = ()
    """The initial-state indices of the first patterns."""
    trend: Trend = Trend()


def update_track(
    track: Track,
    score: float,
    calibration: Calibration,
    initial_state_index: float | None = None,
    time_s: float | None = None,
) -> tuple[float, Track]:
    """Add a score to a channel's track.

    Parameters
    ----------
    track : Track
        The state after the previous score.
    score : float
        The score of one pattern, in [0, 1].
    calibration : Calibration
        The calibration of the model that produced `score`.
    initial_state_index : float, optional
        The pattern's initial-state index, which is used to correct the specimen's bias.
    time_s : float, optional
        The pattern's time in seconds. It affects only `Track.trend`.

    Returns
    -------
    tracked_score : float
        The filtered score, in [0, 1].
    track : Track
        The new state.
    """
    scores = (*track.scores, score)[-_MAX_SCORES:]
    baseline, trend, parameters = track.baseline, track.trend, calibration.tracking
    if run_length := _count_scores_since_change(scores, calibration):
        previous_level, _ = _fit_line(scores[:-run_length], calibration)
        scores = scores[-run_length:]
        if previous_level - max(scores) > _REPLACEMENT_DROP:
            baseline, trend = (), Trend()
    if initial_state_index is not None and len(baseline) < parameters.baseline_patterns:
        baseline = (*baseline, initial_state_index)
    if time_s is not None:
        trend = trend.add_score(time_s, score)

    level, _ = _fit_line(scores, calibration)
    level = min(max(level, 0.0), 1.0)
    if baseline and calibration.initial_state:
        initial_index = sum(baseline) / len(baseline)
        level -= _estimate_bias(initial_index, calibration.initial_state.std, level, parameters)
    track = Track(model=track.model, scores=scores, baseline=baseline, trend=trend)
    return min(max(level, 0.0), 1.0), track


def _fit_line(scores: tuple[float, ...], calibration: Calibration) -> tuple[float, float]:
    """Return the final value and the non-negative slope of an exponentially weighted line fit."""
    steps = np.arange(1 - len(scores), 1)
    weights = np.exp(steps / calibration.tracking.decay_length)
    mean_step = weights @ steps / weights.sum()
    leverage = weights * (steps - mean_step)
    slope = 0.0
    if (covariance := leverage @ scores) > 0:
        # Shrink towards 0 a slope that the scatter alone could have produced.
        shrinkage = _SLOPE_SHRINKAGE * calibration.scatter**2 * (leverage @ leverage)
        slope = covariance / (leverage @ steps) * covariance**2 / (covariance**2 + shrinkage)
    return float(weights @ scores / weights.sum() - slope * mean_step), float(slope)


def _count_scores_since_change(scores: tuple[float, ...], calibration: Calibration) -> int:
    """Return the number of scores after a change point at the end of `scores`, or 0 if none."""
    for run_length, sigmas in _CHANGE_POINT_SIGMAS.items():
        if not (previous := scores[:-run_length]):
            break
        differences = np.diff(previous)
        prior_sum_of_squares = _SCATTER_PRIOR_WEIGHT * calibration.scatter**2
        sum_of_squares = prior_sum_of_squares + differences @ differences / 2
        variance = sum_of_squares / (_SCATTER_PRIOR_WEIGHT + len(differences))
        limit = sigmas * max(np.sqrt(variance), _MIN_SCATTER)
        level, slope = _fit_line(previous, calibration)
        residuals = np.array(scores[-run_length:]) - level - slope * np.arange(1, run_length + 1)
        if residuals.min() > limit or residuals.max() < -limit:
            return run_length
    return 0


def _estimate_bias(
    initial_index: float, offset_std: float, level: float, parameters: TrackingParameters
) -> float:
    """Estimate by how much the model overestimates this specimen's score at `level`.

    `initial_index` is the sum of the specimen's age when monitoring began and its individual
    offset, whose standard deviation is `offset_std`. Age is never negative, so a negative index
    implies a negative offset, which persists. A large index is more probably due to age.
    """
    z = max(initial_index / offset_std, -3.0)
    pdf, cdf = NormalDist().pdf(z), NormalDist().cdf(z)
    new_weight = _NEW_SPECIMEN_PRIOR * pdf / offset_std
    aged_weight = (1 - _NEW_SPECIMEN_PRIOR) * cdf
    offset_z = (new_weight * z - aged_weight * pdf / cdf) / (new_weight + aged_weight)
    # Scores saturate near 0 for any offset, and a score near breakdown must not be reduced.
    taper = min(1.0, level / parameters.taper_level) * (1 - level if offset_z > 0 else 1)
    return parameters.offset_persistence * offset_z * offset_std * taper


def _merge_spans(first: Span, second: Span) -> Span:
    reading_count = first.reading_count + second.reading_count
    weight = second.reading_count / reading_count
    time_s = first.time_s + weight * (second.time_s - first.time_s)
    return Span(time_s, first.score + weight * (second.score - first.score), reading_count)
