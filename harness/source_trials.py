"""Classify the sources of simulated scenes and real recordings."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.acquisition.files.options import FileOptions
from edge.analysis import measure_file
from edge.config.meter import MeterSettings
from edge.diagnosis.sources.classification import INTERFERENCE, UNKNOWN, classify_sources
from edge.diagnosis.sources.model import SourceModel
from edge.measurement.measurement import Measurement

FORMAT_1_PATH = Path(__file__).parents[1] / "tests/fixtures/a8d3736/source.pdw"
"""The previous starter model, which has float16 weights."""
MIN_LABEL_FRACTION = 0.05
"""A source with a smaller fraction of a window's pulses does not count as a prediction."""


def predict_labels(measurement: Measurement, model: SourceModel) -> set[str]:
    """Return the discharge labels that have at least `MIN_LABEL_FRACTION` of the pulses."""
    estimates = classify_sources(measurement, model)
    min_count = MIN_LABEL_FRACTION * sum(estimate.count for estimate in estimates)
    labels = {estimate.label for estimate in estimates if estimate.count >= min_count}
    return labels - {UNKNOWN, INTERFERENCE}


def remove_timestamps(measurement: Measurement) -> Measurement:
    """Return `measurement` with NaN as the time of every pulse in its clusters."""
    clusters = [
        replace(cluster, sample=replace(cluster.sample, time_s=cluster.sample.time_s * np.nan))
        for cluster in measurement.clusters
    ]
    return replace(measurement, clusters=clusters)


def measure_real_recordings(directory: Path) -> dict[str, Measurement]:
    """Measure each recording of discharges or noise in `directory` as one window."""
    measurements = {}
    for name in ("southampton/Corona1", "southampton/Surface2"):
        measurements[name] = _measure_recording(directory / f"{name}.txt", 500e3)
    for name in ("rugged/corona-ch1", "rugged/motor-ch1", "rugged/motor-ch2"):
        columns = [np.loadtxt(directory / f"{name}-{suffix}.txt") for suffix in ("Ti", "P", "A")]
        measurements[name] = _measure_pulses("time_s,phase_deg,amplitude", np.transpose(columns))
    rows = np.loadtxt(directory / "ntu/prpd.csv")
    measurements["ntu/prpd"] = _measure_pulses("amplitude,phase_deg", rows)
    for path in sorted(directory.glob("antenna/*.npy")):
        measurements[f"antenna/{path.stem}"] = _measure_recording(path, 40e6)
    return measurements


def _measure_recording(path: Path, sample_rate_hz: float | None = None) -> Measurement:
    settings = MeterSettings(window_s=3600, supply_hz=50 if sample_rate_hz else None)
    return next(measure_file(path, FileOptions(sample_rate_hz=sample_rate_hz), settings))


def _measure_pulses(header: str, rows: np.ndarray) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "list.csv")
        np.savetxt(path, rows, fmt="%.9g", delimiter=",", header=header, comments="")
        return _measure_recording(path)
