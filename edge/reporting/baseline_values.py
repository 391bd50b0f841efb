"""The baseline figures that alarms use, alike for the report and the web UI."""

import math
from typing import NamedTuple

from edge.alarms.baseline import Baseline
from edge.alarms.comparison import AGING_RATE_FACTOR, BaselineComparison
from edge.alarms.normalization import normalize_observation
from edge.alarms.observation import build_observation
from edge.formats.pattern import Pattern
from edge.formats.reading import Reading

_MIN_BAND_DIFFERENCE = 0.001
"""A smaller relative difference does not show in three significant digits."""
_FALLING_QM_FACTOR = 0.9
"""Qm varies by about a tenth between windows, so a smaller fall is not remarked on."""
_AGING_REMARK = (
    "Qm is below the baseline while the pulse rate is above it. This is not a recovery: aging "
    "enamel produces more and smaller pulses."
)


class BaselineValues(NamedTuple):
    """The baseline of one reading."""

    qm: float
    band_qm: float | None
    """The baseline Qm at the reading's load, temperature and speed, if that differs from `qm`."""
    rate_hz: float
    """The baseline pulse rate, converted to the reading's speed and carrier."""
    qm_ratio: float | None
    """The reading's larger Qm, relative to `band_qm` or else `qm`."""
    remark: str | None
    """The explanation of a comparison that could be misread as an improvement."""


def compute_baseline_values(
    reading: Reading, pattern: Pattern | None, baseline: Baseline
) -> BaselineValues | None:
    """Return the figures of `baseline` that apply to `reading`, or None if it is incomplete."""
    if not baseline.overall.is_complete:
        return None
    observation, overall = build_observation(reading, pattern), baseline.overall
    comparison = BaselineComparison(baseline, reading, normalize_observation(observation, baseline))
    level, _ = comparison.select_levels()[0]
    rate_hz = level.rate_hz * baseline.compute_rate_ratio(observation, reading.supply_hz)
    qm_ratio = observation.qm / level.qm if observation.has_qm else None
    is_more_active = (reading.pulses.rate_hz or 0) >= AGING_RATE_FACTOR * rate_hz
    is_aging = is_more_active and qm_ratio is not None and qm_ratio < _FALLING_QM_FACTOR
    band_qm = None if math.isclose(level.qm, overall.qm, rel_tol=_MIN_BAND_DIFFERENCE) else level.qm
    return BaselineValues(
        overall.qm, band_qm, rate_hz, qm_ratio, _AGING_REMARK if is_aging else None
    )
