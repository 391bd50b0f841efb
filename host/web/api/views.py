"""The operations of the JSON API. Their docstrings and types are its OpenAPI description."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated

from flask import abort
from pydantic import Field, TypeAdapter

from edge.formats.alarm import Alarm
from edge.formats.messages import DeviceName
from edge.formats.reading import Reading
from host.fleet.loader import read_fleet
from host.fleet.motor import Motor
from host.fleet.signals import MotorSignals
from host.store.alarm_history import list_alarm_history
from host.store.asset_history import list_asset_series
from host.store.collectors import load_collector_state
from host.store.database import MAX_INTEGER, get_time_ms, to_time_ms
from host.store.readings import get_series
from host.store.shelves import load_shelves
from host.store.trends import DAY_MS, load_trend, sample_auxiliary_quantities
from host.web.api import queries
from host.web.api.paging import parse_cursor, select_page, split_page
from host.web.api.resources import AlarmItem, AlarmPage, Asset, AssetPage, Point, Trend, to_datetime
from host.web.context import get_store, load_requested_motor

_DEFAULT_TREND_MS = 31 * DAY_MS
_ASSET_KEY = TypeAdapter(tuple[str, bool, str])
_ACTIVE_ALARM_KEY = TypeAdapter(tuple[str, str, str, int])
_STORED_ALARM_KEY = TypeAdapter(
    tuple[
        DeviceName,
        Annotated[str, Field(pattern=r"^[^\x00]*$")],
        Annotated[int, Field(ge=0, le=MAX_INTEGER)],
    ]
)


def list_assets(query: queries.AssetListQuery) -> AssetPage:
    """List the motors of the web UI's overview with their signals, sorted by `device`."""
    after = parse_cursor(query.after, _ASSET_KEY)
    store, now_ms = get_store(), get_time_ms()
    collector = load_collector_state(store, now_ms)
    with read_fleet(store, now_ms) as fleet:
        motors = fleet.iter_listed_motors(after[0] if after else "")
        signals = (MotorSignals(motor, collector) for motor in motors)
        matches = (item for item in signals if query.state is None or item.has_state(query.state))
        items, next_url = select_page(matches, _get_asset_key, after, query.limit)
    return AssetPage(
        time=to_datetime(now_ms),
        collector_error=collector.error,
        next=next_url,
        assets=list(map(Asset.from_signals, items)),
    )


def get_asset(query: queries.AssetQuery, device: str) -> Asset:
    """Get the motor of one appliance with its signals, even if the appliance is retired."""
    motor = load_requested_motor(device)
    return Asset.from_signals(MotorSignals(motor, load_collector_state(get_store(), motor.now_ms)))


def get_trend(query: queries.TrendQuery, device: str) -> Trend:
    """Get a channel's trend in about 500 steps. The default is the 31 days before `to`, or now."""
    store, motor = get_store(), load_requested_motor(device)
    reading = _select_reading(motor, query.channel)
    end_ms = to_time_ms(query.end) if query.end else motor.now_ms
    start_ms = to_time_ms(query.start) if query.start else end_ms - _DEFAULT_TREND_MS
    if start_ms >= end_ms:
        abort(400, "The parameter `from` is in the future.")
    all_series = list_asset_series(store, get_series(reading), motor.asset_map)
    points, step_ms = load_trend(store, all_series, start_ms, end_ms)
    sample_auxiliary_quantities(store, all_series, points)
    return Trend(
        device=device,
        asset=motor.asset,
        channel=reading.channel,
        unit=reading.unit,
        origin=reading.origin,
        start=to_datetime(start_ms),
        end=to_datetime(end_ms),
        step_s=step_ms / 1000,
        points=list(map(Point.from_point, points)),
    )


def list_active_alarms(query: queries.AlarmListQuery) -> AlarmPage:
    """List the active alarms, as the web UI does, sorted by `device`."""
    after = parse_cursor(query.after, _ACTIVE_ALARM_KEY)
    store, now_ms = get_store(), get_time_ms()
    with read_fleet(store, now_ms, query.device) as fleet:
        motors = fleet.iter_listed_motors(after[0] if after else "", only_with_alarms=True)
        matches = (
            p for p in _iter_sorted_alarms(motors) if query.severity in (None, p[1].severity)
        )
        pairs, next_url = select_page(matches, _get_active_alarm_key, after, query.limit)
    shelves = load_shelves(store, now_ms)
    items = [AlarmItem.from_alarm(alarm, m.device, m.asset, shelves) for m, alarm in pairs]
    return _build_alarm_page(items, next_url, now_ms)


def list_all_alarms(query: queries.AlarmHistoryQuery) -> AlarmPage:
    """List every stored alarm, active or not, sorted by `device`, `stream` and `id`.

    The copies of an alarm on a motor's successive appliances have the same `uid`.
    """
    store, now_ms = get_store(), get_time_ms()
    alarms = list_alarm_history(
        store,
        query.limit + 1,
        after=parse_cursor(query.after, _STORED_ALARM_KEY),
        device=query.device,
        severity=query.severity,
        start_ms=to_time_ms(query.start) if query.start else None,
        end_ms=to_time_ms(query.end) if query.end else None,
    )
    alarms, next_url = split_page(alarms, attrgetter("device", "stream", "id"), query.limit)
    # A shelf covers recurrences, but says nothing about an alarm that has ended.
    shelves = load_shelves(store, now_ms)
    items = [
        AlarmItem.from_alarm(a, a.device, a.asset, {} if a.acknowledged and a.cleared else shelves)
        for a in alarms
    ]
    return _build_alarm_page(items, next_url, now_ms)


def _build_alarm_page(items: list[AlarmItem], next_url: str | None, now_ms: int) -> AlarmPage:
    error = load_collector_state(get_store(), now_ms).error
    return AlarmPage(time=to_datetime(now_ms), collector_error=error, next=next_url, alarms=items)


def _iter_sorted_alarms(motors: Iterable[Motor]) -> Iterator[tuple[Motor, Alarm]]:
    """Yield the alarms in the order of their keys. `motors` are sorted by device."""
    for _, group in groupby(motors, attrgetter("device")):
        pairs = ((motor, alarm) for motor in group for alarm in motor.alarms)
        yield from sorted(pairs, key=_get_active_alarm_key)


def _get_asset_key(item: MotorSignals) -> tuple[str, bool, str]:
    return item.motor.device, item.motor.is_former_asset, item.motor.former_asset or ""


def _get_active_alarm_key(pair: tuple[Motor, Alarm]) -> tuple[str, str, str, int]:
    motor, alarm = pair
    return motor.device, alarm.device, alarm.stream, alarm.id


def _select_reading(motor: Motor, channel: str | None) -> Reading:
    """Return the latest reading of `channel`, which may be None if there is only one."""
    if not (readings := {reading.channel: reading for reading in motor.readings}):
        abort(404, f"{motor.device} has no readings.")
    names = ", ".join(readings)
    if channel is None and len(readings) > 1:
        abort(400, f"The parameter `channel` is required. The channels are {names}.")
    if channel is not None and channel not in readings:
        abort(404, f"{motor.device} has no channel {channel!r}. Its channels are {names}.")
    return motor.readings[0] if channel is None else readings[channel]
