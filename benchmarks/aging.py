"""Compare the default aging model with the paper's network and baselines on simulated specimens.

    python -m benchmarks.aging [--generator NAME] [--seeds N] [--cluster ADDRESS] [--no-baselines]

Each seed trains on nine specimens, and scores other specimens with the appliance's inference code.
The baseline models take one to two hours per seed, and are cached.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.aging_baselines import PAPER_NETWORK, compute_baseline_errors
from benchmarks.aging_generators import (
    DEFAULT_GENERATOR,
    TEST_SPECIMENS,
    TRAINING_SPECIMENS,
    generate_campaign,
    generate_test_set,
)
from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.model import AgingModel
from edge.simulation.specimen import FULL_SCALE_MV, Specimen
from harness.aging_campaigns import GENERATORS
from host.aging.evaluate import score_dataset
from host.aging.results import WHOLE_LIFE
from host.aging.train import ModelMetadata, TrainingResult, train_compact
from host.datasets.dataset import Dataset
from host.quantize import quantize_network
from host.research.aging.job_runner import JobRunner
from host.research.aging.network import PUBLISHED_ARCHITECTURE, build_network
from host.simulation.campaign import simulate_pattern

METADATA = ModelMetadata("benchmark")
LARGE_CAMPAIGN_SPECIMENS = 200
"""The size of a reference campaign, which shows how much more specimens would improve the model."""
COVERAGE_SPECIMENS = 100
"""The number of test specimens for the coverage of intervals."""


def predict_columns(model: AgingModel, dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the predictions and the true values as arrays. Withheld predictions are NaN."""
    predictions, _ = score_dataset(model, dataset)
    names = ("score", "low", "high", "tracked", "remaining_low_s", "remaining_high_s")
    columns = {name: np.array([getattr(p, name) for p in predictions], float) for name in names}
    columns["life"] = np.array([row.life_fraction for row in dataset.rows])
    columns["remaining_s"] = np.array([row.breakdown_s - row.time_s for row in dataset.rows])
    _, columns["specimen"] = np.unique([row.specimen for row in dataset.rows], return_inverse=True)
    return columns


def compute_mae(columns: dict[str, np.ndarray], name: str) -> float:
    """Return the MAE of column `name` over the specimens on which the baselines are tested."""
    mask = columns["specimen"] < TEST_SPECIMENS
    return float(np.nanmean(np.abs(columns[name] - columns["life"])[mask]))


def compute_tracking_ratio(columns: dict[str, np.ndarray]) -> float:
    return compute_mae(columns, "tracked") / compute_mae(columns, "score")


def measure_accuracy(training: TrainingResult, generator: str, seed: int) -> dict[str, float]:
    """Measure the default model's errors and interval coverage on new specimens."""
    model = AgingModel(training.bundle)
    columns = predict_columns(model, generate_test_set(generator, seed, COVERAGE_SPECIMENS))
    test_set = generate_test_set(generator, seed)
    late_rows = [row for row in test_set.rows if row.life_fraction >= 0.4]
    late_columns = predict_columns(model, replace(test_set, rows=late_rows))

    life, remaining_s = columns["life"], columns["remaining_s"]
    has_score, has_range = ~np.isnan(columns["score"]), ~np.isnan(columns["remaining_low_s"])
    is_covered = (columns["low"] <= life) & (life <= columns["high"])
    is_early = remaining_s < columns["remaining_low_s"]
    is_in_range = ~is_early & (remaining_s <= columns["remaining_high_s"])
    maes = {name: errors[WHOLE_LIFE].mae for name, errors in training.metrics.errors.items()}
    return {
        "default: MAE": compute_mae(columns, "score"),
        "default: MAE in cross-validation": training.metrics.mae,
        "default: int8 MAE minus float MAE": maes["int8"] - maes["float"],
        "default: kB": len(training.bundle.network) / 1000,
        "tracked / single": compute_tracking_ratio(columns),
        "tracked / single, first observed at 40 % of life": compute_tracking_ratio(late_columns),
        "interval: coverage": is_covered[has_score].mean(),
        "interval: coverage in the last 25 % of life": is_covered[
            has_score & (life >= 0.75)
        ].mean(),
        "interval: width": np.nanmean(columns["high"] - columns["low"]),
        "withheld": 1 - has_score.mean(),
        "withheld in the last 10 % of life": 1 - has_score[life >= 0.9].mean(),
        "remaining life: available in the second half": has_range[life >= 0.5].mean(),
        "remaining life: coverage": is_in_range[has_range].mean(),
        "remaining life: breakdown before the range": is_early[has_range].mean(),
    }


