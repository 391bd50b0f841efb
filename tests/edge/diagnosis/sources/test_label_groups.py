import numpy as np
import pytest

from edge.diagnosis.sources.label_groups import find_cavity_indices, pool_label_group
from edge.diagnosis.sources.tensors import NetworkOutputs, compute_sigmoid

LABELS = ["cavity", "slot", "multi_cavity"]


def make_outputs(*probabilities):
    presence = np.array(probabilities, np.float32)
    cell_logits = np.log(np.tile(np.float32([0.2, 0.1, 0.3, 0.4]), (len(presence), 1, 1)))
    return NetworkOutputs(
        np.log(presence / (1 - presence)), embeddings=None, cell_logits=cell_logits
    )


def test_pool_label_group_assigns_total_to_most_probable_label():
    pooled = pool_label_group(
        make_outputs([0.45, 0.2, 0.4], [0.1, 0.9, 0.3]), find_cavity_indices(LABELS)
    )
    assert compute_sigmoid(pooled.presence_logits) == pytest.approx(
        np.array([[0.85, 0.2, 0], [0, 0.9, 0.4]]), abs=1e-6
    )
    assert np.exp(pooled.cell_logits[:, 0]) == pytest.approx(
        np.array([[0.5, 0.1, 0, 0.4], [0, 0.1, 0.5, 0.4]]), abs=1e-6
    )


def test_pool_label_group_clips_total_above_one():
    pooled = pool_label_group(make_outputs([0.9, 0.5, 0.8]), find_cavity_indices(LABELS))
    assert np.isfinite(pooled.presence_logits).all()
    assert 0.999 < compute_sigmoid(pooled.presence_logits)[0, 0] <= 1


def test_pool_label_group_returns_input_for_single_cavity_label():
    outputs = make_outputs([0.45, 0.2, 0.4])
    assert pool_label_group(outputs, find_cavity_indices(["cavity", "slot", "mine"])) is outputs
