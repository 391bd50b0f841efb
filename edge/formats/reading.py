"""The reading: the result for one window of one channel. Its JSON form is a public interface."""

# ruff: noqa: RUF012 (Pydantic copies mutable defaults.)

from datetime import datetime
from typing import Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from edge.formats.checks import Check
from edge.formats.coincidence import Coincidence
from edge.formats.conductors import Conductor
from edge.formats.faults import Fault
from edge.formats.inverter import Inverter
from edge.formats.message_base import FiniteModel
from edge.formats.reasons import Reason

Origin = Literal["measured", "simulated"]


class Condition(FiniteModel):
    """The assessed condition of the insulation, with its reason."""

    state: Literal["ok", "watch", "act", "unknown"]
    reason: str


class PulseSummary(FiniteModel):
    """Pulse statistics. Magnitudes are in the reading's unit, and rates per second of live time."""

    count: int
    """The number of accepted pulses. It excludes the rejected pulses."""
    rejected: int
    rate_hz: float | None
    threshold: float | None
    """The detection threshold that was reached or exceeded during 5 % of the window."""
    qm_unfiltered: float | None
    """The larger Qm of the two polarities, including the rejected pulses."""
    qm_pos: float | None
    """Qm: the magnitude that positive pulses reach at a rate of 10 per second."""
    qm_neg: float | None
    nqn_pos: float | None
    """NQN: the area under log10(rate) against magnitude, for positive pulses."""
    nqn_neg: float | None
    discharge_current: float | None = None
    """The sum of the magnitudes per second. It is a current only if magnitudes are charges."""
    discharge_current_unit: str | None = None
    """Its unit: pA with a calibration, and otherwise such as mV/s."""
    quadratic_rate: float | None = None
    """The sum of the squared magnitudes per second."""
    quadratic_rate_unit: str | None = None
    """Its unit, such as pC²/s or mV²/s."""
    discharge_power: float | None = None
    """The sum of amplitude × instantaneous voltage per second."""
    discharge_power_unit: str | None = None
    """Its unit: pW with a calibration, and otherwise such as mV·V/s."""
    repeating_magnitude: float | None = None
    """The largest repeatedly occurring magnitude: the mean reading of a quasi-peak meter."""
    floor: float | None = None
    """The noise threshold that was set at commissioning. Smaller pulses are excluded."""
    full_scale: float | None = None
    """The pattern full scale, which is also the magnitude range of NQN."""
    noise: float | None = None
    """The standard deviation of the noise, after the radio filter if there is one."""
    dead_s: float | None = None
    """The dead time: live time in which a new pulse would have merged with the previous one."""
    clipped: int | None = None
    """The number of pulses that reached the limit of the digitizer's input range."""
    lower_bounds: list[str] = []
    """The names of the quantities that are lower bounds, due to clipping or a short window."""
    rejected_concentration: float | None = None
    """How strongly the rejected pulses follow the phase: 0 if random, and near 1 for lines."""
    has_unlocked_period: bool | None = None
    """Whether the accepted pulses are periodic at a frequency other than the reference's."""

    @property
    def has_bounded_qm(self) -> bool:
        """Whether the Qm of either polarity is a lower bound."""
        return "qm_pos" in self.lower_bounds or "qm_neg" in self.lower_bounds


class Aging(FiniteModel):
    """The aging score with its 90 % interval, from `low` to `high`."""

    score: float | None = None
    """The score of this window alone: 0 at the first discharge and 1 at breakdown."""
    low: float | None = None
    high: float | None = None
    tracked: float | None = None
    """The score fused with the channel's previous scores."""
    remaining_low_s: float | None = None
    """The lower bound of the time to breakdown, once the trend supports an estimate."""
    remaining_high_s: float | None = None
    """The corresponding upper bound."""
    withheld: str | None = None
    """The reason why there is no score."""
    model: str | None = None
    reason: SkipJsonSchema[Reason | None] = Field(default=None, exclude=True, repr=False)
    """The reason with its code. It is not serialized, so a stored reading has none."""

    @classmethod
    def from_reason(cls, reason: Reason, model: str | None = None) -> Self:
        """Return the result of a model that withholds its score for `reason`."""
        return cls(withheld=reason.message, model=model, reason=reason)


class Source(FiniteModel):
    """One discharge or interference source in a window."""

    label: str
    probability: float
    """The label's probability. For `unknown` and `interference`, that no model label applies."""
    share: float
    """The source's fraction of all pulses, including the rejected pulses."""
    alternatives: list[str] = Field(default=[], exclude_if=lambda labels: not labels)
    """Other labels that the pattern does not rule out, the most probable first. Omitted if none."""


class ContextValue(FiniteModel):
    """An operating value that the plant publishes."""

    value: float | None = None
    """The last value received, in the publisher's unit."""
    stale: bool = False
    """Whether the value has expired. A stale value is not used."""


class Context(FiniteModel):
    """The operating conditions of the motor."""

    load: ContextValue = ContextValue()
    temperature: ContextValue = ContextValue()
    humidity: ContextValue = ContextValue()


class Reading(FiniteModel):
    """The result for one window of one channel."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    device: str | None
    stream: str | None
    """The random ID of the history database. With `device` and `seq`, it identifies the reading."""
    seq: int
    time: datetime | None
    """The start of the window, in UTC. It is null for a file, or while the clock is not set."""
    asset: str | None
    channel: str
    setup: int | None
    """The revision of the sensor and its calibration."""
    condition: Condition
    window_s: float | None
    live_s: float | None
    """The duration of the window, excluding its gaps."""
    supply_hz: float | None
    reference_mv: float | None = None
    """The peak amplitude of the reference signal's fundamental."""
    voltage_v: float | None = None
    """The RMS voltage from the winding to earth, if the reference is calibrated."""
    unit: str | None
    origin: Origin
    quality: list[str]
    pulses: PulseSummary
    aging: Aging
    sources: list[Source] = []
    """The sources, in descending order of `share`."""
    source_model: str | None = None
    context: Context = Context()
    alarms: list[str] = []
    """The message of each active alarm of the channel."""
    baseline_seq: int | None = None
    """The `seq` of the reading in this stream whose pattern is the channel's baseline."""
    faults: list[Fault] = []
    """The measurement faults. If there is any, the condition cannot be `ok`."""
    withheld: dict[str, str] = {}
    """The reason why a measured value is null, keyed by its path, such as `pulses.qm_pos`."""
    file: str | None = None
    """The recording from which the reading was computed."""
    start_s: float | None = None
    """The start of the window, relative to the first sample."""
    checks: dict[str, Check] = {}
    """The outcome of each check that applies. The condition is `ok` only if all of them passed."""
    conductor: Conductor | None = None
    """The conductor that the channel's sensor is on, if it is known."""
    coincidence: Coincidence | None = None
    """The comparison with the other sensors. It is null if there is only one sensor."""
    run: str | None = None
    """The random ID of the appliance's start after which the reading was taken."""
    has_waveforms: bool = False
    """Whether waveforms are kept, as they are if it confirms an alarm or completes a baseline."""
    inverter: Inverter | None = None
    """The switching edges and the discharges on them. It is null without a drive."""
