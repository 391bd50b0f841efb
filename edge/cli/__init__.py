"""The `edge` program. Commands import their modules when they run, so that `--help` is fast."""

import os

from edge.cli import appliance, backup, measure, relays, setup
from edge.common.cli import create_cli, run_cli


def main() -> None:
    """Run the `edge` program."""
    # The matrices are small, and idle BLAS threads would spin on cores that acquisition needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    program = create_cli("Measure partial discharge (PD) in recordings, or monitor a motor.")
    for module in (measure, appliance, setup, relays, backup):
        program.add_typer(module.commands)
    run_cli(program, "edge")
