"""Training of the compact CNN, and its cross-validation over specimens.

No hyperparameter is selected on the campaign, so the held-out error is unbiased. Every network is
quantized before it is evaluated.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.common.progress import track_progress
from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.model import standardize_maps
from edge.formats.aging_bundle import InitialState, QuantileMapInput
from host.aging.censoring import fit_censored_teacher, is_censored_set_harmful
from host.aging.compact import CompactNetwork, distill_network, fit_input_contract
from host.aging.examples import MIN_SPECIMENS, Examples
from host.aging.features import PROJECTION, compute_features
from host.aging.results import HeldOutFold, SearchResult
from host.aging.teacher import LIFE_GRID, Samples, Teacher
from host.quantize import quantize_network

_QUANTIZATION_SAMPLE_COUNT = 200
_QUANTIZATION_HEADROOM = 5.0
"""The inputs of n specimens are scaled by 1 + this / n, so that the int8 ranges cover others."""
_MAX_INPUT_SIGMAS = 6.0
"""The int8 input range extends to at most this many standard deviations."""
_MAX_INITIAL_LIFE = 0.06
"""A pattern up to this life fraction represents the initial state of its specimen."""
_MIN_INITIAL_STATE_STD = 0.02
"""A lower bound, because the tracker divides by this standard deviation."""
_EARLY_LIFE = 0.3
_EARLY_LIFE_WEIGHT = 0.6
"""The weight of the trend up to `_EARLY_LIFE` in the initial-state index. That of the whole life
has the rest."""


class Fit(NamedTuple):
    """A trained network, before and after quantization."""

    network: CompactNetwork
    flatbuffer: bytes
    contract: QuantileMapInput
    initial_state: InitialState | None
    uses_censored: bool


def search_compact(examples: Examples, seed: int) -> SearchResult:
    """Cross-validate and fit a compact CNN on `examples`, whose inputs are quantile maps."""
    folds = examples.assign_folds()
    held_out = []
    for fold in track_progress(np.unique(folds).tolist(), "Cross-validating"):
        fit = fit_network(examples, folds != fold, seed)
        indices = np.flatnonzero(folds == fold)
        inputs = standardize_maps(examples.inputs[indices].astype(np.float32), fit.contract)
        network = Int8Network(fit.flatbuffer)
        scores = np.array([network.predict_score(values) for values in inputs])
        float_scores = np.clip(fit.network(inputs).numpy().ravel(), 0, 1)
        held_out.append(HeldOutFold(indices, scores, float_scores, inputs, fit.initial_state))

    fit = fit_network(examples, np.ones(len(folds), bool), seed)
    return SearchResult(
        description="compact CNN",
        protocol=f"{len(held_out)}-fold cross-validation over specimens",
        flatbuffer=fit.flatbuffer,
        contract=fit.contract,
        initial_state=fit.initial_state,
        held_out=held_out,
        candidate_errors={},
        uses_censored=fit.uses_censored,
    )


def fit_network(examples: Examples, mask: NDArray[np.bool_], seed: int) -> Fit:
    """Fit and quantize a network on the examples in `mask` and on the censored examples."""
    maps = examples.inputs[mask].astype(np.float32)
    labelled = Samples(
        compute_features(maps), examples.life_fractions[mask], examples.specimen_ids[mask]
    )
    censored = labelled.select_rows(np.zeros(len(maps), bool))
    if alive := examples.censored:
        specimen_ids = alive.specimen_ids + examples.specimen_count
        candidates = Samples(compute_features(alive.inputs), alive.life_fractions, specimen_ids)
        if not is_censored_set_harmful(labelled, candidates):
            censored = candidates
    teacher = fit_censored_teacher(labelled, censored)
    contract = fit_input_contract(maps)
    network = distill_network(teacher, maps, contract, seed)

    selected = np.random.default_rng(seed).permutation(len(maps))[:_QUANTIZATION_SAMPLE_COUNT]
    headroom = 1 + _QUANTIZATION_HEADROOM / len(np.unique(labelled.specimen_ids))
    samples = headroom * standardize_maps(maps[selected], contract)
    samples = np.clip(samples, -_MAX_INPUT_SIGMAS, _MAX_INPUT_SIGMAS)
    initial_state = _fit_initial_state(teacher, labelled, contract)
    uses_censored = len(censored.labels) > 0
    return Fit(network, quantize_network(network, samples), contract, initial_state, uses_censored)


def _fit_initial_state(
    teacher: Teacher, samples: Samples, contract: QuantileMapInput
) -> InitialState | None:
    """Fit a linear estimate of life, with zero at the initial state.

    Unlike the network, it extrapolates below 0. Return None if too few specimens were measured in
    their initial state.
    """
    initial = samples.select_rows(samples.labels <= _MAX_INITIAL_LIFE)
    if len(initial_ids := np.unique(initial.specimen_ids)) < MIN_SPECIMENS:
        return None
    early_slope = (
        teacher.interpolate_curve(np.array(_EARLY_LIFE)) - teacher.curve[0]
    ) / _EARLY_LIFE
    slopes = np.stack([early_slope, np.polyfit(LIFE_GRID, teacher.curve, 1)[0]], axis=1)
    directions = np.linalg.solve(teacher.covariances.mean(axis=0), slopes)
    directions /= (directions * slopes).sum(axis=0) + 1e-9
    weights = directions @ [_EARLY_LIFE_WEIGHT, 1 - _EARLY_LIFE_WEIGHT]
    indices = (initial.features - compute_features(np.array([contract.mean]))) @ weights
    means = [indices[initial.specimen_ids == i].mean() for i in initial_ids]
    # Other specimens vary more than those that the weights were fitted to.
    std = max(float(np.std(means, ddof=1)) * (1 + 3 / len(means)), _MIN_INITIAL_STATE_STD)
    input_weights = PROJECTION @ weights * contract.scale
    return InitialState(weights=input_weights.tolist(), offset=-float(np.mean(means)), std=std)
