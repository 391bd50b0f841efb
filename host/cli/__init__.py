"""The `host` program. Commands import their modules when they run, so that `--help` is fast."""

from edge.common.cli import create_cli, run_cli
from host.cli import (
    capture,
    collect,
    credentials,
    deploy,
    fleet,
    models,
    notify,
    opcua,
    retire,
    shelve,
    store,
)


def main() -> None:
    """Run the `host` program."""
    program = create_cli("Train models, deploy them to appliances, and monitor the fleet.")
    for module in (models, deploy, capture, credentials, fleet, retire, shelve, store):
        program.add_typer(module.commands)
    program.add_typer(collect.commands, name="collect")
    program.add_typer(notify.commands, name="notify")
    program.add_typer(opcua.commands, name="opcua")
    run_cli(program, "host")
