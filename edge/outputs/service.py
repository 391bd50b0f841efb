"""Run the configured outputs. A failed output is reported and retried, and monitoring continues."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from threading import Event

from edge.common.threads import Worker
from edge.config.appliance import Config
from edge.errors import InputError, PdwatchError
from edge.outputs.state import OutputState
from edge.storage.output_problems import OUTPUT_NAMES, save_output_problem

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 10.0
_JOIN_TIMEOUT_S = 4.0
_MODULES_BY_OUTPUT = {"modbus": "pymodbus", "relays": "gpiod"}

type _Output = Callable[[Event, Callable[[], None]], None]
"""It runs until the event is set, and calls the function once it works."""


def require_output_extra(name: str) -> None:
    """Raise `InputError` unless the extra of the output `name` is installed."""
    if find_spec(module := _MODULES_BY_OUTPUT[name]) is None:
        raise InputError(
            f"[{name}] needs {module}. In pdwatch's source directory, run pip install '.[{name}]'."
        )


@contextmanager
def run_outputs(config: Config) -> Iterator[OutputState | None]:
    """Run the outputs during the block. Yield their state, or None if `config` has no output."""
    state, outputs = OutputState(), dict[str, _Output]()
    if config.modbus:
        require_output_extra("modbus")
        from edge.outputs.modbus import serve_modbus

        outputs["modbus"] = partial(serve_modbus, config.modbus, state)
    if config.relays:
        require_output_extra("relays")
        from edge.outputs.relays import drive_relays

        outputs["relays"] = partial(drive_relays, config.relays, state)
    for name in OUTPUT_NAMES:
        save_output_problem(config.directory, name, None)
    with ExitStack() as cleanup:
        stop_event = Event()
        for name, output in outputs.items():
            target = partial(_run_with_retries, name, output, config.directory, stop_event)
            cleanup.callback(Worker(name, target).join, _JOIN_TIMEOUT_S)
        cleanup.callback(stop_event.set)
        yield state if outputs else None


def _run_with_retries(name: str, output: _Output, directory: Path, stop_event: Event) -> None:
    problem: str | None = None
    earliest_retry_s = 0.0

    def report_problem(message: str | None) -> None:
        nonlocal problem
        if message != problem:
            log.warning("%s", message or f"the output {name} has recovered")
            save_output_problem(directory, name, problem := message)

    while not stop_event.is_set():
        try:
            output(stop_event, partial(report_problem, None))
        # Whatever ends an output, the motor must stay monitored.
        except Exception as error:
            is_expected = isinstance(error, PdwatchError)
            report_problem(str(error) if is_expected else f"the output {name} failed: {error!r}")
            # The first retry is immediate, because a dead driver may have left a relay energized.
            stop_event.wait(earliest_retry_s - time.monotonic())
            earliest_retry_s = time.monotonic() + RETRY_INTERVAL_S
