"""`host backup` and `host restore`, on SQLite and PostgreSQL."""

import itertools
import shutil
from pathlib import Path

import pytest
from cryptography import x509

from edge.config.appliance import get_host_directory
from edge.errors import InputError, StorageError
from harness.fleet import (
    make_alarm_message,
    make_pattern_message,
    make_reading_message,
    make_status_message,
)
from harness.programs import run_program, start_program
from host.backup import store as store_backup
from host.backup.commands import back_up_host, restore_host
from host.collector.ingestion import ingest_messages
from host.config import read_host_config, resolve_database_url, save_database_url
from host.credentials import keys
from host.credentials.provision import provision_device, revoke_device
from host.opcua import trust
from host.store.database import Store, open_store
from host.store.tables import FORMAT_VERSION
from host.store.trends import refresh_aggregates
from host.web import users
from tests.support.backups import InterruptionError, interrupt_at, read_tree, use_machine

RELEASED = Path(__file__).parents[2] / "fixtures/a8d3736"
BROKER_URL = "mqtts://localhost:8883"


def read_tables(url):
    with Store(url) as store:
        return {
            table: sorted(map(tuple, store.execute(f'SELECT * FROM "{table}"')), key=repr)
            for table in store.describe_tables()
        }


def fill_store(store, seqs=(1, 2, 3)):
    messages = [make_status_message(), make_alarm_message(message="Tab\t \\N 'ü' \n")]
    for seq in seqs:
        messages += [make_pattern_message(seq=seq), make_reading_message(seq=seq, qm=seq / 3)]
    ingest_messages(store, messages)
    refresh_aggregates(store)


def back_up(path, url=None):
    back_up_host(path, url, overwrite=False)
    return path


def restore(path, url=None, with_keys=True, with_store=True):
    return "\n".join(restore_host(path, url, with_keys=with_keys, with_store=with_store))


def count_revocations(name):
    return len(x509.load_pem_x509_crl((get_host_directory() / name).read_bytes()))


@pytest.fixture(params=["sqlite", "postgres"])
def create_target_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_database
    urls = (str(tmp_path / f"target{index}/fleet.db") for index in itertools.count())
    return lambda: next(urls)


def test_snapshot_of_every_table_restores_into_either_database(
    store, store_url, create_target_url, tmp_path, monkeypatch
):
    fill_store(store)
    store.execute('CREATE TABLE "own notes" (text TEXT, data BYTEA, "order" BIGINT)')
    store.execute('INSERT INTO "own notes" VALUES (?, ?, ?)', "a\tb\n\\N", b"\0\xff", 2**60)
    expected_tables, iter_chunks, seqs = (
        read_tables(store_url),
        store_backup._iter_chunks,
        itertools.count(4),
    )

    def write_then_iter_chunks(*arguments):
        ingest_messages(store, [make_reading_message(seq=next(seqs))])
        return iter_chunks(*arguments)

    monkeypatch.setattr(store_backup, "_iter_chunks", write_then_iter_chunks)
    path = back_up(tmp_path / "host.zip", store_url)
    assert path.stat().st_mode & 0o777 == 0o600
    assert read_tables(store_url) != expected_tables
    use_machine(monkeypatch, tmp_path / "new")
    restore(path, create_target_url())
    assert read_tables(resolve_database_url(None)) == expected_tables


def test_released_host_is_migrated_only_in_the_restored_copy(
    create_target_url, tmp_path, monkeypatch
):
    shutil.copytree(RELEASED / "host", get_host_directory())
    save_database_url(source_url := str(shutil.copy(RELEASED / "fleet.sqlite", tmp_path)))
    public_keys, user_accounts = keys.get_host_public_keys(), users.read_users()
    path = back_up(tmp_path / "host.zip")
    assert read_tables(source_url)["pdwatch"][0][1] == 1
    use_machine(monkeypatch, tmp_path / "new")
    report = restore(path, target_url := create_target_url())
    assert "Revocations after the backup" in report
    assert "If it was rotated" in report
    assert (keys.get_host_public_keys(), users.read_users()) == (public_keys, user_accounts)
    open_store(source_url).close()
    tables = read_tables(target_url)
    assert tables == read_tables(source_url)
    assert tables["readings"]
    assert tables["pdwatch"][0][1] == FORMAT_VERSION


def test_restored_host_uses_no_path_of_the_original(tmp_path, monkeypatch):
    use_machine(monkeypatch, tmp_path / "old")
    provision_device("box", BROKER_URL, tmp_path / "box", ["north"])
    save_database_url(url := str(tmp_path / "old/fleet.db"))
    with open_store(url) as store:
        fill_store(store)
    path, tables = back_up(tmp_path / "host.zip"), read_tables(url)
    shutil.rmtree(tmp_path / "old")
    use_machine(monkeypatch, tmp_path / "new")
    restore(path)
    assert read_host_config().broker.create_tls_context()
    assert read_host_config().groups == {"north": ["box"]}
    assert read_tables(resolve_database_url(None)) == tables
    assert not (tmp_path / "old").exists()
    assert (get_host_directory() / "ca.key").stat().st_mode & 0o777 == 0o600
    assert revoke_device("box") == 1


