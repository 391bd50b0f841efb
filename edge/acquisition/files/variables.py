"""Build a table from named arrays, as in MATLAB, HDF5 and `.npz` files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquisition.files.columns import parse_header
from edge.acquisition.files.table import MAX_COLUMNS, Table, is_real, orient_channels
from edge.acquisition.files.units import parse_unit
from edge.errors import InputError

MAX_LOADED_VALUES = 2**29
"""The limit for files that must be loaded into memory completely."""

_INTERVAL_NAMES = ("tinterval", "dt", "xinc", "sampleinterval", "xincrement", "wfincrement")
_RATE_NAMES = ("fs", "samplerate", "sampleratehz", "samplingrate", "samplingfrequency")
_UNIT_NAMES = ("verticalunits", "yunits", "unit", "units")
_TRIGGER_TIME_NAMES = ("triggertime", "triggertimes", "triggertimess", "timestamps")

type Variables = Mapping[str, NDArray[Any] | str]


def is_real_matrix(values: Any) -> bool:
    """Return whether `values` is a non-empty real array of at most two dimensions."""
    return is_real(values) and values.ndim <= 2 and values.size > 0


def normalize_name(name: str) -> str:
    """Return the last component of the dotted `name`, with only its letters, in lower case."""
    return re.sub(r"[\W_]", "", name.rpartition(".")[2].lower())


def find_interval_s(settings: Mapping[str, Any]) -> float | None:
    """Return the sample interval in `settings`, whose keys are normalized names."""
    numbers = {name: value for name, value in settings.items() if isinstance(value, float)}
    intervals_s = [numbers[name] for name in _INTERVAL_NAMES if name in numbers]
    intervals_s += [1 / numbers[name] for name in _RATE_NAMES if numbers.get(name)]
    return intervals_s[0] if intervals_s else None


def find_unit(settings: Mapping[str, Any]) -> str | None:
    """Return the unit of the samples in `settings`, whose keys are normalized names."""
    return next((parse_unit(str(settings[name])) for name in _UNIT_NAMES if name in settings), None)


def build_variable_table(path: Path, variables: Variables) -> Table:
    """Return the longest `variables` as columns, with the sample interval and unit if stated."""
    stored = {name: value for name, value in variables.items() if not isinstance(value, str)}
    arrays = {name: orient_channels(path, array) for name, array in stored.items()}
    if not arrays:
        raise InputError(f"{path} holds no array of real numbers. Save the samples as a variable.")
    settings: dict[str, Any] = {
        normalize_name(n): v for n, v in variables.items() if n not in stored
    }
    settings |= {normalize_name(n): float(a[0, 0]) for n, a in arrays.items() if a.size == 1}
    interval_s = find_interval_s(settings)
    # PicoScope writes `Tinterval`, and uses SI units.
    unit = "v" if "tinterval" in settings else find_unit(settings)
    trigger_times = [a[:, 0] for n, a in arrays.items() if normalize_name(n) in _TRIGGER_TIME_NAMES]

    row_count = max(map(len, arrays.values()))
    signals = {name: array for name, array in arrays.items() if len(array) == row_count}
    is_transposed = any(stored[n].ndim == 2 and len(stored[n]) != row_count for n in signals)
    if wide_names := [name for name, array in signals.items() if array.shape[1] > MAX_COLUMNS]:
        if len(wide_names) > 1:
            raise InputError(f"{path} holds several matrices. Save each in a separate file.")
        table = Table.from_rows(signals[wide_names[0]])
        table = replace(table, matrix_unit=unit)
    else:
        field_names = {name: name.rpartition(".")[2] for name in signals}
        has_unique_fields = len(set(field_names.values())) == len(signals)
        headers: list[str] = []
        for name, array in signals.items():
            stem, width = field_names[name] if has_unique_fields else name, array.shape[1]
            headers += [f"{stem}:{index}" for index in range(width)] if width > 1 else [stem]
        columns = [parse_header(index, header) for index, header in enumerate(headers)]
        if unit:
            columns = [
                replace(c, unit=c.unit or ("s" if c.name == "time" else unit)) for c in columns
            ]
        channels = (channel for array in signals.values() for channel in array.T)
        table = Table(columns, dict(enumerate(channels)), is_transposed=is_transposed)
    trigger_times_s = np.asarray(trigger_times[0], float) if trigger_times else None
    return replace(table, interval_s=interval_s, trigger_times_s=trigger_times_s)
