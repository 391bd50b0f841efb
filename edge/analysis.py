"""Measure and diagnose recordings: arrays, sample files, pulse lists and count matrices."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cext.pattern import BINS
from edge.acquisition.arrays import Samples, iter_array_chunks
from edge.acquisition.files.columns import is_pulse_list
from edge.acquisition.files.counts import sample_pulses_from_counts, validate_count_matrix
from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.pulse_list import iter_pulse_windows
from edge.acquisition.files.reader import open_table
from edge.acquisition.files.table import Table
from edge.acquisition.files.waveform import read_table_chunks
from edge.acquisition.recording import read_recording
from edge.config.meter import MeterSettings
from edge.config.validation import validate_settings
from edge.diagnosis.reading import FixedModel, diagnose_measurement
from edge.diagnosis.sources.count_matrix import cluster_matrix_pulses
from edge.diagnosis.sources.model import load_starter_source_model
from edge.errors import InputError
from edge.formats.chunk import Chunk
from edge.formats.pulses import MAX_LOADED_PULSES
from edge.formats.reading import Reading
from edge.formats.window import Window
from edge.measurement.inverter.summary import summarize_channel
from edge.measurement.measurement import Measurement
from edge.measurement.meter import Meter
from edge.measurement.resolution import ResolutionMonitor
from edge.measurement.summary import summarize_window


def analyze(
    signal: ArrayLike,
    *,
    sample_rate_hz: float,
    reference: ArrayLike | None = None,
    supply_hz: float | None = None,
    window_s: float = 10.0,
) -> list[Reading]:
    """Detect the partial discharge in a sampled signal, and classify its sources.

    Parameters
    ----------
    signal : array_like, shape (sample_count,)
        The sensor's samples. All magnitudes in the result are in their unit.
    sample_rate_hz : float
        Samples per second.
    reference : array_like, shape (sample_count,), optional
        The supply voltage, sampled with `signal`, in any unit. It gives each pulse its phase.
    supply_hz : float, optional
        Without `reference`, a fixed supply frequency, with 0° at the first sample.
    window_s : float, default 10
        The duration that one reading covers, in seconds.

    Returns
    -------
    list of Reading
        One for each window, in order of time. The last window may be shorter.

    Raises
    ------
    ValueError
        If an argument cannot be used. The message names the cause.
    """
    values = {"window_s": float(window_s), "supply_hz": supply_hz and float(supply_hz)}
    settings = validate_settings(MeterSettings, values, "edge.analyze")
    chunks = iter_array_chunks(
        {"A": Samples(np.asarray(signal))},
        None if reference is None else np.asarray(reference),
        float(sample_rate_hz),
    )
    source_runner = FixedModel(load_starter_source_model())
    return [
        diagnose_measurement(measurement, source_runner).reading.model_copy(update={"seq": seq})
        for seq, measurement in enumerate(measure_chunks(chunks, settings))
    ]


def measure_chunks(chunks: Iterable[Chunk], settings: MeterSettings) -> Iterator[Measurement]:
    """Yield a measurement for each window and channel of a finite stream."""
    meter, monitor = Meter(settings), ResolutionMonitor()
    for chunk in chunks:
        monitor.add_chunk(chunk)
        yield from map(monitor.check_window, meter.process_chunk(chunk))
    yield from map(monitor.check_window, meter.flush_windows())


def measure_file(
    path: Path, options: FileOptions, settings: MeterSettings
) -> Iterator[Measurement]:
    """Measure a file, or a directory that `edge run --record` wrote.

    A recorded directory has its own settings. Only the fields that were set explicitly in
    `settings` override them.
    """
    if not path.is_dir():
        return measure_table(path, open_table(path, options), options, settings)
    recorded_settings, chunks = read_recording(path)
    overrides = {name: getattr(settings, name) for name in settings.model_fields_set}
    settings = recorded_settings.model_copy(update=overrides)
    return measure_chunks(chunks, _override_levels(settings, "ABCD", options))


def measure_table(
    path: Path, table: Table, options: FileOptions, settings: MeterSettings
) -> Iterator[Measurement]:
    """Measure the open `table`, which holds samples, a pulse list or a count matrix."""
    if table.matrix is not None:
        counts = validate_count_matrix(path, table.matrix)
        return iter([_measure_counts(path, counts, options, settings)])
    if not is_pulse_list(table.columns):
        channels, chunks = read_table_chunks(path, table, options)
        settings = _override_levels(settings, channels, options)
        return _add_path_to_errors(path, measure_chunks(chunks, settings))
    windows = iter_pulse_windows(
        path, table, window_s=settings.window_s, supply_hz=settings.supply_hz, live_s=options.live_s
    )
    levels = _get_level_overrides(options)
    return (summarize_channel(replace(window, **levels), pulses) for window, pulses in windows)


def _measure_counts(
    path: Path, counts: NDArray[np.uint32], options: FileOptions, settings: MeterSettings
) -> Measurement:
    """Measure a count matrix. Without `options.full_scale`, one row is one unit of magnitude."""
    if (pulse_count := counts.sum()) > MAX_LOADED_PULSES:
        raise InputError(
            f"{path} sums to {pulse_count:,}, over the limit of {MAX_LOADED_PULSES:,} pulses."
        )
    full_scale = options.full_scale or BINS / 2
    window = Window(
        channel="A",
        start_s=0.0,
        window_s=None,
        live_s=options.live_s,
        supply_hz=settings.supply_hz,
        unit=None,
        origin="measured",
        quality=(),
        floor=options.floor,
        full_scale=full_scale,
    )
    pulses = sample_pulses_from_counts(counts, full_scale, MAX_LOADED_PULSES)
    measurement = summarize_window(window, pulses, reject_interference=False)
    return replace(measurement, clusters=cluster_matrix_pulses(pulses, options.floor))


def _get_level_overrides(options: FileOptions) -> dict[str, Any]:
    levels = {"floor": options.floor, "full_scale": options.full_scale}
    return {name: value for name, value in levels.items() if value is not None}


def _override_levels(
    settings: MeterSettings, channels: Iterable[str], options: FileOptions
) -> MeterSettings:
    levels = _get_level_overrides(options)
    sensors = {name: settings.get_sensor(name).model_copy(update=levels) for name in channels}
    return settings.model_copy(update={"sensors": settings.sensors | sensors})


def _add_path_to_errors(path: Path, measurements: Iterator[Measurement]) -> Iterator[Measurement]:
    try:
        yield from measurements
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
