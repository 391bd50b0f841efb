"""Compare the aging model with ridge regression, SVR and gradient boosting on each generator.

    python -m benchmarks.aging_generators [--seeds N] [--results DIRECTORY]

Each run trains on nine specimens as `host train` does, and scores other specimens with the
appliance's inference code. With `--results`, finished runs are stored, and are not repeated.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.model import AgingModel, standardize_maps
from harness.aging_campaigns import GENERATORS, censor_specimens, generate_independent_dataset
from host.aging.calibrate import fit_domain
from host.aging.evaluate import score_dataset
from host.aging.examples import Examples, add_censored_examples, build_map_input, collect_examples
from host.aging.search import fit_network
from host.aging.train import ModelMetadata, train_compact
from host.datasets.dataset import Dataset
from host.simulation.campaign import simulate_dataset

DEFAULT_GENERATOR = "pdwatch"
TRAINING_SPECIMENS = 9
TEST_SPECIMENS = 36
BROKEN_SPECIMENS = 3
"""In the comparison with censoring, only this many of the training specimens break down."""
BASELINES = ("Ridge regression", "SVR", "Gradient boosting")


def generate_campaign(generator: str, specimen_count: int, seed: int) -> Dataset:
    """Return a campaign of the product's simulator or of an independent generator."""
    if generator == DEFAULT_GENERATOR:
        return simulate_dataset(specimen_count, seed)
    return generate_independent_dataset(generator, specimen_count, seed)


def generate_test_set(generator: str, seed: int, specimen_count: int = TEST_SPECIMENS) -> Dataset:
    """Return a campaign that shares no specimen with the training campaign of `seed`."""
    return generate_campaign(generator, specimen_count, 1000 + seed)


def cache_patterns(dataset: Dataset) -> Dataset:
    return replace(dataset, load_pattern=cache(dataset.load_pattern))


def measure_censoring(campaign: Dataset, test: Examples, seed: int) -> dict[str, float]:
    """Measure the test MAE with a few broken specimens, without and with the others censored."""
    dataset = censor_specimens(campaign, BROKEN_SPECIMENS, seed)
    broken = collect_examples(dataset, build_map_input, BROKEN_SPECIMENS, test.setup)
    both = add_censored_examples(broken, build_map_input, fit_domain(broken))
    results = {}
    for name, examples in ("3 broken", broken), ("3 broken, 6 alive", both):
        fit = fit_network(examples, np.ones(len(examples.rows), bool), seed)
        network, inputs = Int8Network(fit.flatbuffer), standardize_maps(test.inputs, fit.contract)
        scores = [network.predict_score(values) for values in inputs]
        results[name] = float(np.abs(scores - test.life_fractions).mean())
    return results


def measure_run(generator: str, seed: int) -> dict[str, float]:
    """Train and test all models on one campaign, and return the table's values by column."""
    campaign = cache_patterns(generate_campaign(generator, TRAINING_SPECIMENS, seed))
    start_s = time.process_time()
    training = train_compact(campaign, ModelMetadata("benchmark"), seed)
    cpu_s = time.process_time() - start_s
    test_set = cache_patterns(generate_test_set(generator, seed))
    test = collect_examples(test_set, build_map_input, 1, training.examples.setup)
    predictions, evaluation = score_dataset(
        AgingModel(training.bundle), replace(test_set, rows=test.rows)
    )
    # All models are compared on the same patterns: those whose score is not withheld.
    has_score = np.array([aging.score is not None for aging in predictions])
    results = {"host train": evaluation.mae}
    for name in BASELINES:
        scores = np.clip(training.baselines[name].regressor.predict(test.statistics), 0, 1)
        results[name] = float(np.abs(scores - test.life_fractions)[has_score].mean())
    results |= {
        "tracked": evaluation.tracked_mae,
        "Coverage": evaluation.coverage,
        "Width": evaluation.interval_width,
        "Withheld": evaluation.withheld / evaluation.patterns,
        "kB": len(training.bundle.network) / 1000,
        "CPU s": cpu_s,
    }
    return results | measure_censoring(campaign, test, seed)


def load_or_measure_run(generator: str, seed: int, directory: Path | None) -> dict[str, float]:
    if directory is None:
        return measure_run(generator, seed)
    if not (path := directory / f"{generator}-{seed}.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure_run(generator, seed)))
    return json.loads(path.read_text())


def average_results(results: list[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


def print_tables(runs: dict[str, list[dict[str, float]]]) -> None:
    """Print the means over seeds of `runs`, which is keyed by generator."""
    means = {generator: average_results(results) for generator, results in runs.items()}
    means["Mean"] = mean = average_results(list(means.values()))
    runs = runs | {"Mean": [run for results in runs.values() for run in results]}
    print("| Generator | `host train` |", *(f"{n} |" for n in BASELINES), "Ratio to the best |")
    print("|---" * 6 + "|")
    for generator, row in means.items():
        maes = [row[name] for name in ("host train", *BASELINES)]
        print(f"| {generator} |", *(f"{v:.3f} |" for v in maes), f"{maes[0] / min(maes[1:]):.2f} |")
    print("\n| Generator | Coverage | Range over runs | Width | `tracked` ÷ `score` | Withheld |")
    print("|---" * 6 + "|")
    for generator, row in means.items():
        coverages = [100 * run["Coverage"] for run in runs[generator]]
        print(
            f"| {generator} | {100 * row['Coverage']:.1f} % | {min(coverages):.0f} to "
            f"{max(coverages):.0f} % | {row['Width']:.2f} | "
            f"{row['tracked'] / row['host train']:.2f} | {100 * row['Withheld']:.1f} % |"
        )
    print("\n| Generator | 3 broken | 3 broken, 6 alive | 9 broken |\n" + "|---" * 4 + "|")
    for generator, row in means.items():
        maes = [row[name] for name in ("3 broken", "3 broken, 6 alive", "host train")]
        print(f"| {generator} |", *(f"{mae:.3f} |" for mae in maes))
    print(f"\nThe network has {mean['kB']:.0f} kB, and training takes {mean['CPU s']:.0f} CPU s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, metavar="DIRECTORY")
    options = parser.parse_args()
    runs = {
        name: [load_or_measure_run(name, seed, options.results) for seed in range(options.seeds)]
        for name in (*GENERATORS, DEFAULT_GENERATOR)
    }
    print_tables(runs)


if __name__ == "__main__":
    main()
