"""The relay outputs. A relay is energized only while all is well, so any failure releases it."""

import logging
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from itertools import cycle
from multiprocessing import Pipe
from threading import Event

from edge.config.outputs import RelaySettings
from edge.errors import InputError
from edge.formats.signals import ConditionCode
from edge.outputs.state import LOOP_TIMEOUT_S, OutputState, Snapshot

log = logging.getLogger(__name__)

UPDATE_INTERVAL_S = 0.5
"""The relays are set this often, which makes `pulse` a square wave of 1 Hz."""
_START_TIMEOUT_S = 30.0
"""The time for the driver process to start on a busy board."""
_EXIT_TIMEOUT_S = 2.0


class RelayDriver:
    """A `relay_driver` process. It de-energizes all relays unless they are set continually.

    The constructor and `energize_relays` raise `InputError` if the lines cannot be driven.
    """

    def __init__(self, settings: RelaySettings) -> None:
        self._connection, child_connection = Pipe()
        self._pulse_levels = cycle([True, False])
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.relay_driver", str(descriptor)],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Ctrl-C and Ctrl-Z must not end or suspend it with energized relays.
                start_new_session=True,
            )
        message = settings.chip, settings.lines, settings.active_low, LOOP_TIMEOUT_S
        self._send_message(message, _START_TIMEOUT_S)

    def energize_relays(self, names: Collection[str]) -> None:
        """Energize the relays in `names` and release the others. `pulse` toggles with `health`."""
        pulse = ["pulse"] if "health" in names and next(self._pulse_levels) else []
        self._send_message([*names, *pulse], LOOP_TIMEOUT_S)

    def close(self) -> None:
        """De-energize all relays, and end the process."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self._process.kill()
        self._process.wait()

    def _send_message(self, message: object, timeout_s: float) -> None:
        error = "their driver process has ended or hung."
        with suppress(EOFError, OSError):
            self._connection.send(message)
            if self._connection.poll(timeout_s):
                error = self._connection.recv()
        if error:
            self.close()
            raise InputError(f"the relays cannot be driven: {error}")


def select_energized_relays(snapshot: Snapshot, settings: RelaySettings) -> list[str]:
    """Return the names of the relays that `snapshot` energizes."""
    if not snapshot.is_measuring or (snapshot.is_simulated and not settings.follow_simulation):
        return []
    condition = snapshot.condition.value or 0
    states = {
        "health": snapshot.is_healthy,
        "watch": condition < ConditionCode.WATCH,
        "act": condition < ConditionCode.ACT,
    }
    return [name for name, is_energized in states.items() if is_energized]


def drive_relays(
    settings: RelaySettings, state: OutputState, stop_event: Event, on_ready: Callable[[], None]
) -> None:
    """Make the relays follow `state` until `stop_event` is set, and then de-energize them."""
    with closing(RelayDriver(settings)) as driver:
        on_ready()
        has_warned = settings.follow_simulation
        while not stop_event.wait(UPDATE_INTERVAL_S):
            snapshot = state.take_snapshot()
            driver.energize_relays(select_energized_relays(snapshot, settings))
            if snapshot.is_simulated and not has_warned:
                log.warning("simulated data energizes no relay without relays.follow_simulation")
                has_warned = True
