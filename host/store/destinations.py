"""The destinations of notifications, and the lease that gives each one a single sender."""

import json
from typing import Literal, NamedTuple

from host.store.database import Store

NotificationSeverity = Literal["watch", "silent", "act"]
OUTBOX_LOCK = "notifications"
"""Serializes the transactions that change the set of destinations, or their outboxes."""
_MAX_UNAVAILABLE_MS = 300_000
"""A lease or a backoff that seems longer dates from before the clock was set back."""


class Destination(NamedTuple):
    """A row of the table `notification_destinations`."""

    name: str
    service: str
    """The name of the service type, such as `E-Mail`. It contains no part of the URL."""
    encrypted_url: str
    min_severity: NotificationSeverity = "watch"
    group_names: tuple[str, ...] = ()
    """If it is empty, all appliances are selected."""
    escalation_ms: int = 0
    """If positive, only a condition that lasts this long is sent."""
    link_url: str | None = None
    """The address of the web UI as the user has configured it."""
    web_url: str | None = None
    """The address of the web UI as a collector has reported it."""
    digest_due_ms: int | None = None
    lease_id: str | None = None
    available_ms: int = 0
    """The end of the current lease, or of the backoff after a failure."""
    failure_count: int = 0
    """The number of consecutive failed attempts."""
    last_error: str | None = None
    last_sent_ms: int | None = None

    def is_available(self, now_ms: int) -> bool:
        """Return whether neither a lease nor a backoff is in effect."""
        return not now_ms < self.available_ms <= now_ms + _MAX_UNAVAILABLE_MS


def list_destinations(store: Store) -> list[Destination]:
    """Return all destinations, sorted by name."""
    query = f"SELECT {', '.join(Destination._fields)} FROM notification_destinations ORDER BY name"
    return [
        Destination._make(row._replace(group_names=tuple(json.loads(row.group_names))))
        for row in store.execute(query)
    ]


def insert_destination(store: Store, destination: Destination) -> None:
    """Store `destination`. The caller holds a transaction with `OUTBOX_LOCK`."""
    record = destination._asdict() | {"group_names": json.dumps(destination.group_names)}
    store.insert("notification_destinations", [record])


def delete_destination(store: Store, name: str) -> None:
    """Delete a destination and its outbox."""
    with store.transaction(lock=OUTBOX_LOCK):
        store.execute("DELETE FROM notification_outbox WHERE destination = ?", name)
        store.execute("DELETE FROM notification_destinations WHERE name = ?", name)


def save_web_url(store: Store, web_url: str) -> None:
    """Record the address of the web UI, for the collectors that serve none."""
    with store.transaction(lock=OUTBOX_LOCK):
        store.execute("UPDATE notification_destinations SET web_url = ?", web_url)


def advance_digest(store: Store, name: str, due_ms: int) -> None:
    """Set the time of the next digest. The caller holds a transaction with `OUTBOX_LOCK`."""
    statement = "UPDATE notification_destinations SET digest_due_ms = ? WHERE name = ?"
    store.execute(statement, due_ms, name)


def acquire_lease(store: Store, name: str, lease_id: str, now_ms: int, expiry_ms: int) -> bool:
    """Acquire or renew the exclusive right to send to `name`, and return whether that succeeded."""
    statement = """UPDATE notification_destinations SET lease_id = ?, available_ms = ?
        WHERE name = ? AND (lease_id = ? OR available_ms <= ? OR available_ms > ?) RETURNING name"""
    limits_ms = now_ms, now_ms + _MAX_UNAVAILABLE_MS
    return bool(store.execute(statement, lease_id, expiry_ms, name, lease_id, *limits_ms))


def release_lease(store: Store, name: str, lease_id: str, available_ms: int = 0) -> None:
    """End the lease, unless another sender has taken it over. None starts before `available_ms`."""
    statement = """UPDATE notification_destinations SET lease_id = NULL, available_ms = ?
        WHERE name = ? AND lease_id = ?"""
    store.execute(statement, available_ms, name, lease_id)


def record_attempt(store: Store, name: str, error: str | None, sent_ms: int | None) -> None:
    """Record the outcome of a delivery attempt. A partial one has both `error` and `sent_ms`."""
    statement = "UPDATE notification_destinations SET last_error = ?, {} WHERE name = ?"
    if sent_ms is None:
        store.execute(statement.format("failure_count = failure_count + 1"), error, name)
    else:
        store.execute(statement.format("failure_count = 0, last_sent_ms = ?"), error, sent_ms, name)
