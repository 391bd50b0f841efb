"""Read the pulses of a pulse list, and divide them into windows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.acquisition.files.columns import Column, find_column, parse_header
from edge.acquisition.files.pulse_list_writer import Sidecar, get_sidecar_path, read_sidecar
from edge.acquisition.files.table import Table
from edge.acquisition.files.units import DEGREES, HERTZ, MILLIVOLTS, PICOCOULOMBS, SECONDS
from edge.common.progress import log_message
from edge.errors import InputError
from edge.formats.pulses import MAX_LOADED_PULSES, Pulses
from edge.formats.quality import QualityFlag
from edge.formats.window import Window

NO_PULSES = Pulses.from_phase_and_amplitude(np.zeros(0), np.zeros(0))
_MAX_CHANNELS = 64
"""More distinct values indicate that the column `channel` holds something else."""
_NULLABLE_COLUMNS = ("phase", "width", "bandwidth", "edge delay")
"""The phase is empty where there was no lock, and the shape where there was no waveform."""
_MAX_VALUE = 1e30
"""The limit on the magnitude of a value, which must remain finite in float32."""
_MIN_INFERENCE_ROWS = 10
"""Fewer rows are insufficient to infer the columns of a list without a header."""
_MAX_INFERENCE_ROWS = 100_000
"""The limit on rows that are inspected for that inference, which bounds its cost."""
_MIN_PHASE_SPAN_DEG = 10
"""A column with a smaller range is not taken for a phase in degrees."""


def infer_pulse_columns(path: Path, table: Table) -> Table:
    """Name the columns of a pulse list that has no header, if their values are unambiguous."""
    columns = table.columns
    has_header = any(column.header for column in columns)
    if has_header or len(columns) not in (2, 3) or len(table) < _MIN_INFERENCE_ROWS:
        return table
    headers = [_infer_header(np.asarray(table[c][:_MAX_INFERENCE_ROWS], float)) for c in columns]
    if sorted(headers) != ["amplitude", "phase_deg", "time_s"][: len(columns)]:
        return table
    log_message(
        f"{path} has no header, and is read as a pulse list with --columns {','.join(headers)}."
    )
    pairs = zip(columns, headers, strict=True)
    return replace(table, columns=[parse_header(column.index, header) for column, header in pairs])


def _infer_header(values: NDArray[np.float64]) -> str:
    if not np.isfinite(values).all():
        return "unknown"
    steps, is_integral = np.diff(values), not (values % 1).any()
    if (steps >= 0).all():
        # Uniform steps are a waveform's time axis, and integers are unlikely to be seconds.
        return "unknown" if is_integral or steps.max() < 2 * np.median(steps) else "time_s"
    is_phase = 0 <= values.min() < values.max() - _MIN_PHASE_SPAN_DEG and values.max() <= 360
    # The codes of an 8-bit digitizer lie in the same range.
    return "phase_deg" if is_phase and not (is_integral and values.max() < 256) else "amplitude"


def iter_pulse_windows(
    path: Path, table: Table, *, window_s: float, supply_hz: float | None, live_s: float | None
) -> Iterator[tuple[Window, Pulses]]:
    """Yield each window of the pulse list in `table` with its pulses.

    A sidecar file beside `path` defines the windows, and overrides the keyword arguments. Without
    one, each channel is divided into windows of `window_s`, unless `live_s` is given or the pulses
    have no timestamps.
    """
    if (sidecar := read_sidecar(path)) is not None:
        yield from assign_to_windows(path, table, sidecar)
        return
    channels, unit = read_pulse_channels(path, table)
    if len(channels) <= 1 and not table.channel_names:
        channels = {"A": next(iter(channels.values()), NO_PULSES)}
    quality: tuple[str, ...] = ()
    if table.triggered_s:
        live_s = live_s or table.triggered_s
        if supply_hz and all(np.isnan(pulses.phase_deg).all() for pulses in channels.values()):
            quality = (QualityFlag.FIXED_FREQUENCY,)
            channels = {
                name: replace(
                    p, phase_deg=(p.time_s * supply_hz % 1 * 360).astype(np.float32) % 360
                )
                for name, p in channels.items()
            }
    is_divisible = not (live_s or any(np.isnan(p.time_s).any() for p in channels.values()))
    for name, selected in channels.items():
        indices = np.floor(selected.time_s / window_s) if is_divisible else np.zeros(len(selected))
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(indices)) + 1), len(selected)]):
            window = Window(
                channel=name,
                start_s=float(indices[start] * window_s) if len(selected) else 0.0,
                # The duration of the acquisition after the last pulse is unknown.
                window_s=window_s if stop < len(selected) else None,
                live_s=live_s,
                supply_hz=supply_hz,
                unit=unit,
                origin="measured",
                quality=quality,
            )
            yield window, selected[start:stop]


def read_pulse_channels(path: Path, table: Table) -> tuple[dict[str, Pulses], str | None]:
    """Return the pulses of each channel that has any, in channel order, and the amplitudes' unit.

    A list without the column `channel` has the single channel `0`.
    """
    pulses, channel_ids, unit = _read_pulses(path, table)
    if len(unique_ids := np.unique(channel_ids)) > _MAX_CHANNELS:
        raise InputError(f"{path} has over {_MAX_CHANNELS} channels. Check its column `channel`.")
    names = {key: table.channel_names.get(key, f"{key:g}") for key in unique_ids}
    channels = {
        names[key]: pulses[channel_ids == key] if len(names) > 1 else pulses
        for key in sorted(names, key=lambda key: (max(key, 0), names[key]))
    }
    return channels, unit


def assign_to_windows(path: Path, table: Table, sidecar: Sidecar) -> list[tuple[Window, Pulses]]:
    """Assign to each window the pulses up to the start of its channel's next window."""
    pulses, channel_ids, _ = _read_pulses(path, table)
    by_channel = {name: pulses[channel_ids == index] for index, name in enumerate(sidecar.channels)}
    windows = []
    next_start_s: dict[str, float] = {}
    for window in reversed(sidecar.windows):
        stop_s = next_start_s.get(window.channel, window.start_s + (window.window_s or np.inf))
        next_start_s[window.channel] = window.start_s
        selected = by_channel.get(window.channel, pulses[:0])
        start, stop = np.searchsorted(selected.time_s, [window.start_s, stop_s])
        windows.append((window, selected[start:stop]))
    if sum(len(selected) for _, selected in windows) != len(pulses):
        raise InputError(
            f"{path} has pulses outside the windows of {get_sidecar_path(path).name}. "
            "Remove that file if it belongs to another pulse list."
        )
    return windows[::-1]


