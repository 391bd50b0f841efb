"""One server and one client for all tests, because each takes seconds to start."""

import os
from dataclasses import dataclass
from typing import Any

import pytest

from harness.fleet import make_reading_message, make_status_message
from harness.mosquitto import wait_until
from harness.opcua import is_client_installed, run_client, run_server
from host.collector.ingestion import ingest_messages
from host.opcua.trust import trust_client
from host.store.collectors import Heartbeat
from host.store.database import Store, open_store
from host.web.users import save_user

PASSWORD = "correct horse"


@dataclass
class Plant:
    """A fleet store, its OPC UA server and a trusted client with an anonymous session."""

    store: Store
    heartbeat: Heartbeat
    server_pid: int
    url: str
    client: Any
    certificate_path: str
    session: int

    def ingest(self, *messages):
        ingest_messages(self.store, messages)

    def add_appliance(self, device, *messages, **reading_fields):
        """Add an online appliance whose asset has its name, and wait for its nodes."""
        # The long period keeps the reading current on a loaded machine.
        reading = make_reading_message(device, **{"asset": device} | reading_fields)
        self.ingest(make_status_message(device, period_s=3600), reading, *messages)
        self.wait_until(
            lambda: any(self.read(f"{name}/appliance")[0] == device for name in self.list_assets())
        )

    def list_assets(self):
        node_ids = self.client("browse", self.session, "ns=2;s=Assets", "Organizes").values()
        return {node_id.removeprefix("ns=2;s=") for node_id in node_ids}

    def read(self, path):
        """Return the value and the status of a node."""
        return tuple(self.client("read", self.session, [f"ns=2;s={path}"])[0])

    def log_in(self, user_name, password=PASSWORD):
        return self.client("connect", self.url, {"userName": user_name, "password": password})

    def wait_until(self, condition):
        """Wait as a running collector would, which writes heartbeats."""
        return wait_until(lambda: self.heartbeat.write_if_due(self.store) or condition())

    def wait_for_value(self, path, *expected):
        self.wait_until(lambda: self.read(path) == expected)


@pytest.fixture(scope="package")
def config_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("opcua"))


@pytest.fixture(scope="package")
def client(tmp_path_factory):
    if not is_client_installed():
        pytest.skip("node-opcua is not installed. `make test` installs it if there is Node.js 26.")
    with run_client(tmp_path_factory.mktemp("pki")) as run_command:
        yield run_command


@pytest.fixture(scope="package")
def running_plant(client, config_home, tmp_path_factory):
    certificate_path, heartbeat = client("createCertificate"), Heartbeat()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", config_home)
        environment = dict(os.environ)
        trust_client(certificate_path)
        save_user("ann", PASSWORD, "operator")
    with open_store(str(tmp_path_factory.mktemp("store") / "fleet.db")) as store:
        heartbeat.start_session(store)
        with run_server(store.name, env=environment) as (process, url):
            session = client("connect", url, {})
            yield Plant(store, heartbeat, process.pid, url, client, certificate_path, session)
        assert process.returncode == 0


@pytest.fixture
def plant(running_plant, config_home, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", config_home)
    running_plant.heartbeat.write(running_plant.store)
    return running_plant
