"""Queries from which notifications are derived."""

from edge.formats.alarm import Alarm
from host.store.database import Store
from host.store.events import to_asset_key

_MAX_SEARCHED_READINGS = 1000
"""Bounds the search for a pattern on a channel that sends none."""


def load_alarm_versions(store: Store) -> dict[str, tuple[int, int]]:
    """Return a checksum of the unacknowledged alarms of each device that has any."""
    # The first condition must match that of the partial index.
    query = """SELECT device, count(*), sum(id + revision) FROM alarms
        WHERE acknowledged * cleared = 0 AND acknowledged = 0 GROUP BY device"""
    return {device: (count, total) for device, count, total in store.execute(query)}


def load_queued_acknowledgements(store: Store) -> set[tuple[str, str, int, str]]:
    """Return the device, stream, ID and severity of those that await their appliance."""
    query = """SELECT device, stream, id, severity FROM alarms
        JOIN acknowledgements USING (device, stream, id, severity)
        WHERE acknowledged * cleared = 0 AND acknowledged = 0"""
    return set(store.execute(query))


def find_last_connection_ms(store: Store) -> int:
    """Return when a collector last connected to the broker, or 0. This identifies an outage."""
    return int(store.fetch_value("SELECT max(connected_ms) FROM collector_sessions") or 0)


def count_alarms_since(store: Store, since_ms: int) -> dict[str, int]:
    """Return the number of alarms that each device has raised or escalated `since_ms`."""
    # Rows that were written in format 1 have no `uid`.
    query = """SELECT device, count(DISTINCT coalesce(uid, stream || '/' || id)) FROM alarms
        WHERE time_ms >= ? GROUP BY device"""
    return dict(store.execute(query, since_ms))


def find_last_pattern_seq(store: Store, alarm: Alarm) -> int | None:
    """Return the `seq` of the latest reading with a pattern in the alarm's series, or None."""
    query = """SELECT seq FROM (SELECT * FROM readings WHERE device = ? AND channel = ?
            AND time_ms IS NOT NULL ORDER BY time_ms DESC LIMIT ?) AS recent
        WHERE has_pattern = 1 AND (stream, asset, origin) = (?, ?, ?)
        ORDER BY time_ms DESC LIMIT 1"""
    series = alarm.stream, to_asset_key(alarm.asset), alarm.origin
    seq: int | None = store.fetch_value(
        query, alarm.device, alarm.channel, _MAX_SEARCHED_READINGS, *series
    )
    return seq
