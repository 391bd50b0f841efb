"""Plot waveforms and their spectra as SVG, alike for `edge report` and the web UI."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from edge.common.templates import render_template
from edge.formats.reading import Reading
from edge.formats.source_names import describe_source
from edge.formats.waveforms import Waveform, WaveformSet
from edge.reporting.formatting import LOWER_BOUND_PREFIX, format_number

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PLOT_SIZE = (500, 150)
"""The width and height of the area inside the axes, in SVG units."""
_MIN_VISIBLE_SAMPLES = (16, 48)
"""The least number of samples that is plotted before and after the peak."""
_BACKGROUND_FACTOR = 1.75
_SIGNAL_FRACTION = 0.1
"""The plot covers the samples above this fraction of the peak and that multiple of the noise."""
_MAX_QUIET_SAMPLES = 64
"""A longer quiet interval separates the pulse from another one, which is not plotted."""
_TAPER_FRACTION = 0.1
"""Each end of the plotted range is tapered over this fraction, so that carriers do not leak."""
_FFT_SIZE = 8192
_SPECTRUM_FREQUENCIES = np.geomspace(1 / 256, 1 / 2, 120)
"""The plotted frequencies, in cycles per sample."""
_SPECTRUM_RANGE_DB = 50
_MIN_VALUE = 1e-30
"""Keeps the axes of a flat signal finite."""

type _Curve = tuple[NDArray[np.float64], NDArray[np.float64]]


class Plot(NamedTuple):
    """One set of axes. Coordinates are in SVG units, from the top left of the axes."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    polylines: list[str]


def render_waveforms(reading: Reading | None, waveforms: WaveformSet | None) -> Markup:
    """Return HTML with a figure for each source, or with the reason why there is no waveform."""
    groups: dict[str, list[Waveform]] = {}
    for waveform in waveforms.waveforms if waveforms else []:
        groups.setdefault(waveform.source, []).append(waveform)
    shares = {source.label: source.share for source in reading.sources} if reading else {}
    amplitude_unit = reading.unit if reading else None
    sample_unit = waveforms.unit if waveforms else None
    figures = [
        {
            "name": describe_source(label)[0],
            "share": shares.get(label),
            "rate": EngFormatter("S/s")(members[0].sample_rate_hz),
            "legend": [_describe_pulse(member, amplitude_unit) for member in members],
            "plots": build_plots(members, sample_unit),
        }
        for label, members in groups.items()
    ]
    context = {"reading": reading, "waveforms": waveforms, "colors": _COLORS, "size": _PLOT_SIZE}
    return Markup(render_template("edge", "waveforms.html", figures=figures, **context))


def build_plots(waveforms: Sequence[Waveform], unit: str | None) -> tuple[Plot, Plot]:
    """Return the plots of `waveforms`, aligned at their peaks, and of their spectra."""
    # One waveform that overlaps another pulse must not stretch the axis for all.
    extents = [_measure_extent(waveform) for waveform in waveforms]
    before, after = np.quantile(extents, 0.75, axis=0, method="nearest")
    signals = [extract_signal(waveform, before, after) for waveform in waveforms]
    spectra = [compute_spectrum(*signal) for signal in signals]
    unit = unit or "unit"
    return _build_time_plot(signals, unit), _build_spectrum_plot(spectra, unit)


def extract_signal(waveform: Waveform, before: int, after: int) -> _Curve:
    """Return the time from the peak in s and the value of the samples around the peak."""
    codes, peak_index = _decode_codes(waveform), waveform.peak_index
    indices = np.arange(max(peak_index - before, 0), min(peak_index + after, len(codes)))
    time_s = (indices - peak_index) / waveform.sample_rate_hz
    return time_s, codes[indices] * waveform.unit_per_code


def compute_spectrum(time_s: NDArray[np.float64], values: NDArray[np.float64]) -> _Curve:
    """Return frequencies in Hz, and the magnitude of the Fourier transform in dB re 1 unit/MHz."""
    interval_s, positions = time_s[1] - time_s[0], np.linspace(0, 1, len(values))
    ramp = np.minimum(np.minimum(positions, 1 - positions) / _TAPER_FRACTION, 1)
    transform = np.fft.rfft(values * np.sin(np.pi / 2 * ramp) ** 2, _FFT_SIZE)
    bins = np.rint(_SPECTRUM_FREQUENCIES * _FFT_SIZE).astype(np.intp)
    density = np.maximum(np.abs(transform[bins]) * interval_s * 1e6, _MIN_VALUE)
    return bins / (_FFT_SIZE * interval_s), 20 * np.log10(density)


def _decode_codes(waveform: Waveform) -> NDArray[np.float64]:
    codes = np.frombuffer(waveform.codes, f"<i{waveform.code_bytes}")
    return codes.astype(np.float64) - waveform.baseline_code


