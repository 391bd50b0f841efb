"""Withhold the values of a detached sensor, whose signal has no pulses but is not flat."""

from edge.formats.faults import FAULT_MESSAGES
from edge.formats.reading import Aging, Reading

_PULSE_QUANTITIES = (
    "rate_hz",
    "qm_unfiltered",
    "qm_pos",
    "qm_neg",
    "nqn_pos",
    "nqn_neg",
    "discharge_current",
    "quadratic_rate",
    "discharge_power",
    "repeating_magnitude",
)


def withhold_dead_sensor_values(reading: Reading) -> Reading:
    """Return `reading`, without the values that would show a dead sensor as a quiet motor.

    The appliance applies this before it stores a reading. Consumers apply it again, because
    earlier releases did not.
    """
    if "sensor_dead" not in reading.faults or reading.pulses.rate_hz is None:
        return reading
    message = FAULT_MESSAGES["sensor_dead"]
    paths = ["pattern", "sources", *(f"pulses.{name}" for name in _PULSE_QUANTITIES)]
    pulse_fields: dict[str, object] = {**dict.fromkeys(_PULSE_QUANTITIES), "lower_bounds": []}
    fields = {
        "pulses": reading.pulses.model_copy(update=pulse_fields),
        "aging": Aging(withheld=message, model=reading.aging.model),
        "sources": [],
        "withheld": reading.withheld | dict.fromkeys(paths, message),
    }
    return reading.model_copy(update=fields)
