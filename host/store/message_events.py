"""Derive events from the differences between consecutive messages of an appliance."""

import hashlib
from collections.abc import Iterator
from typing import cast

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import get_alarm_title
from edge.formats.messages import Status
from edge.formats.reading import Reading
from edge.reporting.formatting import format_channel
from host.store.database import Store, get_time_ms, to_time_ms
from host.store.events import Event, EventKind, find_event, insert_events, to_asset_key

_VERSION_FIELDS: dict[str, tuple[EventKind, str]] = {
    "model": ("model", "aging model"),
    "source_model": ("model", "source model"),
    "version": ("software", "pdwatch version"),
}
"""The event kind and the display name of each field of `Status` whose changes are logged."""
_MAX_ADVANCE_MS = 1000
"""An event that is further in the future has the time of an appliance whose clock is ahead."""


def record_alarm_events(store: Store, previous: Alarm | None, alarm: Alarm) -> None:
    """Record the events of a new revision of an alarm. `previous` is the one that it replaces."""
    if previous or not _is_logged(store, alarm):
        time_ms = _get_next_time_ms(store, alarm.device, alarm.asset)
        events = describe_alarm_change(previous, alarm, time_ms)
        # The same change can have been logged for a copy of the alarm on another device.
        insert_events(store, [event for event in events if not find_event(store, event.key)])


def record_status_events(store: Store, status: Status) -> None:
    """Record the events of a new status, before it replaces the stored one."""
    # Two appliances with one name must each be compared with their own status.
    query = "SELECT json FROM stream_statuses WHERE device = ? AND stream = ?"
    text = store.fetch_value(query, status.device, status.stream) or store.fetch_value(
        "SELECT json FROM devices WHERE device = ?", status.device
    )
    previous = Status.model_validate_json(text) if text else None
    asset = find_asset(store, status if status.online else previous or status, get_time_ms())
    time_ms = _get_next_time_ms(store, status.device, asset)
    insert_events(store, describe_status_change(previous, status, asset, time_ms))


def describe_acknowledgement(
    alarm: Alarm, time_ms: int, person: str | None = None, note: str | None = None
) -> Event:
    """Return the acknowledgement of `alarm`. There is one for each severity that it has had."""
    key = f"alarm/{alarm.uid}/acknowledged/{alarm.severity}"
    text = f"{_format_alarm(alarm)} was acknowledged."
    return Event(time_ms, alarm.device, key, alarm.asset, "alarm_acknowledged", text, person, note)


def describe_alarm_change(previous: Alarm | None, alarm: Alarm, received_ms: int) -> list[Event]:
    """Return the events between two revisions of an alarm. `previous` is None for the first."""
    name, severity = _format_alarm(alarm), alarm.severity.capitalize()
    time_ms = to_time_ms(alarm.time) if alarm.time else received_ms

    def create_event(suffix: str, kind: EventKind, text: str, at_ms: int) -> Event:
        key = f"alarm/{alarm.uid}/{suffix}"
        return Event(at_ms, alarm.device, key, alarm.asset, kind, text)

    events, remark, revision_id = [], "", f"{alarm.stream}/{alarm.revision}"
    if previous is None:
        text = f"{name} was raised at {severity}: {alarm.message}"
        events.append(create_event("raised", "alarm_raised", text, time_ms))
        # An alarm has no time but that of its raising, and it may have ended long before receipt.
        received_ms, remark = time_ms + 1, " The time was not recorded."
    elif previous.severity != alarm.severity:
        text = f"{name} escalated to {severity}: {alarm.message}"
        events.append(create_event("escalated", "alarm_escalated", text, time_ms))
    elif previous.cleared and not alarm.cleared:
        text = f"{name} recurred."
        events.append(create_event(f"recurred/{revision_id}", "alarm_raised", text, received_ms))
    if alarm.merged_into:
        text = f"{name} was merged into the same alarm of an earlier appliance or history."
        return [*events, create_event("merged", "alarm_cleared", text, received_ms + 1)]
    was_acknowledged = previous and previous.acknowledged and previous.severity == alarm.severity
    if alarm.acknowledged and not was_acknowledged:
        # This has no effect if the web UI has recorded it.
        event = describe_acknowledgement(alarm, received_ms)
        events.append(event._replace(text=event.text + remark))
    if alarm.cleared and not (previous and previous.cleared):
        text, key = f"{name} cleared.{remark}", f"cleared/{revision_id}"
        events.append(create_event(key, "alarm_cleared", text, received_ms + 1))
    return events


