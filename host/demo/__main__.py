"""Start the demo's broker, appliances and web UI, and simulate windows until interrupted."""

import logging
import os
import shlex
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Annotated

import typer

from edge.common.cli import create_cli, poll_until_signal, run_cli
from edge.common.time_units import DAY_S, HOUR_S
from edge.config.appliance import Config
from edge.config.broker import BrokerSettings
from host.demo.appliance import SimulatedAppliance
from host.demo.broker import LocalBroker
from host.demo.inbox import build_inbox_url
from host.service import run_fleet_service
from host.simulation.demo_motors import HISTORY_DAYS, DemoMotor, make_demo_motors
from host.simulation.windows import LIVE_S
from host.web.server import ListenConfig

_REPLAY_INTERVAL_S = 8 * HOUR_S
"""The simulated time between windows while the history is replayed."""


def run_demo(
    port: Annotated[int, typer.Option(min=0, max=65535, description="[default: a free port]")] = 0,
    browser: Annotated[bool, typer.Option(description="Open the web UI in a browser.")] = True,
) -> None:
    """Show the web UI with five simulated motors."""
    ticks = poll_until_signal(0.001)
    logging.getLogger("edge").setLevel(logging.ERROR)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="pdwatch-demo-")))
        broker = BrokerSettings(url=stack.enter_context(LocalBroker(directory)).url)
        store_url = str(directory / "fleet.sqlite")
        service = stack.enter_context(run_fleet_service(broker, store_url, ListenConfig(port=port)))
        appliances = {
            motor: stack.enter_context(_create_appliance(motor, directory, broker))
            for motor in make_demo_motors()
        }
        _print_instructions(str(service.url), broker.url, store_url)
        # Without a display, Python would start a text browser in this terminal.
        if browser and any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
            Thread(target=webbrowser.open, args=[service.url], daemon=True).start()
        for _ in zip(ticks, _simulate_windows(appliances), strict=False):
            service.raise_if_failed()
    with suppress(OSError):
        print("\nStopped the appliances, the web UI and the broker.", flush=True)


def _create_appliance(motor: DemoMotor, root: Path, broker: BrokerSettings) -> SimulatedAppliance:
    settings = {
        "device": motor.device,
        "asset": motor.asset,
        "broker": broker,
        "alarms": {"rated_voltage_v": motor.rated_voltage_v},
        "history": {"folder": root / motor.device, "max_mb": 100},
        "meter": {"window_s": LIVE_S},
    }
    return SimulatedAppliance(Config.model_validate(settings))


def _print_instructions(web_url: str, broker_url: str, store_url: str) -> None:
    # Print paths, because `host` alone is a DNS tool unless the virtual environment is active.
    bin_directory = Path(sys.executable).parent
    host, edge = os.path.relpath(bin_directory / "host"), os.path.relpath(bin_directory / "edge")
    print(
        "pdwatch demo: SIMULATED DATA\n"
        "One healthy motor, one aging, one with corona and interference, one with a dead sensor,\n"
        "and one that discharges on the edges of its inverter.\n"
        f"Their last {HISTORY_DAYS} days are replayed first, and then they run live.\n\n"
        f"  Web UI          {web_url}\n"
        f"  Get an e-mail   {host} notify add --database {shlex.quote(store_url)} "
        f"'{build_inbox_url()}'\n"
        f"  Add a motor     {edge} run --simulate --broker {broker_url}\n"
        f"  Deploy a model  {host} train && {host} deploy --broker {broker_url}\n"
        "  Step by step    docs/tutorial.md\n"
        "  Stop            Ctrl-C\n",
        flush=True,
    )


def _simulate_windows(appliances: dict[DemoMotor, SimulatedAppliance]) -> Iterator[None]:
    """Replay the history, then continue in real time. Yields often, so that it can be stopped."""
    live_start_s = time.time()
    start_s = live_start_s - HISTORY_DAYS * DAY_S
    states: dict[str, str] = {}
    while True:
        while (remaining_s := start_s + LIVE_S - time.time()) > 0:
            time.sleep(min(remaining_s, 0.2))
            yield
        for motor, appliance in appliances.items():
            window = motor.generate_window((start_s - live_start_s) / DAY_S, start_s)
            if (reading := appliance.process_window(window, start_s)) and start_s >= live_start_s:
                state, reason = reading.condition.state, reading.condition.reason
                if states.get(motor.device) != state:
                    print(f"{motor.device}  {motor.asset:<19} {state:<8} {reason}", flush=True)
                states[motor.device] = state
            yield
        is_replay = start_s + _REPLAY_INTERVAL_S < live_start_s
        start_s += _REPLAY_INTERVAL_S if is_replay else max(LIVE_S, time.time() - LIVE_S - start_s)


if __name__ == "__main__":
    cli = create_cli("")
    cli.command()(run_demo)
    run_cli(cli, "demo")
