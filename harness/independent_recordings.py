"""Record the sources of `independent_sources` with a randomly drawn instrument.

Like that module, this one must not be changed to suit a model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from cext.pattern import BINS
from edge.formats.pulses import Pulses
from harness.independent_sources import (
    INTERFERENCE_SOURCES,
    SOURCES,
    TAUGHT_SOURCES,
    Events,
    draw_log_uniform,
    join_events,
)

SUPPLY_HZ = 50.0
UNTAUGHT_FRACTION = 0.2
EFFECT_PROBABILITIES = {
    "three phases": 0.2,
    "noise band": 0.3,
    "high trigger": 0.25,
    "clipping": 0.15,
    "phase error": 0.2,
    "inverted reference": 0.15,
    "unipolar": 0.3,
    "matrix": 0.25,
}
_TWO_SOURCE_PROBABILITY = 0.2
_NOISE_INDEX = -1


@dataclass(frozen=True)
class Recording:
    """A pulse list with its ground truth."""

    pulses: Pulses
    source_names: Sequence[str]
    source_indices: NDArray[np.intp]
    """Each pulse's index in `source_names`, or −1 for noise."""
    effects: frozenset[str]
    duration_s: float
    full_scale: float


def draw_recording(seed: int, index: int) -> Recording:
    """Return one recording of the test set. Each source is untaught with `UNTAUGHT_FRACTION`."""
    rng = np.random.default_rng([seed, index])
    untaught_names = [name for name in SOURCES if name not in TAUGHT_SOURCES]
    names = [
        str(rng.choice(untaught_names if rng.random() < UNTAUGHT_FRACTION else [*TAUGHT_SOURCES]))
        for _ in range(1 + (rng.random() < _TWO_SOURCE_PROBABILITY))
    ]
    effects = {name for name, chance in EFFECT_PROBABILITIES.items() if rng.random() < chance}
    return record_sources(rng, list(dict.fromkeys(names)), frozenset(effects))


def record_sources(rng: Generator, names: Sequence[str], effects: frozenset[str]) -> Recording:
    """Simulate one specimen of each source in `names`, and apply the instrument's `effects`."""
    cycle_count = int(draw_log_uniform(rng, 100, 500))
    parts = [_couple_source(rng, name, cycle_count, "three phases" in effects) for name in names]
    indices = np.repeat(np.arange(len(parts)), [len(part.amplitude) for part in parts])
    time, amplitude = join_events(*parts)

    # The trigger is set so that every source remains visible.
    quantile = rng.uniform(0.2, 0.6) if "high trigger" in effects else rng.uniform(0, 0.1)
    trigger = min(np.quantile(np.abs(part.amplitude), quantile) for part in parts)
    trigger *= 1 if "high trigger" in effects else draw_log_uniform(rng, 0.1, 1)
    noise_sigma = trigger / rng.uniform(5, 15)
    amplitude = amplitude + rng.normal(0, noise_sigma, len(time))
    full_scale = float(np.abs(amplitude).max() * rng.uniform(1.05, 2))
    if "clipping" in effects:
        full_scale = float(max(np.quantile(np.abs(amplitude), rng.uniform(0.85, 0.99)), trigger))
    if "noise band" in effects:
        count = int(len(time) * draw_log_uniform(rng, 0.1, 2))
        noise = rng.choice([-1, 1], count) * (trigger + rng.exponential(noise_sigma, count))
        time = np.append(time, rng.uniform(0, cycle_count, count))
        amplitude = np.append(amplitude, noise)
        indices = np.append(indices, np.full(count, _NOISE_INDEX))

    offset_deg = rng.uniform(-30, 30) if "phase error" in effects else rng.normal(0, 3)
    offset_deg += 180 * ("inverted reference" in effects)
    time = (time + rng.normal(offset_deg, rng.uniform(0.2, 1.5), len(time)) / 360) % cycle_count
    order = np.argsort(time)
    order = order[np.abs(amplitude[order]) >= trigger]
    dead_time_cycles = draw_log_uniform(rng, 1e-6, 50e-6) * SUPPLY_HZ
    order = order[np.diff(time[order], prepend=-1) > dead_time_cycles]
    time, amplitude = time[order], amplitude[order] * rng.choice([-1, 1])
    step = full_scale / 2 ** rng.choice([7, 9, 11])
    magnitude = np.minimum(np.ceil(np.abs(amplitude) / step) * step, full_scale)
    amplitude = magnitude if "unipolar" in effects else np.sign(amplitude) * magnitude
    gain = draw_log_uniform(rng, 1, 1000)
    pulses = replace(
        Pulses.from_phase_and_amplitude(np.float32(time % 1 * 360) % 360, amplitude * gain),
        time_s=time / SUPPLY_HZ,
        clipped=magnitude >= full_scale,
    )
    duration_s = cycle_count / SUPPLY_HZ
    return Recording(pulses, names, indices[order], effects, duration_s, full_scale * gain)


def accumulate_matrix(rng: Generator, recording: Recording) -> NDArray[np.uint32]:
    """Return the counts of an instrument with coarse cells, resampled to shape (BINS, BINS)."""
    pulses, row_count, column_count = recording.pulses, *rng.choice([64, 128, 256], 2)
    rows = ((pulses.amplitude / recording.full_scale + 1) / 2 * row_count).clip(0, row_count - 1)
    columns = (pulses.phase_deg / 360 * column_count).clip(0, column_count - 1)
    cells = [
        (np.floor(indices) + rng.random(len(pulses))) / count
        for indices, count in ((rows, row_count), (columns, column_count))
    ]
    return np.histogram2d(*cells, BINS, [(0, 1), (0, 1)])[0].astype(np.uint32)


def _couple_source(rng: Generator, name: str, cycle_count: int, is_three_phase: bool) -> Events:
    """Return a source's pulses at the sensor, where their median magnitude is about 1.

    With `is_three_phase`, the other phases have the same defect, and couple more weakly.
    """
    time, amplitude = SOURCES[name](rng, cycle_count)
    events = Events(time, amplitude * rng.lognormal(0, 0.6) / np.median(np.abs(amplitude)))
    if not is_three_phase or name in INTERFERENCE_SOURCES:
        return events
    parts = [events]
    for shift_cycles in (1 / 3, 2 / 3):
        is_kept = rng.random(len(time)) < rng.uniform(0.4, 1)
        # Each phase has discharges of its own, so its pulses are moved to other cycles.
        shifted = time[is_kept] + shift_cycles + rng.integers(cycle_count)
        gain = rng.uniform(0.3, 1) * rng.choice([-1, 1])
        parts.append(Events(shifted, events.amplitude[is_kept] * gain))
    return join_events(*parts)
