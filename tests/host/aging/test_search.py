from dataclasses import replace

import numpy as np
import pytest

from host.aging.examples import build_map_input, collect_examples
from host.aging.search import search_compact
from host.simulation.campaign import simulate_dataset


@pytest.fixture(scope="module")
def examples():
    dataset = simulate_dataset(3, pattern_count=12)
    return collect_examples(dataset, build_map_input, min_specimens=3)


@pytest.fixture(scope="module")
def result(examples):
    return search_compact(examples, seed=0)


def test_search_result_is_determined_by_seed(examples, result):
    assert search_compact(examples, seed=0).flatbuffer == result.flatbuffer
    assert search_compact(examples, seed=1).flatbuffer != result.flatbuffer


def test_search_does_not_leak_test_labels_into_fitting(examples, result):
    test_indices = result.held_out[0].indices
    labels = examples.life_fractions.copy()
    labels[test_indices] = 1 - labels[test_indices]
    mislabelled = search_compact(replace(examples, life_fractions=labels), seed=0)
    assert (mislabelled.held_out[0].scores == result.held_out[0].scores).all()
    assert (mislabelled.held_out[1].scores != result.held_out[1].scores).any()


def test_search_holds_out_each_whole_specimen_once(examples, result):
    folds = [examples.specimen_ids[fold.indices].tolist() for fold in result.held_out]
    assert sorted(folds) == [[specimen_id] * 12 for specimen_id in range(3)]


def test_int8_scores_are_close_to_float_scores(examples, result):
    scores, float_scores, labels = np.hstack(
        [(f.scores, f.float_scores, examples.life_fractions[f.indices]) for f in result.held_out]
    )
    assert np.abs(scores - float_scores).mean() < 0.01
    assert np.abs(scores - labels).mean() < np.abs(float_scores - labels).mean() + 0.003
