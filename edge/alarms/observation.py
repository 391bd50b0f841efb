"""The features of one window that the alarm rules compare with the baseline."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.alarms.edge_activity import EdgeActivity
from edge.alarms.phasors import PhasorSum
from edge.diagnosis.sources.classification import INTERFERENCE, UNKNOWN
from edge.diagnosis.sources.label_groups import get_label_group
from edge.formats.coincidence import Coincidence
from edge.formats.pattern import Pattern
from edge.formats.reading import Context, ContextValue, Reading

OVERALL_BAND = ""
"""The key of the operating band that includes every load, temperature and speed."""
SECTOR_COUNT = 16
"""The number of phase sectors in an observation's histogram."""

_MIN_SOURCE_FRACTION = 0.1
"""A source is ignored if it has fewer pulses than this fraction of the accepted count."""
_MIN_SOURCE_PULSES = 30
"""A source is ignored if it has fewer pulses than this."""
_MIN_LABEL_PROBABILITY = 0.7
"""A label with a lower probability is not compared with the baseline's labels."""
_LOG_LOAD_STEP = math.log(1.2)
"""A load band spans about the ±10 % within which IEC 60034-27-2 considers loads comparable."""
_TEMPERATURE_STEP_C = 10
"""A temperature band spans the ±5 °C within which the standard considers them comparable."""
_LOG_SPEED_STEP = _LOG_LOAD_STEP
_SPEED_KEY = "speed"
_MIN_AMBIGUOUS_HZ = 2
"""Fewer ambiguous pulses cannot change any check's result."""
_POISSON_SIGMAS = 3


@dataclass(frozen=True)
class Observation:
    """The features of one window. Magnitudes are in the reading's unit.

    `normalize_observation` converts `qm` and `rate_hz` to the baseline's supply frequency
    and threshold.
    """

    qm: float
    """The larger of Qm+ and Qm−, or `min_magnitude` below ten pulses per second."""
    has_qm: bool
    is_clipped: bool
    """Whether clipping makes `qm` a lower bound."""
    rate_hz: float
    exposure_s: float
    """The time in which `rate_hz` gives `pulse_count` pulses."""
    pulse_count: float
    """The number of pulses that `rate_hz` rests on."""
    rejected_hz: float
    min_magnitude: float
    """The smallest magnitude that is counted: the floor, or else the detection threshold."""
    pattern: Pattern | None
    """Without one, the phase features must not be compared."""
    phase_counts: NDArray[np.float64]
    """The pulse count of each phase sector, shape (SECTOR_COUNT,)."""
    phasors: PhasorSum
    discharge_labels: list[str]
    """The labels of the discharge sources that have enough pulses, whatever their probability."""
    confident_labels: list[str]
    """The label groups of those that also reach `_MIN_LABEL_PROBABILITY`."""
    unclassified_fraction: float
    band: str
    """The key of the operating band, or `OVERALL_BAND` if no operating condition is known."""
    combined_qm: float
    combined_rate_hz: float
    """These two include the cross-talk that other channels count."""
    is_ambiguous: bool
    """Whether many pulses could have been attributed to another channel, or to this one."""
    edges: EdgeActivity | None
    """The counts on a drive's switching edges, as measured. It is None without a drive."""
    visible_fraction: float = 1.0
    """The fraction of the baseline's pulses that this window's threshold would let through."""

    @property
    def is_comparable(self) -> bool:
        """Whether the pulse rate has a basis: the supply's cycles, or a drive's edges."""
        return self.edges.is_representative if self.edges else self.pattern is not None

    @property
    def rate_lower_bound_hz(self) -> float:
        """The pulse rate minus three standard deviations of Poisson counting noise."""
        return self.rate_hz * max(1 - _POISSON_SIGMAS / math.sqrt(max(self.pulse_count, 1)), 0)


