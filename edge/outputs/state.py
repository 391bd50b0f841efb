"""The state that the outputs export. The pipeline writes it, and never waits for a reader."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from edge.config.meter import MeterSettings
from edge.formats.alarm import Alarm
from edge.formats.faults import Fault
from edge.formats.reading import Origin, Reading
from edge.formats.signals import (
    ConditionCode,
    MonitorHealth,
    QualityReason,
    SignalValue,
    assess_monitor_health,
    combine_conditions,
    compute_reading_timeout_s,
    evaluate_signals,
)

LOOP_TIMEOUT_S = 10.0
"""The measurement loop has hung after this time. Even an absent scope yields empty chunks."""
RESTART_TIMEOUT_S = 20.0
"""The time that a restart of the pipeline may take to close and reopen the scope."""
_HEARTBEAT_INTERVAL_S = 1.0


@dataclass(frozen=True)
class ChannelSnapshot:
    """The latest reading of a channel, if it has any, and its signals."""

    reading: Reading | None
    signals: dict[str, SignalValue]


@dataclass(frozen=True)
class Snapshot:
    """The exported state at one instant."""

    heartbeat: int
    """A count that the measurement loop increments once per second."""
    is_running: bool
    """Whether the measurement loop makes progress."""
    is_measuring: bool
    """Whether the loop is running and at least one channel has a current reading."""
    is_healthy: bool
    """Whether every channel can assess the motor, or has found it stopped."""
    is_simulated: bool
    condition: SignalValue
    """The condition of the motor."""
    faults: frozenset[Fault]
    """The faults of the appliance and of the current readings."""
    channels: dict[str, ChannelSnapshot]


@dataclass(frozen=True)
class _TimedReading:
    reading: Reading
    end_s: float
    """The end of its window, on the monotonic clock."""
    timeout_s: float


@dataclass(frozen=True)
class _Results:
    """It is replaced as a whole, so that a reader needs no lock for a consistent view."""

    readings: dict[str, _TimedReading]
    alarms: Sequence[Alarm] = ()
    appliance_faults: Sequence[Fault] = ()


class OutputState:
    """Collects the pipeline's progress and results. It outlives restarts of the pipeline.

    The acquisition thread calls `record_progress`, the storage thread `record_reading`, and any
    thread `take_snapshot`. `get_time_s` is the monotonic clock.
    """

    def __init__(self, get_time_s: Callable[[], float] = time.monotonic) -> None:
        self._get_time_s = get_time_s
        self._meter = MeterSettings()
        self._timeout_s = 0.0
        self._results = _Results({})
        self._channels: tuple[str, ...] = ()
        self._is_simulated = False
        self._heartbeat = 0
        self._chunk_s = self._heartbeat_s = self._restart_deadline_s = -math.inf

    def start_pipeline(self, meter: MeterSettings) -> None:
        """Adopt the settings of a pipeline, before its threads start."""
        self._meter = meter
        self._timeout_s = compute_reading_timeout_s(meter.every_s or meter.window_s)
        # If the period has grown, the previous readings must last until the first new ones.
        readings = {
            channel: replace(item, timeout_s=max(item.timeout_s, self._timeout_s))
            for channel, item in self._results.readings.items()
        }
        self._results = replace(self._results, readings=readings)

    def announce_restart(self) -> None:
        """Hold the outputs for up to `RESTART_TIMEOUT_S`, so that new settings move no relay."""
        self._restart_deadline_s = self._get_time_s() + RESTART_TIMEOUT_S

    def record_progress(self, channels: Iterable[str], origin: Origin) -> None:
        """Record that the measurement loop has processed a chunk of the sensors `channels`."""
        now_s = self._get_time_s()
        if now_s - self._heartbeat_s >= _HEARTBEAT_INTERVAL_S:
            antennas = [name for name, sensor in self._meter.sensors.items() if sensor.antenna]
            self._channels = tuple(name for name in channels if name not in antennas)
            self._is_simulated = origin == "simulated"
            self._heartbeat, self._heartbeat_s = self._heartbeat + 1, math.floor(now_s)
        self._chunk_s = now_s

    def record_reading(
        self, reading: Reading, end_s: float, alarms: Iterable[Alarm], faults: Iterable[Fault]
    ) -> None:
        """Record a stored reading, whose window ended at `end_s` on the monotonic clock.

        `alarms` are the active alarms of all channels, and `faults` those of `check_health`.
        """
        readings = dict(self._results.readings)
        # A restart truncates one window and delays the samples of the next, which is no fault.
        is_restarting = end_s < self._restart_deadline_s and reading.channel in readings
        if _can_assess(reading) or not is_restarting:
            readings[reading.channel] = _TimedReading(reading, end_s, self._timeout_s)
        self._results = _Results(
            readings,
            [alarm for alarm in alarms if alarm.origin == reading.origin and not alarm.suspended],
            [fault for fault in faults if _needs_only_maintenance([fault])],
        )

    def take_snapshot(self) -> Snapshot:
        """Return the present state. Its qualities turn bad by timeout if the pipeline hangs."""
        results, now_s = self._results, self._get_time_s()
        is_running = now_s < max(self._chunk_s + LOOP_TIMEOUT_S, self._restart_deadline_s)
        channels, current_readings = {}, []
        for name in self._channels:
            item = results.readings.get(name)
            age_s = now_s - item.end_s if item else None
            signals = evaluate_signals(
                item.reading if item else None,
                [alarm for alarm in results.alarms if alarm.channel == name],
                age_s=age_s,
                timeout_s=item.timeout_s if item else 0,
                is_online=is_running,
            )
            channels[name] = ChannelSnapshot(item.reading if item else None, signals)
            if is_running and item and now_s - item.end_s <= item.timeout_s:
                current_readings.append(item.reading)
        conditions = [channel.signals["condition"] for channel in channels.values()]
        if current_readings:
            # An alarm also counts if its channel has no reading yet, or has been removed.
            conditions += [
                SignalValue(ConditionCode[a.severity.upper()], QualityReason.NOT_EVALUATED)
                for a in results.alarms
            ]
        faults = [fault for reading in current_readings for fault in reading.faults]
        return Snapshot(
            heartbeat=self._heartbeat,
            is_running=is_running,
            is_measuring=bool(current_readings),
            is_healthy=0 < len(channels) == sum(map(_can_assess, current_readings)),
            is_simulated=self._is_simulated,
            condition=combine_conditions(conditions),
            faults=frozenset([*faults, *results.appliance_faults]),
            channels=channels,
        )


def _needs_only_maintenance(faults: list[Fault]) -> bool:
    return assess_monitor_health(faults, is_measuring=True) is MonitorHealth.MAINTENANCE_REQUIRED


def _can_assess(reading: Reading) -> bool:
    """Return whether the absence of an alarm in `reading` is evidence, or the motor is stopped."""
    if reading.faults:
        return assess_monitor_health(reading.faults, is_measuring=True) is MonitorHealth.NORMAL
    # An unknown condition alone is no fault: a failed check may be awaiting confirmation.
    lacks_evidence = any(check.status == "not_evaluable" for check in reading.checks.values())
    # No missing check could make Act worse.
    return not lacks_evidence or reading.condition.state == "act"
