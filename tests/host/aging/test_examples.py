from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from edge.errors import InputError
from edge.formats.reasons import Reason, ReasonCode
from host.aging.calibrate import fit_domain
from host.aging.examples import add_censored_examples, build_map_input, collect_examples
from host.aging.train import resolve_metadata
from host.datasets.dataset import InvalidPattern
from host.simulation.campaign import simulate_dataset

SIMULATION = simulate_dataset(4, pattern_count=6)
DATASET = replace(SIMULATION, load_pattern=cache(SIMULATION.load_pattern))
INVALID_PATTERN = InvalidPattern(Reason(ReasonCode.NO_PHASE, "no phase"))


def collect_maps(dataset):
    examples = collect_examples(dataset, build_map_input, min_specimens=3)
    return add_censored_examples(examples, build_map_input, fit_domain(examples))


def replace_first_rows(count, **overrides):
    rows = [replace(row, **overrides) for row in DATASET.rows[:count]] + DATASET.rows[count:]
    return replace(DATASET, rows=rows)


def transform_patterns(transform):
    return replace(DATASET, load_pattern=lambda row: transform(row, DATASET.load_pattern(row)))


def transform_first_specimen(dataset, **overrides):
    def load_pattern(row):
        pattern = DATASET.load_pattern(row)
        return (
            replace(pattern, **overrides) if row.specimen == dataset.rows[0].specimen else pattern
        )

    return replace(dataset, load_pattern=load_pattern)


def test_specimen_without_breakdown_has_upper_bounds_as_labels():
    examples = collect_maps(replace_first_rows(6, breakdown_s=None))
    assert (examples.specimen_count, examples.censored.specimen_count) == (3, 1)
    assert examples.censored.life_fractions == pytest.approx(np.linspace(0, 1, 6))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"live_s": None}, "no live time"),
        ({"unit": "pC"}, "another unit"),
        ({"supply_hz": None}, "unknown supply frequency"),
        ({"live_s": 1e-4}, "outside the training domain"),
    ],
)
def test_unusable_specimen_without_breakdown_is_excluded_and_reported(overrides, reason, capsys):
    dataset = transform_first_specimen(replace_first_rows(6, breakdown_s=None), **overrides)
    examples = collect_maps(dataset)
    assert (examples.censored, sum(examples.excluded_counts.values())) == (None, 6)
    assert reason in capsys.readouterr().err


def test_equal_rates_per_cycle_give_equal_inputs_at_any_frequency():
    examples = collect_maps(transform_first_specimen(DATASET, supply_hz=50, live_s=400))
    assert examples.supply_hz == (50, 500)
    assert examples.inputs == pytest.approx(collect_maps(DATASET).inputs)


def test_collect_rejects_unknown_frequency_among_mixed_frequencies():
    frequencies_hz = {DATASET.rows[0]: None, DATASET.rows[1]: 50}
    dataset = transform_patterns(
        lambda row, pattern: replace(pattern, supply_hz=frequencies_hz.get(row, 500))
    )
    with pytest.raises(InputError, match=r"000\.npy: .* 50 to 500 Hz. Specify `supply_hz`"):
        collect_maps(dataset)


def test_collect_rejects_too_few_specimens():
    message = r"too few specimens.* 2 that broke down \(2 more .* requires 3"
    with pytest.raises(InputError, match=message):
        collect_maps(replace_first_rows(12, breakdown_s=None))


def test_collect_names_row_with_unknown_live_time():
    with pytest.raises(InputError, match=r"000\.npy: .*`live_s`"):
        collect_maps(transform_patterns(lambda _, pattern: replace(pattern, live_s=None)))


def test_collect_reports_reason_when_all_patterns_are_invalid():
    with pytest.raises(InputError, match=r"no usable patterns \(\S+000\.npy: no phase\)"):
        collect_maps(transform_patterns(lambda *_: INVALID_PATTERN))


def test_collect_counts_excluded_patterns_by_reason():
    def corrupt_pattern(row, pattern):
        replacements = {
            DATASET.rows[0]: INVALID_PATTERN,
            DATASET.rows[6]: replace(pattern, counts=pattern.counts * 0),
            DATASET.rows[12]: replace(pattern, threshold=60.0),
        }
        return replacements.get(row, pattern)

    examples = collect_maps(transform_patterns(corrupt_pattern))
    assert (len(examples.rows), list(examples.excluded_counts.values())) == (21, [1, 1, 1])
    assert examples.setup.floor == 12.5


def test_collect_infers_floor_without_stated_threshold():
    rows = [replace(row, threshold_mv=None) for row in DATASET.rows]
    dataset = transform_patterns(lambda _, pattern: replace(pattern, threshold=None))
    assert collect_maps(replace(dataset, rows=rows)).setup.floor == 12.5


def test_collect_is_independent_of_row_order():
    reversed_examples = collect_maps(replace(DATASET, rows=DATASET.rows[::-1]))
    assert (reversed_examples.inputs == collect_maps(DATASET).inputs).all()


def test_resolve_metadata_rejects_mixed_sensor_types():
    dataset = replace_first_rows(6, sensor_type="coupler")
    with pytest.raises(InputError, match="mixes values of `sensor_type`"):
        resolve_metadata(dataset, "aging", insulation=None, sensor_type=None)
