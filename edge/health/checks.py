"""The health of the appliance, as distinct from the condition of the motor."""

import time
from dataclasses import dataclass

from edge.common.files import get_available_bytes
from edge.config.appliance import Config
from edge.formats.faults import FAULT_MESSAGES, Fault
from edge.health.clock import is_clock_set
from edge.health.losses import list_recent_losses
from edge.storage.history import History
from edge.storage.output_problems import load_output_problems
from edge.storage.record_exchange import load_exchange_state
from edge.storage.scope_state import load_scope_state

_MAX_DATA_LOSS_MESSAGES = 10


@dataclass(frozen=True)
class Health:
    """The result of `check_health`."""

    faults: list[Fault]
    problems: list[str]
    """The messages of the scope, the faults and the outputs, and reports of recent data loss."""


def check_health(config: Config, history: History, *, has_write_failure: bool = False) -> Health:
    """Collect the faults of the latest readings, the clock, the disk and the broker connection."""
    faults = [
        (fault, f"channel {reading.channel}: {FAULT_MESSAGES[fault]}")
        for reading in history.get_latest_readings()
        for fault in reading.faults
    ]
    if not is_clock_set(time.time()):
        faults.append(("clock_unset", FAULT_MESSAGES["clock_unset"]))
    if has_write_failure or not get_available_bytes(config.directory):
        faults.append(("disk_nearly_full", FAULT_MESSAGES["disk_nearly_full"]))
    if uplink_fault := history.get_uplink_fault():
        faults.append((uplink_fault, history.get_uplink_status() or FAULT_MESSAGES[uplink_fault]))
    losses = list_recent_losses(config, history)
    if config.broker and (error := load_exchange_state(history).error):
        message = f"the broker rejects the asset's record: {error}. Allow `record` in its ACL"
        losses.insert(0, message)
    scope_state = load_scope_state(config.directory)
    scope_problems = list(map(str, scope_state.problems)) if scope_state else []
    return Health(
        faults=list(dict.fromkeys(fault for fault, _ in faults)),
        problems=scope_problems
        + [message for _, message in faults]
        + list(load_output_problems(config.directory).values())
        + losses[:_MAX_DATA_LOSS_MESSAGES],
    )
