"""Train the starter source model from the weights of its predecessor, in about 20 CPU-minutes.

    python -m harness.source_starter OUTPUT_DIRECTORY

The predecessor is the format 1 bundle among the test fixtures. It is pruned to the width of the
Keras network, which is then trained on simulated scenes. Each stage is cached in the directory.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from edge.common.files import write_atomically
from edge.diagnosis.sources.classifier import REVERSED_CELL_ORDER, REVERSED_INPUT_ORDER
from edge.formats.bundle_loader import load_bundle
from harness.source_pruning import prune_weights
from harness.source_trials import FORMAT_1_PATH
from host.simulation.defects import DEFECTS
from host.sources.batches import INPUT_STEP, BatchGenerator, TrainingBatch
from host.sources.fit import build_bundle
from host.sources.network import build_network, train_network
from host.sources.simulated_data import create_simulated_generator
from host.sources.train import add_metrics, measure_simulated_scores, publish_source
from host.sources.training_config import FULL_TRAINING

CONFIG = replace(
    FULL_TRAINING,
    step_count=2000,
    batch_size=128,
    learning_rate=1.5e-3,
    density_scenes_per_label=1000,
)
FINAL_CONFIG = replace(CONFIG, step_count=300, learning_rate=1e-3)
"""The second stage, which uses new specimens and sees each scene once."""
FINAL_SPECIMENS_PER_LABEL = 200
SPECIMENS_PER_LABEL = 600
SHARD_COUNT = 76
BATCHES_PER_SHARD = 20
PRUNING_SHARD_COUNT = 2


def load_or_compute[Result](path: Path, compute: Callable[[], Result]) -> Result:
    if not path.exists():
        write_atomically(path, pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def load_shard(generator: BatchGenerator, directory: Path, index: int) -> list[TrainingBatch]:
    rng, size = np.random.default_rng([5, index]), CONFIG.batch_size
    return load_or_compute(
        directory / f"shard-{index}.pickle",
        lambda: [generator.generate_batch(size, rng) for _ in range(BATCHES_PER_SHARD)],
    )


def iter_epochs(get_shard: Callable[[int], list[TrainingBatch]]) -> Iterator[TrainingBatch]:
    """Yield all batches repeatedly. Every other epoch reverses the phase reference."""
    for epoch in count():
        for batch in (batch for index in range(SHARD_COUNT) for batch in get_shard(index)):
            if epoch % 2:
                cell_indices = REVERSED_CELL_ORDER[batch.cell_indices].astype(np.int32)
                inputs = batch.inputs[:, REVERSED_INPUT_ORDER]
                yield batch._replace(inputs=inputs, cell_indices=cell_indices)
            else:
                yield batch


def run_first_stage(directory: Path) -> list[np.ndarray]:
    generator = create_simulated_generator(list(DEFECTS), SPECIMENS_PER_LABEL, 0)
    network, get_shard = build_network(len(DEFECTS), 0), partial(load_shard, generator, directory)
    widths = {layer.name: len(layer.get_weights()[1]) for layer in network.layers if layer.weights}
    batches = [batch for index in range(PRUNING_SHARD_COUNT) for batch in get_shard(index)]
    inputs = np.concatenate([batch.inputs for batch in batches]) * np.float32(INPUT_STEP)
    for name, weights in prune_weights(load_bundle(FORMAT_1_PATH), widths, inputs).items():
        network.get_layer(name).set_weights(weights)
    steps = islice(iter_epochs(get_shard), CONFIG.step_count)
    train_network(network, steps, CONFIG.step_count, CONFIG.learning_rate)
    return network.get_weights()


def run_second_stage(generator: BatchGenerator, directory: Path) -> list[np.ndarray]:
    network, step_count = build_network(len(DEFECTS), 0), FINAL_CONFIG.step_count
    first_stage = partial(run_first_stage, directory)
    network.set_weights(load_or_compute(directory / "weights.pickle", first_stage))
    shards = (load_shard(generator, directory, index) for index in count(SHARD_COUNT))
    steps = islice(chain.from_iterable(shards), step_count)
    train_network(network, steps, step_count, FINAL_CONFIG.learning_rate)
    return network.get_weights()


def train_starter(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    labels, network = list(DEFECTS), build_network(len(DEFECTS), 0)
    simulate = partial(create_simulated_generator, labels, FINAL_SPECIMENS_PER_LABEL, 1)
    generator = load_or_compute(directory / "specimens.pickle", simulate)
    train = partial(run_second_stage, generator, directory)
    network.set_weights(load_or_compute(directory / "final-weights.pickle", train))
    bundle = build_bundle(network, generator, labels, CONFIG, "source-starter", "simulated", 0)
    step_count = CONFIG.step_count + FINAL_CONFIG.step_count
    method = (
        f"`python -m harness.source_starter` pruned {load_bundle(FORMAT_1_PATH).manifest.name} "
        f"to {network.count_params():,} parameters, trained it in Keras for {step_count:,} "
        f"steps of {CONFIG.batch_size} simulated scenes, and quantized it to int8."
    )
    metrics = measure_simulated_scores(bundle, 0).model_copy(update={"method": method})
    print(publish_source(add_metrics(bundle, metrics), directory / "source-starter.pdw"))


if __name__ == "__main__":
    train_starter(Path(sys.argv[1]))
