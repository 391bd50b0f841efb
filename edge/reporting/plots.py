"""Draw PRPD patterns, their sources, time-frequency maps and 3PARD diagrams with Matplotlib."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Circle
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter
from numpy.typing import NDArray

from edge.diagnosis.sensitivity import get_sensitivity
from edge.diagnosis.sources.classification import INTERFERENCE, UNKNOWN
from edge.formats.inverter import DelayPoint
from edge.formats.quality import QualityFlag
from edge.formats.reading import Reading
from edge.formats.source_names import describe_source
from edge.measurement.three_pard import AXIS_DIRECTIONS, RADIUS
from edge.reporting.formatting import format_number, format_pulse_quantity
from edge.reporting.inverter import NANOSECONDS_PER_SECOND, list_inverter_quantities
from edge.reporting.phases import DiagramSeries
from edge.reporting.plot_data import ChannelPlotData
from edge.reporting.plot_geometry import (
    DIAGRAM_OUTLINE,
    SPARSE_PULSE_COUNT,
    compute_delay_limits,
    compute_marker_radii,
    compute_occupied_fraction,
    rebin_counts,
)

SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
"""The largest sources are plotted, as many as there are colours."""
GRID_COLOR = "#e3e6ea"
_TEXT_COLOR = "#5b6470"
_BAND_COLOR = "#d5d9de"
_COLORS_BY_LABEL = {UNKNOWN: "#3d444d", INTERFERENCE: "#9aa3ad"}
_AXIS_HEADROOM = 1.15
"""The magnitude axis extends this far past the largest pulse."""
_MAX_CAPTION_LENGTH = 115


def save_plot(files: Mapping[Path, list[ChannelPlotData]], path: Path) -> None:
    """Write a figure with a row for each channel: its PRPD pattern, and then its sources.

    On a drive, the delay plot replaces the sources. A file of three sensors has one more row, with
    its 3PARD diagram.
    """
    diagrams = {file: _build_diagram_series(channels) for file, channels in files.items()}
    row_count = sum(len(channels) + bool(diagrams[file]) for file, channels in files.items())
    has_sources = any(c.sources or c.drive_reading for channels in files.values() for c in channels)
    column_count = 2 if has_sources else 1
    figure = Figure(figsize=(8 * column_count, 5.2 * row_count), dpi=130, layout="constrained")
    rows = iter(figure.subfigures(row_count, column_count, squeeze=False))
    for file, channels in files.items():
        for channel, subfigures in zip(channels, rows, strict=False):
            _draw_channel(subfigures[0].add_subplot(), channel)
            if channel.drive_reading:
                _draw_drive(subfigures[-1].add_subplot(), channel, channel.drive_reading)
            else:
                _draw_sources(subfigures[-1], channel)
        if diagrams[file]:
            draw_diagram(axes := next(rows)[0].add_subplot(), diagrams[file])
            axes.set_title(f"{file.name}, 3PARD", loc="left", fontweight="bold", parse_math=False)
    figure.savefig(path)


def draw_diagram(axes: Axes, series: Sequence[DiagramSeries]) -> None:
    """Draw the 3PARD diagram, with the pulses in the colour of the channel that counts them."""
    axes.plot(DIAGRAM_OUTLINE.real, DIAGRAM_OUTLINE.imag, color=_BAND_COLOR, lw=0.8, zorder=0)
    all_radii = compute_marker_radii([points for _, points in series])
    for (label, points), radii, direction, color in zip(
        series, all_radii, AXIS_DIRECTIONS, SERIES_COLORS, strict=False
    ):
        tip, anchor = RADIUS * direction, 1.16 * RADIUS * direction
        axes.plot([0, tip.real], [0, tip.imag], color=_TEXT_COLOR, lw=0.8, zorder=0)
        style: dict[str, Any] = {"ha": "center", "va": "center", "fontweight": "bold"}
        axes.text(anchor.real, anchor.imag, label, color=color, parse_math=False, **style)
        for (x, y, _), radius in zip(points, radii, strict=True):
            axes.add_patch(Circle((x, y), radius, color=color, alpha=0.55, lw=0))
    limits = (-1.25 * RADIUS, 1.25 * RADIUS)
    axes.set(xlim=limits, ylim=limits, aspect="equal", xticks=[], yticks=[], frame_on=False)
    caption = "Colour: the conductor that counts the pulses. Area: their number."
    axes.set_xlabel(caption, color=_TEXT_COLOR, size=8)


def draw_pattern(
    axes: Axes,
    counts: NDArray[np.integer],
    scale: float,
    unit: str | None,
    floor: float | None,
    rates: tuple[NDArray[np.float64], tuple[float, float]] | None = None,
) -> None:
    """Draw (256, 256) `counts` that span ±`scale`, and shade the magnitudes under `floor`.

    `rates` replaces the counts with pulse rates, and gives the limits of their colour scale.
    """
    axes.set(xlabel="Phase (°)", ylabel=f"Pulse peak ({unit or 'unit of the recording'})")
    axes.set_xticks(range(0, 361, 45))
    axes.grid(color=GRID_COLOR, linewidth=0.6)
    axes.set_axisbelow(True)

    limit = scale
    if counts.any():
        limit = min(_AXIS_HEADROOM * compute_occupied_fraction(counts), 1.0) * scale
        if counts.sum() < SPARSE_PULSE_COUNT:
            counts = rebin_counts(counts, 2)
        values, color_limits = rates or (counts, (1, max(int(counts.max()), 10)))
        image = axes.imshow(
            np.where(values > 0, values, np.nan),
            origin="lower",
            extent=(0, 360, -scale, scale),
            aspect="auto",
            interpolation="nearest",
            cmap="plasma",
            norm=LogNorm(*color_limits),
            zorder=2,
        )
        label = "Pulses per second and cell" if rates else "Pulses per cell"
        colorbar = axes.figure.colorbar(image, ax=axes, label=label, pad=0.015)
        colorbar.ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        colorbar.ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        colorbar.ax.yaxis.set_minor_formatter(NullFormatter())

    phase_deg = np.linspace(0, 360, 361)
    # The sine is in the coordinates of the axes, so that it follows their amplitude limit.
    sine, transform = 0.5 + 0.46 * np.sin(np.radians(phase_deg)), axes.get_xaxis_transform()
    label = "Supply voltage (not to scale)"
    axes.plot(phase_deg, sine, color=_TEXT_COLOR, lw=1, label=label, transform=transform)
    if floor:
        axes.axhspan(-floor, floor, color=_BAND_COLOR, alpha=0.6, lw=0, label="Noise threshold")
    axes.set(xlim=(0, 360), ylim=(-limit, limit))


def draw_delays(axes: Axes, points: Sequence[DelayPoint], reading: Reading) -> None:
    """Draw magnitude against delay after the edge, and shade what `reading` would not show."""
    unit, sensitivity = reading.unit or "unit of the recording", get_sensitivity(reading)
    max_delay_s, limit = compute_delay_limits([points], sensitivity or 0)
    axes.set(xlabel="Delay after the edge (ns)", ylabel=f"Discharge peak ({unit})")
    axes.set(xlim=(0, NANOSECONDS_PER_SECOND * max_delay_s), ylim=(-limit, limit))
    axes.grid(color=GRID_COLOR, linewidth=0.6)
    axes.set_axisbelow(True)
    if sensitivity:
        style: dict[str, Any] = {"color": _BAND_COLOR, "alpha": 0.6, "lw": 0}
        axes.axhspan(-sensitivity, sensitivity, label="Below the sensitivity", **style)
        axes.legend(loc="lower right", fontsize=8, frameon=False)
    if not points:
        message = "No discharge was seen on the edges"
        axes.text(0.5, 0.85, message, transform=axes.transAxes, ha="center", c=_TEXT_COLOR)
        return
    delay_s, amplitude, counts = np.array(points).T
    radii = np.array(compute_marker_radii([points])[0]) if counts.max() > 1 else np.array(1.5)
    style = {"s": (2 * radii) ** 2, "color": SERIES_COLORS[0], "alpha": 0.5, "linewidths": 0}
    axes.scatter(NANOSECONDS_PER_SECOND * delay_s, amplitude, zorder=2, **style)


def _draw_drive(axes: Axes, channel: ChannelPlotData, reading: Reading) -> None:
    title = "Inverter" if channel.window_count == 1 else "Inverter (figures of the last window)"
    items = [f"{label}: {text}" for label, text in list_inverter_quantities(reading)]
    lines = ["  ·  ".join(pair) for pair in batched(items, 2, strict=False)]
    caption = "\n".join(textwrap.shorten(line, _MAX_CAPTION_LENGTH) for line in lines)
    axes.set_title(title, loc="left", fontweight="bold", pad=44)
    axes.text(0, 1.02, caption, transform=axes.transAxes, c=_TEXT_COLOR, size=9, parse_math=False)
    delay_s, amplitude = channel.edge_discharges.values.tolist()
    draw_delays(axes, [(*point, 1) for point in zip(delay_s, amplitude, strict=True)], reading)


def _build_diagram_series(channels: list[ChannelPlotData]) -> list[DiagramSeries]:
    series = [
        DiagramSeries(item.last_window.conductor or item.last_window.channel, item.diagram)
        for item in channels
    ]
    return sorted(series) if any(points for _, points in series) else []


def _draw_channel(axes: Axes, channel: ChannelPlotData) -> None:
    window = channel.last_window
    # The title holds a file name, whose dollar signs are not TeX.
    axes.set_title(channel.title, loc="left", fontweight="bold", pad=22, parse_math=False)
    axes.text(0, 1.02, _format_caption(channel), transform=axes.transAxes, c=_TEXT_COLOR, size=9)
    floor = window.floor or window.threshold
    draw_pattern(axes, channel.counts, channel.full_scale, window.unit, floor)
    if not channel.counts.any():
        reason = window.withheld.get("pattern")
        message = textwrap.fill(reason.message, 50) if reason else "no pulses"
        frame = {"facecolor": "white", "edgecolor": _TEXT_COLOR, "pad": 8}
        axes.text(180, 0, message, ha="center", va="center", bbox=frame, zorder=3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, frameon=False, fontsize=8)


def _format_caption(channel: ChannelPlotData) -> str:
    window = channel.last_window
    parts = ["SIMULATED"] if window.origin == "simulated" else []
    duration = "" if channel.live_s is None else f" in {format_number(channel.live_s)} s"
    parts.append(f"{channel.counts.sum():,} pulses{duration}")
    if channel.rejected_count:
        parts.append(f"{channel.rejected_count:,} rejected")
    if channel.ambiguous_count:
        parts.append(f"{channel.ambiguous_count:,} ambiguous")
    if window.supply_hz:
        suffix = " (fixed)" if QualityFlag.FIXED_FREQUENCY in window.quality else ""
        if QualityFlag.SWITCHING_PHASE in window.quality:
            suffix = " (0° is arbitrary)"
        parts.append(f"{format_number(window.supply_hz)} Hz{suffix}")
    for name, sign in (("qm_pos", "+"), ("qm_neg", "−")):
        if channel.window_count == 1 and getattr(window.summary, name):
            value = format_pulse_quantity(window.summary, name)
            parts.append(f"Qm{sign} {value} {window.unit or ''}".rstrip())
    return "  ·  ".join(parts)


def _draw_sources(figure: SubFigure, channel: ChannelPlotData) -> None:
    total_count = sum(sample.pulse_count for sample in channel.sources.values())
    sources = [(label, sample) for label, sample in channel.sources.items() if sample.values.size]
    sources = sorted(sources, key=lambda source: -source[1].pulse_count)[: len(SERIES_COLORS)]
    if not sources:
        return
    _, _, width_s, bandwidth_hz = np.concatenate([sample.values for _, sample in sources], axis=1)
    has_shapes = ((width_s > 0) & (bandwidth_hz > 0)).any()
    axes_count = len(sources) + 1 if has_shapes else len(sources)
    grid = (min(axes_count, 2), math.ceil(axes_count / 2))
    map_axes = figure.add_subplot(*grid, axes_count) if has_shapes else None
    for index, (label, sample) in enumerate(sources):
        color = _COLORS_BY_LABEL.get(label, SERIES_COLORS[index])
        style: dict[str, Any] = {"s": 4, "linewidths": 0, "color": color}
        phase_deg, amplitude, width_s, bandwidth_hz = sample.values
        axes = figure.add_subplot(*grid, index + 1)
        axes.scatter(phase_deg, amplitude, **style)
        axes.axhline(0, color=_BAND_COLOR, linewidth=0.8, zorder=0)
        title = f"{describe_source(label)[0]}, {sample.pulse_count / total_count:.0%}"
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold", parse_math=False)
        limit = 1.1 * float(np.abs(amplitude).max()) or 1
        axes.set(xlim=(0, 360), ylim=(-limit, limit), xticks=range(0, 361, 90), xlabel="Phase (°)")
        axes.set_ylabel(f"Peak ({unit})" if (unit := channel.last_window.unit) else "Peak")
        if map_axes:
            map_axes.scatter(width_s, bandwidth_hz, **style)
    if map_axes:
        map_axes.set_title("Time-frequency map", loc="left", fontsize=10, fontweight="bold")
        map_axes.set(xlabel="Equivalent time", ylabel="Equivalent bandwidth")
        map_axes.locator_params(nbins=4)
        map_axes.xaxis.set_major_formatter(EngFormatter("s"))
        map_axes.yaxis.set_major_formatter(EngFormatter("Hz"))
