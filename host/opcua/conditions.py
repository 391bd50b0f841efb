"""The alarm conditions that a snapshot of the fleet implies, and their event fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from asyncua import ua

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import describe_alarm
from edge.formats.faults import FAULT_MESSAGES
from edge.formats.signals import MonitorHealth, assess_monitor_health
from host.fleet.signals import MotorSignals
from host.opcua.nodes import build_node_id
from host.opcua.snapshot import Acknowledgement, Asset, NodePath, Snapshot, get_alarm_key
from host.opcua.status_codes import get_status_code
from host.store.shelves import MAX_SHELF_DURATION_MS, MONITOR_KIND, Shelf, ShelfKey, find_shelf

_ALARM_SEVERITIES = {"watch": 500, "act": 900}
_FAILURE_SEVERITY = 700
"""As in the overview, an unmonitored motor ranks between Watch and Act."""
_GOOD = ua.StatusCode()
_IDS, _Type = ua.NodeIds, ua.VariantType


@dataclass(frozen=True)
class Condition:
    """The state of one condition. Each change of a compared field is reported as an event."""

    source_path: NodePath
    source_name: str
    name: str
    severity: int
    message: str
    is_active: bool = True
    is_acknowledged: bool = True
    """A failure of the monitor needs no acknowledgement."""
    is_retained: bool = True
    quality: ua.StatusCode = _GOOD
    acknowledgement: Acknowledgement | None = None
    shelf: Shelf | None = None
    alarm: Alarm | None = field(default=None, compare=False)
    """The motor's alarm, or None for a failure of the monitor."""
    monitor: tuple[str, str | None] | None = field(default=None, compare=False)
    """The device and the asset of a failed appliance."""
    can_raise: bool = field(default=True, compare=False)
    """If False, the condition only continues. An outage thus raises one, and not one per motor."""

    @property
    def start_time(self) -> datetime | None:
        return self.alarm.time if self.alarm else None


def derive_conditions(
    snapshot: Snapshot, assets: Mapping[NodePath, Asset]
) -> dict[ua.NodeId, Condition]:
    """Return the retained conditions by ConditionId."""
    conditions = {}
    if error := snapshot.collector.error:
        message = f"No motor is being monitored: {error}"
        condition = Condition(("Assets",), "Assets", "collector", _FAILURE_SEVERITY, message)
        conditions[build_node_id("Alarms", "collector")] = condition
    alarm_conditions: list[Condition] = []
    for path, asset in assets.items():
        alarm_conditions += _iter_alarm_conditions(snapshot, path, asset)
        if asset.source and (failure := _derive_failure(snapshot, path, asset.name, asset.source)):
            conditions[build_node_id("Alarms", MONITOR_KIND, *path)] = failure
    # Of several copies of an alarm, the most urgent is last, and so it prevails.
    for condition in sorted(alarm_conditions, key=_rank_urgency):
        assert condition.alarm
        conditions[build_node_id("Alarms", condition.alarm.uid)] = condition
    return conditions


def _rank_urgency(condition: Condition) -> tuple[object, ...]:
    """The path breaks a tie, so that the source does not vary with the order of the rows."""
    states = not condition.is_acknowledged, condition.severity, condition.is_active
    return *states, condition.source_path


def _iter_alarm_conditions(snapshot: Snapshot, path: NodePath, asset: Asset) -> Iterator[Condition]:
    for row in asset.rows:
        for alarm in row.motor.alarms:
            text = describe_alarm(alarm)
            channel = next(item for item in row.channels if item.name == alarm.channel)
            acknowledgement = snapshot.acknowledgements.get(get_alarm_key(alarm))
            yield Condition(
                path,
                f"{asset.name}/{alarm.channel}",
                alarm.kind,
                _ALARM_SEVERITIES[alarm.severity],
                _mark_simulated(f"{text.summary} {text.action}", alarm.origin == "simulated"),
                is_active=not alarm.cleared,
                is_acknowledged=acknowledgement is not None,
                quality=get_status_code(channel.values["active_alarms"].reason),
                acknowledgement=acknowledgement,
                shelf=find_shelf(snapshot.shelves, alarm),
                alarm=alarm,
            )