def test_restore_never_destroys_a_store(store_url, tmp_path):
    with open_store(store_url) as store:
        fill_store(store)
        path, old_tables = back_up(tmp_path / "host.zip", store_url), read_tables(store_url)
        fill_store(store, [4])
        new_tables = read_tables(store_url)
        with pytest.raises(InputError, match=r"is in use|is not empty"):
            restore(path, store_url)
    restore(path, store_url, with_store=False)
    assert read_tables(store_url) == new_tables
    if "://" not in store_url:
        restore(path, store_url, with_keys=False)
        (quarantined_path,) = tmp_path.glob("replaced-*/fleet.db")
        assert (read_tables(store_url), read_tables(str(quarantined_path))) == (
            old_tables,
            new_tables,
        )


def test_restore_retains_later_rotations_revocations_and_removals(tmp_path):
    for device in ("first", "second"):
        provision_device(device, BROKER_URL, tmp_path / device)
    revoke_device("first")
    users.save_user("ann", "correct horse")
    trust.trust_client(client_certificate := str(get_host_directory() / "ca.crt"))
    keys.allocate_release_order()
    path = back_up(tmp_path / "host.zip")
    provision_device("third", BROKER_URL, tmp_path / "third")
    revoke_device("second")
    keys.rotate_signing_key()
    users.remove_user("ann")
    trust.distrust_client(client_certificate)
    public_keys, order = keys.get_host_public_keys(), keys.allocate_release_order()
    (get_host_directory() / "ca.key").write_text("corrupt")
    report = restore(path)
    assert "remain revoked" in report
    assert "present key was retained" in report
    assert (keys.get_host_public_keys(), users.read_users()) == (public_keys, {})
    assert trust.read_trusted() == []
    assert count_revocations("revoked.crl") == count_revocations("broker/revoked.crl") == 2
    assert int((get_host_directory() / "last-order").read_text()) == order
    assert revoke_device("third") == 1


def test_restore_quarantines_the_keys_of_another_host(tmp_path, monkeypatch):
    provision_device("box", BROKER_URL, tmp_path / "box")
    path, expected_files = back_up(tmp_path / "host.zip"), read_tree(get_host_directory())
    use_machine(monkeypatch, tmp_path / "new")
    provision_device("other", "mqtts://127.0.0.1:8883", tmp_path / "other")
    other_files = read_tree(get_host_directory())
    restore(path)
    (quarantine,) = get_host_directory().glob("replaced-*")
    assert read_tree(quarantine) == other_files
    shutil.rmtree(quarantine)
    files = read_tree(get_host_directory())
    assert {
        name.name for name in files | expected_files if files.get(name) != expected_files.get(name)
    } == {"host.toml"}


def test_interrupted_restore_blocks_commands_until_repeated(
    create_target_url, tmp_path, monkeypatch
):
    public_keys = keys.get_host_public_keys()
    with open_store(resolve_database_url(None)) as store:
        fill_store(store, [1])
    path, tables = back_up(tmp_path / "host.zip"), read_tables(resolve_database_url(None))
    blocked_count = 0
    for step_index in itertools.count(0, 2):
        use_machine(monkeypatch, tmp_path / f"machine{step_index}")
        url = create_target_url()
        try:
            with interrupt_at(step_index):
                restore(path, url)
            break
        except InterruptionError:
            is_changed = (get_host_directory() / "signing.key").exists()
        if is_changed:
            blocked_count += 1
            for function in (keys.get_signing_key, read_host_config):
                with pytest.raises(StorageError, match="has not finished"):
                    function()
        restore(path, url)
        assert (read_tables(url), keys.get_host_public_keys()) == (tables, public_keys)
    assert blocked_count >= 2


def test_restore_refuses_beside_running_fleet(broker, tmp_path):
    with start_program("host", "fleet", "--broker", broker.url, "--port", 0) as process:
        assert process.stdout.readline()
        path = back_up(tmp_path / "host.zip")
        with pytest.raises(InputError, match="is running"):
            restore(path, str(tmp_path / "other.db"))


def test_unquoted_connection_string_is_not_echoed(tmp_path):
    result = run_program(
        "host", "backup", tmp_path / "a.zip", "--database", "user=me", "password=hunter"
    )
    assert result.returncode == 2
    assert "hunter" not in result.stdout + result.stderr
