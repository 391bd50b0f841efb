"""Hourly and daily aggregates, which make a trend's cost independent of the reading count.

An aggregate is always recomputed from the readings, so a reading counts once even if it arrives
twice, late or through another collector. The table `stale_hours` lists what must be recomputed.
A row of `archived_hours` replaces the readings that it covers, whether or not they are stored.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from edge.common.time_units import DAY_S, HOUR_S
from edge.formats.reading import Reading
from host.store.database import MAX_INTEGER, Row, Store
from host.store.quantities import AUXILIARY_PATHS, get_auxiliary_quantities
from host.store.readings import SERIES_FILTER, Series
from host.store.tables import TREND_COLUMNS

HOUR_MS = 1000 * HOUR_S
DAY_MS = 1000 * DAY_S

_MAX_POINT_COUNT = 500
"""The horizontal resolution of a trend."""
_MAX_RAW_SPAN_MS = DAY_MS
"""A longer trend is computed from hourly aggregates instead of readings."""
_MAX_HOURLY_SPAN_MS = 100 * DAY_MS
"""A longer trend is computed from daily aggregates."""

_GROUP_COLUMNS = "device, channel, asset, unit, origin, aging_model"
_AGGREGATE_COLUMNS = ", ".join(
    [*(f"{name}_mean, {name}_max, {name}_count" for name in TREND_COLUMNS), "qm_is_bound"]
)
_SAMPLE_COLUMNS = f"time_ms, {_GROUP_COLUMNS}, {_AGGREGATE_COLUMNS}"
HOUR_COLUMNS = sorted(
    f"{_GROUP_COLUMNS}, {_AGGREGATE_COLUMNS}".split(", "),
    key=lambda column: column.rpartition("_")[0] in AUXILIARY_PATHS,
)
"""The columns of an export. The auxiliary ones come last, so the others keep their positions."""
_EXPORT_PAGE_MS = 100 * DAY_MS
_READING_STATISTICS = ", ".join(
    f"{name} AS {name}_mean, {name} AS {name}_max, "
    f"CASE WHEN {name} IS NULL THEN 0 ELSE 1 END AS {name}_count"
    for name in TREND_COLUMNS
)
_COMBINED_STATISTICS = ", ".join(
    [
        *(
            f"sum({name}_mean * {name}_count) / nullif(sum({name}_count), 0) AS {name}_mean, "
            f"max({name}_max) AS {name}_max, sum({name}_count)"
            for name in TREND_COLUMNS
        ),
        "max(qm_is_bound) AS any_bound",
    ]
)
COVERING_ARCHIVES = f"""archived_hours a WHERE (a.device, a.channel) = (r.device, r.channel)
    AND a.start_ms BETWEEN r.time_ms - {2 * HOUR_MS} AND r.time_ms
    AND a.stream = r.stream AND r.seq BETWEEN a.first_seq AND a.last_seq"""
"""The rows that cover reading `r`. An appliance's aggregate can extend into the next hour."""
_STALE_HOURS = "SELECT device, channel, start_ms FROM stale_hours"


class TrendPoint(NamedTuple):
    """The mean and maximum of each trended quantity over one time step."""

    time_ms: int
    """The time of the step's first reading."""
    aging_model: str
    means: dict[str, float | None]
    maxima: dict[str, float | None]
    is_qm_bound: bool = False
    """Whether any Qm of the step is a lower bound, which makes its mean and maximum one too."""


def refresh_aggregates(
    store: Store, before_ms: int = MAX_INTEGER, max_hours: int = MAX_INTEGER
) -> int:
    """Recompute up to `max_hours` stale hours that start before `before_ms`, and their days.

    Returns the number of hours.
    """
    query = f"{_STALE_HOURS} WHERE start_ms < ? ORDER BY device, channel, start_ms LIMIT ?"
    _refresh_hours(store, hours := store.execute(query, before_ms, max_hours))
    return len(hours)


def _refresh_series(store: Store, series: Series) -> None:
    query = f"{_STALE_HOURS} WHERE device = ? AND channel = ? ORDER BY start_ms"
    _refresh_hours(store, store.execute(query, series.device, series.channel))


