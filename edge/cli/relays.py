"""The commands that drive the relays while the appliance is stopped."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from edge.cli.options import ConfigPath, declare_option
from edge.errors import InputError

if TYPE_CHECKING:
    from edge.config.outputs import RelaySettings
    from edge.outputs.relays import RelayDriver

_TEST_STEPS = {
    "OK": ("health", "watch", "act"),
    "Watch": ("health", "act"),
    "Act": ("health",),
    "Monitor fault": ("watch", "act"),
}
"""The energized relays in each state that `edge relays test` signals."""

commands = typer.Typer()
_relay_commands = typer.Typer(description="Test or de-energize the relays.", no_args_is_help=True)
commands.add_typer(_relay_commands, name="relays")


@_relay_commands.command("test")
def run_relay_test(
    config_path: ConfigPath = None,
    step_s: Annotated[
        float, declare_option("--seconds", "S", "Seconds per state.", min=0.01, max=3600)
    ] = 5,
) -> None:
    """Signal OK, Watch, Act and a monitor fault in turn. The plant sees real alarms."""
    import time

    from edge.common.cli import poll_until_signal
    from edge.config.appliance import read_local_config
    from edge.outputs.relays import UPDATE_INTERVAL_S

    if (settings := read_local_config(config_path).relays) is None:
        raise InputError("the configuration has no [relays] table. Add one that names the lines.")
    ticks = poll_until_signal(min(UPDATE_INTERVAL_S, step_s))
    with closing(_start_driver(settings)) as driver:
        for label, names in _TEST_STEPS.items():
            _print_state(label, names, settings)
            deadline_s = time.monotonic() + step_s
            for _ in ticks:
                driver.energize_relays(names)
                if time.monotonic() >= deadline_s:
                    break
            else:
                break
    _print_state("Stopped", (), settings)


@_relay_commands.command("off")
def release_relays(config_path: ConfigPath = None) -> None:
    """De-energize the relays, if any are configured. The service does this after every exit."""
    from edge.config.appliance import read_local_config

    if settings := read_local_config(config_path).relays:
        _start_driver(settings).close()
        _print_state("Stopped", (), settings)


def _start_driver(settings: RelaySettings) -> RelayDriver:
    from edge.outputs.relays import RelayDriver
    from edge.outputs.service import require_output_extra

    require_output_extra("relays")
    return RelayDriver(settings)


def _print_state(label: str, energized_names: tuple[str, ...], settings: RelaySettings) -> None:
    states = [
        f"{name} ({line}) {'energized' if name in energized_names else 'released':9}"
        for name, line in settings.lines.items()
        if name != "pulse"
    ]
    print(f"{label:15}{'  '.join(states)}".rstrip(), flush=True)
