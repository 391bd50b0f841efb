"""The process that holds the relays' GPIO lines, and de-energizes them if its parent fails.

A line keeps its level while its holder hangs, and on a Raspberry Pi even after its holder dies.
Only a second process can therefore signal that the appliance has crashed or hung.
"""

import signal
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import gpiod
from gpiod.line import Direction, Value

from edge.errors import InputError

_CONSUMER_NAME = "pdwatch"
_LINE_REMEDY = "List the lines with `gpioinfo`, and correct [relays]."


def find_chip(lines: Iterable[str | int], directory: Path = Path("/dev")) -> Path:
    """Return the GPIO chip that has all `lines`. Chip numbers change between kernel releases."""
    matches, lines = [], list(lines)
    for path in sorted({path.resolve() for path in directory.glob("gpiochip*")}):
        with gpiod.Chip(str(path)) as chip, suppress(FileNotFoundError):
            for line in lines:
                chip.line_offset_from_id(line)
            matches.append(path)
    if len(matches) > 1:
        raise InputError(f"{len(matches)} GPIO chips have the lines {lines}. Set relays.chip.")
    if not matches:
        raise InputError(f"no GPIO chip has all of the lines {lines}. {_LINE_REMEDY}")
    return matches[0]


def _request_lines(path: Path, lines: Iterable[str | int], active_low: bool) -> gpiod.LineRequest:
    """Request `lines` as outputs that are de-energized from the start."""
    settings = gpiod.LineSettings(
        direction=Direction.OUTPUT, output_value=Value.INACTIVE, active_low=active_low
    )
    with gpiod.Chip(str(path)) as chip:
        for line in lines:
            try:
                info = chip.get_line_info(line)
            except FileNotFoundError, ValueError:
                raise InputError(f"{path} has no line {line!r}. {_LINE_REMEDY}") from None
            if info.used:
                raise InputError(
                    f"line {line!r} is in use by {info.consumer or 'the kernel'}. "
                    "Stop that program, or choose another line."
                )
        return chip.request_lines(dict.fromkeys(lines, settings), _CONSUMER_NAME)


def _drive_lines(
    parent: Connection, request: gpiod.LineRequest, lines: Mapping[str, str | int], timeout_s: float
) -> None:
    """Energize the relays that each message names, and none after `timeout_s` without one."""

    def energize_relays(names: Iterable[str]) -> None:
        request.set_values({line: Value(int(name in names)) for name, line in lines.items()})

    try:
        while True:
            parent.send(None)
            if not parent.poll(timeout_s):
                energize_relays([])
            energize_relays(parent.recv())
    finally:
        energize_relays([])


def main() -> None:
    """Serve the connection whose descriptor is the argument. A reply is None, or an error text."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError, ConnectionError):
        path, lines, active_low, timeout_s = parent.recv()
        try:
            path = path or find_chip(lines.values())
            with _request_lines(path, lines.values(), active_low) as request:
                _drive_lines(parent, request, lines, timeout_s)
        except PermissionError:
            parent.send("there is no permission for the GPIO chip. Add the user to the group gpio.")
        except OSError as error:
            parent.send(f"{path or 'a GPIO chip'}: {error.strerror}. Check relays.chip.")
        except ValueError as error:
            parent.send(str(error))


if __name__ == "__main__":
    main()