def _derive_failure(
    snapshot: Snapshot, path: NodePath, name: str, row: MotorSignals
) -> Condition | None:
    motor = row.motor
    causes = [
        FAULT_MESSAGES[fault]
        for fault in row.faults
        if assess_monitor_health([fault], is_measuring=True) is MonitorHealth.FAILURE
    ]
    if motor.is_withdrawn or not (causes or motor.is_silent):
        return None
    cause = "the appliance is offline or sends no readings" if motor.is_silent else causes[0]
    # After an outage of the collector, each motor is silent until its next reading.
    connected_ms = snapshot.collector.connected_ms
    is_settled = connected_ms is not None and snapshot.now_ms - connected_ms > motor.timeout_ms
    return Condition(
        path,
        name,
        MONITOR_KIND,
        _FAILURE_SEVERITY,
        _mark_simulated(f"Monitor failure on {motor.device}: {cause}.", motor.is_simulated),
        shelf=snapshot.shelves.get(ShelfKey(motor.device, "", MONITOR_KIND)),
        monitor=(motor.device, motor.asset),
        can_raise=is_settled or motor.online is False or not motor.is_silent,
    )


def _mark_simulated(message: str, is_simulated: bool) -> str:
    return f"[Simulated] {message}" if is_simulated else message


def encode_condition(condition: Condition, now_ms: int) -> dict[str, ua.Variant]:
    """Return the fields of `AlarmConditionType` that depend on `condition`, by browse path."""
    shelf, (person, note) = condition.shelf, condition.acknowledgement or (None, None)
    shelf_name, shelf_id = "Unshelved", _IDS.ShelvedStateMachineType_Unshelved
    if shelf:
        shelf_name, shelf_id = "Timed Shelved", _IDS.ShelvedStateMachineType_TimedShelved
    class_name = "MaintenanceConditionClassType" if condition.alarm else "SystemConditionClassType"
    values: dict[str, tuple[Any, ua.VariantType]] = {
        "SourceNode": (build_node_id(*condition.source_path), _Type.NodeId),
        "SourceName": (condition.source_name, _Type.String),
        "InputNode": (ua.NodeId(), _Type.NodeId),
        "BranchId": (ua.NodeId(), _Type.NodeId),
        "ConditionName": (condition.name, _Type.String),
        "ConditionClassId": (getattr(_IDS, class_name), _Type.NodeId),
        "Severity": (condition.severity, _Type.UInt16),
        "Retain": (condition.is_retained, _Type.Boolean),
        "Quality": (condition.quality, _Type.StatusCode),
        "ClientUserId": (person or "", _Type.String),
        "SuppressedOrShelved": (shelf is not None, _Type.Boolean),
        "MaxTimeShelved": (float(MAX_SHELF_DURATION_MS), _Type.Double),
        "ShelvingState/CurrentState/Id": (shelf_id, _Type.NodeId),
        "ShelvingState/UnshelveTime": (
            max(shelf.expiry_ms - now_ms, 0.0) if shelf else 0,
            _Type.Double,
        ),
    }
    texts = {
        "ConditionClassName": class_name,
        "Message": condition.message,
        "Comment": note or "",
        "ShelvingState/CurrentState": shelf_name,
    }
    for name, is_set, labels in (
        ("EnabledState", True, ("Disabled", "Enabled")),
        ("ActiveState", condition.is_active, ("Inactive", "Active")),
        ("AckedState", condition.is_acknowledged, ("Unacknowledged", "Acknowledged")),
    ):
        texts[name], values[f"{name}/Id"] = labels[is_set], (is_set, _Type.Boolean)
    if condition.is_active and condition.start_time:
        values["ActiveState/TransitionTime"] = condition.start_time, _Type.DateTime
    values |= {name: (ua.LocalizedText(text), _Type.LocalizedText) for name, text in texts.items()}
    return {name: ua.Variant(*value) for name, value in values.items()}
