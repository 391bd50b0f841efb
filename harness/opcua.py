"""`host opcua` as a subprocess, and node-opcua as an independent client."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness.programs import start_program

CLIENT_DIRECTORY = Path(__file__).with_name("opcua_client")


class ClientError(Exception):
    """A command of the client failed."""


def is_client_installed():
    return bool(shutil.which("node")) and (CLIENT_DIRECTORY / "node_modules").exists()


@contextmanager
def run_server(store_url, *arguments, **options):
    """Run `host opcua` on a free loopback port, and yield its process and its URL."""
    arguments = "--port", 0, "--database", store_url, *arguments
    with start_program("host", "opcua", *arguments, **{"stderr": None} | options) as process:
        yield process, re.search(r"opc\.tcp://\S+", process.stdout.readline())[0]


@contextmanager
def run_client(directory):
    """Yield a function that runs a command of `client.js`. `directory` gets its certificates."""
    command = ["node", CLIENT_DIRECTORY / "client.js", directory]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def run_command(*arguments):
            print(json.dumps(arguments), file=process.stdin, flush=True)
            # node-opcua writes its warnings to the same stream.
            reply = json.loads(next(line for line in process.stdout if line[0] == "=")[1:])
            if "error" in reply:
                raise ClientError(reply["error"])
            return reply["result"]

        try:
            yield run_command
        finally:
            process.kill()
