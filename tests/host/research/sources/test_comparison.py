import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.pnn_features import FEATURE_SETS, compute_operators
from host.research.sources.comparison import cross_validate, simulate_laboratory
from host.sources.pnn import HeteroscedasticPNN


def make_points(*pairs):
    return PrpdPoints(*np.transpose(pairs).astype(float))


def test_window_features_give_maximum_minimum_and_mean():
    points = make_points((1, 2), (9, 4), (25, 9), (359, 7))
    for name, first in [("maximum", 9), ("minimum", 2), ("mean", 5)]:
        assert list(FEATURE_SETS[f"{name}, 30°"](points)) == [first, *[0] * 10, 7]
    assert list(FEATURE_SETS["mean, 10°"](points)[:4]) == [3, 0, 9, 0]


def test_operators_match_analytic_values():
    # Counts of 3 and 1 form a Bernoulli distribution with p = 1/4.
    half_cycle = [(12, 1), (12, 1), (12, 1), (92, 1)]
    values = compute_operators(
        make_points(*half_cycle, *((phase + 180, 3) for phase, _ in half_cycle))
    )
    assert values[:7] == pytest.approx([2 / 3**0.5, -2 / 3, 2] * 2 + [1])
    assert values[7:10] == pytest.approx([0, -2, 2])
    assert values[-3:] == pytest.approx([3, 1, 3])


def test_operators_are_zero_for_empty_half_cycle():
    values = compute_operators(make_points((260, 1), (270, 2), (280, 1)))
    assert np.isfinite(values).all()
    assert not values[[0, 1, 2, 6, -3, -2, -1]].any()


@pytest.fixture(scope="module")
def laboratory():
    return simulate_laboratory(0)


def test_splits_keep_each_specimen_in_one_subset(laboratory):
    assert list(np.bincount(laboratory.class_index)) == [132] * 5
    specimen = 100 * laboratory.class_index + laboratory.specimen_index
    for name, pairs in laboratory.build_splits().items():
        assert (np.sum([test for _, test in pairs], axis=0) == 1).all()
        for train, test in pairs:
            assert not set(specimen[train]) & set(specimen[test])
            shared = set(laboratory.voltage_index[train]) & set(laboratory.voltage_index[test])
            assert bool(shared) == (name != "Unseen voltage")


def test_heteroscedastic_pnn_learns_paper_classes(laboratory):
    features = np.array([compute_operators(pattern) for pattern in laboratory.patterns])
    splits = {"folds": laboratory.build_splits()["5-fold"]}
    with threadpool_limits(1):
        result = cross_validate(HeteroscedasticPNN(), features, laboratory.class_index, splits)
    assert result.error_rates["folds"] < 0.4
    assert 30 < result.kernel_count <= 60
