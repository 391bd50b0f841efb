"""The exported signals of each motor, for OPC UA, notifications, Prometheus and the JSON API."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from edge.formats.faults import Fault
from edge.formats.reading import Condition, Reading
from edge.formats.signals import (
    ConditionCode,
    MonitorHealth,
    QualityReason,
    SignalValue,
    assess_monitor_health,
    combine_conditions,
    evaluate_signals,
)
from host.fleet.loader import load_ranked_motors
from host.fleet.motor import STATE_RANKS, Motor
from host.store.collectors import CollectorState, load_collector_state
from host.store.database import Store


class ChannelSignals(NamedTuple):
    """The signals of one channel."""

    name: str
    reading: Reading | None
    """The latest reading, for units and ranges. It can be stale, so export only `values`."""
    values: dict[str, SignalValue]
    """The state of each of `SIGNALS`, by name."""


@dataclass
class MotorSignals:
    """The signals of one row of the overview. They are evaluated on first use."""

    motor: Motor
    """The names, the active alarms and the page's state, which ignores `collector`."""
    collector: CollectorState

    @property
    def is_measuring(self) -> bool:
        """Whether current readings are arriving."""
        return not (self.collector.error or self.motor.is_silent) and bool(self.motor.readings)

    @property
    def state(self) -> str:
        """The page's state, except that a motor is silent while no collector is receiving."""
        return "silent" if self.collector.error and self.motor.state != "act" else self.motor.state

    def has_state(self, state: str) -> bool:
        """Return whether the motor counts for `state`. It can be both `act` and `silent`."""
        if self.collector.error:
            return state in ("silent", self.state)
        return self.motor.has_state(state)

    @property
    def reason(self) -> str:
        """The explanation of `state`."""
        if error := self.collector.error:
            return f"The fleet store is not being updated: {error.rstrip('.')}."
        return self.motor.reason

    @property
    def age_s(self) -> float | None:
        """The age of the latest reading of any channel."""
        return self._compute_age_s(self.motor.measured_ms)

    @cached_property
    def faults(self) -> list[Fault]:
        """The last known faults of the appliance and its channels."""
        sources = [self.motor.status, *self.motor.readings]
        return sorted({fault for source in sources if source for fault in source.faults})

    @property
    def health(self) -> MonitorHealth:
        """The state of the monitoring chain, from the sensor to the collector."""
        health = assess_monitor_health(self.faults, is_measuring=self.is_measuring)
        if health is MonitorHealth.NORMAL and (self.motor.conflicts or self.motor.asset_problems):
            return MonitorHealth.MAINTENANCE_REQUIRED
        return health

    @cached_property
    def channels(self) -> list[ChannelSignals]:
        """The channels that have a reading or an active alarm, sorted by name."""
        readings = {reading.channel: reading for reading in self.motor.readings}
        names = sorted({*readings, *(alarm.channel for alarm in self.motor.alarms)})
        return [
            ChannelSignals(name, readings.get(name), self._evaluate(name, readings.get(name)))
            for name in names
        ]

    @cached_property
    def condition(self) -> SignalValue:
        """The condition of the motor. Its value is None, or that of the page's state."""
        conditions = [channel.values["condition"] for channel in self.channels]
        condition = combine_conditions(conditions or [self._evaluate("", None)["condition"]])
        state = self.motor.state
        if state in ("watch", "act") and not (self.collector.error or self.motor.is_silent):
            code = ConditionCode[state.upper()]
            if condition.value != code:
                message = "the channel that has this condition has no current reading"
                return SignalValue(code, QualityReason.NOT_EVALUATED, message, self.age_s)
        return condition

    def _evaluate(self, channel: str, reading: Reading | None) -> dict[str, SignalValue]:
        motor = self.motor
        age_s = self._compute_age_s(motor.measured_times_ms.get(channel))
        values = evaluate_signals(
            reading and self._apply_fleet_state(reading),
            [alarm for alarm in motor.alarms if alarm.channel == channel],
            age_s=age_s,
            timeout_s=motor.timeout_ms / 1000,
            is_online=motor.online is not False and not motor.is_withdrawn,
        )
        if error := self.collector.error:
            message = f"the fleet store is not being updated: {error.rstrip('.')}"
            return dict.fromkeys(values, SignalValue(None, QualityReason.STALE, message, age_s))
        return values

    def _apply_fleet_state(self, reading: Reading) -> Reading:
        """Return `reading` with what the status and an earlier appliance's baseline add to it."""
        changes: dict[str, object] = {}
        # No reading reports a lost scope, and the last one can be current for a long period.
        if "no_scope" in self.faults:
            changes["faults"] = [*reading.faults, "no_scope"]
        if result := self.motor.predecessor_results.get(reading.channel):
            state, reason = result
            if STATE_RANKS[state] < STATE_RANKS[reading.condition.state]:
                changes["condition"] = Condition.model_validate({"state": state, "reason": reason})
        return reading.model_copy(update=changes) if changes else reading

    def _compute_age_s(self, time_ms: int | None) -> float | None:
        return None if time_ms is None else max(self.motor.now_ms - time_ms, 0) / 1000


class FleetSignals(NamedTuple):
    """The signals of the fleet at `now_ms`."""

    now_ms: int
    collector: CollectorState
    motors: list[MotorSignals]
    """The rows of the overview, most urgent first."""


def load_fleet_signals(store: Store, now_ms: int, device: str | None = None) -> FleetSignals:
    """Return the signals of all motors, or only of those of `device`.

    While no collector is receiving messages, every signal has bad quality.
    """
    collector = load_collector_state(store, now_ms)
    motors = load_ranked_motors(store, now_ms, device)
    return FleetSignals(now_ms, collector, [MotorSignals(motor, collector) for motor in motors])