def build_observation(reading: Reading, pattern: Pattern | None) -> Observation:
    """Return the features of a window that has a live time."""
    pulses, live_s = reading.pulses, reading.live_s or math.inf
    min_magnitude = max(pulses.floor or 0, pulses.threshold or 0)
    min_pulse_count = max(_MIN_SOURCE_FRACTION * pulses.count, _MIN_SOURCE_PULSES)
    discharges = [
        source
        for source in reading.sources
        if source.share * (pulses.count + pulses.rejected) >= min_pulse_count
        and source.label not in (UNKNOWN, INTERFERENCE)
        # The source model knows only sinusoidal supplies, and `edges` counts discharge on edges.
        and reading.inverter is None
    ]
    confident = (source for source in discharges if source.probability >= _MIN_LABEL_PROBABILITY)
    negative, positive = (
        pattern.counts.reshape(2, -1, BINS).sum(axis=1, dtype=np.uint32).astype(np.float64)
        if pattern
        else np.zeros((2, BINS))
    )
    shared = reading.coincidence or Coincidence()
    ambiguous_count = shared.ambiguous + shared.ambiguous_elsewhere
    # Qm stays positive, because the baseline takes its logarithm.
    qm = max(pulses.qm_pos or 0, pulses.qm_neg or 0, min_magnitude, 1e-30)
    return Observation(
        qm=qm,
        has_qm=bool(pulses.qm_pos or pulses.qm_neg),
        is_clipped=has_clipped_qm(reading),
        rate_hz=pulses.count / live_s,
        exposure_s=reading.live_s or 0,
        pulse_count=pulses.count,
        rejected_hz=pulses.rejected / live_s,
        min_magnitude=min_magnitude,
        pattern=pattern,
        phase_counts=(positive + negative).reshape(SECTOR_COUNT, -1).sum(axis=1),
        phasors=PhasorSum.from_columns(positive, negative),
        discharge_labels=[source.label for source in discharges],
        confident_labels=sorted({get_label_group(source.label) for source in confident}),
        unclassified_fraction=sum(s.share for s in reading.sources if s.label == UNKNOWN),
        combined_qm=max(shared.qm_with_crosstalk or 0, qm),
        combined_rate_hz=(pulses.count + shared.crosstalk) / live_s,
        is_ambiguous=ambiguous_count
        >= max(_MIN_AMBIGUOUS_HZ * live_s, _MIN_SOURCE_FRACTION * pulses.count),
        edges=EdgeActivity.from_reading(reading, pattern),
        band=_build_band_key(reading.context),
    )


def has_clipped_qm(reading: Reading) -> bool:
    """Return whether clipping makes Qm+ or Qm− a lower bound."""
    return bool(reading.pulses.clipped and {"qm_pos", "qm_neg"} & set(reading.pulses.lower_bounds))


def add_speed_to_band(band: str, speed_ratio: float) -> str:
    """Return the key of `band` at `speed_ratio` times the baseline's supply frequency."""
    step = round(math.log(speed_ratio) / _LOG_SPEED_STEP)
    return ", ".join(filter(None, (band, f"{_SPEED_KEY} {step}"))) if step else band


def has_load_or_temperature(band: str) -> bool:
    """Return whether the key `band` includes an operating condition other than the speed."""
    return band != OVERALL_BAND and not band.startswith(_SPEED_KEY)


def get_current_value(context_value: ContextValue) -> float | None:
    """Return the value of a load, temperature or humidity, or None if it is stale."""
    return None if context_value.stale else context_value.value


def _build_band_key(context: Context) -> str:
    # The keys are stored in baselines, so their format must not change.
    parts = []
    if (load := get_current_value(context.load)) is not None:
        parts.append(f"load {round(math.log(abs(load)) / _LOG_LOAD_STEP) if load else 'none'}")
    if (temperature := get_current_value(context.temperature)) is not None:
        parts.append(f"temperature {round(temperature / _TEMPERATURE_STEP_C)}")
    return ", ".join(parts)
