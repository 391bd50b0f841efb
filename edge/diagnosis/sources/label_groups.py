"""Group the two cavity labels, which have no sharp boundary and call for the same action."""

from collections.abc import Sequence

import numpy as np

from edge.diagnosis.sources.tensors import NetworkOutputs, compute_sigmoid

CAVITY_LABELS = ("cavity", "multi_cavity")

_SUPPRESSED_LOGIT = -80.0
"""A finite logit whose probability is effectively 0."""
_EPSILON = 1e-7
"""The distance of a pooled probability from 0 and 1 that keeps its logit finite."""


def get_label_group(label: str) -> str:
    """Return `cavity` for either cavity label, and any other label unchanged."""
    return CAVITY_LABELS[0] if label in CAVITY_LABELS else label


def find_cavity_indices(labels: Sequence[str]) -> list[int]:
    """Return the indices of the cavity labels in `labels`."""
    return [index for index, label in enumerate(labels) if label in CAVITY_LABELS]


def pool_label_group(outputs: NetworkOutputs, group: Sequence[int]) -> NetworkOutputs:
    """Assign the total probability of the label indices in `group` to the most probable of them.

    Uncertainty within the group then does not leave a source unclassified.
    """
    if len(group) < 2:
        return outputs
    presence, cell_logits = outputs.presence_logits.copy(), outputs.cell_logits.copy()
    grids, best = np.arange(len(presence)), np.take(group, presence[:, group].argmax(axis=1))
    total = compute_sigmoid(presence[:, group]).sum(axis=1).clip(_EPSILON, 1 - _EPSILON)
    presence[:, group] = cell_logits[..., group] = _SUPPRESSED_LOGIT
    presence[grids, best] = np.log(total / (1 - total))
    cell_logits[grids, :, best] = np.logaddexp.reduce(outputs.cell_logits[..., group], axis=2)
    return outputs._replace(
        presence_logits=presence, cell_logits=cell_logits, unpooled_cell_logits=outputs.cell_logits
    )