def describe_status_change(
    previous: Status | None, status: Status, asset: str | None, received_ms: int
) -> list[Event]:
    """Return the events between the last online status `previous` and `status`."""
    events: list[Event] = []
    for kind, text in _iter_status_changes(previous, status):
        revision = 0 if kind == "online" else status.revision
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        key = f"status/{status.connection}/{revision}/{digest}"
        events.append(Event(received_ms + len(events), status.device, key, asset, kind, text))
    return events


def describe_baseline(reading: Reading) -> Event:
    """Return the completion of the baseline whose reference is `reading`."""
    channel = format_channel(reading.channel, reading.conductor)
    text = f"Channel {channel} completed its baseline for setup {reading.setup}."
    time_ms = to_time_ms(reading.time) if reading.time else get_time_ms()
    # A restored history publishes the same reading in another stream.
    key = f"baseline/{reading.channel}/{reading.seq}/{time_ms if reading.time else reading.stream}"
    return Event(time_ms, reading.device or "", key, reading.asset, "baseline", text)


def find_asset(store: Store, status: Status, time_ms: int) -> str | None:
    """Return the asset that the sender of `status` monitored at `time_ms`, or None."""
    # An offline status has the settings from the start of its connection.
    if status.settings and status.online:
        asset = status.settings.effective.get("asset")
        return asset if isinstance(asset, str) else None
    query = """SELECT asset FROM readings WHERE device = ? AND time_ms <= ? AND channel = (
            SELECT channel FROM channels WHERE device = ? ORDER BY heard_ms DESC LIMIT 1
        ) ORDER BY time_ms DESC LIMIT 1"""
    return cast(str | None, store.fetch_value(query, status.device, time_ms, status.device))


def _iter_status_changes(
    previous: Status | None, status: Status
) -> Iterator[tuple[EventKind, str]]:
    if not status.online:
        yield "offline", "The appliance went offline."
        return
    previous = previous if previous and previous.online else None
    if previous is None or previous.connection != status.connection:
        yield "online", "The appliance came online."
    old_problems = previous.problems if previous else []
    yield from (("problem", f"Resolved: {p}") for p in old_problems if p not in status.problems)
    yield from (("problem", f"Problem: {p}") for p in status.problems if p not in old_problems)
    for field, (kind, name) in _VERSION_FIELDS.items():
        if previous and (old := getattr(previous, field)) != (new := getattr(status, field)):
            yield kind, f"The {name} changed from {old or 'none'} to {new or 'none'}."


def _is_logged(store: Store, alarm: Alarm) -> bool:
    """Return whether `alarm` is a copy, as a restored or replacement appliance publishes."""
    return any(find_event(store, f"alarm/{alarm.uid}/{name}") for name in ("raised", "escalated"))


def _format_alarm(alarm: Alarm) -> str:
    return f"The alarm “{get_alarm_title(alarm.kind)}” on channel {alarm.channel}"


def _get_next_time_ms(store: Store, device: str, asset: str | None) -> int:
    """Return the current time, advanced so that a backlog which arrives at once stays in order."""
    now_ms = get_time_ms()
    query = "SELECT max(time_ms) FROM events WHERE device = ? AND asset = ? AND time_ms < ?"
    latest_ms = store.fetch_value(query, device, to_asset_key(asset), now_ms + _MAX_ADVANCE_MS)
    return max(now_ms, int(latest_ms or 0) + 1)
