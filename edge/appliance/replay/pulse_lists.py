"""Measure a pulse list with the sensor settings that the meter applies to samples."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.acquisition.files.columns import find_column
from edge.acquisition.files.pulse_list import NO_PULSES, assign_to_windows, read_pulse_channels
from edge.acquisition.files.pulse_list_writer import Sidecar, read_sidecar
from edge.acquisition.files.table import Table
from edge.appliance.replay.rows import ReplayRow
from edge.appliance.replay.sensors import map_to_sensors
from edge.config.meter import MeterSettings, SensorSettings
from edge.errors import InputError
from edge.formats.pulses import Pulses
from edge.formats.quality import QualityFlag
from edge.formats.window import TIME_DECIMALS, Window
from edge.measurement.attribution import summarize_channels
from edge.measurement.channel import Channel
from edge.measurement.measurement import Measurement

type _Detections = dict[str, tuple[Window, Pulses]]
"""One window of each sensor, with its pulses."""


def measure_pulse_list(
    path: Path, table: Table, row: ReplayRow, settings: MeterSettings, sensors: tuple[str, ...]
) -> Iterator[Measurement]:
    """Yield a measurement for each window and sensor of the pulse list in `table`."""
    if (sidecar := read_sidecar(path)) is not None:
        windows = _group_sidecar_windows(path, table, sidecar, row, sensors)
    else:
        windows = _divide_into_windows(path, table, row, settings, sensors)
    for detections in windows:
        configured = {
            name: _apply_settings(window, pulses, settings.get_sensor(name), row)
            for name, (window, pulses) in detections.items()
        }
        yield from summarize_channels(configured, _remove_applied_gates(settings, detections))


def _remove_applied_gates(settings: MeterSettings, detections: _Detections) -> MeterSettings:
    """Remove the gates of each sensor whose live time an earlier gating has already reduced."""
    sensors = {
        name: settings.get_sensor(name).model_copy(update={"gates_deg": ()})
        for name, (window, _) in detections.items()
        if QualityFlag.GATED in window.quality
    }
    return settings.model_copy(update={"sensors": settings.sensors | sensors})


def _select_channels(path: Path, available: list[str], row: ReplayRow) -> list[str]:
    """Return the channels that `row.signal` names, or else all that are `available`."""
    selected = [name.strip() for name in row.signal.split(",")] if row.signal else available
    if available and not set(selected) & set(available):
        raise InputError(
            f"`signal` is {row.signal!r}, but the channels of {path} are {', '.join(available)}."
        )
    return selected


def _group_sidecar_windows(
    path: Path, table: Table, sidecar: Sidecar, row: ReplayRow, sensors: tuple[str, ...]
) -> Iterator[_Detections]:
    names = map_to_sensors(_select_channels(path, sidecar.channels, row), sensors, keep_names=True)
    groups: dict[float, _Detections] = {}
    for window, pulses in assign_to_windows(path, table, sidecar):
        if name := names.get(window.channel):
            groups.setdefault(window.start_s, {})[name] = replace(window, channel=name), pulses
    return (groups[start_s] for start_s in sorted(groups))


def _read_sensor_pulses(
    path: Path, table: Table, row: ReplayRow, sensors: tuple[str, ...]
) -> tuple[dict[str, Pulses], str | None]:
    """Return the pulses of each sensor that the list covers, and the unit of their amplitudes."""
    channels, unit = read_pulse_channels(path, table)
    if find_column(table.columns, "channel") is None:
        sensor = row.signal if row.signal in sensors else sensors[0]
        return {sensor: next(iter(channels.values()), NO_PULSES)}, unit
    selected = _select_channels(path, list(channels), row)
    if not row.signal and set(selected) <= set(sensors):
        # A sensor without any pulse still needs a reading, because it may have failed.
        selected = list(sensors)
    elif not row.signal and len(selected) < len(sensors):
        raise InputError(
            f"{path} has pulses only on {', '.join(selected)}, so their order does not identify "
            f"the sensors {', '.join(sensors)}. List all channels in the column `signal`."
        )
    names = map_to_sensors(selected, sensors, keep_names=True)
    return {sensor: channels.get(name, NO_PULSES) for name, sensor in names.items()}, unit


def _divide_into_windows(
    path: Path, table: Table, row: ReplayRow, settings: MeterSettings, sensors: tuple[str, ...]
) -> Iterator[_Detections]:
    """Divide a list by the meter's schedule, if its timestamps cover one continuous `live_s`."""
    if not (live_s := row.live_s):
        raise InputError(f"{path} does not state its live time, which rates need. Set `live_s`.")
    channels, unit = _read_sensor_pulses(path, table, row, sensors)
    threshold_scale = row.resolve_unit()[1] if unit else 1.0
    bounds_s = np.concatenate([p.time_s[[0, -1] if len(p) else []] for p in channels.values()])
    first_s, last_s = (bounds_s.min(), bounds_s.max()) if len(bounds_s) else (0.0, 0.0)
    origin_s = 0.0 if 0 <= first_s <= last_s <= live_s or math.isnan(first_s) else float(first_s)
    is_divisible = last_s - origin_s <= live_s
    window_s = settings.window_s if is_divisible else live_s
    period_s = max(settings.every_s or 0, window_s)
    for index in range(math.ceil(round(live_s / period_s, TIME_DECIMALS))):
        offset_s = index * period_s
        duration_s = round(min(window_s, live_s - offset_s), TIME_DECIMALS)
        is_last = offset_s + window_s >= live_s
        limits_s = [origin_s + offset_s, math.inf if is_last else origin_s + offset_s + window_s]
        detections = {}
        for name, pulses in channels.items():
            window = Window(
                channel=name,
                start_s=limits_s[0],
                window_s=duration_s,
                live_s=duration_s,
                supply_hz=settings.supply_hz,
                unit=unit,
                origin="measured",
                quality=(),
                voltage_v=row.voltage_v,
                threshold=row.threshold_mv and row.threshold_mv * threshold_scale,
            )
            span = slice(*np.searchsorted(pulses.time_s, limits_s)) if is_divisible else slice(None)
            detections[name] = window, pulses[span]
        yield detections


def _apply_settings(
    window: Window, pulses: Pulses, sensor: SensorSettings, row: ReplayRow
) -> tuple[Window, Pulses]:
    """Apply the sensor's calibration, polarity, phase offset and levels."""
    unit, scale = (window.unit, 1.0) if window.unit else row.resolve_unit()
    channel = Channel(sensor)
    channel.set_unit(unit)
    gain = channel.calibration * scale
    # The pulses of a list with a sidecar may already have a polarity and an offset applied.
    amplitude = pulses.amplitude * np.float32(gain * sensor.polarity * window.polarity)
    phase_deg = (pulses.phase_deg + (sensor.phase_offset_deg - window.phase_offset_deg)) % 360
    phase_deg[phase_deg == 360] = 0
    sign = sensor.polarity * window.polarity
    if pulses.edge_polarity is not None:
        pulses = replace(pulses, edge_polarity=pulses.edge_polarity * np.int8(sign))
    window = replace(
        window,
        edges=window.edges and window.edges.apply_gain(gain * sign),
        unit=channel.unit,
        polarity=sensor.polarity,
        phase_offset_deg=sensor.phase_offset_deg,
        threshold=window.threshold and window.threshold * gain,
        noise=window.noise and window.noise * gain,
        floor=channel.apply_calibration(sensor.floor),
        full_scale=channel.apply_calibration(sensor.full_scale),
    )
    return window, replace(pulses, amplitude=amplitude, phase_deg=phase_deg)
