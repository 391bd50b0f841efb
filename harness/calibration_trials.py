"""Classify the recordings of the independent simulator, and compare with their ground truth."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from edge.acquisition.files.options import FileOptions
from edge.analysis import measure_file
from edge.config.meter import MeterSettings
from edge.diagnosis.sources.classification import (
    INTERFERENCE,
    UNKNOWN,
    SourceEstimate,
    classify_sources,
)
from edge.diagnosis.sources.label_groups import get_label_group
from edge.diagnosis.sources.model import SourceModel
from edge.formats.window import Window
from edge.measurement.measurement import Measurement
from edge.measurement.summary import summarize_window
from harness.independent_recordings import SUPPLY_HZ, Recording, accumulate_matrix, draw_recording
from harness.independent_sources import TAUGHT_SOURCES

type Outcome = Literal["named", "unknown", "missed"]


class Answer(NamedTuple):
    """A reported label other than `unknown` and `interference`."""

    label: str
    probability: float
    is_right: bool
    """Whether the recording contains a source of the label's family."""


@dataclass(frozen=True)
class Trial:
    """The result for one recording."""

    source_names: Sequence[str]
    effects: frozenset[str]
    answers: list[Answer]
    outcomes: dict[str, Outcome]
    """The outcome of each taught source. A missed one went under another label."""


def run_trial(seed: int, index: int, model: SourceModel, scratch_directory: Path) -> Trial:
    recording = draw_recording(seed, index)
    measurement = _measure_recording(recording, index, scratch_directory)
    return score_estimates(recording, classify_sources(measurement, model))


def _measure_recording(recording: Recording, seed: int, scratch_directory: Path) -> Measurement:
    if "matrix" in recording.effects:
        path = scratch_directory / "matrix.npy"
        np.save(path, accumulate_matrix(np.random.default_rng(seed), recording))
        options = FileOptions(live_s=recording.duration_s)
        return next(measure_file(path, options, MeterSettings(supply_hz=SUPPLY_HZ)))
    window = Window(
        channel="A",
        start_s=0,
        window_s=recording.duration_s,
        live_s=recording.duration_s,
        supply_hz=SUPPLY_HZ,
        unit=None,
        origin="simulated",
        quality=(),
    )
    return summarize_window(window, recording.pulses)


def score_estimates(recording: Recording, estimates: Sequence[SourceEstimate]) -> Trial:
    """Score the labels by family.

    A taught source without its label is `unknown` if the unclassified pulses exceed those of
    noise and untaught sources by half of its own count.
    """
    names = recording.source_names
    families = set(map(get_label_group, names))
    answers = [
        Answer(each.label, each.probability, get_label_group(each.label) in families)
        for each in estimates
        if each.label not in (UNKNOWN, INTERFERENCE)
    ]
    counts = Counter(recording.source_indices.tolist())
    taught_counts = {name: counts[i] for i, name in enumerate(names) if name in TAUGHT_SOURCES}
    labelled_count = sum(e.count for e in estimates if e.label not in (UNKNOWN, INTERFERENCE))
    excess_count = sum(taught_counts.values()) - labelled_count
    reported_families = {get_label_group(answer.label) for answer in answers}
    outcomes: dict[str, Outcome] = {}
    for name, count in taught_counts.items():
        if get_label_group(name) in reported_families:
            outcomes[name] = "named"
        else:
            outcomes[name] = "unknown" if excess_count >= count / 2 else "missed"
    return Trial(names, recording.effects, answers, outcomes)
