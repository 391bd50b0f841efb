"""An output state with a manual clock, which receives readings without a pipeline."""

from edge.config.meter import MeterSettings
from edge.config.outputs import RelaySettings
from edge.formats.alarm import Alarm
from edge.formats.reading import Condition
from edge.outputs.relays import select_energized_relays
from edge.outputs.state import OutputState
from harness.factories import make_reading


def make_alarm(severity, **changes):
    identity = {"device": "d", "stream": "s", "id": 1, "revision": 1, "asset": None, "setup": 1}
    cause = {"kind": "level", "message": "Qm is high", "time": None, "evidence": []}
    defaults = {"channel": "A", "origin": "measured", "severity": severity}
    return Alarm(**identity | cause | defaults | changes)


class ScriptedOutputs:
    def __init__(self, channels="A", origin="measured", **meter):
        self.now_s, self._channels, self._origin = 1000.0, channels, origin
        self.state = OutputState(lambda: self.now_s)
        self.state.start_pipeline(MeterSettings(**meter))
        self.advance_loop(0)

    def advance_loop(self, duration_s):
        self.now_s += duration_s
        self.state.record_progress(self._channels, self._origin)

    def store_reading(self, state="ok", alarms=(), health_faults=(), **changes):
        condition = Condition(state=state, reason="scripted")
        reading = make_reading(condition=condition, origin=self._origin, **changes)
        self.state.record_reading(reading, self.now_s, alarms, health_faults)

    def list_energized(self, **settings):
        settings = RelaySettings(health="GPIO0", **settings)
        return select_energized_relays(self.state.take_snapshot(), settings)
