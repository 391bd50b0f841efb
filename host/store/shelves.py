"""Shelving (ISA-18.2): an operator suppresses the notifications of an alarm until an expiry time.

A shelf changes neither the alarm nor the motor's state. It also covers a recurrence of the alarm,
but not an escalation from Watch to Act.
"""

from collections.abc import Mapping
from typing import NamedTuple

from edge.errors import InputError
from edge.formats.alarm import Alarm, Severity
from edge.formats.alarm_text import get_alarm_title
from edge.formats.releases import MAX_NOTE_LENGTH
from host.store.database import Store
from host.store.events import record_event, to_asset_key

MAX_SHELF_DURATION_MS = 30 * 86_400_000
"""Covers an overhaul. A longer suppression should be a deliberate change of the alarm settings."""
MONITOR_KIND = "monitor"
"""The `kind` of a shelf for an appliance that is offline or silent. Its channel is ""."""


class ShelfKey(NamedTuple):
    """Identifies a shelf."""

    device: str
    channel: str
    kind: str


class Shelf(NamedTuple):
    """A row of the table `shelves`."""

    device: str
    channel: str
    kind: str
    asset: str
    """It is empty if the alarm names no asset."""
    origin: str
    severity: Severity
    """The highest severity that the shelf covers."""
    person: str | None
    note: str
    start_ms: int
    expiry_ms: int

    @property
    def key(self) -> ShelfKey:
        return ShelfKey(self.device, self.channel, self.kind)

    @property
    def subject(self) -> str:
        """What is shelved, as a noun phrase."""
        if self.kind == MONITOR_KIND:
            return "The offline alarm"
        return f"The alarm “{get_alarm_title(self.kind)}” on channel {self.channel}"


Shelves = Mapping[ShelfKey, Shelf]

_COLUMNS = ", ".join(Shelf._fields)
_KEY_FILTER = "device = ? AND channel = ? AND kind = ?"


def load_shelves(store: Store, now_ms: int) -> Shelves:
    """Return the shelves that have not expired at `now_ms`, in order of expiry."""
    query = f"SELECT {_COLUMNS} FROM shelves WHERE expiry_ms > ? ORDER BY expiry_ms, device"
    return {shelf.key: shelf for shelf in map(Shelf._make, store.execute(query, now_ms))}


def find_shelf(shelves: Shelves, alarm: Alarm) -> Shelf | None:
    """Return the item of `shelves` that covers `alarm`, or None if the alarm is not shelved."""
    shelf = shelves.get(ShelfKey(alarm.device, alarm.channel, alarm.kind))
    if shelf is None or (shelf.asset, shelf.origin) != (to_asset_key(alarm.asset), alarm.origin):
        return None
    return shelf if shelf.severity in ("act", alarm.severity) else None


def shelve_alarm(
    store: Store, alarm: Alarm, duration_ms: int, person: str | None, note: str, now_ms: int
) -> Shelf:
    """Shelve `alarm` for `duration_ms`, replacing any earlier shelf, and log that.

    Raises
    ------
    InputError
        If `duration_ms` is out of range, or `note` is blank or too long.
    """
    key = ShelfKey(alarm.device, alarm.channel, alarm.kind)
    subject = to_asset_key(alarm.asset), alarm.origin, alarm.severity
    return _save_shelf(store, Shelf(*key, *subject, person, note, now_ms, now_ms + duration_ms))


def shelve_monitor(
    store: Store,
    device: str,
    asset: str | None,
    duration_ms: int,
    person: str | None,
    note: str,
    now_ms: int,
) -> Shelf:
    """Like `shelve_alarm`, for `device` being offline or silent, as in a planned outage."""
    key, expiry_ms = ShelfKey(device, "", MONITOR_KIND), now_ms + duration_ms
    shelf = Shelf(*key, to_asset_key(asset), "", "act", person, note, now_ms, expiry_ms)
    return _save_shelf(store, shelf)


def remove_shelf(store: Store, key: ShelfKey, person: str | None, now_ms: int) -> bool:
    """End a shelf before its expiry, and log that. Return False if there is none."""
    statement = f"DELETE FROM shelves WHERE {_KEY_FILTER} AND expiry_ms > ? RETURNING {_COLUMNS}"
    with store.transaction(lock="shelves"):
        shelves = list(map(Shelf._make, store.execute(statement, *key, now_ms)))
        for shelf in shelves:
            _record_removal(store, shelf, "was unshelved", person, now_ms)
    return bool(shelves)


def remove_expired_shelves(store: Store, now_ms: int) -> None:
    """Delete the expired shelves, and log their expiry. They have no effect even before this."""
    if store.execute("SELECT 1 FROM shelves WHERE expiry_ms <= ? LIMIT 1", now_ms):
        with store.transaction(lock="shelves"):
            _delete_expired(store, now_ms)


def _delete_expired(store: Store, now_ms: int) -> None:
    statement = f"DELETE FROM shelves WHERE expiry_ms <= ? RETURNING {_COLUMNS}"
    for shelf in map(Shelf._make, store.execute(statement, now_ms)):
        _record_removal(
            store, shelf, "is no longer shelved: its time expired", None, shelf.expiry_ms
        )


def _save_shelf(store: Store, shelf: Shelf) -> Shelf:
    duration_ms = shelf.expiry_ms - shelf.start_ms
    if not 0 < duration_ms <= MAX_SHELF_DURATION_MS:
        max_days = MAX_SHELF_DURATION_MS // 86_400_000
        raise InputError(f"the shelving duration must be positive, and at most {max_days} days.")
    shelf = shelf._replace(note=shelf.note.replace("\0", "").strip())
    if not 0 < len(shelf.note) <= MAX_NOTE_LENGTH:
        raise InputError(f"shelving requires a reason of 1 to {MAX_NOTE_LENGTH} characters.")
    with store.transaction(lock="shelves"):
        _delete_expired(store, shelf.start_ms)
        store.execute(f"DELETE FROM shelves WHERE {_KEY_FILTER}", *shelf.key)
        store.insert("shelves", [shelf._asdict()])
        record_event(
            store,
            device=shelf.device,
            asset=shelf.asset,
            kind="alarm_shelved",
            text=f"{shelf.subject} was shelved for {duration_ms / 3_600_000:.3g} h.",
            person=shelf.person,
            time_ms=shelf.start_ms,
            note=shelf.note,
        )
    return shelf


def _record_removal(
    store: Store, shelf: Shelf, predicate: str, person: str | None, time_ms: int
) -> None:
    record_event(
        store,
        device=shelf.device,
        asset=shelf.asset,
        kind="alarm_unshelved",
        text=f"{shelf.subject} {predicate}.",
        person=person,
        time_ms=time_ms,
    )
