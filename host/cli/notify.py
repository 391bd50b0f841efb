"""`host notify`: the destinations of notifications."""

import sys
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from edge.errors import InputError
from host.cli.dependencies import require_extra
from host.cli.durations import parse_duration_ms
from host.cli.fleet import DatabaseUrl
from host.cli.store_connection import open_fleet_store


class _RedactingGroup(TyperGroup):
    """Keeps a misplaced URL, and thus its token, out of the parser's error messages."""

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except typer.TyperException as error:
            if "://" not in error.format_message():
                raise
            raise InputError("a URL is misplaced. See `host notify add --help`.") from None


commands = typer.Typer(
    cls=_RedactingGroup,
    description="Send alarms by e-mail, chat, SMS or webhook.",
    no_args_is_help=True,
)

_NAME_HELP = "As `host notify list` shows it."


@commands.command("add", context_settings={"allow_extra_args": True})
def add_destination(
    context: typer.Context,
    url: Annotated[
        str, typer.Argument(description="An Apprise URL in quotes, or - to read it from stdin.")
    ],
    name: Annotated[str | None, typer.Option(description="[default: such as email-1]")] = None,
    severity: Annotated[
        Literal["watch", "silent", "act"],
        typer.Option(description="The lowest one to send. An offline appliance is silent."),
    ] = "watch",
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", description="Only this group. Can be repeated."),
    ] = None,
    escalate_after: Annotated[
        str | None,
        typer.Option(metavar="30m", description="Only what stays unacknowledged for this long."),
    ] = None,
    digest: Annotated[bool, typer.Option("--digest", description="Add a weekly digest.")] = False,
    link: Annotated[
        str | None,
        typer.Option(metavar="URL", description="The web UI, as the recipients reach it."),
    ] = None,
    database: DatabaseUrl = None,
) -> None:
    """Add a destination. A running `host fleet` uses it at once."""
    if context.args:
        raise InputError("`host notify add` takes one URL. Put it in single quotes.")
    require_extra("host notify add", "notify")
    from host.notifications import management
    from host.store.outbox import count_pending

    escalation_ms = parse_duration_ms(escalate_after, "--escalate-after") if escalate_after else 0
    if url == "-":
        url = typer.prompt("URL", hide_input=True) if sys.stdin.isatty() else sys.stdin.readline()
    with open_fleet_store(database) as store:
        destination = management.add_destination(
            store,
            url.strip(),
            name=name,
            min_severity=severity,
            group_names=tuple(groups or ()),
            escalation_ms=escalation_ms,
            link_url=link,
            with_digest=digest,
        )
        backlog_count = count_pending(store).get(destination.name)
    print(f"Added {destination.name}. It receives {management.describe_routing(destination)}")
    if backlog_count:
        print(f"Unacknowledged alarms: {backlog_count:,}. `host fleet` sends them as one message.")
    print(f"Try it with `host notify test {destination.name}`.")


@commands.command("list")
def list_destinations(database: DatabaseUrl = None) -> None:
    """List the destinations, with their routing and the state of their deliveries."""
    require_extra("host notify list", "fleet")
    from host.notifications.management import format_destinations

    with open_fleet_store(database) as store:
        print(format_destinations(store))


@commands.command("remove")
def remove_destination(
    name: Annotated[str, typer.Argument(description=_NAME_HELP)], database: DatabaseUrl = None
) -> None:
    """Remove a destination and its undelivered notifications."""
    require_extra("host notify remove", "fleet")
    from host.notifications.management import get_destination
    from host.store.destinations import delete_destination

    with open_fleet_store(database) as store:
        delete_destination(store, name := get_destination(store, name).name)
    print(f"Removed {name}.")


@commands.command("test")
def send_test_messages(
    name: Annotated[str | None, typer.Argument(description=f"{_NAME_HELP} [default: all]")] = None,
    digest: Annotated[bool, typer.Option("--digest", description="Send the digest now.")] = False,
    database: DatabaseUrl = None,
) -> None:
    """Send a test message now, and report whether the service has accepted it."""
    require_extra("host notify test", "notify")
    from host.notifications.management import get_destination, send_test_message
    from host.store import destinations

    failed_names = []
    with open_fleet_store(database) as store:
        selected = [get_destination(store, name)] if name else destinations.list_destinations(store)
        if not selected:
            raise InputError("there are no destinations. Add one with `host notify add URL`.")
        for destination in selected:
            if error := send_test_message(store, destination, is_digest=digest):
                failed_names.append(destination.name)
            print(f"{destination.name}: {f'FAILED: {error}' if error else 'sent.'}", flush=True)
    if failed_names:
        raise InputError(f"the test has failed for {', '.join(failed_names)}.")
