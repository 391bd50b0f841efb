"""The paper's network and baseline models, trained on one campaign and tested on another."""

import numpy as np

from benchmarks.aging_generators import TRAINING_SPECIMENS, generate_campaign, generate_test_set
from host.aging.examples import collect_examples
from host.research.aging.baselines import run_baselines
from host.research.aging.empirical import run_empirical
from host.research.aging.job_runner import JobRunner
from host.research.aging.network import PUBLISHED_ARCHITECTURE
from host.research.aging.protocol import NetworkTrainer, build_image_input, get_image_arrays

PAPER_NETWORK = "paper's network"


def compute_baseline_errors(generator: str, seed: int, runner: JobRunner) -> dict[str, float]:
    """Return each model's test MAE. The baseline models are tuned by 3-fold cross-validation."""
    campaign = generate_campaign(generator, TRAINING_SPECIMENS, seed)
    train = collect_examples(campaign, build_image_input, min_specimens=TRAINING_SPECIMENS)
    test_set = generate_test_set(generator, seed)
    test = collect_examples(test_set, build_image_input, min_specimens=1, setup=train.setup)
    train_data, test_data = get_image_arrays(train), get_image_arrays(test)
    data = {name: np.concatenate([train_data[name], test_data[name]]) for name in train_data}
    is_test = np.arange(len(data["life"])) >= len(train.rows)
    data["specimen"][is_test] += train.specimen_count

    def compute_test_mae(scores: np.ndarray) -> float:
        return float(np.abs(scores - data["life"])[..., is_test].mean())

    training_ids = list(range(train.specimen_count))
    tuning = [([i for i in training_ids if i % 3 != k], training_ids[k::3]) for k in range(3)]
    trainer = NetworkTrainer(data, runner, seed)
    (network,) = trainer.fit_networks(PAPER_NETWORK, [(PUBLISHED_ARCHITECTURE, training_ids)])
    errors = {PAPER_NETWORK: compute_test_mae(network["scores"])}
    for baseline in run_baselines(data, runner, tuning, [training_ids], seed):
        errors[f"{baseline.family}, {baseline.regressor}"] = compute_test_mae(baseline.scores)
    breakdown_s = np.array([row.breakdown_s for row in train.rows + test.rows], float)
    for percent, scores in run_empirical(data, breakdown_s, tuning, [training_ids], seed).items():
        errors[f"empirical, {percent} %"] = compute_test_mae(scores)
    return errors
