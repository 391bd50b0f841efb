"""Write a pulse list, and write and read the JSON sidecar that describes its windows."""

import csv
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

from edge.errors import InputError
from edge.formats.window import Window
from edge.measurement.measurement import Measurement

HEADER = "time_s,phase_deg,amplitude,rejected,clipped,channel,width_s,bandwidth_hz,gated"
EDGE_HEADER = "edge_delay_s,edge_polarity"
"""The further columns of a list that has a window with switching edges."""
MAX_SIDECAR_BYTES = 2**28
"""The size limit of a sidecar, which is loaded into memory."""


class Sidecar(BaseModel):
    """The metadata that lets a pulse list reproduce its original readings."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)

    format: Literal[1]
    channels: list[str]
    """The channel names, indexed by the pulse list's `channel` column."""
    windows: list[Window]


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the sidecar that belongs to the pulse list at `path`."""
    return path.with_name(path.name + ".json")


def write_pulse_list(path: Path, measurements: Iterable[Measurement]) -> None:
    """Write all pulses to the CSV file `path` with round-trip precision, and write its sidecar."""
    # An existing list remains intact until the new one is complete.
    with TemporaryDirectory(dir=path.parent, prefix=".pdwatch-") as directory:
        sidecar = _write_csv(Path(directory, "pulses"), measurements)
        get_sidecar_path(path).unlink(missing_ok=True)
        Path(directory, "pulses").replace(path)
    get_sidecar_path(path).write_text(sidecar.model_dump_json(indent=1), encoding="utf-8")


def _write_csv(path: Path, measurements: Iterable[Measurement]) -> Sidecar:
    sidecar, names = Sidecar(format=1, channels=[], windows=[]), HEADER.split(",")
    path.write_text(HEADER + "\n", encoding="utf-8", newline="")
    for measurement in measurements:
        if measurement.edges and "edge_polarity" not in names:
            names += EDGE_HEADER.split(",")
            _add_edge_columns(path)
        if measurement.channel not in sidecar.channels:
            sidecar.channels.append(measurement.channel)
        values = {field.name: getattr(measurement, field.name) for field in fields(Window)}
        sidecar.windows.append(Window(**values))
        pulse_count = len(measurement.pulses)
        columns = {
            "channel": np.full(pulse_count, sidecar.channels.index(measurement.channel)),
            "edge_delay_s": np.full(pulse_count, np.nan, np.float32),
            "edge_polarity": np.zeros(pulse_count, np.int8),
        } | {
            name: column for name, column in vars(measurement.pulses).items() if column is not None
        }
        with path.open("a", encoding="utf-8", newline="") as file:
            rows = zip(*(_format_cells(columns[name]) for name in names), strict=True)
            csv.writer(file, lineterminator="\n").writerows(rows)
    return sidecar


def _add_edge_columns(path: Path) -> None:
    """Extend the rows that were written before the first window with switching edges."""
    old_path = path.rename(path.with_suffix(".old"))
    with old_path.open("rb") as old, path.open("wb") as new:
        new.write(next(old).rstrip() + f",{EDGE_HEADER}\n".encode())
        new.writelines(line.rstrip() + b",,0\n" for line in old)


def _format_cells(values: NDArray[np.generic]) -> list[object]:
    """Return flags as 0 or 1, and float32 values as their shortest text, which is empty for NaN."""
    if values.dtype == np.float32:
        values = np.where(np.isnan(values), "", values.astype(str))
    return list((values.view(np.uint8) if values.dtype == np.bool_ else values).tolist())


def read_sidecar(path: Path) -> Sidecar | None:
    """Return the sidecar of the pulse list at `path`, or None if there is none."""
    if not (sidecar_path := get_sidecar_path(path)).exists():
        return None
    if sidecar_path.stat().st_size > MAX_SIDECAR_BYTES:
        raise InputError(f"{sidecar_path} exceeds the limit of 256 MiB. Record shorter lists.")
    try:
        return Sidecar.model_validate_json(sidecar_path.read_bytes().decode("utf-8-sig", "replace"))
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"]))
        raise InputError(
            f"{sidecar_path} is invalid: {location} {detail['msg'].lower()}. "
            "Restore it, or remove it to read the pulse list without it."
        ) from None
