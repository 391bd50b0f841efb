"""Read HDF5 files, including Keysight's `.h5` and MATLAB's version 7.3."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from edge.acquisition.files.channels import FileChannel, build_table
from edge.acquisition.files.table import BLOCK_VALUES, Table, concatenate_blocks, limit_value_count
from edge.acquisition.files.variables import (
    build_variable_table,
    find_interval_s,
    find_unit,
    is_real_matrix,
    normalize_name,
)

_MAX_DATASETS = 100_000
"""The limit on the objects of a file. Keysight stores one for each segment."""
_KEYSIGHT_DATASET = re.compile(r"/Waveforms/(?P<channel>[^/]+)/[^/]*?(Seg(?P<segment>\d+))?Data")


def read_hdf5(path: Path, *, is_matlab: bool = False) -> Table:
    """Return the longest datasets as columns. Attributes can state the time base and the unit."""
    with h5py.File(path, locking=False) as file:
        names: list[str] = []
        # A result other than None ends the traversal.
        if file.visit(lambda name: names.append(name) or len(names) > _MAX_DATASETS or None):  # type: ignore[func-returns-value]
            raise MemoryError
        datasets = [item for name in names if _has_samples(item := file[name])]
        limit_value_count(path, sum(dataset.size for dataset in datasets))
        if waveforms := [d for d in datasets if _KEYSIGHT_DATASET.fullmatch(d.name)]:
            return _read_keysight(path, waveforms)
        variables: dict[str, NDArray[Any] | str] = {}
        for dataset in datasets:
            values, name = _read_dataset(path, dataset), dataset.name[1:].replace("/", ".")
            if values.dtype.names:
                fields = {f"{name}.{field}": values[field] for field in values.dtype.names}
                variables |= {key: array for key, array in fields.items() if is_real_matrix(array)}
            else:
                # MATLAB stores arrays transposed.
                variables[name] = values.T if is_matlab else values
        table = build_variable_table(path, variables)
        units = {d.name.rpartition("/")[2]: find_unit(_read_attributes(d)) for d in datasets}
        settings = _read_attributes(max(datasets, key=lambda dataset: dataset.size))
    return replace(
        table,
        columns=[
            replace(c, unit=c.unit or units.get(c.header.partition(":")[0])) for c in table.columns
        ],
        interval_s=table.interval_s or find_interval_s(settings),
        matrix_unit=table.matrix_unit or find_unit(settings),
    )


def _has_samples(item: Any) -> bool:
    if not isinstance(item, h5py.Dataset) or not item.size or item.external or item.is_virtual:
        return False
    is_text = item.attrs.get("MATLAB_class") == b"char" or item.name.startswith("/#")
    is_table = item.dtype.names and item.ndim == 1 and not item.dtype.hasobject
    return not is_text and bool(is_real_matrix(item) or is_table)


def _read_attributes(item: Any) -> dict[str, Any]:
    """Return the scalar attributes of `item` and of its ancestors, by normalized name."""
    settings = {} if item.name == "/" else _read_attributes(item.parent)
    for name, value in item.attrs.items():
        if (array := np.asarray(value)).size == 1:
            value = float(array.item()) if is_real_matrix(array) else array.item()
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            settings[normalize_name(name)] = value
    return settings


def _read_dataset(path: Path, dataset: Any) -> NDArray[Any]:
    if dataset.size <= BLOCK_VALUES:
        return np.array(dataset[()], ndmin=1)
    is_wide = len(dataset) < dataset.shape[-1]
    row_count = max(dataset.shape)
    step = max(BLOCK_VALUES * row_count // dataset.size, 1)

    def iter_blocks() -> Iterator[NDArray[Any]]:
        for start in range(0, row_count, step):
            rows = slice(start, start + step)
            yield dataset[:, rows].T if is_wide else dataset[rows]

    values = concatenate_blocks(path, iter_blocks())
    return values.T if is_wide else values


def _read_keysight(path: Path, datasets: list[Any]) -> Table:
    segments: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for dataset in datasets:
        if match := _KEYSIGHT_DATASET.fullmatch(dataset.name):
            segments[match["channel"]][int(match["segment"] or 0)] = dataset
    channels = []
    for name, by_index in segments.items():
        ordered = [by_index[index] for index in sorted(by_index)]
        settings = _read_attributes(ordered[0])
        values = concatenate_blocks(path, (_read_dataset(path, dataset) for dataset in ordered))
        # Floating-point samples are already scaled.
        scale = 1.0 if values.dtype.kind == "f" else settings["yinc"]
        unit = find_unit(settings) or ""
        channels.append(FileChannel(name, values, find_interval_s(settings), unit, scale))
    table = build_table(path, channels)
    if len(ordered) == 1:
        return table
    times_s = np.array(
        [dataset.attrs.get("SegmentedTimeTag", np.nan) for dataset in ordered], float
    )
    return replace(table, segment_count=len(ordered), trigger_times_s=times_s.ravel())
