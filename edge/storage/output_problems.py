"""The files through which the running appliance tells other commands that an output has failed."""

from contextlib import suppress
from pathlib import Path

from edge.common.files import write_atomically

OUTPUT_NAMES = ("modbus", "relays")
"""Each is also the name of a configuration table, and of an extra."""


def save_output_problem(directory: Path, name: str, message: str | None) -> None:
    """Store the problem of the output `name`, or delete it if `message` is None."""
    path = directory / f"{name}.problem"
    with suppress(OSError):
        if message is None:
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, message.encode(errors="replace"))


def load_output_problems(directory: Path) -> dict[str, str]:
    """Return the problem of each output that has one, by name."""
    problems = {}
    for name in OUTPUT_NAMES:
        with suppress(OSError):
            problems[name] = (directory / f"{name}.problem").read_text("utf-8", "replace")
    return problems
