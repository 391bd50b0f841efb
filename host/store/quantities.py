"""The values of a reading that have a floating-point column."""

from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.hourly_aggregate import HourlyAggregate, TrendStatistics
from edge.formats.reading import Reading

MIN_QUANTITY = 1e-30
"""A smaller magnitude, other than zero, cannot be a measured quantity."""
MAX_QUANTITY = 1e30
"""A larger magnitude cannot be a measured quantity."""
AUXILIARY_PATHS = {
    "nqn_pos": "pulses.nqn_pos",
    "nqn_neg": "pulses.nqn_neg",
    "load": "context.load.value",
    "temperature": "context.temperature.value",
    "humidity": "context.humidity.value",
}
"""The dotted path of each trended column that format 3 added. It is null in earlier rows."""


def get_quantities(reading: Reading) -> dict[str, float | None]:
    """Return the values, by column name, that make a reading malformed if they are out of range."""
    reading = withhold_dead_sensor_values(reading)
    return {
        "qm_pos": reading.pulses.qm_pos,
        "qm_neg": reading.pulses.qm_neg,
        "rate_hz": reading.pulses.rate_hz,
        "aging_tracked": reading.aging.tracked,
        "aging_low": reading.aging.low,
        "aging_high": reading.aging.high,
        "aging_score": reading.aging.score,
    }


def get_auxiliary_quantities(reading: Reading) -> dict[str, float | None]:
    """Return the values of `AUXILIARY_PATHS`. One that is stale or out of range is None."""
    pulses = withhold_dead_sensor_values(reading).pulses
    values = {"nqn_pos": pulses.nqn_pos, "nqn_neg": pulses.nqn_neg}
    for name in ("load", "temperature", "humidity"):
        item = getattr(reading.context, name)
        values[name] = None if item.stale else item.value
    return {name: value if _is_storable(value) else None for name, value in values.items()}


def estimate_auxiliary_statistics(aggregate: HourlyAggregate) -> list[TrendStatistics | None]:
    """Return the statistics of `AUXILIARY_PATHS`, with the appliance's median as the mean."""
    return [
        TrendStatistics(values[1], values[2], aggregate.reading_count)
        if (values := aggregate.values.get(path)) and all(map(_is_storable, values))
        else None
        for path in AUXILIARY_PATHS.values()
    ]


def _is_storable(value: float | None) -> bool:
    return not value or MIN_QUANTITY < abs(value) < MAX_QUANTITY
