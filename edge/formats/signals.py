"""The exported signals. Modbus, the relays, OPC UA, Prometheus and the JSON API adapt these.

A value of bad quality is None, so that no interface can present it as zero or as healthy.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import Literal, NamedTuple

from edge.formats.alarm import Alarm
from edge.formats.faults import FAULT_MESSAGES, Fault
from edge.formats.quality import QualityFlag
from edge.formats.reading import ContextValue, Reading

_MAX_MISSED_WINDOWS = 3
"""A reading is stale after this many acquisition periods, plus `GRACE_PERIOD_S`."""
GRACE_PERIOD_S = 30.0
"""Added to the timeout, so that short periods do not make it too strict."""
_DEFAULT_PERIOD_S = 10.0
"""The acquisition period to assume if it is unknown."""
_DEFAULT_FULL_SCALE = 1000.0
"""The upper end of a magnitude's range until a reading states its pattern full scale."""


class Quality(StrEnum):
    """Whether a value can be used. An uncertain value exists, and a bad one does not."""

    GOOD = auto()
    UNCERTAIN = auto()
    BAD = auto()


class QualityReason(IntEnum):
    """The cause of a quality. The numbers are public: Modbus status words contain them."""

    NO_READING = 0
    """There is no reading yet. It is 0 so that a register that was never read is not good."""
    GOOD = 1
    LOWER_BOUND = 100
    SENSOR_DEGRADED = 101
    REFERENCE_FAULT = 102
    SAMPLES_LOST = 103
    POOR_SENSITIVITY = 104
    NOT_EVALUATED = 105
    """An alarm is active, and a fault prevents its evaluation."""
    OFFLINE = 200
    STALE = 201
    DEVICE_FAILURE = 202
    SENSOR_FAILURE = 203
    MOTOR_STOPPED = 204
    CONDITION_UNKNOWN = 205
    WITHHELD = 206
    TOO_FEW_PULSES = 207
    """There is no Qm, which is normal for a motor without discharge."""
    NOT_APPLICABLE = 208
    """The installation lacks the signal, such as a drive's on a motor without a drive."""

    @property
    def quality(self) -> Quality:
        if self is QualityReason.GOOD:
            return Quality.GOOD
        is_uncertain = QualityReason.LOWER_BOUND <= self < QualityReason.OFFLINE
        return Quality.UNCERTAIN if is_uncertain else Quality.BAD

    @property
    def label(self) -> str:
        """The name for text formats, such as `lower_bound`."""
        return self.name.lower()


class ConditionCode(IntEnum):
    """The values of the signal `condition`. An unknown condition has bad quality instead."""

    OK = 1
    WATCH = 2
    ACT = 3


class MonitorHealth(IntEnum):
    """The state of the monitor, not of the motor, with the numbers of OPC UA for NAMUR NE 107."""

    NORMAL = 0
    FAILURE = 1
    CHECK_FUNCTION = 2
    OFF_SPEC = 3
    MAINTENANCE_REQUIRED = 4


class SignalValue(NamedTuple):
    """The state of one signal of one channel."""

    value: float | None
    """It is None if and only if the quality is bad. `condition` and the counts are integers."""
    reason: QualityReason
    message: str = ""
    """The explanation of `reason`, for display. It is empty if the quality is good."""
    age_s: float | None = None
    """The age of the reading, or None if there is no reading."""

    @property
    def quality(self) -> Quality:
        return self.reason.quality


@dataclass(frozen=True)
class Signal:
    """The definition of one exported signal."""

    name: str
    kind: Literal["state", "magnitude", "discharge", "reference", "context"]
    """A sensor fault affects a `magnitude` and a `discharge` signal. A `state` is an integer."""
    path: str | None
    """The dotted path of the value in a reading. A `state` has none."""
    unit: str | None
    """None for a pure number, a magnitude (see `get_unit`), or a context in the plant's unit."""
    limits: tuple[float, float] | None
    """The normal range, which is for scaling displays. None for a magnitude (see `get_range`)."""
    description: str

    def get_unit(self, reading: Reading | None) -> str | None:
        """Return the unit. A magnitude has that of `reading`: mV, or pC with a calibration."""
        return reading.unit if reading and self.kind == "magnitude" else self.unit

    def get_range(self, reading: Reading | None) -> tuple[float, float]:
        """Return the normal range. A value outside it is still valid."""
        full_scale = reading.pulses.full_scale if reading else None
        return self.limits or (0, full_scale or _DEFAULT_FULL_SCALE)


