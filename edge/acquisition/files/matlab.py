"""Read MATLAB files of any version, including PicoScope and Tektronix exports."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import matlab

from edge.acquisition.files.isolation import call_isolated
from edge.acquisition.files.table import Table
from edge.acquisition.files.variables import (
    MAX_LOADED_VALUES,
    Variables,
    build_variable_table,
    is_real_matrix,
)


def read_matlab(path: Path) -> Table:
    """Return the longest variables of `path` as columns, with the sample interval if stated."""
    with path.open("rb") as file:
        # SciPy numbers the formats 0 (version 4), 1 (versions 5 to 7.2) and 2 (version 7.3).
        file_format = matlab.matfile_version(file)[0]
    if file_format == 2:
        from edge.acquisition.files.native.hdf5 import read_hdf5

        return read_hdf5(path, is_matlab=True)
    # SciPy's compiled reader for format 1 can crash on a corrupt file.
    variables = call_isolated(_load_variables, path) if file_format else _load_variables(path)
    return build_variable_table(path, variables)


def _load_variables(path: Path) -> Variables:
    with path.open("rb") as file:
        if sum(math.prod(shape) for _, shape, _ in matlab.whosmat(file)) > MAX_LOADED_VALUES:
            raise MemoryError
        return dict(_flatten_struct(matlab.loadmat(file, simplify_cells=True)))


def _flatten_struct(
    struct: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, NDArray[Any] | str]]:
    for name, value in struct.items():
        if isinstance(value, Mapping):
            yield from _flatten_struct(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield prefix + name, value
        elif isinstance(value, np.ndarray | int | float) and is_real_matrix(np.asarray(value)):
            yield prefix + name, np.asarray(value)