def _refresh_hours(store: Store, stale_hours: Sequence[Row]) -> None:
    """Recompute `stale_hours`, which are sorted by device, channel and time."""
    statement = "DELETE FROM stale_hours WHERE device = ? AND channel = ? AND start_ms = ?"
    for device, device_hours in groupby(stale_hours, lambda hour: hour.device):
        with store.transaction(lock=device):
            days = groupby(device_hours, lambda hour: (hour.channel, hour.start_ms // DAY_MS))
            for (channel, day), hours in days:
                for hour in hours:
                    store.execute(statement, device, channel, hour.start_ms)
                    _write_aggregate(store, device, channel, hour.start_ms, HOUR_MS)
                _write_aggregate(store, device, channel, day * DAY_MS, DAY_MS)


def _write_aggregate(
    store: Store, device: str, channel: str, start_ms: int, period_ms: int
) -> None:
    statement = "DELETE FROM trends WHERE (device, channel, period_ms, start_ms) = (?, ?, ?, ?)"
    store.execute(statement, device, channel, period_ms, start_ms)
    source, values = _build_source(
        HOUR_MS if period_ms == DAY_MS else None,
        (start_ms, start_ms + period_ms),
        "device = ? AND channel = ?",
        (device, channel),
    )
    statement = f"""INSERT INTO trends (period_ms, start_ms, {_SAMPLE_COLUMNS})
        SELECT {period_ms}, CAST(? AS BIGINT), min(time_ms), {_GROUP_COLUMNS},
        {_COMBINED_STATISTICS} FROM ({source}) AS samples GROUP BY {_GROUP_COLUMNS}"""
    store.execute(statement, start_ms, *values)


def _build_source(
    period_ms: int | None, interval_ms: tuple[int, int], condition: str, values: Sequence[object]
) -> tuple[str, list[object]]:
    """Return a query for `_SAMPLE_COLUMNS` in a half-open interval, and its parameters.

    It reads the aggregates of `period_ms`, or if that is None, the readings and the archived hours.
    `values` are the parameters of `condition`.
    """
    if period_ms is not None:
        query = f"""SELECT {_SAMPLE_COLUMNS} FROM trends
            WHERE period_ms = {period_ms} AND start_ms >= ? AND start_ms < ? AND {condition}"""
        return query, [*interval_ms, *values]
    # As a scalar subquery, the coverage test is an index probe. PostgreSQL could hash NOT EXISTS.
    query = f"""SELECT time_ms, {_GROUP_COLUMNS}, {_READING_STATISTICS}, qm_is_bound
        FROM readings r WHERE time_ms >= ? AND time_ms < ? AND {condition}
            AND (SELECT 1 FROM {COVERING_ARCHIVES} LIMIT 1) IS NULL
        UNION ALL SELECT {_SAMPLE_COLUMNS} FROM archived_hours
        WHERE start_ms > ? AND start_ms < ? AND time_ms >= ? AND time_ms < ? AND {condition}"""
    start_ms, end_ms = interval_ms
    return query, [*interval_ms, *values, start_ms - HOUR_MS, end_ms, *interval_ms, *values]


def load_trend(
    store: Store, series: Series | Sequence[Series], start_ms: int, end_ms: int
) -> tuple[list[TrendPoint], int]:
    """Return the trend from `start_ms` to `end_ms`, and its time step in ms.

    Several `series`, such as those of an asset's successive appliances, are merged into one trend.
    """
    all_series = [series] if isinstance(series, Series) else list(dict.fromkeys(series))
    span_ms = end_ms - start_ms
    period_ms = None
    if span_ms > _MAX_RAW_SPAN_MS:
        period_ms = HOUR_MS if span_ms <= _MAX_HOURLY_SPAN_MS else DAY_MS
        for item in all_series:
            _refresh_series(store, item)
    resolution_ms = period_ms or 1
    step_ms = math.ceil(span_ms / _MAX_POINT_COUNT / resolution_ms) * resolution_ms
    interval_ms = start_ms - start_ms % resolution_ms, end_ms
    sources = [_build_source(period_ms, interval_ms, SERIES_FILTER, item) for item in all_series]
    query = f"""SELECT min(time_ms) AS first_ms, aging_model, {_COMBINED_STATISTICS}
        FROM ({" UNION ALL ".join(source for source, _ in sources)}) AS samples
        GROUP BY time_ms / {step_ms}, aging_model ORDER BY first_ms"""
    points = []
    for row in store.execute(query, *(value for _, values in sources for value in values)):
        means = {name: getattr(row, f"{name}_mean") for name in TREND_COLUMNS}
        maxima = {name: getattr(row, f"{name}_max") for name in TREND_COLUMNS}
        points.append(TrendPoint(row.first_ms, row.aging_model, means, maxima, bool(row.any_bound)))
    return points, step_ms


def sample_auxiliary_quantities(
    store: Store, all_series: Sequence[Series], points: Sequence[TrendPoint]
) -> bool:
    """Fill in the points that predate the auxiliary columns, from the first reading of each.

    Returns whether any point has changed.
    """
    incomplete = {p.time_ms: p for p in points if all(p.means[n] is None for n in AUXILIARY_PATHS)}
    query = f"""SELECT time_ms, json FROM readings
        WHERE {SERIES_FILTER} AND time_ms IN ({", ".join("?" * len(incomplete))})"""
    has_changed = False
    for series in all_series if incomplete else ():
        for row in store.execute(query, *series, *incomplete):
            values = get_auxiliary_quantities(Reading.model_validate_json(row.json))
            incomplete[row.time_ms].means.update(values)
            incomplete[row.time_ms].maxima.update(values)
            has_changed |= any(value is not None for value in values.values())
    return has_changed


def iter_hours(store: Store, series: Series) -> Iterator[Row]:
    """Yield the `start_ms` and the `HOUR_COLUMNS` of each hourly aggregate, oldest first."""
    _refresh_series(store, series)
    hours, end_ms = f"trends WHERE period_ms = {HOUR_MS} AND {SERIES_FILTER} AND start_ms >= ?", 0
    next_query = f"SELECT start_ms FROM {hours} ORDER BY start_ms LIMIT 1"
    query = f"""SELECT start_ms, {", ".join(HOUR_COLUMNS)} FROM {hours} AND start_ms < ?
        ORDER BY start_ms, time_ms"""
    while (start_ms := store.fetch_value(next_query, *series, end_ms)) is not None:
        yield from store.execute(query, *series, start_ms, end_ms := start_ms + _EXPORT_PAGE_MS)


def load_daily_qm(store: Store, series: Series, since_ms: int) -> list[tuple[int, float]]:
    """Return each day's time and mean Qm of the larger polarity. The current hour may lag."""
    query = f"""SELECT time_ms, qm_pos_mean, qm_neg_mean FROM trends
        WHERE period_ms = {DAY_MS} AND start_ms >= ? AND {SERIES_FILTER} ORDER BY time_ms"""
    return [
        (row.time_ms, qm)
        for row in store.execute(query, since_ms, *series)
        if (qm := max(row.qm_pos_mean or 0, row.qm_neg_mean or 0))
    ]