def _read_pulses(path: Path, table: Table) -> tuple[Pulses, NDArray[np.float64], str | None]:
    """Return the pulses in time order, the channel ID of each, and the unit of the amplitudes."""
    if len(table) > MAX_LOADED_PULSES:
        raise InputError(f"{path} exceeds the limit of {MAX_LOADED_PULSES:,} pulses. Split it.")

    def read_column(name: str, scales: dict[str, float], default: float) -> NDArray[np.float64]:
        if (column := find_column(table.columns, name)) is None:
            return np.full(len(table), default)
        if scales and column.unit and column.unit not in scales:
            raise InputError(f"{path}: {column.header} is not in one of {', '.join(scales)}.")
        with np.errstate(over="ignore"):
            values = np.asarray(table[column] * np.float64(scales.get(column.unit or "", 1)))
        is_valid = np.abs(values) < _MAX_VALUE
        if name in _NULLABLE_COLUMNS or (name == "time" and np.isnan(values).all()):
            is_valid |= np.isnan(values)
        elif name == "amplitude" and not (is_infinite := np.isinf(values)).all():
            # An infinite peak was over range, so it is at least as large as every other.
            limit = np.abs(values).max(where=~is_infinite, initial=0)
            values, is_valid = np.clip(values, -limit, limit), is_valid | is_infinite
        if not is_valid.all():
            raise InputError(
                f"{path}: pulse {is_valid.argmin() + 1} has no valid number in column "
                f"{column.header}. Correct or remove that row."
            )
        return values

    amplitude_column = find_column(table.columns, "amplitude") or Column(0)
    unit, amplitude_scales = _get_amplitude_unit(path, amplitude_column)
    time_s = read_column("time", SECONDS, np.nan)
    amplitude = read_column("amplitude", amplitude_scales, np.nan).astype(np.float32)
    phase_deg = (read_column("phase", DEGREES, np.nan) % 360).astype(np.float32)
    pulses = Pulses(
        time_s=time_s,
        phase_deg=np.where(phase_deg == 360, np.float32(0), phase_deg),
        amplitude=amplitude,
        clipped=(read_column("clipped", {}, 0) != 0) | np.isinf(table[amplitude_column]),
        rejected=read_column("rejected", {}, 0) != 0,
        gated=read_column("gated", {}, 0) != 0,
        width_s=read_column("width", SECONDS, np.nan).astype(np.float32),
        bandwidth_hz=read_column("bandwidth", HERTZ, np.nan).astype(np.float32),
    )
    if find_column(table.columns, "edge delay"):
        delay_s = read_column("edge delay", SECONDS, np.nan).astype(np.float32)
        polarity = np.where(read_column("edge polarity", {}, 1) < 0, -1, 1) * (delay_s >= 0)
        pulses = replace(pulses, edge_delay_s=delay_s, edge_polarity=polarity.astype(np.int8))
    channel_ids = read_column("channel", {}, 0)
    if not (np.diff(time_s) < 0).any():
        return pulses, channel_ids, unit
    _check_time_order(path, table, time_s, channel_ids)
    order = np.argsort(time_s, kind="stable")
    return pulses[order], channel_ids[order], unit