# fmt: off
SIGNALS = (
    Signal("condition", "state", None, None, (1, 3),
           "The condition of the insulation: 1 is OK, 2 is Watch and 3 is Act."),
    Signal("active_alarms", "state", None, None, (0, 10),
           "The number of active alarms."),
    Signal("unacknowledged_alarms", "state", None, None, (0, 10),
           "The number of active alarms that are not acknowledged."),
    Signal("qm_pos", "magnitude", "pulses.qm_pos", None, None,
           "Qm+: the magnitude that positive pulses reach at a rate of 10 per second."),
    Signal("qm_neg", "magnitude", "pulses.qm_neg", None, None,
           "Qm-: the magnitude that negative pulses reach at a rate of 10 per second."),
    Signal("nqn_pos", "magnitude", "pulses.nqn_pos", None, None,
           "NQN+: the area under log10(rate) against magnitude, for positive pulses."),
    Signal("nqn_neg", "magnitude", "pulses.nqn_neg", None, None,
           "NQN-: the area under log10(rate) against magnitude, for negative pulses."),
    Signal("pulse_rate", "discharge", "pulses.rate_hz", "Hz", (0, 10_000),
           "The accepted pulses per second."),
    Signal("repeating_magnitude", "magnitude", "pulses.repeating_magnitude", None, None,
           "The largest repeatedly occurring magnitude."),
    Signal("detection_threshold", "magnitude", "pulses.threshold", None, None,
           "The smallest magnitude that is detected. It follows the noise."),
    Signal("aging_score", "discharge", "aging.tracked", None, (0, 1),
           "The tracked aging score: 0 at the first discharge and 1 at breakdown."),
    Signal("edge_probability", "discharge", "inverter.probability", None, (0, 1),
           "The fraction of a drive's switching edges that a discharge follows."),
    Signal("edge_sensitivity", "magnitude", "inverter.sensitivity", None, None,
           "The smallest discharge that would be seen on a drive's switching edge."),
    Signal("supply_frequency", "reference", "supply_hz", "Hz", (0, 400),
           "The frequency of the motor's supply."),
    Signal("voltage", "reference", "voltage_v", "V", (0, 15_000),
           "The RMS voltage from the winding to earth."),
    Signal("load", "context", "context.load", None, (0, 150),
           "The load, in the unit in which the plant publishes it."),
    Signal("temperature", "context", "context.temperature", None, (-40, 200),
           "The temperature, in the unit in which the plant publishes it."),
    Signal("humidity", "context", "context.humidity", None, (0, 100),
           "The humidity, in the unit in which the plant publishes it."),
)
# fmt: on
"""The signals of each channel. Modbus addresses follow this order, so only append to it."""

