"""An SMTP server on loopback that prints each e-mail, for trying the notifications."""

import email
import email.policy
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from edge.common.cli import create_cli, poll_until_signal, run_cli

DEFAULT_PORT = 8025


def build_inbox_url(port: int = DEFAULT_PORT) -> str:
    """Return the Apprise URL of the inbox."""
    return f"mailto://127.0.0.1:{port}?from=pdwatch@example.com&to=you@example.com"


class _PrintingHandler:
    def __init__(self, output_directory: Path) -> None:
        self._paths = (output_directory / f"{number}.png" for number in count(1))

    async def handle_DATA(self, _server: Any, _session: Any, envelope: Any) -> str:
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        print(f"\nSubject: {message['Subject']}\n")
        for part in message.walk():
            if part.get_content_maintype() == "text":
                print(part.get_content())
            elif part.get_content_type() == "image/png":
                (path := next(self._paths)).write_bytes(part.get_content())
                print(f"Attachment: {path.as_uri()}")
        print(flush=True)
        return "250 OK"


def run_inbox(port: Annotated[int, typer.Option(min=1, max=65535)] = DEFAULT_PORT) -> None:
    """Print the e-mails that arrive on a loopback port. None is forwarded."""
    from aiosmtpd.controller import Controller

    ticks = poll_until_signal()
    with TemporaryDirectory(prefix="pdwatch-inbox-") as directory:
        server = Controller(_PrintingHandler(Path(directory)), "127.0.0.1", port)
        server.start()
        print(f"Waiting for e-mail to '{build_inbox_url(port)}'. Ctrl-C stops.", flush=True)
        for _ in ticks:
            pass
        server.stop()


if __name__ == "__main__":
    cli = create_cli("")
    cli.command()(run_inbox)
    run_cli(cli, "inbox")