def measure_invariance(model: AgingModel, seed: int) -> dict[str, float]:
    """Measure the score change relative to a 10 s window at the default full scale."""
    reference = {"window_s": 10, "full_scale_mv": FULL_SCALE_MV}
    variants = {
        "40 s": {"window_s": 40},
        "5 s": {"window_s": 5},
        "1 s": {"window_s": 1},
        "2 × full scale": {"full_scale_mv": FULL_SCALE_MV * 2},
        "2.5 × full scale": {"full_scale_mv": FULL_SCALE_MV * 2.5},
    }
    rng = np.random.default_rng([seed, 1])
    cases = [
        (Specimen.draw_random(rng, rng.uniform(2000, 4000)), rng.random(), rng.integers(2**32))
        for _ in range(300)
    ]

    def predict_scores(options: dict[str, float]) -> np.ndarray:
        scores = []
        for specimen, life, pattern_seed in cases:
            pattern_rng = np.random.default_rng(pattern_seed)
            aging, _ = model.assess_pattern(
                simulate_pattern(specimen, life, rng=pattern_rng, **options)
            )
            scores.append(aging.score)
        return np.array(scores, float)

    reference_scores, results = predict_scores(reference), {}
    for name, overrides in variants.items():
        changes = np.abs(predict_scores(reference | overrides) - reference_scores)
        results[f"score change, {name}: mean"] = float(np.nanmean(changes))
        results[f"score change, {name}: 95 %"] = float(np.nanquantile(changes, 0.95))
    return results


def measure_median_us(function: Callable[[], object]) -> float:
    return float(np.median(timeit.repeat(function, repeat=30, number=1)) * 1e6)


def measure_speed(training: TrainingResult) -> dict[str, float]:
    """Time inference. The paper's network is untrained, which affects neither size nor speed."""
    images = np.random.default_rng(0).random((4, 256, 256, 1))
    flatbuffers = {
        "default": training.bundle.network,
        PAPER_NETWORK: quantize_network(build_network(PUBLISHED_ARCHITECTURE), images),
    }
    results = {f"{PAPER_NETWORK}: kB": len(flatbuffers[PAPER_NETWORK]) / 1000}
    for name, flatbuffer in flatbuffers.items():
        network = Int8Network(flatbuffer)
        quantized = np.zeros(network.input_shape, np.int8)
        results[f"{name}: µs"] = measure_median_us(partial(network.run_inference, quantized))
        interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
        interpreter.allocate_tensors()
        results[f"{name}: µs with XNNPACK"] = measure_median_us(interpreter.invoke)
    model = AgingModel(training.bundle)
    pattern = training.examples.load_pattern(len(training.examples.rows) // 2)
    results["default: µs for assess_pattern"] = measure_median_us(
        partial(model.assess_pattern, pattern)
    )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--generator", choices=[DEFAULT_GENERATOR, *GENERATORS], default=DEFAULT_GENERATOR
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cluster", metavar="ADDRESS")
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()
    generator = options.generator

    large_campaign = generate_campaign(generator, LARGE_CAMPAIGN_SPECIMENS, seed=99)
    reference_model = AgingModel(train_compact(large_campaign, METADATA, seed=0).bundle)
    seed_results = []
    for seed in range(options.seeds):
        start_s = time.perf_counter()
        campaign = generate_campaign(generator, TRAINING_SPECIMENS, seed)
        training = train_compact(campaign, METADATA, seed)
        results = {"default: seconds to train": time.perf_counter() - start_s}
        results |= measure_accuracy(training, generator, seed)
        reference_columns = predict_columns(reference_model, generate_test_set(generator, seed))
        reference_mae = compute_mae(reference_columns, "score")
        results[f"default on {LARGE_CAMPAIGN_SPECIMENS} specimens: MAE"] = reference_mae
        if generator == DEFAULT_GENERATOR:
            results |= measure_invariance(AgingModel(training.bundle), seed)
            results |= measure_speed(training)
        if not options.no_baselines:
            errors = compute_baseline_errors(generator, seed, JobRunner(options.cluster))
            results |= {f"{name}: MAE": error for name, error in errors.items()}
        seed_results.append(results)

    print(f"| Simulated ({generator}) | Mean |", *(f"Seed {n} |" for n in range(options.seeds)))
    print("|---" * (options.seeds + 2) + "|")
    for name in seed_results[0]:
        values = [results[name] for results in seed_results]
        print(f"| {name} |", *(f"{value:.4g} |" for value in (np.mean(values), *values)))


if __name__ == "__main__":
    main()
