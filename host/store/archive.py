"""Archived hours: the statistics that replace readings in trends.

A row covers the readings of one channel in a range of `seq`. It comes from retention, or from an
appliance that deleted the readings before they were collected. The ranges of a channel do not
overlap, so every reading counts once, even if it is stored after the row.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, cast

from edge.formats.hourly_aggregate import (
    TREND_QUANTITIES,
    HourlyAggregate,
    HourlyAggregatePage,
    TrendStatistics,
)
from edge.formats.messages import ResendHoursRequest
from host.store.database import Record, Row, Store, to_time_ms
from host.store.quantities import estimate_auxiliary_statistics
from host.store.tables import TREND_COLUMNS
from host.store.trends import COVERING_ARCHIVES, HOUR_MS

_COUNT_COLUMNS = ("reading_count", *(f"{name}_count" for name in TREND_COLUMNS))
_OVERLAP_FILTER = """(device, channel, stream) = (?, ?, ?) AND start_ms BETWEEN ? AND ?
    AND last_seq >= ? AND first_seq <= ?"""


def summarize_readings(readings: Sequence[Row]) -> Record:
    """Return the row that covers `readings`: consecutive ones of one series, model and hour."""
    first = readings[0]
    names = "device", "channel", "stream", "asset", "unit", "origin", "aging_model"
    record = {name: getattr(first, name) for name in names}
    record.update(first_seq=first.seq, last_seq=readings[-1].seq, reading_count=len(readings))
    record.update(qm_is_bound=max(reading.qm_is_bound for reading in readings))
    statistics = []
    for name in TREND_COLUMNS:
        values = [value for reading in readings if (value := getattr(reading, name)) is not None]
        statistics.append(
            TrendStatistics(fmean(values), max(values), len(values)) if values else None
        )
    return record | _build_columns(min(reading.time_ms for reading in readings), statistics)


def list_unaggregated_ranges(store: Store) -> list[Row]:
    """Return the next range of each online stream whose hourly aggregates are to be requested.

    A gap qualifies once the readings before it have arrived, because readings take precedence.
    """
    gaps = "gaps g WHERE g.device = s.device AND g.stream = s.stream"
    # The unary plus makes SQLite use the partial index instead of scanning the stream's gaps.
    return store.execute(f"""WITH online AS (SELECT * FROM stream_statuses WHERE online = 1)
        SELECT * FROM (SELECT device, stream, connection,
            (SELECT CASE WHEN aggregated_seq < first_seq THEN first_seq - 1 ELSE aggregated_seq END
                FROM {gaps} AND aggregated_seq < last_seq AND +last_seq <= complete_seq
                ORDER BY first_seq LIMIT 1) AS after_seq,
            (SELECT max(last_seq) FROM {gaps} AND last_seq <= complete_seq) AS last_seq
        FROM streams s JOIN (
            SELECT device, stream, max(connection) AS connection FROM (
                SELECT device, stream, connection FROM online UNION ALL
                SELECT device, ancestor, connection FROM online
                JOIN ancestors USING (device, stream)
            ) AS holders GROUP BY device, stream
        ) AS available USING (device, stream)) AS ranges WHERE after_seq IS NOT NULL""")


def store_hours_page(
    store: Store, device: str, request: ResendHoursRequest, page: HourlyAggregatePage
) -> None:
    """Store the reply to `request`, and mark its gaps as aggregated. This is idempotent."""
    statement = """UPDATE gaps SET aggregated_seq = ? WHERE device = ? AND stream = ?
        AND aggregated_seq < last_seq AND aggregated_seq < ? AND first_seq <= ?
        AND (first_seq > ? OR aggregated_seq >= ?)"""
    stream, after_seq, last_seq = request.stream, request.after_seq, page.last_seq
    with store.transaction(lock=device):
        store.execute(statement, last_seq, device, stream, last_seq, last_seq, after_seq, after_seq)
        _archive_aggregates(store, device, stream, page.aggregates)


def _archive_aggregates(
    store: Store, device: str, stream: str, aggregates: Sequence[HourlyAggregate]
) -> None:
    """Archive each aggregate that includes a reading which the trends lack."""
    stale_hours = set()
    for aggregate in aggregates:
        if aggregate.time is not None:
            record = _convert_aggregate(aggregate, to_time_ms(aggregate.time))
            if _insert_unless_complete(store, record | {"device": device, "stream": stream}):
                # The appliance's hours follow its monotonic clock, so they can be offset from UTC.
                starts_ms = record["start_ms"], record["start_ms"] + HOUR_MS
                stale_hours |= {(aggregate.channel, start_ms) for start_ms in starts_ms}
    records = [
        {"device": device, "channel": channel, "start_ms": start_ms}
        for channel, start_ms in sorted(stale_hours)
    ]
    store.insert("stale_hours", records, "DO NOTHING")


def find_archive_end_ms(store: Store, device: str, channel: str) -> int | None:
    """Return the end of the channel's last hour that lacks readings, or None if there is none."""
    query = f"SELECT max(start_ms) + {HOUR_MS} FROM archived_hours WHERE device = ? AND channel = ?"
    return cast(int | None, store.fetch_value(query, device, channel))


