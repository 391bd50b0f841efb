"""Converts a dataset to training examples, one pattern at a time to limit memory use."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.common.progress import log_message, track_progress
from edge.diagnosis.aging.domain import compute_domain_features, find_domain_violation
from edge.diagnosis.aging.model import normalize_frequency
from edge.diagnosis.aging.quantile_map import build_magnitude_histogram, build_quantile_map
from edge.errors import InputError
from edge.formats.aging_bundle import Domain, MeasurementSetup
from edge.formats.pattern import Pattern
from edge.formats.reading import Origin
from edge.formats.reasons import Reason, ReasonCode
from host.aging.baselines import compute_pattern_statistics
from host.aging.setup import infer_setup, load_training_pattern
from host.datasets.dataset import Dataset, InvalidPattern, Row, group_by_specimen

MIN_SPECIMENS = 3
"""Training needs two specimens to estimate their variation, and one for testing."""
MIN_PULSES = 30
"""A pattern with fewer pulses above the noise threshold is excluded."""
_MAX_FOLDS = 5
MAX_FREQUENCY_RATIO = 1.1
"""Supply frequencies within this ratio count as one, which patterns need not state."""
_MIN_PATTERNS = 4
"""A specimen with fewer usable patterns is excluded."""

type Preprocessor = Callable[[Pattern, MeasurementSetup], NDArray[np.floating]]


@dataclass(frozen=True)
class Examples:
    """Labelled patterns, sorted by specimen and then by time. Arrays have one row per pattern."""

    dataset: Dataset
    setup: MeasurementSetup
    origin: Origin
    frequencies_hz: NDArray[np.float64]
    """The supply frequency of each pattern, or NaN if it is unknown."""
    rows: list[Row]
    specimen_ids: NDArray[np.intp]
    """Consecutive integers from 0."""
    life_fractions: NDArray[np.float64]
    """The labels, from 0 at the first discharge to 1 at breakdown. For censored examples, they
    are upper bounds, which reach 1 at the last row of each specimen."""
    pulse_counts: NDArray[np.float64]
    domain_features: NDArray[np.float64]
    """Indexed [pattern, feature], in the order of `DOMAIN_FEATURES`."""
    statistics: NDArray[np.float64]
    """The input of the baseline models, indexed [pattern, statistic]."""
    inputs: NDArray[np.floating]
    """The output of the preprocessor."""
    excluded_counts: dict[str, int]
    """The number of excluded patterns, by reason."""
    censored: Examples | None = None
    """The examples of the specimens that have not broken down."""

    @property
    def supply_hz(self) -> tuple[float, float] | None:
        """The minimum and maximum supply frequency, or None if no pattern states one."""
        stated_hz = self.frequencies_hz[~np.isnan(self.frequencies_hz)]
        return (float(stated_hz.min()), float(stated_hz.max())) if len(stated_hz) else None

    @property
    def specimen_count(self) -> int:
        return int(self.specimen_ids[-1]) + 1

    def get_first_row(self, specimen_id: int) -> Row:
        """Return the earliest row of a specimen."""
        return self.rows[np.searchsorted(self.specimen_ids, specimen_id)]

    def sort_specimens_by_voltage(self) -> list[int]:
        """Return the specimen IDs in ascending order of test voltage."""
        return sorted(
            range(self.specimen_count), key=lambda i: self.get_first_row(i).voltage_v or 0
        )

    def assign_folds(self) -> NDArray[np.intp]:
        """Return each pattern's cross-validation fold. A specimen is in one fold only."""
        # Round-robin assignment in order of voltage stratifies the folds by voltage.
        return (np.argsort(self.sort_specimens_by_voltage()) % _MAX_FOLDS)[self.specimen_ids]

    def load_pattern(self, index: int) -> Pattern:
        """Read the pattern of one example from the dataset again."""
        pattern = self.dataset.load_pattern(self.rows[index])
        if isinstance(pattern, InvalidPattern):
            raise InputError(f"{self.rows[index].location} changed during training. Train again.")
        return pattern


def build_map_input(pattern: Pattern, setup: MeasurementSetup) -> NDArray[np.float32]:
    """Return the quantile map of `pattern`."""
    return build_quantile_map(build_magnitude_histogram(pattern, setup.floor), setup)


def collect_examples(
    dataset: Dataset,
    preprocess: Preprocessor,
    min_specimens: int,
    setup: MeasurementSetup | None = None,
) -> Examples:
    """Read and preprocess the usable patterns of the specimens that reached breakdown.

    Parameters
    ----------
    dataset : Dataset
        An aging campaign.
    preprocess : callable
        Converts a pattern and the measurement setup to one row of `Examples.inputs`.
    min_specimens : int
        `InputError` is raised if fewer specimens are usable.
    setup : MeasurementSetup, optional
        For a test set, the setup of the training set. By default it is inferred from `dataset`.
    """
    groups = _select_labelled_specimens(dataset, min_specimens)
    setup = setup or infer_setup(dataset, groups)
    examples, excluded = _read_examples(dataset, groups, preprocess, setup)
    specimen_count = examples.specimen_count if examples else 0
    if examples is None or specimen_count < min_specimens:
        raise InputError(
            f"too few specimens: {specimen_count} have usable patterns, and training requires "
            f"{min_specimens}. Excluded patterns: {_format_counts(excluded)}. "
            "Add specimens, or fix these patterns."
        )
    if excluded:
        log_message(f"Excluded patterns: {_format_counts(excluded)}.")
    min_hz, max_hz = examples.supply_hz or (0, 0)
    if np.isnan(examples.frequencies_hz).any() and max_hz > MAX_FREQUENCY_RATIO * min_hz:
        row = examples.rows[np.isnan(examples.frequencies_hz).argmax()]
        raise InputError(
            f"{row.location}: the supply frequency is unknown, and others range from "
            f"{min_hz:.4g} to {max_hz:.4g} Hz. Specify `supply_hz`."
        )
    return examples


