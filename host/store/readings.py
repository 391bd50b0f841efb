"""Queries for readings and their PRPD patterns."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from edge.formats.pattern import Pattern
from edge.formats.pattern_band import PatternBand, join_bands
from edge.formats.reading import Reading
from host.store.database import Store
from host.store.streams import find_parent_stream

SERIES_FILTER = "device = ? AND channel = ? AND (asset, unit, origin) = (?, ?, ?)"
"""Selects one `Series`, whose fields are its parameters."""

_PAGE_SIZE = 1000
"""The number of rows that an export fetches per query."""
_KEY_FILTER = "device = ? AND stream = ? AND seq = ?"
_CHANNEL_READINGS = "readings WHERE device = ? AND channel = ?"
_READINGS_WITH_PATTERN = f"{_CHANNEL_READINGS} AND time_ms >= ? AND time_ms < ? AND has_pattern = 1"


class Series(NamedTuple):
    """Identifies comparable readings: another asset or unit must not share their axis."""

    device: str
    channel: str
    asset: str
    unit: str
    origin: str


def get_series(reading: Reading) -> Series:
    """Return the series of `reading`. The store represents an unset name as empty text."""
    device, asset, unit = reading.device or "", reading.asset or "", reading.unit or ""
    return Series(device, reading.channel, asset, unit, reading.origin)


def count_readings(store: Store, device: str) -> int:
    """Return the number of stored readings of `device`."""
    return int(store.fetch_value("SELECT count(*) FROM readings WHERE device = ?", device))


def find_reading(store: Store, device: str, stream: str | None, seq: int | None) -> Reading | None:
    """Return the reading with this key, or the one that `stream` has inherited, or None."""
    query, visited_streams = f"SELECT json FROM readings WHERE {_KEY_FILTER}", set()
    while stream is not None and seq is not None and stream not in visited_streams:
        if text := store.fetch_value(query, device, stream, seq):
            return Reading.model_validate_json(text)
        visited_streams.add(stream)
        stream = find_parent_stream(store, device, stream, seq)
    return None


def list_adjacent_readings(store: Store, series: Series, time_ms: int) -> list[Reading]:
    """Return the last reading at or before `time_ms` and the first one after it, if they exist."""
    texts = (
        store.fetch_value(
            f"SELECT json FROM readings WHERE {SERIES_FILTER} AND {condition} LIMIT 1",
            *series,
            time_ms,
        )
        for condition in ("time_ms <= ? ORDER BY time_ms DESC", "time_ms > ? ORDER BY time_ms")
    )
    return [Reading.model_validate_json(text) for text in texts if text]


def find_first_time_ms(store: Store, device: str, channel: str) -> int | None:
    """Return the time of the channel's oldest reading, or None."""
    query = f"SELECT min(time_ms) FROM {_CHANNEL_READINGS}"
    return cast(int | None, store.fetch_value(query, device, channel))


def load_pattern(store: Store, reading: Reading) -> Pattern | None:
    """Return the pattern of `reading`, or None unless all of its bands are stored."""
    query = f"SELECT json FROM patterns WHERE {_KEY_FILTER} ORDER BY first_row"
    rows = store.execute(query, reading.device, reading.stream, reading.seq)
    return join_bands([PatternBand.model_validate_json(row.json) for row in rows])


def find_pattern_span(
    store: Store, device: str, channel: str, start_ms: int, end_ms: int
) -> tuple[int, int] | None:
    """Return the times of the interval's first and last readings that have a pattern, or None."""
    query = f"SELECT time_ms FROM {_READINGS_WITH_PATTERN} ORDER BY time_ms"
    first_ms = store.fetch_value(f"{query} LIMIT 1", device, channel, start_ms, end_ms)
    last_ms = store.fetch_value(f"{query} DESC LIMIT 1", device, channel, start_ms, end_ms)
    return None if first_ms is None else (first_ms, last_ms)


def iter_readings_with_pattern(
    store: Store, device: str, channel: str, interval_ms: tuple[int, int], max_count: int
) -> Iterator[Reading]:
    """Yield the interval's first `max_count` readings that have a pattern."""
    query = f"SELECT json FROM {_READINGS_WITH_PATTERN} ORDER BY time_ms LIMIT ?"
    for row in store.execute(query, device, channel, *interval_ms, max_count):
        yield Reading.model_validate_json(row.json)


def iter_reading_json(
    store: Store, device: str, channel: str, since_ms: int | None
) -> Iterator[str]:
    """Yield the JSON of the channel's readings, oldest first.

    If `since_ms` is None, the readings taken while the appliance's clock was unset come first.
    Keyset pagination prevents a slow consumer from holding memory or a database snapshot.
    """
    if since_ms is None:
        query = f"SELECT json FROM {_CHANNEL_READINGS} AND time_ms IS NULL ORDER BY stream, seq"
        yield from (row.json for row in store.execute(query, device, channel))
    query = f"""SELECT time_ms, stream, seq, json FROM {_CHANNEL_READINGS} AND time_ms >= ?
        AND (time_ms, stream, seq) > (?, ?, ?) ORDER BY time_ms, stream, seq LIMIT ?"""
    time_ms, stream, seq = since_ms or 0, "", 0
    while rows := store.execute(query, device, channel, time_ms, time_ms, stream, seq, _PAGE_SIZE):
        yield from (row.json for row in rows)
        time_ms, stream, seq = rows[-1].time_ms, rows[-1].stream, rows[-1].seq
