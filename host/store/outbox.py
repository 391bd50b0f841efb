"""The outbox of notifications: one row for each destination and condition.

A row outlives its delivery for as long as its condition lasts, which prevents a second delivery.
A row without `due_ms` is waiting for its escalation time.
"""

from collections.abc import Collection, Iterable
from itertools import batched

from host.store.database import Record, Row, Store

_ENDED_RETENTION_MS = 3_600_000
"""An ended row is kept this long, so that a collector's outdated scan cannot insert it again."""
_KEYS_PER_STATEMENT = 500
_IS_PENDING = "due_ms IS NOT NULL AND sent_ms IS NULL"
"""This must match the condition of the partial index."""


def list_entries(store: Store, destination: str) -> list[Row]:
    """Return the rows of `destination`, without their content."""
    query = """SELECT key, kind, start_ms, end_ms, due_ms FROM notification_outbox
        WHERE destination = ?"""
    return store.execute(query, destination)


def insert_entries(store: Store, records: list[Record]) -> None:
    store.insert("notification_outbox", records, "DO NOTHING")


def update_entries(
    store: Store, destination: str, keys: Iterable[str], **values: int | str | None
) -> None:
    """Set the columns `values` in the rows of `keys`."""
    updates = ", ".join(f"{column} = ?" for column in values)
    statement = f"UPDATE notification_outbox SET {updates}"
    _execute_for_keys(store, statement, values.values(), destination, keys)


def delete_entries(store: Store, destination: str, keys: Iterable[str]) -> None:
    _execute_for_keys(store, "DELETE FROM notification_outbox", (), destination, keys)


def _execute_for_keys(
    store: Store, statement: str, values: Collection[object], destination: str, keys: Iterable[str]
) -> None:
    for batch in batched(keys, _KEYS_PER_STATEMENT, strict=False):
        condition = f"destination = ? AND key IN ({', '.join('?' * len(batch))})"
        store.execute(f"{statement} WHERE {condition}", *values, destination, *batch)


def delete_ended_entries(store: Store, now_ms: int) -> None:
    """Delete the rows whose condition ended long ago, unless they have yet to be delivered."""
    statement = """DELETE FROM notification_outbox
        WHERE end_ms < ? AND (due_ms IS NULL OR sent_ms < ?)"""
    store.execute(statement, *[now_ms - _ENDED_RETENTION_MS] * 2)


def count_pending(store: Store) -> dict[str, int]:
    """Return the number of undelivered notifications of each destination that has any."""
    query = f"""SELECT destination, count(*) FROM notification_outbox WHERE {_IS_PENDING}
        GROUP BY destination"""
    return dict(store.execute(query))


def list_pending(store: Store, destination: str) -> list[Row]:
    """Return the undelivered rows of `destination`, oldest first."""
    query = f"""SELECT key, kind, severity, is_backlog, end_ms, due_ms, json
        FROM notification_outbox WHERE destination = ? AND {_IS_PENDING} ORDER BY due_ms, key"""
    return store.execute(query, destination)


def list_sent_messages(store: Store, destination: str, since_ms: int) -> list[Row]:
    """Return a row for each message and severity that `destination` has accepted `since_ms`."""
    query = """SELECT message_id, severity, max(sent_ms) AS sent_ms FROM notification_outbox
        WHERE destination = ? AND sent_ms >= ? GROUP BY message_id, severity"""
    return store.execute(query, destination, since_ms)