def _measure_extent(waveform: Waveform) -> list[int]:
    """Return how many samples before and after the peak show the whole pulse with a margin."""
    magnitude, peak_index = np.abs(_decode_codes(waveform)), waveform.peak_index
    # The quietest block holds only noise and carriers, even beside a long pulse.
    blocks = np.array_split(magnitude, max(len(magnitude) // _MAX_QUIET_SAMPLES, 1))
    background = min(block.max() for block in blocks)
    threshold = max(_BACKGROUND_FACTOR * background, _SIGNAL_FRACTION * magnitude[peak_index])
    is_signal = magnitude > threshold
    extents = []
    for side, minimum in zip(
        (is_signal[peak_index::-1], is_signal[peak_index:]), _MIN_VISIBLE_SAMPLES, strict=True
    ):
        offsets = np.append(0, np.flatnonzero(side))
        last = offsets[np.argmax(np.diff(offsets, append=np.inf) > _MAX_QUIET_SAMPLES)]
        extents.append(max(round(1.5 * last), minimum))
    return extents


def _describe_pulse(waveform: Waveform, unit: str | None) -> str:
    sign = "−" if waveform.amplitude < 0 else "+"
    magnitude = f"{format_number(abs(waveform.amplitude), 3)} {unit or ''}".rstrip()
    phase = "" if waveform.phase_deg is None else f" at {waveform.phase_deg:.0f}°"
    if waveform.clipped:
        return f"{sign}({LOWER_BOUND_PREFIX}{magnitude}){phase}, clipped"
    return f"{sign}{magnitude}{phase}"


def _build_time_plot(signals: list[_Curve], unit: str) -> Plot:
    start_s, stop_s = min(x[0] for x, _ in signals), max(x[-1] for x, _ in signals)
    prefix, scale = _choose_prefix(stop_s - start_s)
    limit = 1.05 * max(_MIN_VALUE, *(np.abs(y).max() for _, y in signals))
    x_ticks = [(x * scale, x) for x in _compute_ticks(start_s / scale, stop_s / scale, 8)]
    y_ticks = _compute_ticks(-limit, limit, 6)
    labels = f"Time from the peak ({prefix}s)", f"Signal ({unit})"
    return _project_curves(labels, signals, (start_s, stop_s), (-limit, limit), x_ticks, y_ticks)


def _build_spectrum_plot(spectra: list[_Curve], unit: str) -> Plot:
    low_hz, high_hz = min(x[0] for x, _ in spectra), max(x[-1] for x, _ in spectra)
    prefix, scale = _choose_prefix(high_hz)
    decades = range(math.floor(math.log10(low_hz)), math.ceil(math.log10(high_hz)))
    ticks_hz = [mantissa * 10.0**decade for decade in decades for mantissa in (1, 2, 5)]
    x_ticks = [(math.log(hz), hz / scale) for hz in ticks_hz if low_hz <= hz <= high_hz]
    top_db = 10 * math.ceil(max(y.max() for _, y in spectra) / 10)
    y_limits = top_db - _SPECTRUM_RANGE_DB, top_db
    labels = f"Frequency ({prefix}Hz)", f"Spectrum (dB re 1 {unit}/MHz)"
    curves = [(np.log(x), y) for x, y in spectra]
    x_limits = math.log(low_hz), math.log(high_hz)
    return _project_curves(
        labels, curves, x_limits, y_limits, x_ticks, _compute_ticks(*y_limits, 6)
    )


def _choose_prefix(value: float) -> tuple[str, float]:
    """Return the SI prefix that suits `value`, and its factor."""
    exponent = 3 * math.floor(math.log10(value / 2) / 3)
    return EngFormatter.ENG_PREFIXES[exponent], 10.0**exponent


def _compute_ticks(low: float, high: float, max_count: int) -> list[float]:
    ticks = MaxNLocator(max_count, steps=[1, 2, 5, 10]).tick_values(low, high)
    return [float(tick) for tick in ticks if low <= tick <= high]


def _project_curves(
    labels: tuple[str, str],
    curves: list[_Curve],
    x_limits: tuple[float, float],
    y_limits: tuple[float, float],
    x_ticks: list[tuple[float, float]],
    y_ticks: list[float],
) -> Plot:
    """Convert to SVG units, clamped to the axes. `x_ticks` holds coordinates and their values."""
    width, height = _PLOT_SIZE

    def project_x(x: NDArray[np.float64] | list[float]) -> list[float]:
        return list(np.interp(x, x_limits, (0, width)).round(1).tolist())

    def project_y(y: NDArray[np.float64] | list[float]) -> list[float]:
        return list(np.interp(y, y_limits, (height, 0)).round(1).tolist())

    def format_tick(value: float) -> str:
        return f"{value + 0:g}".replace("-", "−")

    x_positions = project_x([x for x, _ in x_ticks])
    return Plot(
        *labels,
        [(x, format_tick(value)) for x, (_, value) in zip(x_positions, x_ticks, strict=True)],
        list(zip(project_y(y_ticks), map(format_tick, y_ticks), strict=True)),
        [
            " ".join(map("{:g},{:g}".format, project_x(x), project_y(y), strict=True))
            for x, y in curves
        ],
    )
