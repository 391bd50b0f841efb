"""`edge report`: one self-contained HTML file with an appliance's condition and history."""

import base64
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, get_args

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from edge.alarms.persistence import get_baseline_seq, load_baseline
from edge.common.templates import render_template
from edge.common.time_units import DAY_S
from edge.config.appliance import Config
from edge.errors import PdwatchError
from edge.formats import alarm_text
from edge.formats.alarm import Alarm
from edge.formats.bundle import Task
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle, parse_bundle
from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.reading import Reading
from edge.health.checks import check_health
from edge.models.store import ModelStore
from edge.reporting import formatting, phases
from edge.reporting.alarm_marks import MAX_CHANNELS, list_alarm_marks
from edge.reporting.baseline_values import compute_baseline_values
from edge.reporting.checks import group_checks
from edge.reporting.inverter import list_inverter_quantities
from edge.reporting.pattern_figure import encode_png, render_pattern_png
from edge.reporting.plot_geometry import select_complete_window
from edge.reporting.plots import draw_delays, draw_diagram
from edge.reporting.status import format_alarm_state
from edge.reporting.trend_figure import load_trend, plot_trend
from edge.reporting.waveform_plots import render_waveforms
from edge.storage.history import History
from edge.storage.lock import is_locked

# These limits bound the report's size and the time to render it.
_MAX_LISTED_ALARMS = 100
_MAX_PLOTTED_ALARMS = 6
_MAX_WAVEFORM_WINDOWS = 20


def render_report(config: Config, days: float) -> str:
    """Return the report's HTML, with trends over the last `days`."""
    with closing(History(config.directory, config.device)) as history:
        active_alarms = history.alarms.list_active()
        latest_alarms = history.alarms.list_latest(_MAX_LISTED_ALARMS)
        alarms = active_alarms + [alarm for alarm in latest_alarms if alarm not in active_alarms]
        evidence = {alarm.id: _load_readings(history, alarm.evidence) for alarm in alarms}
        evidence_images = {
            alarm.id: _plot_patterns(history, {"At confirmation": reading})
            for alarm in alarms[:_MAX_PLOTTED_ALARMS]
            for reading in _load_readings(history, alarm.evidence[-1:])
        }
        # Alarms that one window confirmed share its waveforms.
        confirming_seqs = dict.fromkeys(max(alarm.evidence, default=0) for alarm in alarms)
        waveform_plots = {
            seq: _plot_waveforms(history, seq) for seq in [*confirming_seqs][:_MAX_WAVEFORM_WINDOWS]
        }
        readings = list(map(withhold_dead_sensor_values, history.get_latest_readings()))
        alarm_evidence = [(alarm, evidence[alarm.id]) for alarm in alarms]
        return render_template(
            "edge",
            "report.html",
            config=config,
            created=datetime.now(UTC),
            is_running=is_locked(config.directory),
            stream=history.stream,
            totals=history.get_totals(),
            health=check_health(config, history),
            campaigns=history.campaigns.list_all(),
            channels=[_build_channel_context(history, r, days, alarm_evidence) for r in readings],
            simulated_models=_list_simulated_models(config),
            active_alarms=active_alarms,
            alarms=alarms,
            evidence=evidence,
            evidence_images=evidence_images,
            waveform_plots=waveform_plots,
            format_alarm_state=format_alarm_state,
            readings=readings,
            diagram_image=_plot_diagram(readings),
            group_checks=group_checks,
            phases=phases,
            fmt=formatting,
            alarm_text=alarm_text,
            format_time=_format_time,
        )


