"""Generate training batches.

Each example is a scene: sources are mixed, digitized, and clustered by shape as on the appliance.
"""

import os
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from edge.diagnosis.sources.input_grid import InputGrid, PrpdPoints, build_input_grid
from edge.diagnosis.sources.statistics import compute_statistics
from edge.diagnosis.sources.tensors import MIXTURE_CLASS, UNKNOWN_CLASS, pack_inputs
from edge.measurement.interference.clustering import MIN_CLUSTER_PULSES
from host.simulation.defects import draw_log_uniform
from host.sources import interference, synthetic_unknowns
from host.sources.lobes import FloatArray, Lobes, augment_lobes, draw_normal, spread_over_phases

INPUT_STEP = 6 / 127
"""The value of one int8 step of the network's input. Inputs saturate at ±6."""

# Class indices that follow those of the labels.
_UNKNOWN = -2
_NOISE = -1

_TARGET_PULSES = 96
"""The number of pulses per scene whose source is a training target."""
_ABSENT_CLASS_PROBABILITY = 0.5
"""The fraction of unknown sources that are drawn from `absent_sources`, if there are any."""
_MIN_SOURCE_FRACTION = 0.07
"""A source with a smaller fraction of the discharges is a target neither as present nor absent."""
_MIN_FRACTION_WITH_NOISE = 0.02
"""The same limit, for a source's fraction of all pulses of its cluster."""
_MAX_BAND_PULSES = 3000
"""A cluster's sample is no larger than this."""
_MIN_PARALLEL_SCENES = 500_000
"""Fewer scenes are generated in this process, because each worker needs a copy of the specimens."""
_MAX_WORKERS = 15


class SceneDistribution(NamedTuple):
    """The probabilities of a scene with noise, an unknown source, or one to three known sources."""

    noise: float = 0.07
    unknown: float = 0.17
    one: float = 0.32
    two: float = 0.22
    three: float = 0.22


class TrainingBatch(NamedTuple):
    """Inputs and targets. The first axis of each array is the scene."""

    inputs: NDArray[np.int8]
    """The input tensors, in units of `INPUT_STEP`."""
    present: NDArray[np.bool_]
    absent: NDArray[np.bool_]
    """Like `present`, indexed [scene, label]. Both are false for a source with few pulses."""
    has_unknown: NDArray[np.bool_]
    novelty_class: NDArray[np.int32]
    cell_indices: NDArray[np.int32]
    """The output cells of `_TARGET_PULSES` random pulses."""
    pulse_labels: NDArray[np.int32]
    """The label indices of those pulses, or the label count for a pulse of no known source."""


