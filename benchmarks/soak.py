"""Runs `edge run` on the stand-in scope at 2 × 62.5 MS/s, and reports loss, CPU and memory.

    python -m benchmarks.soak [--seconds 600] [--family ps5000a] [--modbus-hz 20]

The stand-in's CPU time is excluded from the CPU usage. The cost of Pico's real driver is unknown.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from harness import stand_in
from harness.modbus import ModbusPoller, find_unused_port

RATE_HZ = 62.5e6
PULSE_RATE_HZ = 20_000
SUPPLY_HZ = 50
WINDOW_S = 10
HEAVY_PACKAGES = {"scipy", "sklearn", "matplotlib"}
MAX_CPU_FRACTION = 0.15
MAX_PSS_MB = 250
STARTUP_TIMEOUT_S = 60

CONFIG_TEMPLATE = """
device = "soak"
history.folder = "history"
meter.window_s = {window_s}
meter.sensors.A = {{ floor = 20, full_scale = 200 }}
scope.family = "{family}"
scope.sample_rate_hz = 62.5e6
scope.driver_dir = "{directory}"
"""


@dataclass(frozen=True)
class Usage:
    """The cumulative CPU time and the current memory of the appliance's processes."""

    time_s: float
    cpu_s: float
    stand_in_cpu_s: float
    pss_mb: float
    unshared_pss_mb: float
    """The PSS if no other program shared a library with the appliance."""


def _measure_usage(appliance: psutil.Process, control: stand_in.ControlBlock) -> Usage:
    processes = [appliance, *appliance.children(recursive=True)]
    cpu_times = [process.cpu_times() for process in processes]
    return Usage(
        time_s=time.monotonic(),
        cpu_s=sum(t.user + t.system + t.children_user + t.children_system for t in cpu_times),
        stand_in_cpu_s=control.cpu_s,
        pss_mb=sum(process.memory_full_info().pss for process in processes) / 1e6,
        unshared_pss_mb=_count_resident_bytes(processes) / 1e6,
    )


def _count_resident_bytes(processes: list[psutil.Process]) -> int:
    private, shared = 0, Counter[str]()
    for process in processes:
        for mapping in process.memory_maps():
            private += mapping.anonymous
            shared[mapping.path] = max(shared[mapping.path], mapping.rss - mapping.anonymous)
    return private + shared.total()


