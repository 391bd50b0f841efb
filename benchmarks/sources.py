"""Measure source classification and interference rejection on simulated and real pulses.

    python -m benchmarks.sources [PART ...]

The parts `int8`, `mixes`, `timing`, `rejection`, `phases`, `speed`, `real` and `paper` use the
starter model. The parts `own` and `unknown` train other models.
`real` requires PDWATCH_TEST_DATA.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from sklearn.preprocessing import StandardScaler

from benchmarks.chain import DIGITIZER, RATE_HZ, print_row, print_table_header
from edge.analysis import measure_chunks
from edge.config.meter import MeterSettings
from edge.diagnosis.sources.classification import classify_sources
from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.label_groups import CAVITY_LABELS, find_cavity_indices, get_label_group
from edge.diagnosis.sources.model import SourceModel, load_starter_source_model
from edge.diagnosis.sources.pnn_features import FEATURE_SETS
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from edge.formats.chunk import Chunk, Trace
from edge.measurement.measurement import Measurement
from edge.measurement.summary import summarize_window
from harness.source_trials import (
    FORMAT_1_PATH,
    measure_real_recordings,
    predict_labels,
    remove_timestamps,
)
from host.research.sources.comparison import CLASSES, build_variants
from host.simulation import scenes
from host.simulation.defects import DEFECTS, MAX_STRESS, MIN_STRESS, PulseSeries, draw_log_uniform
from host.simulation.scenes import Scene, measure_as_pulse_list, measure_as_samples
from host.sources.recorded_data import RecordedData, pool_clusters
from host.sources.simulated_data import TEST_STRESSES, TRAINING_STRESSES, create_simulated_generator
from host.sources.train import fine_tune_bundle, train_bundle
from host.sources.training_config import FULL_TRAINING

LABELS = list(DEFECTS)
ALL_STRESSES = ((MIN_STRESS, MAX_STRESS),)
VOLTAGES = {"unseen": TEST_STRESSES, "any": ALL_STRESSES}
INPUT_TYPES = {"samples": measure_as_samples, "pulse list": measure_as_pulse_list}
SINGLE_PHASE = "single phase"
DEFECT_LABELS = ("slot", "surface", "floating")
MIN_MAJOR_FRACTION = 0.1
"""Recall is measured on the sources with at least this fraction of a window's pulses."""

type Measure = Callable[[list[PulseSeries], Generator], Scene]
type Stresses = Sequence[tuple[float, float]]


class Mixture(NamedTuple):
    """A simulated window, with the labels of all its sources and of the major ones."""

    measurement: Measurement
    labels: list[str]
    major_labels: list[str]


def simulate_scene(
    labels: Sequence[str], measure: Measure, rng: Generator, stresses: Stresses
) -> Scene:
    """Mix new specimens and stray pulses, with a phase error of up to 30° and either polarity."""
    stress = draw_log_uniform(rng, *stresses[rng.integers(len(stresses))])
    discharges = [scenes.simulate_discharge(label, stress, rng) for label in labels]
    return measure([*discharges, scenes.simulate_stray_pulses(rng)], rng)


def simulate_mixtures(
    source_count: int, measure: Measure, stresses: Stresses, window_count: int
) -> Iterator[Mixture]:
    rng = np.random.default_rng([1, source_count])
    while window_count:
        labels = rng.choice(LABELS, source_count, replace=False).tolist()
        # A mixture of the two cavity classes is itself `multi_cavity`.
        if set(CAVITY_LABELS) <= set(labels):
            continue
        scene = simulate_scene(labels, measure, rng, stresses)
        fractions = np.bincount(scene.series_index, minlength=source_count) / len(
            scene.series_index
        )
        major = [label for i, label in enumerate(labels) if fractions[i] >= MIN_MAJOR_FRACTION]
        yield Mixture(scene.measurement, labels, major)
        window_count -= 1


def format_mean_percent(values: Sequence[float] | float) -> str:
    return f"{100 * np.mean(values):.1f} %"


def score_mixtures(mixtures: Iterable[Mixture], model: SourceModel) -> Iterator[str]:
    """Return the recall of labels and of label groups, and the rate of false labels."""
    hits, group_hits, errors = [], [], []
    for mixture in mixtures:
        predicted = predict_labels(mixture.measurement, model)
        groups = {get_label_group(label) for label in predicted}
        hits += [label in predicted for label in mixture.major_labels]
        group_hits += [get_label_group(label) in groups for label in mixture.major_labels]
        errors.append(bool(predicted - set(mixture.labels)))
    return map(format_mean_percent, (hits, group_hits, errors))