@dataclass(frozen=True)
class BatchGenerator:
    """Composes random scenes from the acquisitions of labelled specimens."""

    specimens: Sequence[Sequence[Sequence[Lobes]]]
    """Indexed [label][specimen][acquisition]. The specimens of a label are equally probable."""
    augmentation_strength: float
    draw_phase_error_deg: Callable[[Generator], float]
    """Draws the error of the phase reference, which is common to all sources of a scene."""
    apply_instrument: Callable[[Lobes, Generator], Lobes] = lambda lobes, _: lobes
    """It is applied last, or its artefacts would distinguish known sources from unknown ones."""
    oriented: bool = True
    """Whether the labels depend on which half-cycle is which."""
    group_indices: Sequence[int] = ()
    """Labels whose mixture is again one of them. A scene contains at most one."""
    absent_sources: Sequence[Lobes] = ()
    """Sources of none of the labels, which supplement the synthetic unknown sources."""
    three_phase_probability: float = 0.0
    """The fraction of scenes in which the sensor sees several phases."""
    distribution: SceneDistribution = SceneDistribution()  # noqa: RUF009 (it is immutable)

    @property
    def label_count(self) -> int:
        return len(self.specimens)

    def generate_batch(self, scene_count: int, rng: Generator) -> TrainingBatch:
        """Return a batch of `scene_count` new scenes."""
        grids, targets = list[InputGrid](), []
        while len(grids) < scene_count:
            if scene := self._generate_scene(rng):
                grids.append(scene[0])
                targets.append(self._build_targets(*scene, rng))
        log_counts = np.array([grid.log_counts for grid in grids])
        statistics = compute_statistics(log_counts, np.array([g.global_features for g in grids]))
        inputs = np.rint(pack_inputs(log_counts, statistics) / INPUT_STEP).clip(-127, 127)
        return TrainingBatch(inputs.astype(np.int8), *map(np.array, zip(*targets, strict=True)))

    def iter_batches(
        self, batch_count: int, scene_count: int, rng: Generator
    ) -> Iterator[TrainingBatch]:
        """Yield `batch_count` batches. They do not depend on the number of worker processes."""
        arguments = repeat(scene_count), rng.spawn(batch_count)
        if batch_count * scene_count < _MIN_PARALLEL_SCENES:
            yield from map(self.generate_batch, *arguments, strict=False)
            return
        count = min(os.process_cpu_count() or 1, _MAX_WORKERS)
        with ProcessPoolExecutor(count, initializer=_initialize_worker, initargs=(self,)) as pool:
            yield from pool.map(_generate_worker_batch, *arguments, buffersize=4 * count)

    def draw_source(self, label_index: int, pulse_count: int, rng: Generator) -> Lobes:
        """Return up to `pulse_count` augmented pulses of a random acquisition with this label."""
        specimens = self.specimens[label_index]
        acquisitions = specimens[int(rng.random() * len(specimens))]
        lobes = acquisitions[int(rng.random() * len(acquisitions))].draw_subset(pulse_count, rng)
        if not self.oriented and rng.random() < 0.5:
            lobes = lobes._replace(axis_deg=lobes.axis_deg + 180)
        return augment_lobes(lobes, self.augmentation_strength, rng)

    def _draw_classes(self, rng: Generator) -> list[int]:
        known_count = bisect(list(accumulate(self.distribution[:-1])), rng.random()) - 1
        if known_count < 1:
            return [_UNKNOWN if known_count == 0 else _NOISE]
        classes: list[int] = rng.permutation(self.label_count)[:known_count].tolist()
        for duplicate in [index for index in classes if index in self.group_indices][1:]:
            classes.remove(duplicate)
        if (selector := rng.random()) < 0.2:
            classes.append(_NOISE)
        elif selector > 0.92 and known_count < 3:
            classes.append(_UNKNOWN)
        return classes

    def _draw_component(self, class_index: int, count: int, rng: Generator) -> Lobes:
        if class_index == _NOISE:
            return interference.draw_interference(count, rng)
        if class_index != _UNKNOWN:
            lobes = self.draw_source(class_index, count, rng)
        elif self.absent_sources and rng.random() < _ABSENT_CLASS_PROBABILITY:
            index = int(rng.integers(len(self.absent_sources)))
            lobes = self.absent_sources[index].draw_subset(count, rng)
        else:
            known = self.draw_source(int(rng.integers(self.label_count)), count, rng)
            lobes = synthetic_unknowns.synthesize_unknown(known, rng)
        return self.apply_instrument(lobes, rng)

    def _generate_scene(self, rng: Generator) -> tuple[InputGrid, NDArray[np.intp]] | None:
        """Return a cluster's grid and each pulse's class, or None if it has too few pulses."""
        classes = self._draw_classes(rng)
        median_count = 1800 * (len(classes) / 40) ** (rng.random() ** 1.5)
        counts = (median_count * rng.lognormal(0, 0.5, len(classes))).astype(int)
        parts = [
            self._draw_component(class_index, count + MIN_CLUSTER_PULSES, rng)
            for class_index, count in zip(classes, counts.tolist(), strict=True)
        ]
        if rng.random() < self.three_phase_probability:
            parts = [
                spread_over_phases(part, rng) if index != _NOISE and rng.random() < 0.85 else part
                for index, part in zip(classes, parts, strict=True)
            ]
        gains = rng.normal(0, 0.95, len(parts)).tolist()
        if rng.random() < 0.6:
            stray_count = int(median_count * draw_log_uniform(rng, 0.007, 0.2))
            parts.append(interference.draw_stray_pulses(stray_count, rng))
            classes.append(_NOISE)
            gains.append(0)
        octaves = np.concatenate([p.octaves + gain for p, gain in zip(parts, gains, strict=True)])
        if rng.random() < 0.2:
            noise_count = min(int(median_count * draw_log_uniform(rng, 0.1, 12)), _MAX_BAND_PULSES)
            parts.append(interference.draw_noise_band(parts[0], noise_count, rng))
            classes.append(_NOISE)
            threshold = _compute_quantile(octaves, 0.02 + 0.5 * rng.random() ** 2)
            threshold -= max(rng.uniform(-1, 1), 0)
            band_octaves = parts[-1].octaves + threshold
            is_detected = np.append(octaves >= threshold, np.ones(noise_count, np.bool_))
            octaves = np.append(octaves, band_octaves)
        else:
            is_detected = octaves >= _compute_quantile(octaves, max(rng.uniform(-0.9, 0.3), 0))
        phase_deg = np.concatenate([part.phase_deg for part in parts])
        phase_deg, magnitude = _digitize(phase_deg + self.draw_phase_error_deg(rng), octaves, rng)
        is_member, others = is_detected, None
        if rng.random() < 0.45:
            is_member = is_detected & _draw_cluster_mask(parts, rng)
            is_other = is_detected & ~is_member
            others = PrpdPoints(phase_deg[is_other], magnitude[is_other])
        pulse_classes = np.repeat(classes, [part.pulse_count for part in parts])[is_member]
        if len(pulse_classes) < MIN_CLUSTER_PULSES:
            return None
        grid = build_input_grid(PrpdPoints(phase_deg[is_member], magnitude[is_member]), others)
        return grid, pulse_classes

    def _build_targets(
        self, grid: InputGrid, pulse_classes: NDArray[np.intp], rng: Generator
    ) -> tuple[ArrayLike, ...]:
        """Return one scene's values for the fields of `TrainingBatch` that follow `inputs`."""
        label_count, pulse_count = self.label_count, len(pulse_classes)
        counts = np.bincount(pulse_classes % (label_count + 2), minlength=label_count + 2)
        is_present = counts >= max(
            _MIN_SOURCE_FRACTION * (pulse_count - counts[_NOISE]),
            _MIN_FRACTION_WITH_NOISE * pulse_count,
            MIN_CLUSTER_PULSES,
        )
        known = np.flatnonzero(is_present[:label_count]).tolist() or [UNKNOWN_CLASS]
        novelty_class = (known[0] if len(known) == 1 else MIXTURE_CLASS) % (label_count + 2)
        targets = rng.integers(pulse_count, size=_TARGET_PULSES)
        pulse_labels = np.where(pulse_classes[targets] < 0, label_count, pulse_classes[targets])
        return (
            is_present[:label_count],
            counts[:label_count] == 0,
            is_present[_UNKNOWN],
            np.int32(novelty_class),
            grid.cell_indices[targets].astype(np.int32),
            pulse_labels.astype(np.int32),
        )


