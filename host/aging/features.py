"""Smooth linear features of the quantile map, as two convolutions.

The first describes each cluster by the lowest orders of a cosine basis along its slices. A few
specimens cannot determine the weights of higher orders. The second takes the mean and the
difference of the two clusters.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct

from edge.diagnosis.aging import quantile_map
from edge.diagnosis.aging.quantile_map import SHAPE, SLICE_COUNT


def _select_channel(index: int) -> NDArray[np.float64]:
    return np.asarray(np.eye(SHAPE[-1])[index])


def _weight_bands(order: int) -> NDArray[np.float64]:
    """Return the channel weights of one cosine order of the magnitude distribution."""
    bands = np.eye(SHAPE[-1])[quantile_map.BAND_CHANNELS]
    return np.asarray(dct(bands, axis=0, norm="ortho")[order])


_CHANNELS = (
    (_select_channel(quantile_map.RATE_CHANNEL), range(1), range(1)),
    (_select_channel(quantile_map.CENTRE_CHANNEL), range(1), range(0)),
    (_select_channel(quantile_map.LEVEL_CHANNEL), range(6), range(3)),
    (_select_channel(quantile_map.PHASE_CHANNEL), range(1, 6), range(2)),
    (_weight_bands(1), range(4), range(1)),
    (_weight_bands(2), range(3), range(0)),
    (_weight_bands(3), range(1), range(0)),
    (_weight_bands(4), range(1), range(0)),
)
"""Channel weights, with the cosine orders of the clusters' mean and of their difference."""


def _build_kernels() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    cosines = dct(np.eye(SLICE_COUNT), axis=0) / (2 * SLICE_COUNT)
    descriptors: list[NDArray[np.float64]] = []
    features = []
    for weights, mean_orders, difference_orders in _CHANNELS:
        for order in sorted({*mean_orders, *difference_orders}):
            for sign, orders in (1, mean_orders), (-1, difference_orders):
                if order in orders:
                    features.append((len(descriptors), sign))
            descriptors.append(np.outer(cosines[order], weights))
    identity = np.eye(len(descriptors))
    pairs = [np.outer([0.5, 0.5 * sign], identity[index]) for index, sign in features]
    return np.stack(descriptors, axis=-1), np.stack(pairs, axis=-1)


SLICE_KERNEL, CLUSTER_KERNEL = _build_kernels()
"""The convolutions, indexed [slice, channel, descriptor] and [cluster, descriptor, feature]."""
PROJECTION = np.einsum("scd,hdf->hscf", SLICE_KERNEL, CLUSTER_KERNEL).reshape(np.prod(SHAPE), -1)
"""Both convolutions as one matrix, indexed [element of the flattened map, feature]."""


def compute_features(maps: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the features of `maps` of shape (n, 2, 8, 10), indexed [pattern, feature]."""
    return np.asarray(maps.reshape(len(maps), len(PROJECTION)) @ PROJECTION)