def _check_time_order(
    path: Path, table: Table, time_s: NDArray[np.float64], channel_ids: NDArray[np.float64]
) -> None:
    """Raise InputError if another column holds the times, and else report a lack of order."""
    order = np.argsort(channel_ids, kind="stable")
    is_same_channel = np.diff(channel_ids[order]) == 0
    step_count = np.count_nonzero((np.diff(time_s[order]) < 0) & is_same_channel)
    if not step_count:
        return
    cause = f"{path}: the time steps backwards {step_count:,} times"
    for name in ("phase", "amplitude") if len(table) >= _MIN_INFERENCE_ROWS else ():
        if (column := find_column(table.columns, name)) is None:
            continue
        values = np.asarray(table[column], float)[order]
        is_rising = (np.diff(values)[is_same_channel] >= 0).all() and np.ptp(values) > 0
        # A list that is merely sorted by that column has plausible values in both.
        if name == "phase":
            is_plausible = np.ptp(time_s) < np.ptp(values) <= 360
        else:
            is_plausible = values.min() < 0 <= time_s.min()
        if is_rising and not is_plausible:
            raise InputError(
                f"{cause}, and column {column} never does, so these two seem to be swapped. "
                "Name the columns in their order with --columns, or sort the rows by time."
            )
    log_message(f"{cause}. The pulses are sorted by time. Check that the column holds times.")


def _get_amplitude_unit(path: Path, column: Column) -> tuple[str | None, dict[str, float]]:
    """Return the unit to which `column` converts, and the scale factors of that unit's family."""
    if (column.unit or "").lower().startswith("db"):
        raise InputError(f"{path}: {column.header} is logarithmic. Use signed peaks, such as mV.")
    if column.unit in MILLIVOLTS:
        return "mV", MILLIVOLTS
    return ("pC", PICOCOULOMBS) if column.unit in PICOCOULOMBS else (None, {})
