"""`host shelve`: suppress the notifications of an alarm for a limited time."""

from typing import Annotated

import typer

from edge.errors import InputError
from host.cli.dependencies import require_extra
from host.cli.durations import parse_duration_ms
from host.cli.fleet import DatabaseUrl
from host.cli.store_connection import open_fleet_store

commands = typer.Typer()


@commands.command("shelve")
def shelve_alarms(
    device: Annotated[
        str | None, typer.Argument(description="[default: list what is shelved]")
    ] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="8h", description="At most 30d.")
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", description="For the event log.")
    ] = None,
    channel: Annotated[str | None, typer.Option(metavar="A", description="[default: all]")] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            metavar="level",
            description="A kind of alarm, or `monitor` for an offline appliance. [default: all "
            "active alarms]",
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", description="End the shelving now.")] = False,
    database: DatabaseUrl = None,
) -> None:
    """Suppress the notifications of an appliance's alarms until an expiry time."""
    require_extra("host shelve", "fleet")
    from host.notifications import shelving
    from host.rollout.changes import get_person
    from host.store.database import get_time_ms
    from host.store.shelves import load_shelves

    if device is None:
        if duration or reason or channel or kind or undo:
            raise InputError("specify the appliance, as in `host shelve box-01 --for 8h`.")
        with open_fleet_store(database) as store:
            lines = map(shelving.format_shelf, load_shelves(store, get_time_ms()).values())
        print("\n".join(lines) or "Nothing is shelved.")
        return
    selection = shelving.Selection(device, channel, kind)
    if undo:
        if duration or reason:
            raise InputError("--undo cannot be combined with --for or --reason.")
        with open_fleet_store(database) as store:
            for shelf in shelving.unshelve_selection(store, selection, get_person()):
                print(f"{shelf.device}: {shelf.subject} is no longer shelved.")
        return
    if not (duration and reason):
        raise InputError("shelving requires --for and --reason, as in --for 8h --reason overhaul.")
    duration_ms = parse_duration_ms(duration, "--for")
    with open_fleet_store(database) as store:
        for shelf in shelving.shelve_selection(store, selection, duration_ms, get_person(), reason):
            print(shelving.format_shelf(shelf))