def benchmark_mixtures(window_count: int = 400) -> None:
    print_table_header(
        f"{window_count} simulated windows per row. Sources with at least 10 % of the pulses:",
        "Input",
        "Voltages",
        "Sources",
        "Recall",
        "Recall with the cavity classes merged",
        "Windows with a false label",
    )
    model = load_starter_source_model()
    for (name, measure), voltages, count in product(INPUT_TYPES.items(), VOLTAGES, (1, 2, 3)):
        mixtures = simulate_mixtures(count, measure, VOLTAGES[voltages], window_count)
        print_row(name, voltages, str(count), *score_mixtures(mixtures, model))


def benchmark_int8_model(window_count: int = 300) -> None:
    """Compare the starter model with its float predecessor, on the same windows."""
    print_table_header(
        f"{window_count} simulated pulse lists each with one, two and three sources:",
        "Model",
        "Bundle",
        "Recall",
        "Recall with the cavity classes merged",
        "Windows with a false label",
    )
    mixtures = [
        mixture
        for count in (1, 2, 3)
        for mixture in simulate_mixtures(count, measure_as_pulse_list, ALL_STRESSES, window_count)
    ]
    for path in (FORMAT_1_PATH, get_starter_bundle_path("source")):
        model = SourceModel(load_bundle(path))
        print_row(
            model.name, f"{path.stat().st_size / 1000:.0f} kB", *score_mixtures(mixtures, model)
        )


def benchmark_intermittent_sources(window_count: int = 400) -> None:
    def measure(parts: list[PulseSeries], rng: Generator) -> Scene:
        return measure_as_pulse_list([scenes.make_intermittent(parts[0], rng), *parts[1:]], rng)

    print_table_header(
        f"{window_count} simulated pulse lists per row, whose first source is intermittent:",
        "Sources",
        "Timestamps",
        "Recall of that source",
        "Recall of all",
        "Windows with a false label",
    )
    model = load_starter_source_model()
    for count, timestamps in product((2, 3), ("removed", "used")):
        first_hits, hits, errors = [], [], []
        for window, labels, major in simulate_mixtures(count, measure, TEST_STRESSES, window_count):
            measurement = window if timestamps == "used" else remove_timestamps(window)
            predicted = predict_labels(measurement, model)
            if labels[0] in major:
                first_hits.append(labels[0] in predicted)
            hits += [label in predicted for label in major]
            errors.append(bool(predicted - set(labels)))
        print_row(str(count), timestamps, *map(format_mean_percent, (first_hits, hits, errors)))


def simulate_coupled_discharge(label: str, coupling: str, rng: Generator) -> PulseSeries:
    """Simulate a defect at any voltage. `coupling` is `SINGLE_PHASE` or one of `COUPLINGS`."""
    stress = draw_log_uniform(rng, MIN_STRESS, MAX_STRESS)
    if coupling == SINGLE_PHASE:
        return scenes.simulate_discharge(label, stress, rng)
    return scenes.simulate_three_phase_discharge(label, stress, coupling, rng)


def benchmark_rejection(
    window_count: int = 200, couplings: Sequence[str] = (SINGLE_PHASE,)
) -> None:
    print_table_header(
        f"{window_count} simulated windows of samples per row ({', '.join(couplings)}):",
        "Interference",
        "Rejected",
        "Discharge pulses lost",
        "Classified as a discharge when alone",
    )
    for name in scenes.INTERFERENCE_TYPES:
        rng, false_positives = np.random.default_rng(2), []
        total_counts, rejected_counts = np.zeros(2), np.zeros(2)
        for index, label in enumerate(np.resize(LABELS, window_count)):
            discharge = simulate_coupled_discharge(label, couplings[index % len(couplings)], rng)
            scene = measure_as_samples([discharge, scenes.simulate_interference(name, rng)], rng)
            np.add.at(total_counts, scene.series_index, 1)
            np.add.at(rejected_counts, scene.series_index[scene.measurement.pulses.rejected], 1)
            noise = measure_as_samples([scenes.simulate_interference(name, rng)], rng).measurement
            false_positives.append(bool(predict_labels(noise, load_starter_source_model())))
        lost, rejected = rejected_counts / total_counts
        print_row(name, *map(format_mean_percent, (rejected, lost, false_positives)))


