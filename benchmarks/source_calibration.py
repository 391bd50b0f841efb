"""Test whether a source model's probabilities hold on an independently written simulator.

python -m benchmarks.source_calibration [--published] [--count N] [--model BUNDLE] [--plot PNG]
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binomtest

from edge.diagnosis.sources.model import SourceModel
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from harness.calibration_trials import Answer, Trial, run_trial
from harness.independent_recordings import EFFECT_PROBABILITIES
from harness.independent_sources import SOURCES, TAUGHT_SOURCES

DEVELOPMENT_SEED = 1
PUBLISHED_SEED = 2
"""Run only for the manual, so that no model is selected on it."""
CONFIDENT_PROBABILITY = 0.9
MIN_CONFIDENT_PRECISION = 0.95
MAX_UNKNOWN_FRACTION = 0.05

_BIN_EDGES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)


def _get_confident_answers(trials: Sequence[Trial]) -> list[Answer]:
    return [a for trial in trials for a in trial.answers if a.probability >= CONFIDENT_PROBABILITY]


def _format_fraction(flags: Sequence[bool]) -> str:
    return f"{np.mean(flags):.0%} of {len(flags)}" if flags else ""


def _print_target(title: str, flags: Sequence[bool], low: float, high: float) -> None:
    if not flags:
        print(f"{title}: no cases")
        return
    result = binomtest(sum(flags), len(flags))
    interval = result.proportion_ci(method="wilson")
    print(
        f"{title}: {result.statistic:.1%} of {len(flags)} (95% interval {interval.low:.1%} to "
        f"{interval.high:.1%}). Target {low:.0%} to {high:.0%}: "
        + ("met" if low <= result.statistic <= high else "not met")
    )


def _print_breakdown(title: str, groups: dict[str, list[Trial]]) -> None:
    print(f"\n| {title} | Recordings | Confident labels right | Named | Unknown |")
    print("|---|---|---|---|---|")
    for name, trials in groups.items():
        outcomes = [outcome for trial in trials for outcome in trial.outcomes.values()]
        cells = [
            _format_fraction([answer.is_right for answer in _get_confident_answers(trials)]),
            *(
                f"{outcomes.count(outcome) / len(outcomes):.0%}" if outcomes else ""
                for outcome in ("named", "unknown")
            ),
        ]
        print(f"| {name} | {len(trials)} | {' | '.join(cells)} |")


def print_results(trials: Sequence[Trial]) -> None:
    outcomes = [outcome for trial in trials for outcome in trial.outcomes.values()]
    source_count = sum(len(trial.source_names) for trial in trials)
    print(
        f"{len(trials)} simulated recordings with {source_count} sources, of which "
        f"{1 - len(outcomes) / source_count:.1%} are untaught or not PD"
    )
    flags = [answer.is_right for answer in _get_confident_answers(trials)]
    title = f"Right among labels with probability {CONFIDENT_PROBABILITY} or more"
    _print_target(title, flags, MIN_CONFIDENT_PRECISION, 1)
    flags = [outcome == "unknown" for outcome in outcomes]
    _print_target("Taught sources that are unknown", flags, 0, MAX_UNKNOWN_FRACTION)
    print(f"Taught sources that are named: {_format_fraction([o == 'named' for o in outcomes])}")

    single = {name: [t for t in trials if list(t.source_names) == [name]] for name in SOURCES}
    _print_breakdown("Source", single | {"two": [t for t in trials if len(t.source_names) > 1]})
    effects = {name: [t for t in trials if name in t.effects] for name in EFFECT_PROBABILITIES}
    _print_breakdown("Effect", {"none": [t for t in trials if not t.effects]} | effects)
    errors = Counter(
        f"{name} as {answer.label}"
        for name, group in single.items()
        for answer in _get_confident_answers(group)
        if not answer.is_right
    )
    print("\nCommonest confident errors:", ", ".join(f"{e} {n}" for e, n in errors.most_common(8)))


def plot_reliability(trials: Sequence[Trial], path: Path) -> None:
    """Plot the fraction of right labels against their probability, with 95 % intervals."""
    figure = Figure(figsize=(7, 6), dpi=100, layout="constrained")
    axes, count_axes = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    axes.plot([0.5, 1], [0.5, 1], "--", color="grey", label="Perfect calibration")
    taught = [trial for trial in trials if TAUGHT_SOURCES.keys() >= set(trial.source_names)]
    for label, group in (("All recordings", trials), ("Recordings of taught sources", taught)):
        answers = [answer for trial in group for answer in trial.answers]
        probabilities = np.array([answer.probability for answer in answers])
        is_right = np.array([answer.is_right for answer in answers])
        bin_indices, rows = np.digitize(probabilities, _BIN_EDGES[1:-1]), []
        for mask in (bin_indices == index for index in np.unique(bin_indices)):
            result = binomtest(int(is_right[mask].sum()), int(mask.sum()))
            interval = result.proportion_ci(method="wilson")
            rows.append((probabilities[mask].mean(), result.statistic, *interval))
        x, y, low, high = np.transpose(rows)
        axes.errorbar(x, y, np.abs([y - low, high - y]), fmt="o-", capsize=3, label=label)
        if group is trials:
            count_axes.hist(probabilities, _BIN_EDGES, edgecolor="white")
    axes.set(ylabel="Fraction of labels that are right", ylim=(0, 1.02))
    axes.set_title(f"Reliability on {len(trials):,} simulated recordings")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    count_axes.set(xlabel="Reported probability", ylabel="Labels")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--published", action="store_true", help="use the manual's seed")
    parser.add_argument("--count", type=int, default=2000, help="the number of recordings")
    parser.add_argument("--model", type=Path, default=get_starter_bundle_path("source"))
    parser.add_argument("--plot", type=Path, help="write the reliability diagram here")
    options = parser.parse_args()
    model = SourceModel(load_bundle(options.model))
    seed = PUBLISHED_SEED if options.published else DEVELOPMENT_SEED
    with tempfile.TemporaryDirectory() as directory:
        trials = [run_trial(seed, index, model, Path(directory)) for index in range(options.count)]
    print(f"Model {model.name}, seed {seed}")
    print_results(trials)
    if options.plot:
        plot_reliability(trials, options.plot)


if __name__ == "__main__":
    main()