def _build_channel_context(
    history: History, reading: Reading, days: float, alarms: list[tuple[Alarm, list[Reading]]]
) -> dict[str, Any]:
    baseline = load_baseline(history, reading)
    baseline_seq = get_baseline_seq(history, baseline) or 0
    reference = history.get_reading(baseline_seq)
    now_s, _ = history.get_last_timestamps() or (0, None)
    hours = history.hours.get_trend(reading.channel, now_s - days * DAY_S)
    # Readings of another motor, or in another unit, do not belong on the same axis.
    hours = [hour for hour in hours if (hour.asset, hour.unit) == (reading.asset, reading.unit)]
    trend = load_trend(history, hours)
    marks = list_alarm_marks([item for item in alarms if item[0].channel == reading.channel])
    trend_figure = plot_trend(trend, reading, now_s, marks)
    recent = _load_readings(history, range(reading.seq - 1, reading.seq - MAX_CHANNELS - 1, -1))
    previous = next((other for other in recent if other.channel == reading.channel), None)
    shown = select_complete_window(reading, previous)
    title = "Latest" if shown is reading else "Last complete window"
    return {
        "reading": reading,
        "is_baseline_bound": reference is not None and reference.pulses.has_bounded_qm,
        "baseline": compute_baseline_values(reading, history.get_pattern(reading.seq), baseline),
        "pattern_image": _plot_patterns(history, {"Baseline": reference, title: shown}),
        "inverter_quantities": list_inverter_quantities(reading),
        "delay_image": _plot_delays({"Baseline": reference, title: shown}),
        "baseline_waveforms": _plot_waveforms(history, baseline_seq),
        "trend_resolution": trend.resolution,
        "trend_image": trend_figure and _encode_data_url(encode_png(trend_figure)),
    }


def _load_readings(history: History, seqs: Iterable[int]) -> list[Reading]:
    return [withhold_dead_sensor_values(r) for r in map(history.get_reading, seqs) if r]


def _list_simulated_models(config: Config) -> set[str]:
    """Return the names of the installed models that were trained on simulated data."""
    manifests = []
    for task in get_args(Task):
        manifests.append(load_bundle(get_starter_bundle_path(task)).manifest)
        store = ModelStore(config.directory, task)
        # The appliance reverts a corrupt model, and reports that itself.
        with suppress(PdwatchError, OSError):
            for sha256 in reversed(store.load_state().bundles):
                manifests.append(parse_bundle(store.read_bundle(sha256)).manifest)
    return {manifest.name for manifest in manifests if manifest.origin == "simulated"}


def _plot_patterns(history: History, readings: dict[str, Reading | None]) -> str | None:
    """Plot the stored patterns of `readings`, each under its title and time."""
    patterns = {
        f"{title}, {_format_time(reading.time)}": history.get_pattern(reading.seq)
        for title, reading in readings.items()
        if reading and "pattern" not in reading.withheld
    }
    return _encode_data_url(png) if (png := render_pattern_png(patterns)) else None


def _plot_delays(readings: dict[str, Reading | None]) -> str | None:
    """Plot the discharges on edges of the readings that have a drive, on the same scales."""
    if not (drives := [(t, r, r.inverter) for t, r in readings.items() if r and r.inverter]):
        return None
    figure = Figure((5 * len(drives), 3.4), dpi=110, layout="constrained")
    all_axes = figure.subplots(1, len(drives), squeeze=False)[0]
    for axes, (title, reading, inverter) in zip(all_axes, drives, strict=True):
        draw_delays(axes, inverter.delay_points, reading)
        axes.set_title(f"{title}: discharge on edges", loc="left", fontsize=10)
    max_delay_ns, limit = np.max([(a.get_xlim()[1], a.get_ylim()[1]) for a in all_axes], axis=0)
    for axes in all_axes:
        axes.set(xlim=(0, max_delay_ns), ylim=(-limit, limit))
    return _encode_data_url(encode_png(figure))


def _plot_waveforms(history: History, seq: int) -> Markup:
    return render_waveforms(history.get_reading(seq), history.waveforms.get(seq))


def _plot_diagram(readings: list[Reading]) -> str | None:
    if not (series := phases.build_diagram_series(readings)):
        return None
    figure = Figure((4.4, 4.4), dpi=110, layout="constrained")
    draw_diagram(figure.add_subplot(), series)
    return _encode_data_url(encode_png(figure))


def _format_time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC" if time else "no time"


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
