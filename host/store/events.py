"""The event log: what happened to each asset and its appliances, and who caused it."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from host.store.database import MAX_INTEGER, Store, get_time_ms

EventKind = Literal[
    "alarm_raised",
    "alarm_escalated",
    "alarm_acknowledged",
    "alarm_cleared",
    "alarm_shelved",
    "alarm_unshelved",
    "baseline",
    "rebaseline",
    "configuration",
    "model",
    "software",
    "replaced",
    "restored",
    "moved",
    "retired",
    "reactivated",
    "online",
    "offline",
    "problem",
    "conflict",
    "capture",
]

_EXPORT_PAGE_SIZE = 1000
_MAX_ASSET_LENGTH = 200
"""The limit for a reading's asset. A longer one could exceed the size of an index key."""


class LogScope(NamedTuple):
    """Selects the log of one motor."""

    devices: list[str]
    """The appliances that have monitored it. Their events count if they name no asset."""
    assets: list[str]
    """The spellings of its name. Their events count on any appliance."""


class EventCursor(NamedTuple):
    """A position in a log. The default precedes the newest event."""

    time_ms: int = MAX_INTEGER
    device: str = ""
    key: str = ""


class Event(NamedTuple):
    """A row of the table `events`. `record_event` describes the fields."""

    time_ms: int
    device: str
    key: str
    asset: str | None
    kind: EventKind
    text: str
    person: str | None = None
    note: str | None = None

    @property
    def cursor(self) -> EventCursor:
        return EventCursor(self.time_ms, self.device, self.key)


_COLUMNS = ", ".join(Event._fields)


def record_event(
    store: Store,
    *,
    device: str,
    asset: str | None,
    kind: EventKind,
    text: str,
    person: str | None = None,
    time_ms: int | None = None,
    key: str | None = None,
    note: str | None = None,
) -> bool:
    """Append an event, in the caller's transaction if there is one, and return whether it is new.

    Parameters
    ----------
    asset
        The asset that the event concerns. If None, it appears in the log of `device`.
    text
        A sentence in plain text.
    time_ms
        The time of the event. The default is now.
    key
        Identifies the event among those of `device`. Recording it again changes nothing.
    note
        The comment or reason that `person` entered.
    """
    time_ms = get_time_ms() if time_ms is None else time_ms
    event = Event(time_ms, device, key or secrets.token_hex(16), asset, kind, text, person, note)
    return insert_events(store, [event]) > 0


def insert_events(store: Store, events: Iterable[Event]) -> int:
    """Store those of `events` whose key is new, and return their number."""
    records = []
    for event in events:
        record = event._asdict() | {"asset": to_asset_key(event.asset)}
        # These can quote a message, and PostgreSQL cannot store a NUL.
        for name in ("text", "person", "note"):
            record[name] = record[name] and record[name].replace("\0", "\ufffd")
        records.append(record)
    # Key order prevents a deadlock between collectors.
    return store.insert("events", sorted(records, key=itemgetter("key", "device")), "DO NOTHING")


def to_asset_key(asset: str | None) -> str:
    """Return the value of the column `asset` for an asset's name."""
    return (asset or "")[:_MAX_ASSET_LENGTH].replace("\0", "\ufffd")


def find_event(store: Store, key: str) -> Event | None:
    """Return the oldest event of any device that has `key`, or None."""
    query = f"SELECT {_COLUMNS} FROM events WHERE key = ? ORDER BY time_ms LIMIT 1"
    return next(map(Event._make, store.execute(query, key)), None)


def list_events(
    store: Store,
    scope: LogScope,
    max_count: int,
    before: EventCursor | None = None,
    kinds: Sequence[EventKind] = (),
) -> list[Event]:
    """Return up to `max_count` events of `scope` that are older than `before`, newest first.

    Unless `kinds` is empty, it restricts them. The cost is independent of the position in the log.
    """
    before = before or EventCursor()
    order = "ORDER BY time_ms DESC, device DESC, key DESC LIMIT ?"
    kind_filter = f"AND kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
    filters = [("asset = ?", to_asset_key(asset)) for asset in scope.assets if asset]
    filters += [("device = ? AND asset = ''", device) for device in scope.devices]
    # Each part follows an index in time order, which one condition with OR could not.
    parts, values = [], []
    for condition, name in dict.fromkeys(filters):
        parts.append(f"""SELECT * FROM (SELECT {_COLUMNS} FROM events WHERE {condition}
            AND time_ms <= ? AND (time_ms, device, key) < (?, ?, ?) {kind_filter} {order}) AS p""")
        values += [name, before.time_ms, *before, *kinds, max_count]
    rows = store.execute(f"{' UNION ALL '.join(parts)} {order}", *values, max_count)
    return list(map(Event._make, rows))


def iter_events(store: Store, scope: LogScope) -> Iterator[Event]:
    """Yield all events of `scope`, newest first."""
    before = None
    while events := list_events(store, scope, _EXPORT_PAGE_SIZE, before):
        yield from events
        before = events[-1].cursor