def add_censored_examples(examples: Examples, preprocess: Preprocessor, domain: Domain) -> Examples:
    """Return `examples` with the patterns of the specimens that have not broken down.

    Only patterns within `domain` are used, so that a specimen with another defect or sensor cannot
    distort the model. An invalid pattern of such a specimen is excluded, and raises no error.
    """
    specimens = sorted(group_by_specimen(examples.dataset.rows).items())
    groups = [rows for _, rows in specimens if rows[0].breakdown_s is None and rows[-1].time_s]
    if not groups:
        return examples
    setup = examples.setup

    def load_pattern(row: Row) -> Pattern | InvalidPattern:
        try:
            pattern = load_training_pattern(examples.dataset, row, setup.unit)
        except InputError:
            return _exclude_pattern("an unreadable file, another unit or no live time")
        if isinstance(pattern, InvalidPattern):
            return pattern
        if setup.reference_hz and not pattern.supply_hz:
            return _exclude_pattern("an unknown supply frequency")
        pulses = build_magnitude_histogram(normalize_frequency(pattern, setup), setup.floor)
        if pulses.pulse_count < MIN_PULSES:
            return pattern
        if find_domain_violation(domain, compute_domain_features(pulses, setup), setup):
            return _exclude_pattern("features outside the training domain")
        return pattern

    dataset = replace(examples.dataset, load_pattern=load_pattern)
    censored, excluded = _read_examples(dataset, groups, preprocess, setup)
    if excluded:
        log_message(f"Excluded patterns without breakdown: {_format_counts(excluded)}.")
    excluded_counts = dict(excluded + Counter(examples.excluded_counts))
    return replace(examples, censored=censored, excluded_counts=excluded_counts)


def _exclude_pattern(message: str) -> InvalidPattern:
    return InvalidPattern(Reason(ReasonCode.OUTSIDE_DOMAIN, message))


def _format_counts(counts: Counter[str]) -> str:
    return "; ".join(f"{count} for {reason}" for reason, count in counts.most_common())


def _read_examples(
    dataset: Dataset, groups: list[list[Row]], preprocess: Preprocessor, setup: MeasurementSetup
) -> tuple[Examples | None, Counter[str]]:
    """Return the usable patterns of `groups`, if any, and the count of the others by reason."""
    excluded: Counter[str] = Counter()
    rows, columns, origins = [], defaultdict(list), set()
    end_times_s = {group[0].specimen: group[0].breakdown_s or group[-1].time_s for group in groups}
    for row in track_progress([row for group in groups for row in group], "Reading patterns"):
        pattern = load_training_pattern(dataset, row, setup.unit)
        if isinstance(pattern, InvalidPattern):
            excluded[pattern.reason.message] += 1
            continue
        normalized = normalize_frequency(pattern, setup)
        pulses = build_magnitude_histogram(normalized, setup.floor)
        if (pattern.threshold or 0) > setup.max_threshold:
            excluded[f"a threshold above the campaign's floor of {setup.floor:.3g}"] += 1
        elif pulses.pulse_count < MIN_PULSES:
            excluded[f"fewer than {MIN_PULSES} pulses"] += 1
        else:
            rows.append(row)
            origins.add(pattern.origin)
            values = {
                "frequencies_hz": pattern.supply_hz or np.nan,
                "life_fractions": (row.time_s or 0) / (end_times_s[row.specimen] or 1),
                "pulse_counts": pulses.pulse_count,
                "domain_features": list(compute_domain_features(pulses, setup).values()),
                "statistics": compute_pattern_statistics(pulses, setup.centre_deg),
                "inputs": preprocess(normalized, setup),
            }
            for name, value in values.items():
                columns[name].append(value)

    pattern_counts = Counter(row.specimen for row in rows)
    specimens = [name for name, count in pattern_counts.items() if count >= _MIN_PATTERNS]
    specimen_ids = {name: index for index, name in enumerate(specimens)}
    retained = [index for index, row in enumerate(rows) if row.specimen in specimen_ids]
    if dropped_count := len(rows) - len(retained):
        excluded[f"a specimen with under {_MIN_PATTERNS} usable patterns"] = dropped_count
    if not retained:
        return None, excluded
    arrays: dict[str, Any] = {
        name: np.array([column[index] for index in retained]) for name, column in columns.items()
    }
    examples = Examples(
        dataset=dataset,
        setup=setup,
        origin="measured" if "measured" in origins else "simulated",
        rows=[rows[index] for index in retained],
        specimen_ids=np.array([specimen_ids[rows[index].specimen] for index in retained]),
        excluded_counts=dict(excluded),
        **arrays,
    )
    return examples, excluded


def _select_labelled_specimens(dataset: Dataset, min_specimens: int) -> list[list[Row]]:
    """Return the rows of each specimen that has a breakdown time."""
    specimens = group_by_specimen(dataset.rows)
    # Sort by name, so that the row order of the index does not affect the model.
    groups = [rows for _, rows in sorted(specimens.items()) if rows[0].life_fraction is not None]
    unlabelled_count = len(specimens) - len(groups)
    if len(groups) < min_specimens:
        detail = f" ({unlabelled_count} more with no `breakdown_s`)" if unlabelled_count else ""
        raise InputError(
            f"too few specimens: {dataset.name} has {len(groups)} that broke down{detail}, and "
            f"training requires {min_specimens} for fitting and testing. "
            "Age more specimens to breakdown, and specify `time_s` and `breakdown_s`."
        )
    return groups