_FAULT_EFFECTS: dict[Fault, tuple[QualityReason, MonitorHealth]] = {
    "no_scope": (QualityReason.DEVICE_FAILURE, MonitorHealth.FAILURE),
    "sensor_dead": (QualityReason.SENSOR_FAILURE, MonitorHealth.FAILURE),
    "motor_stopped": (QualityReason.MOTOR_STOPPED, MonitorHealth.NORMAL),
    "sensor_dropout": (QualityReason.SENSOR_DEGRADED, MonitorHealth.OFF_SPEC),
    "sensor_gain": (QualityReason.SENSOR_DEGRADED, MonitorHealth.OFF_SPEC),
    "pulses_lost": (QualityReason.SENSOR_DEGRADED, MonitorHealth.OFF_SPEC),
    "edges_lost": (QualityReason.SENSOR_DEGRADED, MonitorHealth.OFF_SPEC),
    "edges_shrunk": (QualityReason.SENSOR_DEGRADED, MonitorHealth.OFF_SPEC),
    "no_reference": (QualityReason.REFERENCE_FAULT, MonitorHealth.OFF_SPEC),
    "wrong_reference": (QualityReason.REFERENCE_FAULT, MonitorHealth.OFF_SPEC),
    "samples_lost": (QualityReason.SAMPLES_LOST, MonitorHealth.OFF_SPEC),
    "noise": (QualityReason.POOR_SENSITIVITY, MonitorHealth.OFF_SPEC),
    "edges": (QualityReason.POOR_SENSITIVITY, MonitorHealth.OFF_SPEC),
    "clipping": (QualityReason.LOWER_BOUND, MonitorHealth.OFF_SPEC),
    "clock_unset": (QualityReason.GOOD, MonitorHealth.MAINTENANCE_REQUIRED),
    "disk_nearly_full": (QualityReason.GOOD, MonitorHealth.MAINTENANCE_REQUIRED),
    "broker_refusing": (QualityReason.GOOD, MonitorHealth.MAINTENANCE_REQUIRED),
}
"""The effect of each fault on the discharge signals and on the monitor, most severe first."""
_HEALTH_PRIORITY = (
    MonitorHealth.FAILURE,
    MonitorHealth.OFF_SPEC,
    MonitorHealth.MAINTENANCE_REQUIRED,
)
_CONDITION_CODES = {code.name.lower(): code for code in ConditionCode}
_CLIPPING_DEPENDENT_SIGNALS = ("nqn_pos", "nqn_neg", "aging_score")
"""Clipping can affect these, although `PulseSummary.lower_bounds` never lists them."""
_SENSITIVITY_SIGNALS = ("detection_threshold", "edge_sensitivity")
"""These measure the sensitivity, so they remain accurate when it is poor."""

type _Result = tuple[float | None, QualityReason, str]


def compute_reading_timeout_s(period_s: float | None) -> float:
    """Return the age above which a reading is stale, if windows start every `period_s`."""
    return _MAX_MISSED_WINDOWS * (period_s or _DEFAULT_PERIOD_S) + GRACE_PERIOD_S


def evaluate_signals(
    reading: Reading | None,
    alarms: Sequence[Alarm],
    *,
    age_s: float | None,
    timeout_s: float,
    is_online: bool,
) -> dict[str, SignalValue]:
    """Return the state of each of `SIGNALS` for one channel, by name and in their order.

    Parameters
    ----------
    reading
        The channel's latest reading, if it has any. Its `origin` marks simulated data.
    alarms
        The channel's active alarms.
    age_s, timeout_s
        The reading's age, and the result of `compute_reading_timeout_s`.
    is_online
        Whether the appliance is running and still monitors this motor.
    """
    if not is_online:
        reason, message = QualityReason.OFFLINE, "the appliance is not monitoring the motor"
    elif reading is None or age_s is None:
        reason, message = QualityReason.NO_READING, "there is no reading yet"
    elif age_s > timeout_s:
        reason, message = QualityReason.STALE, f"there has been no reading for {timeout_s:g} s"
    else:
        faults = [fault for fault in _FAULT_EFFECTS if fault in reading.faults]
        results = _evaluate_states(reading, alarms, faults)
        results |= {s.name: _evaluate_quantity(s, reading, faults) for s in SIGNALS if s.path}
        return {signal.name: SignalValue(*results[signal.name], age_s) for signal in SIGNALS}
    value = SignalValue(None, reason, message, age_s if reading else None)
    return {signal.name: value for signal in SIGNALS}


def combine_conditions(conditions: Iterable[SignalValue]) -> SignalValue:
    """Return a motor's `condition` from its channels'. It is OK only if all of them are."""

    def rank_condition(condition: SignalValue) -> tuple[float, bool]:
        # An unknown condition lies between OK and Watch.
        return condition.value or ConditionCode.OK + 0.5, condition.quality is Quality.GOOD

    no_reading = SignalValue(None, QualityReason.NO_READING, "there is no reading yet")
    return max(conditions, key=rank_condition, default=no_reading)


def assess_monitor_health(faults: Collection[Fault], *, is_measuring: bool) -> MonitorHealth:
    """Return the monitor's health. `is_measuring` is whether it has current readings."""
    if not is_measuring:
        return MonitorHealth.FAILURE
    states = {_FAULT_EFFECTS[fault][1] for fault in faults}
    return next((state for state in _HEALTH_PRIORITY if state in states), MonitorHealth.NORMAL)


