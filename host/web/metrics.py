"""Prometheus metrics. A value of bad quality is omitted, because any number could look healthy."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge.formats.signals import SIGNALS, QualityReason, Signal, SignalValue
from host.fleet.loader import read_fleet
from host.fleet.motor import Motor
from host.fleet.signals import ChannelSignals, MotorSignals
from host.store.collectors import CollectorState, load_collector_state
from host.store.database import Store
from host.store.shelves import Shelves, find_shelf, load_shelves

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_BASE_UNITS = {
    "mV": ("_volts", 1e3),
    "V": ("_volts", 1),
    "pC": ("_coulombs", 1e12),
    "nC": ("_coulombs", 1e9),
    "Hz": ("_hertz", 1),
}
"""The suffix of a metric's name for each unit, and the divisor that converts to that base unit."""
_DESCRIPTIONS = {
    "collector_up": "1 if a collector is receiving the appliances' messages, and otherwise 0.",
    "appliance_up": "1 if current readings are arriving from the appliance, and otherwise 0.",
    "appliance_health": "1 for the monitor's state, which follows NAMUR NE 107.",
    "appliance_fault": "1 for each last known fault of the appliance or its sensors.",
    "motor_condition": "The worst condition of the channels: 1 is OK, 2 is Watch and 3 is Act.",
    "reading_timestamp_seconds": "The end of the channel's latest window, on the host's clock.",
    "signal_degraded": "1 for each signal whose quality is uncertain or bad, with the reason.",
    "alarms": "The last known number of active alarms. It is absent instead of 0.",
}
_UNREPORTED_REASONS = (QualityReason.GOOD, QualityReason.NOT_APPLICABLE)
"""A signal that the installation lacks would add a constant series to every channel."""

type _Labels = dict[str, str]


class _FleetCollector(Collector):
    """The metrics of one snapshot of the fleet."""

    def __init__(
        self, motors: Iterable[Motor], collector: CollectorState, shelves: Shelves
    ) -> None:
        self._families: dict[str, Metric] = {}
        self._add_sample("collector_up", {}, collector.error is None)
        alarm_counts: Counter[tuple[tuple[str, str], ...]] = Counter()
        for motor in motors:
            origin = "simulated" if motor.is_simulated else "measured"
            labels = {"device": motor.device, "asset": motor.asset or "", "origin": origin}
            # An appliance that was retired or replaced is not down, but its alarms still count.
            if not motor.is_withdrawn:
                self._add_motor(MotorSignals(motor, collector), labels)
            for alarm in motor.alarms:
                alarm_labels = labels | {
                    "origin": alarm.origin,
                    "channel": alarm.channel,
                    "kind": alarm.kind,
                    "severity": alarm.severity,
                    "acknowledged": str(alarm.acknowledged).lower(),
                    "shelved": str(find_shelf(shelves, alarm) is not None).lower(),
                }
                alarm_counts[tuple(alarm_labels.items())] += 1
        for label_items, count in alarm_counts.items():
            self._add_sample("alarms", dict(label_items), count)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _add_motor(self, item: MotorSignals, labels: _Labels) -> None:
        self._add_sample("appliance_up", labels, item.is_measuring)
        self._add_sample("appliance_health", labels | {"health": item.health.name.lower()}, 1)
        for fault in item.faults:
            self._add_sample("appliance_fault", labels | {"fault": fault}, 1)
        if item.condition.value is not None:
            self._add_sample("motor_condition", labels, item.condition.value)
        self._add_quality("motor_condition", item.condition, labels)
        for channel in item.channels:
            channel_labels = labels | {"channel": channel.name}
            if measured_ms := item.motor.measured_times_ms.get(channel.name):
                self._add_sample("reading_timestamp_seconds", channel_labels, measured_ms / 1000)
            # In an outage, each signal of the fleet would get a series that repeats one reason.
            for signal in SIGNALS if item.is_measuring else ():
                self._add_signal(signal, channel, channel_labels)

    def _add_signal(self, signal: Signal, channel: ChannelSignals, labels: _Labels) -> None:
        state = channel.values[signal.name]
        if state.value is not None:
            suffix, divisor = _BASE_UNITS.get(signal.get_unit(channel.reading) or "", ("", 1))
            name = f"channel_{signal.name}{suffix}"
            self._add_sample(name, labels, state.value / divisor, signal.description)
        self._add_quality(signal.name, state, labels)

    def _add_quality(self, name: str, state: SignalValue, labels: _Labels) -> None:
        if state.reason not in _UNREPORTED_REASONS:
            details = {"signal": name, "quality": state.quality.value, "reason": state.reason.label}
            self._add_sample("signal_degraded", labels | details, 1)

    def _add_sample(self, name: str, labels: _Labels, value: float, description: str = "") -> None:
        if (family := self._families.get(name)) is None:
            family = GaugeMetricFamily(f"pdwatch_{name}", description or _DESCRIPTIONS[name])
            self._families[name] = family
        family.add_sample(family.name, labels, value)


def render_metrics(store: Store, now_ms: int) -> bytes:
    """Return the metrics in Prometheus's text format."""
    collector, shelves = load_collector_state(store, now_ms), load_shelves(store, now_ms)
    with read_fleet(store, now_ms) as fleet:
        metrics = _FleetCollector(fleet.iter_listed_motors(), collector, shelves)
    return generate_latest(metrics)
