"""The quality flags of a reading."""

from enum import StrEnum, auto


class QualityFlag(StrEnum):
    """A condition under which a window was measured. `Reading.quality` lists their values."""

    # From the digitizer.
    BLOCK_MODE = auto()
    DRIVER_RESTARTED = auto()
    NO_SCOPE = auto()
    POWER_FAULT = auto()
    RANGE_CHANGED = auto()
    REFERENCE_CLIPPED = auto()
    SAMPLES_LOST = auto()
    SCOPE_FAULT = auto()
    USB2_LINK = auto()
    # From measurement.
    CLIPPED = auto()
    DENSE_BURSTS = auto()
    EDGES = auto()
    FIXED_FREQUENCY = auto()
    FLAT = auto()
    GAPS = auto()
    GATED = auto()
    LOW_SAMPLE_RATE = auto()
    NO_LOCK = auto()
    NOISE_ABOVE_FLOOR = auto()
    PARTLY_FLAT = auto()
    PILE_UP = auto()
    RADIO_FILTER = auto()
    SWITCHING_PHASE = auto()
    # From the appliance.
    CLOCK_JUMPED = auto()
    CLOCK_UNSET = auto()
