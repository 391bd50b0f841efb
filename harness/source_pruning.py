"""Prune the weights of a source bundle of format 1 to the width of the Keras network.

Each layer keeps the channels that best predict what the next layers read. It is then refitted by
ridge regression, from the pruned network's activations to the original's, so errors do not add up.
Arrays are indexed [scene, row, channel]. `teacher` is the original, and `student` the pruned one.
"""

from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.format_1 import get_layer_shapes
from edge.diagnosis.sources.tensors import GRID_SIZE
from edge.formats.source_bundle import Format1Bundle
from host.sources.dequantize import LayerWeights

type Array = NDArray[np.float32]

_RIDGE = 2e-4
_TYPICAL_PEAK = 4.5
"""Channels are scaled to this 99.9th percentile, which is inside the range of ReLU6."""
_NOVELTY_LOG_PRIORS = (-3, -2)
"""The offsets that the training of format 1 added to the last two novelty logits."""


def _flatten(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _concatenate(*parts: Array) -> Array:
    return np.concatenate(parts, axis=-1)


def _relu(values: Array) -> Array:
    return np.maximum(values, 0)


def _relu6(values: Array) -> Array:
    return values.clip(0, 6)


def _stack_neighbours(values: Array) -> Array:
    padded = np.pad(values, ((0, 0), (1, 1), (0, 0)))
    return _concatenate(padded[:, :-2], values, padded[:, 2:])


def _pool_rows(values: Array, mean_weight: int = 1) -> Array:
    return _concatenate(values.max(1, keepdims=True), mean_weight * values.mean(1, keepdims=True))


def _to_rows(values: Array, row_count: int) -> Array:
    return values.reshape(len(values), row_count, -1)


def _select_channels(
    count: int, activations: Sequence[Array], readers: Sequence[Array]
) -> Callable[[Array], Array]:
    """Return a function that selects and scales the channels that the `readers` matrices need."""
    rows = [_flatten(values) for values in activations]
    samples = np.concatenate([values[:: max(len(values) // 30_000, 1)] for values in rows])
    covariance, selected = np.cov(samples.T), list[int]()
    blocks = [block for m in readers for block in m.reshape(-1, len(covariance), m.shape[1])]
    importance = np.hstack(blocks) @ np.hstack(blocks).T
    for _ in range(count):
        gains = ((covariance @ importance) * covariance).sum(1) / (np.diag(covariance) + 1e-5)
        gains[selected] = -1
        selected.append(index := int(gains.argmax()))
        column = covariance[index]
        covariance = covariance - np.outer(column, column) / (column[index] + 1e-9)
    peaks = np.quantile(np.abs(samples[:, selected]), 0.999, axis=0)
    scales = (_TYPICAL_PEAK / np.maximum(peaks, np.median(peaks[peaks > 0]))).astype(np.float32)
    return lambda values: values[..., selected] * scales


class _Pruner:
    """The layers of both networks. Each stage returns the teacher's and student's activations."""

    def __init__(self, bundle: Format1Bundle, widths: dict[str, int]) -> None:
        names = get_layer_shapes(len(bundle.manifest.labels))
        self.teacher = dict(zip(names, batched(bundle.arrays[:-3], 2, strict=True), strict=True))
        self.matrices = {name: matrix for name, (matrix, _) in self.teacher.items()}
        self.widths, self.student = widths, dict[str, list[Array]]()

    def run_teacher(self, name: str, inputs: Array) -> Array:
        matrix, bias = self.teacher[name]
        return (_flatten(inputs) @ matrix + bias).reshape(*inputs.shape[:-1], -1)

    def fit_student(self, name: str, inputs: Array, targets: Array) -> Array:
        """Fit the student's layer `name`, and return its output."""
        flat, flat_targets = _flatten(inputs), _flatten(targets)
        centred = flat - flat.mean(0)
        gram = (centred.T @ centred).astype(float)
        gram += _RIDGE * np.trace(gram) / len(gram) * np.eye(len(gram))
        matrix = np.linalg.solve(gram, centred.T @ flat_targets).astype(np.float32)
        bias = flat_targets.mean(0) - flat.mean(0) @ matrix
        self.student[name] = [matrix, bias]
        return np.asarray(flat @ matrix + bias).reshape(*inputs.shape[:-1], -1)

    def prune_context(self, statistics: Array) -> tuple[Array, Array]:
        teacher = student = statistics
        for name, readers in {
            "statistics_input": [self.matrices["statistics_hidden"]],
            "statistics_hidden": [
                self.matrices["statistics_output"],
                self.matrices["summary_input"][256:],
            ],
        }.items():
            target = self.run_teacher(name, teacher)
            select = _select_channels(self.widths[name], [teacher := _relu(target)], readers)
            student = _relu6(self.fit_student(name, student, select(target)))
        return teacher, student

    def prune_convolutions(self, grid: Array, contexts: tuple[Array, Array]) -> tuple[Array, Array]:
        run, fit, matrices = self.run_teacher, self.fit_student, self.matrices
        grid_target, context_target = run("grid_input", grid), run("statistics_output", contexts[0])
        fine, fine_targets = [_relu(grid_target + context_target)], []
        for block in range(2):
            fine_targets.append(run(f"fine_conv_{block}", _stack_neighbours(fine[-1])))
            fine.append(fine[-1] + _relu(fine_targets[-1]))
        coarse_target = run("downsample", _to_rows(fine[-1], 16))
        coarse, block_targets = [_relu(coarse_target)], []
        for block in range(3):
            local = run(f"coarse_conv_{block}", _stack_neighbours(coarse[-1]))
            total = local + run(f"coarse_context_{block}", _pool_rows(coarse[-1], 3))
            block_targets.append((local, total))
            coarse.append(coarse[-1] + run(f"coarse_output_{block}", _relu(total)))
        merged = fine[-1] + _to_rows(run("upsample", coarse[-1]), 32)

        readers = [matrices[name] for name in ("fine_conv_0", "fine_conv_1", "downsample")]
        readers.append(matrices["cell_output"] / 2)
        select_fine = _select_channels(self.widths["grid_input"], [*fine, _relu(merged)], readers)
        student_fine = fit("grid_input", grid, select_fine(grid_target))
        student_fine += fit("statistics_output", contexts[1], select_fine(context_target))
        student_fine = _relu6(student_fine)
        for block, target in enumerate(fine_targets):
            inputs = _stack_neighbours(student_fine)
            student_fine += _relu6(fit(f"fine_conv_{block}", inputs, select_fine(target)))

        width, readers = self.widths["downsample"], [matrices[f"coarse_conv_{b}"] for b in range(3)]
        select_coarse = _select_channels(width, coarse, [*readers, matrices["summary_input"][:256]])
        student = _relu6(
            fit("downsample", _to_rows(student_fine, 16), select_coarse(coarse_target))
        )
        for block, (local, total) in enumerate(block_targets):
            select = _select_channels(width, [_relu(total)], [matrices[f"coarse_output_{block}"]])
            hidden = fit(f"coarse_conv_{block}", _stack_neighbours(student), select(local))
            residual = (select(total) - hidden).mean(1, keepdims=True)
            hidden = _relu6(hidden + fit(f"coarse_context_{block}", _pool_rows(student), residual))
            residual = select_coarse(coarse[block + 1]) - student
            student += fit(f"coarse_output_{block}", hidden, residual)

        upsampled = fit("upsample", student, _to_rows(select_fine(merged) - student_fine, 16))
        cells = run("cell_output", _relu(merged)).reshape(len(grid), 32, 24, -1)
        cells = cells - cells.max(-1, keepdims=True) / 2 - cells.mean(-1, keepdims=True) / 2
        inputs = _relu6(student_fine + _to_rows(upsampled, 32))
        fit("cell_output", inputs, _to_rows(cells.clip(-8, 8), 32))
        return _pool_rows(coarse[-1], 3), _pool_rows(student)

    def prune_head(
        self, names: Sequence[str], teacher: Array, student: Array
    ) -> tuple[Array, Array]:
        """Prune an input layer and a residual layer. `names` are theirs and their reader's."""
        first = self.run_teacher(names[0], teacher)
        second = self.run_teacher(names[1], _relu(first))
        teacher, readers = _relu(first) + _relu(second), [self.matrices[n] for n in names[1:]]
        select = _select_channels(self.widths[names[0]], [_relu(first), teacher], readers)
        student = _relu6(self.fit_student(names[0], student, select(first)))
        hidden_name = names[1].removesuffix("_0")
        return teacher, student + _relu6(self.fit_student(hidden_name, student, select(second)))


def prune_weights(bundle: Format1Bundle, widths: dict[str, int], inputs: Array) -> LayerWeights:
    """Return the weights for layers of the output `widths`, fitted on the tensors `inputs`."""
    pruner, statistics = _Pruner(bundle, widths), inputs[:, None, GRID_SIZE:]
    contexts = pruner.prune_context(statistics)
    pooled = pruner.prune_convolutions(_to_rows(inputs[:, :GRID_SIZE], 32), contexts)
    names = "summary_input", "summary_hidden", "label_output"
    teacher, summary = pruner.prune_head(names, *map(_concatenate, pooled, contexts, strict=True))
    targets = pruner.run_teacher("label_output", teacher)
    pruner.fit_student("label_output", summary, targets.clip(-10, 10))

    names = "novelty_input", "novelty_hidden_0", "novelty_output"
    teacher, student = pruner.prune_head(names, statistics, _concatenate(statistics, summary))
    teacher += _relu(pruner.run_teacher("novelty_hidden_1", teacher))
    logits = pruner.run_teacher("novelty_output", teacher)
    logits[..., -2:] -= _NOVELTY_LOG_PRIORS
    logits = (logits - logits.max(-1, keepdims=True) + 5).clip(-8)
    pruner.fit_student("novelty_output", student, logits)
    return pruner.student
