"""The state of one motor, and its rank by urgency."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import describe_condition
from edge.formats.faults import FAULT_MESSAGES
from edge.formats.messages import Status
from edge.formats.reading import Reading
from edge.reporting.formatting import format_age
from host.store.assignments import AssetMap, compute_silence_timeout_ms
from host.store.conflicts import Conflict
from host.store.database import Row

STATE_RANKS = {"act": 0, "silent": 1, "watch": 2, "unknown": 3, "ok": 4}
"""The states of a motor, most urgent first. An unmonitored motor outranks a `watch` alarm."""


@dataclass
class Motor:
    """The state at `now_ms` of the motor that one appliance monitors."""

    device: str
    now_ms: int
    stream: str | None = None
    online: bool | None = None
    status: Status | None = None
    """The last status sent while the appliance was online."""
    measured_times_ms: dict[str, int] = field(default_factory=dict)
    """The end of each channel's latest window, on the host's clock."""
    waiting_since_ms: int | None = None
    """If there is no reading, the time at which the appliance came online."""
    readings: list[Reading] = field(default_factory=list)
    """The latest reading of each channel."""
    alarms: list[Alarm] = field(default_factory=list)
    """The active alarms, most severe first. They include those of the motor's earlier streams."""
    predecessor_results: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each channel's state and reason against a baseline that the appliance has not received."""
    last_asset: str | None = None
    """The asset that the device has last named, in any stream."""
    former_assets: list[str] = field(default_factory=list)
    """The device's earlier values of `asset`."""
    former_asset: str | None = None
    """If set, this is not the device's current motor, but the one of that name that it has left."""
    replaced_by: str | None = None
    """The device that has taken over the motor."""
    retirement: Row | None = None
    """The `person` and `time_ms` of the device's retirement."""
    conflicts: list[Conflict] = field(default_factory=list)
    asset_problems: list[str] = field(default_factory=list)
    asset_map: AssetMap | None = field(default=None, compare=False, repr=False)
    """The map that the motor was loaded with. Loading another costs a row per appliance."""

    def is_inherited(self, alarm: Alarm) -> bool:
        """Return whether `alarm` is from another appliance or history."""
        return (alarm.device, alarm.stream) != (self.device, self.stream)

    @property
    def is_former_asset(self) -> bool:
        return self.former_asset is not None

    @property
    def is_withdrawn(self) -> bool:
        """Whether the appliance is no longer expected to monitor this motor."""
        return bool(self.retirement or self.replaced_by or self.is_former_asset)

    @property
    def predecessor_conditions(self) -> list[tuple[str, str]]:
        return list(self.predecessor_results.values())

    @property
    def is_listed(self) -> bool:
        """Whether the overview has a row for the motor. No unacknowledged alarm leaves it."""
        return not self.is_withdrawn or bool(self.unacknowledged_alarms)

    @property
    def worst_reading(self) -> Reading | None:
        """The latest reading of the channel that needs attention most."""
        alarm_channel = self.alarms[0].channel if self.alarms else None

        def rank_reading(reading: Reading) -> tuple[int, bool, int]:
            state_rank = STATE_RANKS[reading.condition.state]
            return state_rank, reading.channel != alarm_channel, -reading.seq

        return min(self.readings, key=rank_reading, default=None)

    @property
    def asset(self) -> str | None:
        if self.is_former_asset:
            return self.former_asset or None
        return max(self.readings, key=lambda r: r.seq).asset if self.readings else self.last_asset

    @property
    def name(self) -> str:
        return self.asset or self.device

    @property
    def is_simulated(self) -> bool:
        return any(item.origin == "simulated" for item in self.readings or self.alarms)

    @property
    def measured_ms(self) -> int | None:
        """The end of the latest window of any channel, on the host's clock."""
        return max(self.measured_times_ms.values(), default=None)

    @property
    def timeout_ms(self) -> float:
        """The time without a reading after which the appliance is silent."""
        window_s = self.readings[0].window_s if self.readings else None
        return compute_silence_timeout_ms((self.status.period_s if self.status else 0) or window_s)

    @cached_property
    def silence_reason(self) -> str | None:
        """Why the motor is not being monitored, or None if it is."""
        age_ms = self.now_ms - (self.measured_ms or self.waiting_since_ms or self.now_ms)
        detail = f" Its last reading came {format_age(age_ms)}." if self.measured_ms else ""
        if self.is_former_asset:
            return f"The appliance has left this motor.{detail}"
        if self.retirement:
            return f"The appliance is retired.{detail}"
        if self.replaced_by:
            return f"The appliance has been replaced by {self.replaced_by}.{detail}"
        if self.online is False:
            return f"The appliance is offline.{detail}"
        if age_ms <= self.timeout_ms:
            return None
        if self.measured_ms:
            return f"The appliance has gone quiet.{detail}"
        return f"The appliance came online {format_age(age_ms)}, and has sent no reading."

    @property
    def is_silent(self) -> bool:
        """Whether the motor is not being monitored. Its `state` can then still be `act`."""
        return self.silence_reason is not None

    @property
    def reported_condition(self) -> tuple[str, str]:
        """The worst state of the readings, the alarms and the earlier baselines, and its reason."""
        conditions = [("unknown", "no reading has come yet")]
        if reading := self.worst_reading:
            conditions = [(reading.condition.state, reading.condition.reason)]
        conditions += [(alarm.severity, alarm.message) for alarm in self.alarms[:1]]
        conditions += self.predecessor_conditions
        conditions += [
            ("unknown", f"channel {channel} has no current reading")
            for channel, measured_ms in self.measured_times_ms.items()
            if self.now_ms - measured_ms > self.timeout_ms and not self.is_silent
        ]
        if self.status and "no_scope" in self.status.faults:
            conditions.append(("unknown", FAULT_MESSAGES["no_scope"]))
        return min(conditions, key=lambda condition: STATE_RANKS[condition[0]])

    @cached_property
    def state(self) -> str:
        state, _ = self.reported_condition
        return "silent" if self.silence_reason and state != "act" else state

    def has_state(self, state: str) -> bool:
        """Return whether the motor counts for `state`. It can be both `act` and `silent`."""
        return self.is_silent if state == "silent" else self.state == state

    @property
    def reason(self) -> str:
        state, reason = self.reported_condition
        sentence = describe_condition(reason, self.alarms)
        if self.silence_reason and state in ("act", "watch"):
            return f"{self.silence_reason} Before that: {sentence}"
        return self.silence_reason or sentence

    @property
    def unacknowledged_alarms(self) -> list[Alarm]:
        return [alarm for alarm in self.alarms if not alarm.acknowledged]

    @property
    def problems(self) -> list[str]:
        conflicts = [conflict.message for conflict in self.conflicts]
        return conflicts + self.asset_problems + (self.status.problems if self.status else [])

    @property
    def needs_attention(self) -> bool:
        return self.state in ("act", "silent", "watch")

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """Sorts by state, unacknowledged alarms, alarms, problems, aging score and name."""
        score = max((reading.aging.tracked or 0 for reading in self.readings), default=0)
        urgency = not self.unacknowledged_alarms, not self.alarms, not self.problems
        name_key = _build_natural_key(self.name)
        return STATE_RANKS[self.state], urgency, -round(score, 1), name_key, self.device

    def to_json(self) -> dict[str, Any]:
        """Return the motor's item in `/api/devices`, without the fields of its state."""
        latest = max(self.readings, key=lambda reading: reading.seq, default=None)
        return {
            "device": self.device,
            "asset": self.asset,
            "former_asset": self.is_former_asset,
            "online": self.online,
            "reading": latest and latest.model_dump(mode="json"),
            "channels": [reading.model_dump(mode="json") for reading in self.readings],
            "alarms": [alarm.model_dump(mode="json") for alarm in self.alarms],
            "problems": self.problems,
            "conflicts": [conflict._asdict() for conflict in self.conflicts],
        }


def _build_natural_key(name: str) -> list[str | int]:
    """Return a sort key by which `Pump 13` precedes `pump 103`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
