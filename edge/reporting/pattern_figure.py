"""Render PRPD patterns side by side as a PNG image, for the report and for notifications."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure

from edge.formats.pattern import Pattern
from edge.reporting.formatting import format_pulse_count
from edge.reporting.plot_geometry import compute_pulse_rates
from edge.reporting.plots import draw_pattern


def render_pattern_png(patterns: Mapping[str, Pattern | None]) -> bytes | None:
    """Plot the patterns that exist under their titles, on one amplitude and one colour scale."""
    if not (available := {title: pattern for title, pattern in patterns.items() if pattern}):
        return None
    figure = Figure((5 * len(available), 3.6), dpi=110, layout="constrained")
    all_axes = figure.subplots(1, len(available), squeeze=False)[0]
    all_rates_hz, limits_hz = compute_pulse_rates(list(available.values()))
    for axes, (title, pattern), rates_hz in zip(
        all_axes, available.items(), all_rates_hz, strict=True
    ):
        scale = pattern.full_scale, pattern.unit, pattern.threshold
        draw_pattern(axes, pattern.counts, *scale, rates=(rates_hz, limits_hz))
        caption = f"{title}\n{format_pulse_count(pattern)}"
        axes.set_title(caption, loc="left", fontsize=10, parse_math=False)
    # The axis of an empty pattern spans the full scale, which would shrink the others.
    if limits := [axes.get_ylim()[1] for axes in all_axes if axes.images]:
        for axes in all_axes:
            axes.set_ylim(-max(limits), max(limits))
    return encode_png(figure)


def encode_png(figure: Figure) -> bytes:
    """Return `figure` as a PNG image."""
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