def _run_appliance(
    directory: Path, control: stand_in.ControlBlock, seconds: int, poller: ModbusPoller | None
) -> list[Usage]:
    """Sample the usage once per second, starting after the first window to exclude start-up."""
    readings, log = directory / "readings", directory / "log"
    environment = os.environ | {
        stand_in.CONTROL_PATH_VARIABLE: str(directory / "control"),
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    command = [sys.executable, "-m", "edge", "run", "--json", "--config", directory / "edge.toml"]
    with readings.open("w") as output, log.open("w") as errors:
        appliance = psutil.Popen(command, stdout=output, stderr=errors, env=environment)
    try:
        deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
        while not readings.stat().st_size:
            if appliance.poll() is not None or time.monotonic() > deadline_s:
                sys.exit("`edge run` produced no reading:\n" + "\n".join(_read_log(log)[1]))
            time.sleep(0.1)
        usages = [_measure_usage(appliance, control)]
        with poller or nullcontext():
            for second in range(1, seconds + 1):
                time.sleep(max(0, usages[0].time_s + second - time.monotonic()))
                usages.append(_measure_usage(appliance, control))
        return usages
    finally:
        if appliance.poll() is None:
            appliance.send_signal(signal.SIGTERM)
        appliance.wait()


def _read_log(path: Path) -> tuple[set[str], list[str]]:
    """Return the packages that either process imported, and the appliance's log messages."""
    packages, messages = set(), []
    for line in path.read_text().splitlines():
        if line.startswith("import time:"):
            packages.add(line.rpartition("|")[2].strip().partition(".")[0])
        else:
            messages.append(line)
    return packages, messages


def _print_report(directory: Path, control: stand_in.ControlBlock, usages: list[Usage]) -> None:
    readings = [json.loads(line) for line in (directory / "readings").read_text().splitlines()][1:]
    live_s = sum(reading["live_s"] for reading in readings)
    gap_s = sum(reading["window_s"] for reading in readings) - live_s
    pulses = sum(reading["pulses"]["count"] + reading["pulses"]["rejected"] for reading in readings)
    first, last = usages[0], usages[-1]
    elapsed_s = last.time_s - first.time_s
    stand_in_fraction = (last.stand_in_cpu_s - first.stand_in_cpu_s) / elapsed_s
    cpu_fraction = (last.cpu_s - first.cpu_s) / elapsed_s - stand_in_fraction
    pss_mb = [usage.pss_mb for usage in usages]
    second_half = usages[len(usages) // 2 :]
    slope, _ = np.polyfit(
        [(u.time_s - first.time_s) / 60 for u in second_half],
        [u.unshared_pss_mb for u in second_half],
        1,
    )
    packages, messages = _read_log(directory / "log")
    heavy_imports = sorted(packages & HEAVY_PACKAGES)
    lost_samples = round(gap_s * RATE_HZ)

    def print_row(name: str, value: str, target: str = "", met: bool = True) -> None:
        result = target and f"{'met' if met else 'MISSED'}: {target}"
        print(f"  {name:<36}{value:<34}{result}".rstrip())

    print_row(
        "Samples lost on each channel",
        f"{lost_samples} of {live_s * RATE_HZ:.3g}",
        "none",
        lost_samples == 0,
    )
    print_row(
        "Samples that the stand-in dropped",
        str(control.lost_samples),
        "none",
        control.lost_samples == 0,
    )
    print_row("Pulses detected", f"{pulses / (PULSE_RATE_HZ * live_s):.2%} of those generated")
    print_row(
        "CPU outside the stand-in",
        f"{cpu_fraction:.1%} of a core",
        f"at most {MAX_CPU_FRACTION:.0%}",
        cpu_fraction <= MAX_CPU_FRACTION,
    )
    print_row("CPU inside the stand-in", f"{stand_in_fraction:.1%} of a core")
    print_row(
        "Memory, PSS over all processes",
        f"{np.median(pss_mb):.0f} MB, at most {max(pss_mb):.0f} MB",
        f"at most {MAX_PSS_MB} MB",
        max(pss_mb) <= MAX_PSS_MB,
    )
    unshared_pss_mb = max(usage.unshared_pss_mb for usage in usages)
    print_row(
        "Memory with no shared libraries",
        f"at most {unshared_pss_mb:.0f} MB",
        f"at most {MAX_PSS_MB} MB",
        unshared_pss_mb <= MAX_PSS_MB,
    )
    print_row("Memory growth in the second half", f"{slope:+.2f} MB per minute")
    print_row(
        "SciPy, scikit-learn or matplotlib",
        ", ".join(heavy_imports) or f"none among {len(packages)} packages",
        "none",
        not heavy_imports and "numpy" in packages,
    )
    if lost_samples or control.lost_samples:
        print(*messages, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--family", choices=stand_in.FAMILIES, default="ps5000a")
    parser.add_argument("--modbus-hz", type=float, help="Modbus polls per second.")
    options = parser.parse_args()
    if options.seconds < 10:
        parser.error("--seconds must be at least 10")
    # A short run must still contain several windows.
    window_s = min(WINDOW_S, options.seconds // 5)

    print(
        f"`edge run` on the {options.family} stand-in for {options.seconds} s: 2 × 62.5 MS/s, "
        f"{PULSE_RATE_HZ:,} pulses per second, {window_s} s windows",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        stand_in.build_libraries(directory)
        control = stand_in.ControlBlock.create(directory / "control", options.family)
        control.supply_hz = SUPPLY_HZ
        control.pulses_per_half_cycle = PULSE_RATE_HZ // (2 * SUPPLY_HZ)
        control.pulse_spread = 0.6
        text = CONFIG_TEMPLATE.format(window_s=window_s, family=options.family, directory=directory)
        poller = None
        if options.modbus_hz:
            poller = ModbusPoller(port := find_unused_port(), options.modbus_hz)
            text += f'modbus = {{ allow = ["127.0.0.1"], port = {port} }}\n'
        (directory / "edge.toml").write_text(text)
        usages = _run_appliance(directory, control, options.seconds, poller)
        _print_report(directory, control, usages)
        if poller:
            median_ms, max_ms = 1000 * np.percentile(poller.latencies_s, [50, 100])
            print(
                f"  {len(poller.latencies_s) / options.seconds:.1f} Modbus polls per second, "
                f"answered in {median_ms:.1f} ms (median) and at most {max_ms:.0f} ms"
            )


if __name__ == "__main__":
    main()