def _convert_aggregate(aggregate: HourlyAggregate, time_ms: int) -> dict[str, Any]:
    trend = aggregate.get_trend_summary()
    record = aggregate.model_dump(include={"channel", "first_seq", "last_seq", "origin"})
    record.update(asset=aggregate.asset or "", unit=aggregate.unit or "")
    record.update(aging_model=trend.aging_model or "", reading_count=aggregate.reading_count)
    record.update(qm_is_bound=int(not {"qm_pos", "qm_neg"}.isdisjoint(aggregate.lower_bounds)))
    statistics = [trend.values.get(path) for path in TREND_QUANTITIES]
    return record | _build_columns(time_ms, statistics + estimate_auxiliary_statistics(aggregate))


def _build_columns(time_ms: int, statistics: list[TrendStatistics | None]) -> dict[str, Any]:
    columns: dict[str, Any] = {"time_ms": time_ms, "start_ms": time_ms - time_ms % HOUR_MS}
    for name, values in zip(TREND_COLUMNS, statistics, strict=True):
        mean, maximum, count = values or (None, None, 0)
        columns |= {f"{name}_mean": mean, f"{name}_max": maximum, f"{name}_count": count}
    return columns


def _insert_unless_complete(store: Store, record: Record) -> bool:
    """Insert `record` unless the trends have all of its readings. Return whether it is inserted."""
    key = record["device"], record["channel"], record["stream"]
    first_seq, last_seq, start_ms = record["first_seq"], record["last_seq"], record["start_ms"]
    parameters = *key, start_ms, start_ms + HOUR_MS, first_seq, last_seq
    query = f"SELECT * FROM archived_hours WHERE {_OVERLAP_FILTER}"
    overlapping = [row._asdict() for row in store.execute(query, *parameters)]
    remainders = [
        _narrow_range(row, *seq_range)
        for row in overlapping
        for seq_range in ((row["first_seq"], first_seq - 1), (last_seq + 1, row["last_seq"]))
        if seq_range[0] <= seq_range[1]
    ]
    query = f"""SELECT count(*) FROM readings r WHERE (device, channel, stream) = (?, ?, ?)
        AND time_ms >= ? AND time_ms < ? AND seq BETWEEN ? AND ?
        AND (SELECT 1 FROM {COVERING_ARCHIVES} LIMIT 1) IS NULL"""
    known_count = (
        store.fetch_value(query, *key, start_ms, start_ms + 2 * HOUR_MS, first_seq, last_seq)
        + sum(row["reading_count"] for row in overlapping)
        - sum(row["reading_count"] for row in remainders)
    )
    if known_count >= record["reading_count"]:
        return False
    store.execute(f"DELETE FROM archived_hours WHERE {_OVERLAP_FILTER}", *parameters)
    store.insert("archived_hours", [record, *remainders])
    return True


def _narrow_range(record: Record, first_seq: int, last_seq: int) -> Record:
    """Return a part of `record`. Its readings are deleted, so its counts are proportional."""
    fraction = (last_seq - first_seq + 1) / (record["last_seq"] - record["first_seq"] + 1)
    counts = {name: round(record[name] * fraction) for name in _COUNT_COLUMNS}
    return {**record, **counts, "first_seq": first_seq, "last_seq": last_seq}
