"""The heartbeats of the collectors, which tell any process whether the store is current."""

import secrets
import time
from typing import NamedTuple

from host.store.database import Store, get_time_ms

HEARTBEAT_TIMEOUT_MS = 20_000
"""A collector is dead after this time without a heartbeat. It allows for a slow transaction."""

_HEARTBEAT_INTERVAL_S = 4.0
_DRAIN_DURATION_MS = 60_000
"""A message that is received this soon after connecting may have been queued by the broker."""
_MAX_SESSION_COUNT = 100
"""Bounds the table while a connection keeps failing."""
_LAST_RECEIPT = """SELECT max(heard_ms) FROM (SELECT heard_ms FROM channels
    UNION ALL SELECT heard_ms FROM stream_statuses) AS receipts"""
_UPDATE_HEARTBEAT = "(id) DO UPDATE SET heard_ms = excluded.heard_ms, error = excluded.error"
_DELETE_OLD_SESSIONS = f"""DELETE FROM collector_sessions WHERE id NOT IN
    (SELECT id FROM collector_sessions ORDER BY heard_ms DESC LIMIT {_MAX_SESSION_COUNT})"""


class Heartbeat:
    """Writes one collector's rows of `collector_sessions`: one per connection to the broker."""

    def __init__(self) -> None:
        self._session = _build_session(None, None)
        self._due_s = 0.0

    def start_session(self, store: Store) -> None:
        """Record a new connection, before the first of its messages is stored."""
        self._session = _build_session(get_time_ms(), store.fetch_value(_LAST_RECEIPT))
        self.write(store)
        store.execute(_DELETE_OLD_SESSIONS)

    def write(self, store: Store, error: str | None = None) -> None:
        """Record that the collector is collecting, or the `error` that prevents that."""
        record = self._session | {"heard_ms": get_time_ms(), "error": error}
        store.insert("collector_sessions", [record], _UPDATE_HEARTBEAT)
        self._due_s = time.monotonic() + _HEARTBEAT_INTERVAL_S

    def write_if_due(self, store: Store) -> None:
        if time.monotonic() >= self._due_s:
            self.write(store)


def _build_session(connected_ms: int | None, outage_start_ms: int | None) -> dict[str, object]:
    session_id = secrets.token_hex(8)
    return {"id": session_id, "connected_ms": connected_ms, "outage_start_ms": outage_start_ms}


class CollectorState(NamedTuple):
    """Whether any collector of the store is receiving messages."""

    error: str | None
    """Why none is, or None if one is."""
    connected_ms: int | None
    """The start of the longest current connection, or None if there is an `error`."""


def load_collector_state(store: Store, now_ms: int) -> CollectorState:
    """Return the state at `now_ms`. A store without a recent heartbeat has an error."""
    # A heartbeat from the future, after the clock was set back, is no evidence either.
    query = """SELECT error, connected_ms FROM collector_sessions
        WHERE heard_ms BETWEEN ? AND ? ORDER BY heard_ms DESC"""
    rows = store.execute(query, now_ms - HEARTBEAT_TIMEOUT_MS, now_ms + HEARTBEAT_TIMEOUT_MS)
    if connection_times_ms := [row.connected_ms for row in rows if row.error is None]:
        return CollectorState(None, min(connection_times_ms))
    return CollectorState(rows[0].error if rows else "no collector is running.", None)


class OutageLog:
    """The periods in which the broker queued messages, so that their receipt was late."""

    def __init__(self, store: Store) -> None:
        self._outages = store.execute(
            """SELECT outage_start_ms, connected_ms FROM collector_sessions
            WHERE outage_start_ms IS NOT NULL ORDER BY outage_start_ms"""
        )

    def estimate_sent_ms(self, received_ms: int, stated_ms: int | None) -> int:
        """Return when a message was sent, on the host's clock.

        `stated_ms` is that time on the appliance's clock, which may be wrong or unset. It counts
        only within the interval in which the message can have been queued.
        """
        for start_ms, connected_ms in self._outages:
            if 0 <= received_ms - connected_ms <= _DRAIN_DURATION_MS:
                return int(min(max(stated_ms or 0, start_ms), received_ms))
        return received_ms
