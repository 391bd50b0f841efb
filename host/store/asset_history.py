"""Queries that follow an asset across its appliances."""

from edge.alarms.stored_state import StateKey
from edge.formats.asset_names import normalize_asset_name
from edge.formats.asset_record import AssetRecord
from edge.formats.reading import Reading
from host.store.asset_records import ASSIGNMENT_FILTER
from host.store.assignments import AssetMap
from host.store.database import Store, get_time_ms
from host.store.readings import Series, find_reading


def list_asset_series(store: Store, series: Series, assets: AssetMap | None = None) -> list[Series]:
    """Return `series`, and those of the other appliances that have monitored its motor.

    A caller with many series passes `assets`, so that it is loaded once.
    """
    assets = assets or AssetMap(store, get_time_ms())
    name = normalize_asset_name(series.asset)
    own = [
        item
        for item in assets.list_for_device(series.device)
        if (normalize_asset_name(item.asset), item.origin) == (name, series.origin)
    ]
    others = own + [
        other
        for item in own[-1:]
        for other in assets.list_related(item)
        if other in assets.list_predecessors(item) or item in assets.list_predecessors(other)
    ]
    related = (series._replace(device=other.device, asset=other.asset) for other in others)
    return list(dict.fromkeys([series, *related]))


def find_record(store: Store, reading: Reading) -> AssetRecord | None:
    """Return the record of the baseline that applies to `reading`, if it has been published."""
    query = f"SELECT json FROM asset_records WHERE {ASSIGNMENT_FILTER} AND channel = ?"
    if text := store.fetch_value(query, *_get_record_key(reading)):
        record = AssetRecord.model_validate_json(text)
        return record if StateKey.from_record(record) == StateKey.from_reading(reading) else None
    return None


def find_baseline_reading(store: Store, reading: Reading) -> Reading | None:
    """Return the reference reading of the baseline of `reading`, which may be another device's."""
    device = reading.device or ""
    if reading.baseline_seq:
        return find_reading(store, device, reading.stream, reading.baseline_seq)
    if find_record(store, reading) is None:
        return None
    query = f"""SELECT a.device, r.baseline_stream, r.baseline_seq
        FROM (SELECT * FROM asset_records WHERE {ASSIGNMENT_FILTER} AND channel = ?) r
        JOIN assignments a ON a.stream = r.baseline_stream"""
    rows = store.execute(query, *_get_record_key(reading))
    return find_reading(store, *rows[0]) if rows else None


def _get_record_key(reading: Reading) -> tuple[str | None, ...]:
    return reading.device, reading.stream, reading.asset or "", reading.origin, reading.channel
