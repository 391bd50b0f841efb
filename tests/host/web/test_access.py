"""Logins, roles and cross-site protection, through Flask's test client."""

import json
import subprocess
import time

import pytest
from werkzeug.security import generate_password_hash

from edge.config.appliance import get_host_directory
from harness.fleet import make_alarm_message, make_reading_message
from harness.programs import build_command
from host.collector.ingestion import ingest_messages
from host.store.database import open_store
from host.web.app import create_app
from host.web.users import authenticate_user, read_users, remove_user, save_user

PASSWORD = "correct horse"


@pytest.fixture(autouse=True)
def _reduce_hash_cost(monkeypatch):
    monkeypatch.setattr(
        "host.web.users.generate_password_hash",
        lambda password: generate_password_hash(password, "scrypt:256:8:1"),
    )


@pytest.fixture
def store_with_alarm(tmp_path):
    """Yield an SQLite store with one active alarm. Its `name` is a valid store URL."""
    with open_store(str(tmp_path / "fleet.db")) as store:
        ingest_messages(store, [make_reading_message(), make_alarm_message()])
        yield store


@pytest.fixture
def client(store_with_alarm):
    return create_app(store_with_alarm.name, lambda: None).test_client()


def log_in(client, name="ann", password=PASSWORD, path="/login"):
    return client.post(path, data={"name": name, "password": password})


def post_acknowledgement(client, severity="watch", **headers):
    form = {"stream": "s", "severity": severity}
    return client.post("/motors/box/alarms/1", data=form, headers=headers).status_code


def test_cross_site_requests_are_rejected(store_with_alarm, client):
    for headers in [
        {"Origin": "http://other.example"},
        {"Origin": "http://localhost:81"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example"},
    ]:
        assert post_acknowledgement(client, **headers) == 403
        assert client.get("/api/devices", headers=headers).status_code == 403
    assert post_acknowledgement(client, "act") == 409
    assert store_with_alarm.execute("SELECT * FROM acknowledgements") == []
    navigation_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert client.get("/", headers=navigation_headers).status_code == 200
    assert post_acknowledgement(client, Origin="http://localhost") == 303


def list_routes(client, method):
    """Return a path for each route of `method`, so that the tests cover routes added later."""
    rules = client.application.url_map.iter_rules()
    return [
        rule.build({name: {"device": "box"}.get(name, 1) for name in rule.arguments})[1]
        for rule in rules
        if method in rule.methods and rule.endpoint not in ("login", "logout", "static")
    ]


def test_every_route_requires_a_login_once_a_user_exists(store_with_alarm, client):
    assert client.get("/").status_code == 200
    save_user("ann", PASSWORD)
    for path in list_routes(client, "GET"):
        expected = 401 if path.startswith(("/api/", "/metrics")) else 303
        assert client.get(path).status_code == expected
    for path in list_routes(client, "POST"):
        assert client.post(path).status_code == 403
        assert client.post(path, auth=("ann", "wrong")).status_code == 401
    assert client.get("/api/devices", auth=("ann", PASSWORD)).status_code == 200
    assert log_in(client, "nobody").status_code == 403
    assert log_in(client).status_code == 303
    assert post_acknowledgement(client) == 303
    assert store_with_alarm.execute("SELECT person FROM acknowledgements") == [("ann",)]


@pytest.mark.parametrize("auth", [None, ("ann", PASSWORD)], ids=["session", "basic"])
def test_role_is_enforced_and_changes_at_once(store_with_alarm, client, auth):
    save_user("ann", PASSWORD, "operator")
    if auth is None:
        log_in(client)
    assert "Acknowledge</button>" in client.get("/motors/box", auth=auth).text

    save_user("ann", None, "viewer")
    page = client.get("/motors/box", auth=auth)
    assert page.status_code == 200
    assert page.text.count('method="post"') == page.text.count('action="/logout"') == 1
    assert "/retire" not in page.text
    form = {"stream": "s", "severity": "watch", "note": "reason"}
    for path in list_routes(client, "POST"):
        response = client.post(path, data=form, auth=auth)
        assert (response.status_code, "operator role" in response.text) == (403, True)
    assert store_with_alarm.execute("SELECT * FROM acknowledgements") == []

    save_user("ann", None, "operator")
    assert client.post("/motors/box/alarms/1", data=form, auth=auth).status_code == 303


@pytest.mark.parametrize("cause", ["logout", "password", "removal", "timeout"])
def test_saved_cookie_is_revoked(client, cause, monkeypatch):
    save_user("ann", PASSWORD)
    log_in(client)
    cookie = client.get_cookie("pdwatch").value
    response = client.get("/")
    assert response.status_code == 200
    # A response that is in flight during a logout would otherwise restore the cookie.
    assert "Set-Cookie" not in response.headers
    match cause:
        case "logout":
            client.post("/logout")
        case "password":
            save_user("ann", "another password")
        case "removal":
            remove_user("ann")
        case "timeout":
            later_s = time.monotonic() + 8 * 86_400
            monkeypatch.setattr(time, "monotonic", lambda: later_s)
    client.set_cookie("pdwatch", cookie)
    assert client.get("/").location == "/login"


def test_login_keeps_the_link_and_the_name(client):
    save_user("ann", PASSWORD)
    link = "/motors/box?range=5%20years&channel=%C3%BC"
    login_path = client.get(link).location
    assert 'value="ann"' in log_in(client, password="wrong", path=login_path).text
    assert log_in(client, "ann ", path=login_path).location == link
    for target in ("//other.example", "/%5Cother.example", "https://other.example", "/%09/x"):
        assert log_in(client, path=f"/login?next={target}").location == "/"


def test_host_user_sets_roles_and_upgrades_accounts_without_one():
    def run_host_user(*arguments, stdin=""):
        command = build_command("host", "user", *arguments)
        return subprocess.run(command, input=stdin, text=True, capture_output=True).returncode

    path = get_host_directory() / "users.json"
    path.parent.mkdir(parents=True)
    password_hash = generate_password_hash(PASSWORD, "scrypt:256:8:1")
    path.write_text(json.dumps({"ann": password_hash, "bob": password_hash}))

    assert run_host_user("bob", "--role", "viewer") == 0
    assert authenticate_user("bob", PASSWORD).role == "viewer"
    assert run_host_user("bob", stdin="another password\n") == 0
    assert authenticate_user("bob", "another password").role == "viewer"
    assert run_host_user("new", "--role", "viewer") == 2
    assert {name: user.role for name, user in read_users().items()} == {
        "ann": "operator",
        "bob": "viewer",
    }