_worker_generator: BatchGenerator


def _initialize_worker(generator: BatchGenerator) -> None:
    global _worker_generator
    _worker_generator = generator


def _generate_worker_batch(scene_count: int, rng: Generator) -> TrainingBatch:
    return _worker_generator.generate_batch(scene_count, rng)


def _compute_quantile(values: FloatArray, fraction: float) -> float:
    rank = int(fraction * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def _digitize(phase_deg: FloatArray, octaves: FloatArray, rng: Generator) -> PrpdPoints:
    """Apply a digitizer's peak error, clipping and quantization, each at random."""
    if rng.random() < 0.4:
        octaves = octaves + draw_normal(len(octaves), rng) * rng.uniform(0.01, 0.12)
    if rng.random() < 0.15:
        octaves = np.minimum(octaves, _compute_quantile(octaves, 1 - 0.4 * rng.random() ** 2))
    magnitude = np.exp2(octaves)
    if (selector := rng.random()) < 0.18:
        step = _compute_quantile(magnitude, 0.5) / draw_log_uniform(rng, 2, 40)
        magnitude = np.ceil(magnitude / step)
        if selector < 0.03:
            step_deg = rng.uniform(2, 10)
            phase_deg = np.round(phase_deg / step_deg) * step_deg
    elif selector < 0.33:
        phase_deg, magnitude = _resample_from_matrix(phase_deg, magnitude, rng)
    return PrpdPoints(phase_deg - 360 * np.floor(phase_deg / 360), magnitude)


def _resample_from_matrix(
    phase_deg: FloatArray, magnitude: FloatArray, rng: Generator
) -> PrpdPoints:
    """Move each pulse within its cell of a coarse count matrix, which may also be smoothed."""
    row_count, step_deg = rng.choice([32, 64, 64, 128]), 360 / rng.choice([36, 64, 64, 128, 256])
    step = _compute_quantile(magnitude, 0.99) * rng.uniform(1, 2.5) / row_count
    cells = np.floor([phase_deg / step_deg, np.minimum(magnitude / step, row_count - 1)])
    cells += rng.random(cells.shape, np.float32)
    if rng.random() < 0.35:
        cells += rng.standard_normal(cells.shape, np.float32) * rng.uniform(0.5, 2)
    return PrpdPoints(cells[0] * step_deg, np.abs(cells[1]))


def _draw_cluster_mask(parts: list[Lobes], rng: Generator) -> NDArray[np.bool_]:
    """Select the pulses of one pulse-shape cluster.

    Two sources may have the same shape, and one source may have two: noise and clipping make the
    shape depend on magnitude, and a sensor can make it depend on polarity.
    """
    masks, main_index = [], int(rng.random() * max(len(parts) - 0.8, 0.2))
    for index, part in enumerate(parts):
        selector, uniform = rng.random(), rng.random(part.pulse_count, np.float32)
        if selector < 0.15 and part.pulse_count:
            excess = part.octaves - _compute_quantile(part.octaves, rng.random())
            steepness = (-1) ** int(rng.integers(2)) / draw_log_uniform(rng, 0.05, 0.6)
            masks.append(2 * uniform - 1 < np.tanh(excess * steepness))
        elif selector < 0.18:
            masks.append((part.lobe_index == rng.integers(2)) ^ (uniform < 0.03))
        else:
            is_member = index == main_index or rng.random() < 0.2
            masks.append((uniform < 0.3 * rng.random() ** 6) ^ is_member)
    return np.concatenate(masks)
