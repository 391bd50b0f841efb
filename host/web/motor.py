"""Load the data for the page of one motor."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from edge.alarms.record import decode_record
from edge.formats.alarm import Alarm
from edge.formats.asset_names import normalize_asset_name
from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.reading import Reading
from edge.reporting.alarm_marks import list_alarm_marks
from edge.reporting.baseline_values import BaselineValues, compute_baseline_values
from host.fleet.motor import Motor
from host.store import devices
from host.store.acknowledgements import find_acknowledgement_event
from host.store.asset_history import find_baseline_reading, find_record, list_asset_series
from host.store.database import Store, to_time_ms
from host.store.events import Event, LogScope
from host.store.readings import (
    find_reading,
    get_series,
    iter_reading_json,
    load_pattern,
)
from host.web import charts
from host.web.selection import Selection
from host.web.trends import load_trends

_MAX_RECENT_ALARMS = 20
"""The number of latest alarms that are listed even if they are inactive."""
_MAX_EVIDENCE_READINGS = 50
"""Bounds the queries per alarm."""


class AlarmDetails(NamedTuple):
    """An alarm with its evidence readings and its acknowledgement, if any."""

    alarm: Alarm
    original: Alarm
    """The alarm that `alarm` was copied from, which has the evidence, or else `alarm` itself."""
    is_active: bool
    evidence: list[Reading]
    is_acknowledged_here: bool
    """Whether it was acknowledged in the web UI, even if the appliance has not confirmed that."""
    acknowledgement: Event | None


def load_channel_context(
    store: Store,
    motor: Motor,
    selection: Selection,
    alarm_details: list[AlarmDetails],
    range_name: str | None,
) -> dict[str, Any]:
    """Return the template variables for the selected channel."""
    latest, selected = selection.latest, selection.reading
    trends = load_trends(store, motor, latest, range_name)
    marks = list_alarm_marks(
        [
            (item.alarm, item.evidence)
            for item in alarm_details
            if item.alarm.channel == latest.channel
        ]
    )
    baseline = find_baseline_reading(store, selected)
    patterns = [
        load_pattern(store, reading) if reading and "pattern" not in reading.withheld else None
        for reading in (selected, baseline)
    ]
    return selection._asdict() | {
        "latest_baseline": find_baseline_reading(store, latest),
        "selected": selected,
        "selected_baseline": baseline,
        "prpd_plots": charts.build_prpd_plots(patterns),
        "trends": trends,
        "marks": [mark for mark in marks if trends.axis.contains(to_time_ms(mark.time))],
    }


def load_baseline_values(store: Store, reading: Reading) -> BaselineValues | None:
    """Return the baseline that the appliance compares `reading` with, if it has published that."""
    if (record := find_record(store, reading)) is None:
        return None
    try:
        baseline = decode_record(record).baseline
        return compute_baseline_values(reading, load_pattern(store, reading), baseline)
    except ValueError, ArithmeticError:
        # Any client of the broker can publish a reading, so its values may be out of range.
        return None


def load_log_scope(store: Store, motor: Motor) -> LogScope:
    """Return the devices that have monitored `motor`, its own first, and their names for it."""
    reading = motor.worst_reading
    all_series = list_asset_series(store, get_series(reading), motor.asset_map) if reading else []
    names = [motor.device, *(alarm.device for alarm in motor.alarms)]
    names += [series.device for series in all_series]
    assets = {motor.asset or "", *(series.asset for series in all_series)}
    return LogScope(list(dict.fromkeys(names)), sorted(assets))


def iter_motor_reading_json(
    store: Store, motor: Motor, channel: str | None, since_ms: int | None
) -> Iterator[str]:
    """Yield the readings of `channel`, or of all channels if it is None, appliance by appliance."""
    assets = defaultdict(set)
    for reading in motor.readings:
        for series in list_asset_series(store, get_series(reading)):
            assets[series.device].add(series.asset)
    for device in sorted(assets, key=lambda name: name == motor.device):
        is_complete = device == motor.device and not motor.is_former_asset
        for name in [channel] if channel else devices.list_channels(store, device):
            for text in iter_reading_json(store, device, name, since_ms):
                if is_complete or (json.loads(text).get("asset") or "") in assets[device]:
                    yield text


def load_alarm_details(store: Store, motor: Motor, device_names: list[str]) -> list[AlarmDetails]:
    """Return the active alarms of `motor`, followed by its recent inactive ones."""
    stored = [
        alarm
        for device in device_names
        for alarm in devices.list_recent_alarms(store, device, _MAX_RECENT_ALARMS)
        + devices.list_active_alarms(store, device)
    ]
    # The original has the evidence, and the copy with the highest revision the latest state.
    stored.sort(key=lambda alarm: (alarm.acknowledged and alarm.cleared, alarm.revision))
    originals = {alarm.uid: alarm for alarm in stored if alarm.evidence}
    inactive = {alarm.uid: alarm for alarm in stored if _concerns_motor(alarm, motor)}
    for alarm in motor.alarms:
        inactive.pop(alarm.uid, None)
    recent = sorted(inactive.values(), key=lambda a: -to_time_ms(a.time) if a.time else 0)
    details = []
    for alarm in motor.alarms + recent[:_MAX_RECENT_ALARMS]:
        original = alarm if alarm.evidence else originals.get(alarm.uid, alarm)
        seqs = original.evidence[:_MAX_EVIDENCE_READINGS]
        readings = (find_reading(store, original.device, original.stream, seq) for seq in seqs)
        details.append(
            AlarmDetails(
                alarm,
                original,
                is_active=alarm in motor.alarms,
                evidence=[withhold_dead_sensor_values(reading) for reading in readings if reading],
                is_acknowledged_here=devices.find_acknowledgement(store, alarm) is not None,
                acknowledgement=find_acknowledgement_event(store, alarm),
            )
        )
    return details


def _concerns_motor(alarm: Alarm, motor: Motor) -> bool:
    """Return False for an alarm that one of the motor's appliances raised on another asset."""
    names = {normalize_asset_name(asset) for asset in (alarm.asset, motor.asset)}
    return len(names - {""}) <= 1
