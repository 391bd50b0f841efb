"""The responses of the JSON API. They are a public interface: fields may only be added."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal, Self

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import describe_alarm
from edge.formats.conductors import Conductor
from edge.formats.faults import Fault
from edge.formats.message_base import FrozenModel
from edge.formats.reading import Origin
from edge.formats.signals import SIGNALS, MonitorHealth, Quality, QualityReason, SignalValue
from host.fleet.motor import STATE_RANKS
from host.fleet.signals import ChannelSignals, MotorSignals
from host.store.shelves import Shelves, find_shelf
from host.store.trends import TrendPoint

# A type checker cannot evaluate the values that the schema lists.
if TYPE_CHECKING:
    _ReasonLabel = str
    _HealthLabel = str
    State = str
else:
    _ReasonLabel = Literal[*(reason.label for reason in QualityReason)]
    _HealthLabel = Literal[*(health.name.lower() for health in MonitorHealth)]
    State = Literal[*STATE_RANKS]

_SIGNAL_NAMES_BY_COLUMN = {"rate_hz": "pulse_rate", "aging_tracked": "aging_score"}
"""The columns of a trend whose signal has another name."""


def to_datetime(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / 1000, UTC)


class Error(FrozenModel):
    """The body of every response whose status is not 200."""

    error: str


class SignalState(FrozenModel):
    """The current value of a signal."""

    value: int | float | None
    """It is null if and only if `quality` is `bad`."""
    unit: str | None
    quality: Quality
    reason: _ReasonLabel
    """The cause of the quality."""
    message: str
    """The explanation of `reason`, for display. It is empty if the quality is good."""

    @classmethod
    def from_value(cls, state: SignalValue, unit: str | None = None) -> Self:
        value, reason, message, _ = state
        return cls(
            value=value, unit=unit, quality=reason.quality, reason=reason.label, message=message
        )


class Channel(FrozenModel):
    """One sensor of an asset."""

    name: str
    conductor: Conductor | None
    age_s: float | None
    """The time since the end of the latest window."""
    signals: dict[str, SignalState]
    """The state of each signal, by name."""

    @classmethod
    def from_signals(cls, channel: ChannelSignals) -> Self:
        name, reading, values = channel
        return cls(
            name=name,
            conductor=reading.conductor if reading else None,
            age_s=values["condition"].age_s,
            signals={
                signal.name: SignalState.from_value(values[signal.name], signal.get_unit(reading))
                for signal in SIGNALS
            },
        )


class Asset(FrozenModel):
    """A motor, and the appliance that monitors it."""

    device: str
    asset: str | None
    """The motor's name, if the appliance has one."""
    is_former_asset: bool
    """Whether the appliance has left the motor. Other requests then need the parameter `asset`."""
    is_simulated: bool
    state: State
    """The state in the web UI. Without current readings it is `silent`, or it remains `act`."""
    reason: str
    condition: SignalState
    """The worst `condition` of the channels: 1 is OK, 2 is Watch and 3 is Act."""
    is_measuring: bool
    """Whether current readings are arriving."""
    age_s: float | None
    """The time since the end of the latest window of any channel."""
    health: _HealthLabel
    """The state of the monitor, not of the motor, following NAMUR NE 107."""
    faults: list[Fault]
    """The last known faults of the appliance and its sensors."""
    problems: list[str]
    active_alarm_count: int
    """The last known number. Zero is no evidence of health: use `condition`."""
    channels: list[Channel]

    @classmethod
    def from_signals(cls, signals: MotorSignals) -> Self:
        motor = signals.motor
        return cls(
            device=motor.device,
            asset=motor.asset,
            is_former_asset=motor.is_former_asset,
            is_simulated=motor.is_simulated,
            state=signals.state,
            reason=signals.reason,
            condition=SignalState.from_value(signals.condition),
            is_measuring=signals.is_measuring,
            age_s=signals.age_s,
            health=signals.health.name.lower(),
            faults=signals.faults,
            problems=motor.problems,
            active_alarm_count=len(motor.alarms),
            channels=list(map(Channel.from_signals, signals.channels)),
        )


class AlarmItem(FrozenModel):
    """An alarm, and the text that tells a person about it."""

    device: str
    """The appliance that lists it. An active alarm passes to an appliance's replacement."""
    asset: str | None
    title: str
    finding: str
    """The alarm's message, after the time to which its figures apply."""
    action: str
    """The recommended next step."""
    shelved_until: datetime | None
    """The time until which an operator has suppressed its notifications."""
    alarm: Alarm

    @classmethod
    def from_alarm(cls, alarm: Alarm, device: str, asset: str | None, shelves: Shelves) -> Self:
        shelf = find_shelf(shelves, alarm)
        return cls(
            device=device,
            asset=asset,
            shelved_until=to_datetime(shelf.expiry_ms) if shelf else None,
            alarm=alarm,
            **describe_alarm(alarm)._asdict(),
        )


class _Page(FrozenModel):
    time: datetime
    """The time of the request, on the host's clock."""
    collector_error: str | None
    """Why the store is not being updated, or null if it is. Items may then be missing."""
    next: str | None
    """The path and query of the next page, or null on the last one."""


class AssetPage(_Page):
    """One page of assets."""

    assets: list[Asset]


class AlarmPage(_Page):
    """One page of alarms."""

    alarms: list[AlarmItem]


class Point(FrozenModel):
    """The statistics of one time step. A quantity that was withheld throughout is null."""

    time: datetime
    """The time of the step's first reading."""
    mean: dict[str, float | None]
    max: dict[str, float | None]
    is_qm_lower_bound: bool
    aging_model: str | None
    """The scores of different models are not comparable."""

    @classmethod
    def from_point(cls, point: TrendPoint) -> Self:
        means, maxima = (
            {_SIGNAL_NAMES_BY_COLUMN.get(column, column): value for column, value in values.items()}
            for values in (point.means, point.maxima)
        )
        return cls(
            time=to_datetime(point.time_ms),
            mean=means,
            max=maxima,
            is_qm_lower_bound=point.is_qm_bound,
            aging_model=point.aging_model or None,
        )


class Trend(FrozenModel):
    """The history of one channel, including that from the asset's earlier appliances."""

    device: str
    asset: str | None
    channel: str
    unit: str | None
    """The unit of the magnitudes. Readings in another unit are excluded."""
    origin: Origin
    start: datetime
    end: datetime
    step_s: float
    points: list[Point]
    """Oldest first. A step without readings has no point."""