def benchmark_three_phases(window_count: int = 350) -> None:
    print_table_header(
        f"{window_count} simulated windows per row, with one type of defect on one sensor:",
        "Input",
        "Coupling",
        "Discharge pulses lost",
        "Recall",
        "Windows with a false label",
        "Cavity windows with a defect label",
    )
    model = load_starter_source_model()
    rows = product(INPUT_TYPES.items(), (SINGLE_PHASE, *scenes.COUPLINGS))
    for row_index, ((name, measure), coupling) in enumerate(rows):
        rng = np.random.default_rng([9, row_index])
        is_lost, hits, errors, false_defects = [], [], [], []
        for label in np.resize(LABELS, window_count):
            discharge = simulate_coupled_discharge(label, coupling, rng)
            scene = measure([discharge, scenes.simulate_stray_pulses(rng)], rng)
            is_lost += scene.measurement.pulses.rejected[scene.series_index == 0].tolist()
            predicted = predict_labels(scene.measurement, model)
            hits.append(label in predicted)
            errors.append(bool(predicted - {label}))
            if label in CAVITY_LABELS:
                false_defects.append(not predicted.isdisjoint(DEFECT_LABELS))
        print_row(name, coupling, *map(format_mean_percent, (is_lost, hits, errors, false_defects)))
    benchmark_rejection(window_count // 2, scenes.COUPLINGS)
    benchmark_defect_in_one_phase(window_count // 5)


def benchmark_defect_in_one_phase(window_count: int) -> None:
    print_table_header(
        f"{window_count} simulated pulse lists per row, with cavities in three phases:",
        "Defect in one phase",
        "Recall",
    )
    model, rng = load_starter_source_model(), np.random.default_rng(8)
    for label in DEFECT_LABELS:
        hits = []
        for coupling in np.resize(scenes.COUPLINGS, window_count):
            cavities = simulate_coupled_discharge("cavity", coupling, rng)
            defect = simulate_coupled_discharge(label, SINGLE_PHASE, rng)
            defect = defect._replace(time_cycles=defect.time_cycles + rng.integers(3) / 3)
            scene = measure_as_pulse_list([cavities, defect], rng)
            hits.append(label in predict_labels(scene.measurement, model))
        print_row(label, format_mean_percent(hits))


def benchmark_paper_networks(training_per_class: int = 400, test_per_class: int = 150) -> None:
    """Compare with the paper's networks on the same windows. Their best is selected on the test."""
    print_table_header(
        "Error rates on the paper's five classes, for simulated specimens and voltages that were "
        "not trained on. `unknown` counts as an error:",
        "Input",
        "pdwatch",
        "The paper's best variant",
        "Variant",
    )
    model = load_starter_source_model()
    training_targets = np.repeat(np.arange(len(CLASSES)), training_per_class)
    test_targets = np.repeat(np.arange(len(CLASSES)), test_per_class)
    subsets = (training_targets, TRAINING_STRESSES), (test_targets, TEST_STRESSES)
    for name, measure in INPUT_TYPES.items():
        rng = np.random.default_rng(3)
        training, test = (
            [simulate_scene(CLASSES[i], measure, rng, stresses).measurement for i in targets]
            for targets, stresses in subsets
        )
        errors = [
            predict_labels(window, model) != set(CLASSES[target])
            for window, target in zip(test, test_targets, strict=True)
        ]
        error_rates = {}
        for (feature_set, extract), normalize in product(FEATURE_SETS.items(), (False, True)):
            features = np.array([extract(get_points(w, normalize)) for w in training + test])
            scaled = StandardScaler().fit(features[: len(training)]).transform(features)
            training_features, test_features = np.split(scaled, [len(training)])
            for variant, init, network in build_variants():
                if variant.endswith("PNN"):
                    network.fit(training_features, training_targets)
                    error_rate = np.mean(network.predict(test_features) != test_targets)
                    error_rates[f"{variant} {init}, {feature_set}", normalize] = error_rate
        (best_variant, _), best_rate = min(error_rates.items(), key=lambda item: item[1])
        print_row(name, format_mean_percent(errors), format_mean_percent(best_rate), best_variant)


def get_points(measurement: Measurement, normalize: bool) -> PrpdPoints:
    pulses = measurement.pulses[~np.isnan(measurement.pulses.phase_deg)]
    magnitude = np.abs(pulses.amplitude).astype(float)
    if normalize:
        magnitude /= np.median(magnitude)
    return PrpdPoints(pulses.phase_deg.astype(float), magnitude)


def evaluate_excluded_classes(
    title: str, train_model: Callable[[list[str]], SourceModel], window_count: int
) -> None:
    """Exclude each class from training in turn, and print how the model classifies it."""
    rng = np.random.default_rng(4)
    windows = {
        (name, label): [
            simulate_scene([label], measure, rng, ALL_STRESSES).measurement
            for _ in range(window_count)
        ]
        for (name, measure), label in product(INPUT_TYPES.items(), LABELS)
    }
    print_table_header(
        title,
        "Excluded class",
        "Input",
        "Reported as `unknown`",
        "Most frequent label",
        "Trained classes: `unknown`",
        "Trained classes: correct",
    )
    for excluded in LABELS:
        model = train_model(labels := [label for label in LABELS if label != excluded])
        for name in INPUT_TYPES:
            novel = [predict_labels(window, model) for window in windows[name, excluded]]
            known = [
                (label, predict_labels(window, model))
                for label in labels
                for window in windows[name, label]
            ]
            counts = [sum(label in predicted for predicted in novel) for label in labels]
            print_row(
                excluded,
                name,
                format_mean_percent([not predicted for predicted in novel]),
                labels[np.argmax(counts)] if any(novel) else "",
                format_mean_percent([not predicted for _, predicted in known]),
                format_mean_percent([predicted == {label} for label, predicted in known]),
            )


def benchmark_unseen_classes(step_count: int = 600, window_count: int = 100) -> None:
    full_generator = create_simulated_generator(LABELS, 1500, 0)
    config = replace(
        FULL_TRAINING, step_count=step_count, batch_size=128, density_scenes_per_label=1000
    )

    def train_model(labels: list[str]) -> SourceModel:
        generator = replace(
            full_generator,
            specimens=[full_generator.specimens[LABELS.index(label)] for label in labels],
            group_indices=find_cavity_indices(labels),
        )
        return SourceModel(train_bundle(generator, labels, config, "benchmark", "simulated", 0))

    title = f"Models trained for {step_count} steps without one class:"
    evaluate_excluded_classes(title, train_model, window_count)


def benchmark_fine_tuning(specimen_count: int = 20, window_count: int = 100) -> None:
    """Train like `host train --task source --data`, so only the user's data lack the class."""

    def train_model(labels: list[str]) -> SourceModel:
        rng, acquisitions = np.random.default_rng(6), []
        label_index = np.repeat(np.arange(len(labels)), specimen_count)
        for index in label_index:
            scene = simulate_scene([labels[index]], measure_as_pulse_list, rng, TRAINING_STRESSES)
            acquisitions.append(pool_clusters(scene.measurement.clusters))
        data = RecordedData(labels, acquisitions, label_index, np.arange(len(label_index)))
        is_usable = np.array([lobes is not None for lobes in acquisitions])
        return SourceModel(fine_tune_bundle(data, is_usable, "benchmark", "simulated", 0))

    title = f"Models fine-tuned on six labels, with {specimen_count} specimens each:"
    evaluate_excluded_classes(title, train_model, window_count)


def benchmark_speed(pulse_count: int = 1_000_000) -> None:
    """Time a window that repeats 20 supply cycles of three sources 25 times."""
    labels, cycle_count, repeat_count = ("cavity", "air_corona", "floating"), 20, 25
    rng, length = np.random.default_rng(5), int(cycle_count / scenes.SUPPLY_HZ * RATE_HZ)
    codes = np.resize(DIGITIZER.generate_noise(1_000_003, rng), length)
    for label in labels:
        series = scenes.simulate_discharge(label, 2.0, rng)
        count = pulse_count // (repeat_count * len(labels))
        time_cycles, amplitude = series.select_pulses(rng.integers(series.pulse_count, size=count))
        time_cycles = time_cycles % 1 + rng.integers(cycle_count, size=count)
        time_cycles += rng.normal(0, 0.003, count)
        DIGITIZER.add_pulses(codes, time_cycles / scenes.SUPPLY_HZ, amplitude)
    traces = {"A": Trace(codes, 1.0, 127)}
    chunks = [Chunk(index * length, RATE_HZ, traces, None) for index in range(repeat_count)]
    model, start_s = load_starter_source_model(), time.process_time()
    (measurement,) = measure_chunks(chunks, MeterSettings(supply_hz=scenes.SUPPLY_HZ))
    measured_s = time.process_time()
    classify_sources(measurement, model)
    classified_s = time.process_time()
    summarize_window(measurement, measurement.pulses)
    summary_s = time.process_time() - classified_s
    print_table_header(
        f"A 10 s window of {len(measurement.pulses):,} pulses, in ms of CPU time:",
        "Pulse detection",
        "Clustering, rejection and counting",
        "Classification",
    )
    durations_s = measured_s - start_s - summary_s, summary_s, classified_s - measured_s
    print_row(*(f"{1000 * duration_s:.0f}" for duration_s in durations_s))


def benchmark_recordings() -> None:
    print_table_header("Real recordings:", "Recording", "Pulses", "Sources: share (probability)")
    for name, window in measure_real_recordings(Path(os.environ["PDWATCH_TEST_DATA"])).items():
        pulse_count = len(window.pulses)
        sources = ", ".join(
            f"`{source.label}` {source.count / pulse_count:.0%} ({source.probability:.2f})"
            for source in classify_sources(window, load_starter_source_model())
        )
        print_row(name, f"{pulse_count:,}", sources.replace("%", " %"))


PARTS = {
    "int8": benchmark_int8_model,
    "mixes": benchmark_mixtures,
    "timing": benchmark_intermittent_sources,
    "rejection": benchmark_rejection,
    "phases": benchmark_three_phases,
    "speed": benchmark_speed,
    "real": benchmark_recordings,
    "paper": benchmark_paper_networks,
    "own": benchmark_fine_tuning,
    "unknown": benchmark_unseen_classes,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
