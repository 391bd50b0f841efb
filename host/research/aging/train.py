"""`host train --search paper`: the paper's method, followed by quantization and packaging."""

import numpy as np

from edge.diagnosis.aging.litert import Int8Network
from edge.formats.aging_bundle import CountImageInput
from host.aging.examples import Examples, collect_examples
from host.aging.results import HeldOutFold, SearchResult
from host.aging.train import ModelMetadata, TrainingResult, build_training_result
from host.datasets.dataset import Dataset
from host.quantize import quantize_network
from host.research.aging import protocol
from host.research.aging.job_runner import Arrays, JobRunner
from host.research.aging.network import Architecture, build_network

_QUANTIZATION_SAMPLE_COUNT = 64
"""The number of training images, evenly spaced over life, that calibrate the int8 ranges."""


def train_paper(
    dataset: Dataset, metadata: ModelMetadata, seed: int, epochs: int | None, cluster: str | None
) -> TrainingResult:
    """Select, cross-validate and fit the paper's CNN. `cluster` is a Dask scheduler's address."""
    examples = collect_examples(dataset, protocol.build_image_input, protocol.MIN_SPECIMENS)
    split, data = protocol.split_specimens(examples), protocol.get_image_arrays(examples)
    trainer = protocol.NetworkTrainer(data, JobRunner(cluster), seed, epochs)
    errors = trainer.rank_architectures(split)
    best = next(iter(errors))

    held_out = []
    fits = trainer.cross_validate(best, split, keep_weights=True)
    for test_id, training_ids, fit in zip(split.evaluation, split.training_sets, fits, strict=True):
        network = Int8Network(_quantize_fit(best, fit, examples, training_ids))
        indices = np.flatnonzero(examples.specimen_ids == test_id)
        images, float_scores = examples.inputs[indices], fit["scores"][indices]
        scores = np.array([network.predict_score(image) for image in images])
        held_out.append(HeldOutFold(indices, scores, float_scores, images, initial_state=None))

    all_ids = list(range(examples.specimen_count))
    (fit,) = trainer.fit_networks("Fitting all specimens", [(best, all_ids)], keep_weights=True)
    result = SearchResult(
        description=f"the paper's CNN ({best})",
        protocol="hold-out selection on two specimens, and leave-one-specimen-out on the rest",
        flatbuffer=_quantize_fit(best, fit, examples, all_ids),
        contract=CountImageInput(),
        initial_state=None,
        held_out=held_out,
        candidate_errors={str(architecture): error for architecture, error in errors.items()},
    )
    return build_training_result(examples, result, metadata, seed, baselines={})


def _quantize_fit(
    architecture: Architecture, fit: Arrays, examples: Examples, training_ids: list[int]
) -> bytes:
    model = build_network(architecture)
    model.set_weights([fit[name] for name in sorted(fit) if name.startswith("weights")])
    indices = np.flatnonzero(np.isin(examples.specimen_ids, training_ids))
    indices = indices[np.argsort(examples.life_fractions[indices])]
    ranks = np.unique(np.linspace(0, len(indices) - 1, _QUANTIZATION_SAMPLE_COUNT).astype(int))
    return quantize_network(model, examples.inputs[indices[ranks]])
