"""Compare the two searches of `host train --task source` on a few simulated specimens.

python -m benchmarks.source_few_labels [--specimens N...] [--searches paper quick] [--repeats N]
"""

import argparse
import csv
import os
import tempfile
from pathlib import Path

import numpy as np

from harness.independent_recordings import record_sources
from harness.independent_sources import SOURCES, TAUGHT_SOURCES
from harness.programs import run_program

LABELS = ("cavity", "slot", "surface", "floating")
"""The sources that are common in a motor."""
OTHER_SOURCES = ("air_corona", "oil_corona", *(n for n in SOURCES if n not in TAUGHT_SOURCES))

_SEED = 3
_TEST_SPECIMENS_PER_LABEL = 40
_TEST_SPECIMENS_PER_OTHER_SOURCE = 6
_MAX_PULSES = 3000


def write_dataset(directory: Path, names: list[str], *seeds: int) -> Path:
    """Write one pulse list, from a new specimen, for each of `names`."""
    directory.mkdir()
    lines = ["file,specimen,source"]
    for index, name in enumerate(names):
        rng = np.random.default_rng([_SEED, *seeds, index])
        pulses = record_sources(rng, [name], frozenset()).pulses[:_MAX_PULSES]
        table = np.column_stack([pulses.time_s, pulses.phase_deg, pulses.amplitude])
        header = "time_s,phase_deg,amplitude"
        np.savetxt(directory / f"{index}.csv", table, "%.7g", ",", header=header, comments="")
        lines.append(f"{index}.csv,{index},{name}")
    (directory / "index.csv").write_text("\n".join(lines))
    return directory


def _run_host(*arguments: str | Path) -> float:
    """Run a `host` command, and return its CPU time in seconds."""
    start_s = os.times().children_user
    result = run_program("host", *arguments)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return os.times().children_user - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--specimens", type=int, nargs="+", default=[2, 3, 6], help="per label")
    parser.add_argument("--searches", nargs="+", default=["paper", "quick"])
    parser.add_argument("--repeats", type=int, default=1, help="training sets of each size")
    options = parser.parse_args()
    names = [*LABELS * _TEST_SPECIMENS_PER_LABEL, *OTHER_SOURCES * _TEST_SPECIMENS_PER_OTHER_SOURCE]
    print(
        "| Specimens per label | Search | Right | Unknown | Wrong | Mean probability of a label "
        "| Labels right | Other sources unknown | Training CPU time |\n" + "|---" * 9 + "|"
    )
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        test_directory = write_dataset(root / "test", names, 0, 0)
        for count in options.specimens:
            directories = [
                write_dataset(root / f"{count}-{repeat}", [*LABELS * count], count, repeat)
                for repeat in range(options.repeats)
            ]
            for search in options.searches:
                bundle, table, rows, cpu_s = root / "own.pdw", root / "answers.csv", [], 0.0
                for directory in directories:
                    arguments = ("--task", "source", "--search", search, "--data", directory)
                    cpu_s += _run_host("train", *arguments, "--out", bundle) / len(directories)
                    _run_host("evaluate", bundle, "--data", test_directory, "--predictions", table)
                    rows += csv.DictReader(table.read_text().splitlines())
                print(f"| {count} | {search} | {_format_scores(names, rows)} | {cpu_s:.0f} s |")


def _format_scores(names: list[str], rows: list[dict[str, str]]) -> str:
    expected = np.array([names[int(row["specimen"])] for row in rows])
    predicted = np.array([row["label"] for row in rows])
    probabilities = np.array([float(row["probability"] or 0) for row in rows])
    is_taught, is_unknown = np.isin(expected, LABELS), predicted == "unknown"
    is_right, is_named = predicted == expected, is_taught & ~is_unknown
    columns = (
        is_right[is_taught],
        is_unknown[is_taught],
        (~is_right & ~is_unknown)[is_taught],
        probabilities[is_named],
        is_right[is_named],
        is_unknown[~is_taught],
    )
    return " | ".join(f"{values.mean():.0%}" for values in columns)


if __name__ == "__main__":
    main()
