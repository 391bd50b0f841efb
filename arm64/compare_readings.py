"""Check that `edge analyze` gives the same pulses and readings with the arm64 wheel as on x86."""

import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from arm64.disassembly import EMULATED_PYTHON
from edge.acquisition.recording import Recorder
from edge.config.meter import MeterSettings, SensorSettings
from edge.formats.chunk import Chunk, Trace
from edge.simulation.digitizer import Digitizer, simulate_aging_chunks
from edge.simulation.inverter.modulator import Drive
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from edge.simulation.specimen import FLOOR_MV, FULL_SCALE_MV

WINDOW_S = 0.256
CARRIERS_HZ = (0.9e6, 6.1e6, 9.6e6)
DRIVE = Scenario(Drive(carrier_hz=16e3), discharges=Discharges(probability=0.1))
"""96,000 edges per second, the most that is supported."""
DRIVE_DURATION_S = 0.025
"""A cycle of the fundamental, from which the edge model is learned."""
RELATIVE_TOLERANCE = 1e-6
"""Statistics are computed by NumPy and libm, whose last bits differ between architectures."""
SOURCE_TOLERANCE = 0.01
"""LiteRT's int8 kernels round differently on each, which moves a source's probability and share."""


def _add_carriers(chunk: Chunk) -> Chunk:
    """Return `chunk` as int16, with radio carriers added to its sensor."""
    trace = chunk.sensors["A"]
    codes = trace.codes.astype(np.int16) * 128
    for carrier_hz in CARRIERS_HZ:
        codes += Digitizer().generate_reference(len(codes), carrier_hz).astype(np.int16) * 10
    sensor = Trace(codes, trace.unit_per_code / 128, np.iinfo(np.int16).max)
    reference = None if chunk.reference is None else chunk.reference.astype(np.int16)
    return replace(chunk, sensors={"A": sensor}, reference=reference)


def _record_specimen(directory: Path) -> None:
    """Record one window at half of a specimen's life, and a short window with interference."""
    sensor = SensorSettings(floor=FLOOR_MV, full_scale=FULL_SCALE_MV)
    recorder = Recorder(directory, MeterSettings(window_s=WINDOW_S, sensors={"A": sensor}))
    for chunk in simulate_aging_chunks(lifetime_s=WINDOW_S, real_time=False):
        start_s = chunk.first_index / chunk.sample_rate_hz
        if start_s >= 1.25 * WINDOW_S:
            break
        recorder.write_chunk(chunk if start_s < WINDOW_S else _add_carriers(chunk))
    recorder.close()


def _record_drive(directory: Path) -> None:
    recorder = Recorder(directory, MeterSettings())
    for chunk in Recording(DRIVE, DRIVE_DURATION_S).generate_chunks():
        recorder.write_chunk(chunk)
    recorder.close()


def _run_analyze(python: Path, recording: Path, csv_path: Path) -> tuple[list[Any], list[str]]:
    """Return the readings and the rows of the pulse list that the interpreter `python` gives."""
    command = [python, "-m", "edge", "analyze", recording, "--json", "--pulses", csv_path]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [json.loads(line) for line in lines], csv_path.read_text().splitlines()[1:]


def _iter_differences(x86: Any, arm: Any, path: str) -> Iterator[str]:
    """Yield a message for each difference between two JSON values, which are located at `path`."""
    tolerance = SOURCE_TOLERANCE if ".sources[" in path else 0
    if isinstance(x86, dict) and isinstance(arm, dict) and x86.keys() == arm.keys():
        for key in x86:
            yield from _iter_differences(x86[key], arm[key], f"{path}.{key}")
    elif isinstance(x86, list) and isinstance(arm, list) and len(x86) == len(arm):
        for index, (x86_item, arm_item) in enumerate(zip(x86, arm, strict=True)):
            yield from _iter_differences(x86_item, arm_item, f"{path}[{index}]")
    elif x86 != arm and not (
        isinstance(x86, float)
        and isinstance(arm, float)
        and math.isclose(x86, arm, rel_tol=RELATIVE_TOLERANCE, abs_tol=tolerance)
    ):
        yield f"{path}: {x86} on x86, {arm} on arm64"


def _compare_architectures(write_recording: Callable[[Path], None]) -> list[Any]:
    """Return the readings of a recording, or exit if they or its pulses differ on arm64."""
    with TemporaryDirectory() as name:
        write_recording(recording := Path(name, "samples"))
        readings, pulses = _run_analyze(Path(sys.executable), recording, Path(name, "x86.csv"))
        arm_readings, arm_pulses = _run_analyze(EMULATED_PYTHON, recording, Path(name, "arm.csv"))
    differences = [
        *_iter_differences(readings, arm_readings, "readings"),
        *_iter_differences(len(pulses), len(arm_pulses), "pulses"),
        *(
            f"pulse {x86_row} on x86, {arm_row} on arm64"
            for x86_row, arm_row in zip(pulses, arm_pulses, strict=False)
            if x86_row != arm_row
        ),
    ]
    if differences:
        sys.exit("\n".join([f"{len(differences)} differences:", *differences[:10]]))
    print(f"{len(pulses)} pulses are identical on x86 and arm64.")
    return readings


def main() -> None:
    scored, filtered = _compare_architectures(_record_specimen)
    if scored["aging"]["score"] is None:
        sys.exit(f"The reading has no score to compare: {scored['aging']['withheld']}")
    if "radio_filter" not in filtered["quality"] or not filtered["pulses"]["count"]:
        sys.exit("The second reading has no filtered pulses to compare.")
    print(f"Both score {scored['aging']['score']} (simulated).")
    (drive,) = _compare_architectures(_record_drive)
    if not (inverter := drive["inverter"]) or not inverter["discharge_count"]:
        sys.exit("The drive's reading has no discharges on edges to compare.")
    print(
        f"Both find {inverter['discharge_count']} discharges on {inverter['edge_count']} edges "
        "(simulated)."
    )


if __name__ == "__main__":
    main()
