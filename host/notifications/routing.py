"""Reconcile each destination's outbox with the conditions that a scan has found."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from edge.common.time_units import DAY_S
from host.fleet.motor import STATE_RANKS, Motor
from host.notifications.notification import Notification, NotificationKind, build_alarm_notification
from host.store import outbox
from host.store.database import Record, Store, to_time_ms
from host.store.destinations import Destination
from host.store.notification_sources import load_queued_acknowledgements
from host.store.shelves import MONITOR_KIND, ShelfKey, Shelves, find_shelf, load_shelves

Groups = Mapping[str, Collection[str]]
"""The devices of each group."""

_STALE_AGE_MS = 1000 * DAY_S
"""ISA-18.2 calls an alarm stale after a day. One that arrives at that age is history, not news."""


class Scan(NamedTuple):
    """The conditions at `time_ms`."""

    time_ms: int
    notifications: Sequence[Notification]
    complete_kinds: Collection[NotificationKind] = ()
    """A condition of these kinds has ended if its key is in neither of the other collections."""
    unconfirmed_keys: Collection[str] = ()
    """The conditions that are present, but have yet to outlast their on-delay."""


def list_alarm_notifications(
    store: Store, motors: Sequence[Motor], now_ms: int
) -> list[Notification]:
    """Return the unacknowledged alarms of `motors`, except stale ones whose cause has ended."""
    acknowledged = load_queued_acknowledgements(store)
    return [
        build_alarm_notification(motor, alarm)
        for motor in motors
        for alarm in motor.unacknowledged_alarms
        if (alarm.device, alarm.stream, alarm.id, alarm.severity) not in acknowledged
        if not (alarm.cleared and alarm.time and _is_stale(to_time_ms(alarm.time), now_ms))
    ]


def selects_device(destination: Destination, device: str | None, groups: Groups) -> bool:
    """Return whether the groups of `destination` include `device`. None is the whole fleet.

    A group that no longer exists includes every device, so that no alarm is lost.
    """
    names = destination.group_names
    return device is None or not names or any(device in groups.get(n, [device]) for n in names)


def reconcile_outbox(
    store: Store, destination: Destination, scan: Scan, groups: Groups, *, is_new: bool = False
) -> None:
    """Queue the new conditions of `scan`, end the absent ones, and release due escalations.

    The caller holds a transaction with `OUTBOX_LOCK`. If the destination `is_new`, all conditions
    are backlog. Repeating the call, from any collector, queues nothing twice.
    """
    name, now_ms = destination.name, scan.time_ms
    # The watcher deletes expired shelves, so that collectors agree even if their clocks do not.
    shelves = load_shelves(store, 0)
    entries = {row.key: row for row in outbox.list_entries(store, name)}
    present = {item.key: item for item in scan.notifications}
    # Deleting the row cancels a pending delivery, and repeats the notification after the shelving.
    shelved_keys = {key for key, item in present.items() if _is_shelved(item, shelves)}
    outbox.delete_entries(store, name, shelved_keys & entries.keys())
    records = [
        build_record(destination, item, now_ms, is_backlog=is_new)
        for key, item in present.items()
        if key not in entries and key not in shelved_keys
        if STATE_RANKS[item.severity] <= STATE_RANKS[destination.min_severity]
        if selects_device(destination, item.device, groups)
    ]
    outbox.insert_entries(store, records)
    ended_keys, resumed_keys, due_keys = [], [], []
    for key, entry in entries.items():
        if key in present:
            if entry.end_ms is not None:
                resumed_keys.append(key)
            if entry.due_ms is None and now_ms - entry.start_ms >= destination.escalation_ms:
                due_keys.append(key)
        elif entry.kind in scan.complete_kinds and key not in scan.unconfirmed_keys:
            ended_keys += [key] if entry.end_ms is None else []
    outbox.update_entries(store, name, ended_keys, end_ms=now_ms)
    outbox.update_entries(store, name, resumed_keys, end_ms=None)
    outbox.update_entries(store, name, due_keys, due_ms=now_ms)


def build_record(
    destination: Destination, item: Notification, now_ms: int, *, is_backlog: bool = False
) -> Record:
    """Return the outbox row of `item`."""
    is_digest = item.kind == "digest"
    return {
        "destination": destination.name,
        "key": item.key,
        "kind": item.kind,
        "severity": item.severity,
        "is_backlog": int(is_backlog or _is_stale(item.time_ms, now_ms)),
        "start_ms": now_ms,
        "end_ms": now_ms if is_digest else None,
        "due_ms": None if destination.escalation_ms and not is_digest else now_ms,
        "json": item.model_dump_json(),
    }


def _is_stale(time_ms: int | None, now_ms: int) -> bool:
    return time_ms is not None and now_ms - time_ms > _STALE_AGE_MS


def _is_shelved(item: Notification, shelves: Shelves) -> bool:
    if item.alarm:
        return find_shelf(shelves, item.alarm) is not None
    return item.device is not None and ShelfKey(item.device, "", MONITOR_KIND) in shelves
