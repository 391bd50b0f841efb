"""`host opcua`: the OPC UA server and its trust list."""

from pathlib import Path
from typing import Annotated

import typer

from edge.common.cli import poll_until_signal
from host.cli.dependencies import require_extra
from host.cli.fleet import DatabaseUrl

commands = typer.Typer()

Client = Annotated[
    str, typer.Argument(description="A thumbprint from `host opcua clients`, or a DER or PEM file.")
]


@commands.callback(invoke_without_command=True)
def serve_opcua(
    context: typer.Context,
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", description="0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, description="0 selects a free port.")
    ] = 4840,
    database: DatabaseUrl = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", description="[default: self-signed]")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="PEM", description="Its private key.")] = None,
    allow_unencrypted: Annotated[
        bool,
        typer.Option("--allow-unencrypted", description="Also let anyone read without security."),
    ] = False,
) -> None:
    """Serve the fleet's values and alarms over OPC UA, or manage the trusted clients."""
    if context.invoked_subcommand:
        return
    require_extra("host opcua", "opcua")
    import asyncio
    import logging

    from host.backup.lock import acquire_fleet_lock
    from host.config import resolve_database_url
    from host.opcua.identity import load_identity
    from host.opcua.server import EndpointConfig, limit_library_logging
    from host.opcua.service import serve_fleet
    from host.opcua.trust import describe_certificate, read_trusted

    logging.basicConfig(format="host: %(message)s")
    limit_library_logging()
    ticks, store_url = poll_until_signal(0), resolve_database_url(database)
    config = EndpointConfig(listen, port, allow_unencrypted)
    identity = load_identity(config.hostname, certificate, key)
    lines = [
        f"Its certificate is {identity.certificate_path}:",
        f"  {describe_certificate(identity.certificate)}",
    ]
    if not identity.has_hostname(config.hostname):
        lines.append(
            f"It does not name {config.hostname}. If clients reject it, "
            + ("use another." if certificate else "delete it and restart.")
        )
    if not read_trusted():
        lines.append("No client is trusted yet. Connect one, and run `host opcua clients`.")
    if allow_unencrypted:
        lines.append("Anyone who can reach the port can read without encryption.")

    def print_endpoint(url: str) -> None:
        print(f"The OPC UA server is at {url}", *lines, sep="\n", flush=True)

    with acquire_fleet_lock():
        asyncio.run(serve_fleet(store_url, config, identity, ticks, print_endpoint))


@commands.command("clients")
def list_clients() -> None:
    """List the trusted clients, and those that were rejected."""
    from host.opcua.trust import describe_certificate, read_rejected, read_trusted

    lines = [f"trusted   {describe_certificate(item)}" for item in read_trusted()]
    if rejected := read_rejected():
        lines += [f"rejected  {describe_certificate(item)}" for item in rejected]
        lines.append(
            "Compare a thumbprint with the client's, and run `host opcua trust THUMBPRINT`."
        )
    print("\n".join(lines) or "No client is trusted, and none has tried to connect.")


@commands.command("trust")
def add_client(client: Client) -> None:
    """Let a client connect. A running server applies this at once."""
    from host.opcua.trust import describe_certificate, trust_client

    print(f"Trusted {describe_certificate(trust_client(client))}")


@commands.command("distrust")
def remove_client(client: Client) -> None:
    """Remove a client from the trust list. A running server closes its sessions."""
    from host.opcua.trust import describe_certificate, distrust_client

    print(f"No longer trusted: {describe_certificate(distrust_client(client))}")