def _evaluate_states(
    reading: Reading, alarms: Sequence[Alarm], faults: list[Fault]
) -> dict[str, _Result]:
    """Return the condition and the alarm counts. A count of 0 needs the evidence that OK needs."""
    states = [reading.condition.state, *(alarm.severity for alarm in alarms)]
    code = max((_CONDITION_CODES[state] for state in states if state != "unknown"), default=None)
    reason, message = QualityReason.GOOD, ""
    if faults and (reason := _FAULT_EFFECTS[faults[0]][0]) is not QualityReason.GOOD:
        message = FAULT_MESSAGES[faults[0]]
        code = None if code is ConditionCode.OK else code
    is_bad = reason.quality is Quality.BAD
    if code is None and not is_bad:
        reason, message = QualityReason.CONDITION_UNKNOWN, reading.condition.reason
    elif code is not None and is_bad:
        reason = QualityReason.NOT_EVALUATED
    values = {
        "condition": code,
        "active_alarms": len(alarms),
        "unacknowledged_alarms": sum(not alarm.acknowledged for alarm in alarms),
    }
    return {name: (code and value, reason, message) for name, value in values.items()}


def _evaluate_quantity(signal: Signal, reading: Reading, faults: list[Fault]) -> _Result:
    section, _, field = (signal.path or "").rpartition(".")
    value = getattr(getattr(reading, section) if section else reading, field, None)
    if isinstance(value, ContextValue):
        if value.value is None:
            return None, QualityReason.NOT_APPLICABLE, "the plant has not published this value"
        if value.stale:
            return None, QualityReason.STALE, "the plant's last value has expired"
        return value.value, QualityReason.GOOD, ""
    reason, message = _find_fault_effect(signal, faults)
    if reason.quality is Quality.BAD:
        return None, reason, message
    if value is None:
        return None, *_explain_missing_value(signal, reading)
    is_piled_up = field == "rate_hz" and QualityFlag.PILE_UP in reading.quality
    if field in reading.pulses.lower_bounds or is_piled_up:
        return value, QualityReason.LOWER_BOUND, "the true value is at least this large"
    check = reading.checks.get("sensitivity")
    is_masked = check is not None and check.status != "passed"
    if is_masked and reason is QualityReason.GOOD and _depends_on_sensitivity(signal):
        return value, QualityReason.POOR_SENSITIVITY, "switching edges may mask discharges"
    return value, reason, message


def _depends_on_sensitivity(signal: Signal) -> bool:
    return signal.kind != "reference" and signal.name not in _SENSITIVITY_SIGNALS


def _find_fault_effect(signal: Signal, faults: list[Fault]) -> tuple[QualityReason, str]:
    """Return the reason and the message of the first of `faults` that affects `signal`."""
    for fault in faults:
        match reason := _FAULT_EFFECTS[fault][0]:
            case QualityReason.DEVICE_FAILURE | QualityReason.MOTOR_STOPPED:
                is_affected = True
            case QualityReason.REFERENCE_FAULT:
                is_affected = signal.name not in _SENSITIVITY_SIGNALS
            case QualityReason.LOWER_BOUND:
                is_affected = signal.name in _CLIPPING_DEPENDENT_SIGNALS
            case QualityReason.POOR_SENSITIVITY:
                is_affected = _depends_on_sensitivity(signal)
            case _:
                is_affected = signal.kind != "reference" and reason is not QualityReason.GOOD
        if is_affected:
            return reason, FAULT_MESSAGES[fault]
    return QualityReason.GOOD, ""


def _explain_missing_value(signal: Signal, reading: Reading) -> tuple[QualityReason, str]:
    path = signal.path or ""
    message = reading.aging.withheld if path.startswith("aging.") else reading.withheld.get(path)
    if signal.name in ("qm_pos", "qm_neg") and reading.pulses.rate_hz is not None:
        return QualityReason.TOO_FEW_PULSES, message or "there are too few pulses for a Qm"
    if message:
        return QualityReason.WITHHELD, message
    return QualityReason.NOT_APPLICABLE, "this installation does not measure it"
