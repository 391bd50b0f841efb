"""Commands that manage the credentials of the host, of appliances and of other programs."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edge.errors import InputError
from host.cli.deploy import BrokerUrl, Groups

if TYPE_CHECKING:
    from host.credentials.login import Login

commands = typer.Typer()
token_commands = typer.Typer(
    description="Manage the read-only tokens for /metrics and the JSON API.", no_args_is_help=True
)
commands.add_typer(token_commands, name="token")

TokenName = Annotated[str, typer.Argument(description="The program that uses the token.")]


@commands.command("login")
def save_broker_login(
    username: Annotated[str, typer.Argument(description="The host's account on the broker.")],
    url: BrokerUrl = None,
    ca: Annotated[
        Path | None,
        typer.Option(metavar="PEM", description="The broker's authority. [default: the system's]"),
    ] = None,
) -> None:
    """Verify and save the host's broker login. The password can be piped to standard input."""
    from host.config import resolve_broker
    from host.credentials.login import save_login

    resolve_broker(url)
    broker = save_login(url, _prompt_for_login(username), ca)
    print(f"Logged in to {broker.url}. The password is in {broker.password_file}.")


@commands.command("provision")
def provision_device(
    device: Annotated[
        str, typer.Argument(description="The appliance's name: letters, digits, - and _.")
    ],
    directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", description="The output directory.")
    ],
    url: BrokerUrl = None,
    groups: Groups = None,
    username: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", description="The appliance's broker account. Prompts for its password."
        ),
    ] = None,
    read_only: Annotated[
        bool,
        typer.Option(
            "--read-only", description="Provision an MQTT client that only reads results."
        ),
    ] = False,
) -> None:
    """Write an appliance's configuration, with its credentials and this host's public key."""
    from host.credentials import provision

    if read_only:
        if groups or username is not None:
            raise InputError("--read-only cannot be combined with --group or --username.")
        _provision_reader(device, url, directory)
        return
    login = None if username is None else _prompt_for_login(username)
    broker = provision.provision_device(device, url, directory, groups or [], login)
    config_path = directory / "edge.toml"
    print(f"Copy {directory} to the appliance, and start it: edge run --config {config_path}")
    if broker.uses_tls and broker.certificate:
        print(f"The broker's certificate and key are in {provision.get_broker_directory()}.")


def _provision_reader(name: str, url: str | None, directory: Path) -> None:
    from host.credentials.provision import provision_reader

    reader = provision_reader(name, url, directory)
    hostname, port = reader.address
    arguments = ["-h", hostname, "-p", port, *(["--cafile", reader.ca] if reader.ca else [])]
    arguments += ["--cert", reader.certificate, "--key", reader.key, "-t", "pdwatch/v1/+/reading"]
    print(f"{name} can read readings, patterns, alarms and statuses, with the shipped ACL:")
    print(f"  mosquitto_sub {shlex.join(map(str, arguments))}")


@commands.command("revoke")
def revoke_device(
    device: Annotated[str, typer.Argument(description="The appliance's or the client's name.")],
) -> None:
    """Revoke the certificates of an appliance or a read-only client. Its name can be reused."""
    from host.credentials import provision

    count = provision.revoke_device(device)
    crl_path = provision.get_broker_directory() / "revoked.crl"
    print(f"Revoked {count} {'certificate' if count == 1 else 'certificates'} of {device}.")
    print(f"To apply this, copy {crl_path} to the broker, and restart the broker.")


@token_commands.command("add")
def add_token(name: TokenName) -> None:
    """Create a token, and print it to standard output. It cannot be shown again."""
    from host.credentials.tokens import create_token

    print(create_token(name))
    print("Send it as `Authorization: Bearer TOKEN`. It is not shown again.", file=sys.stderr)


@token_commands.command("list")
def list_tokens() -> None:
    """List the names of the tokens, and when they were created."""
    from host.credentials.tokens import read_tokens

    lines = (f"{token.created:%Y-%m-%d %H:%M} UTC  {name}" for name, token in read_tokens().items())
    print("\n".join(lines) or "No tokens. Add one with `host token add NAME`.")


@token_commands.command("remove")
def revoke_token(name: TokenName) -> None:
    """Revoke a token. This takes effect at once."""
    from host.credentials.tokens import remove_token

    remove_token(name)
    print(f"Removed {name}.")


def _prompt_for_login(username: str) -> Login:
    """Read the password from the terminal or standard input. An argument would show in `ps`."""
    from edge.config.broker import MAX_PASSWORD_BYTES, parse_password
    from host.credentials.login import Login

    if sys.stdin.isatty():
        line = typer.prompt("Broker password", hide_input=True).encode()
    else:
        line = sys.stdin.buffer.readline(2 * MAX_PASSWORD_BYTES)
    return Login(username, parse_password(line, "the password on standard input"))
