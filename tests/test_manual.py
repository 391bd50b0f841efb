"""Run the manual's commands as they are written, page by page, and check its links."""

import importlib
import re
import shlex
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import typer

from edge.config.appliance import get_default_config_path
from edge.formats.messages import build_topic
from harness import fleet
from harness.factories import make_bundle
from harness.mosquitto import JsonSubscriber, wait_until
from harness.programs import build_command, start_program
from host.collector.ingestion import ingest_messages
from host.config import read_host_config
from host.demo.broker import LocalBroker
from host.store.database import get_default_url, open_store
from tests.support.signals import embed_in_noise, make_damped_sine

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a board, a scope or an outside service, or take minutes to hours. Other tests run
# them, on smaller input.
ONLY_PARSED = re.compile(
    r"^sudo |/etc/pdwatch|^host (reproduce|train --|capture|configure|opcua)"
    r"|^host (notify|shelve)"
    r"|edge acknowledge 3|analyze box-17"
)


def extract_commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.splitlines():
            for part in line.partition(" #")[0].split("&&"):
                if re.match(r"(sudo )?(edge|host) ", part.strip()):
                    yield part.strip().removesuffix("&").partition(">")[0].strip()


def parse_arguments(program, arguments, monkeypatch):
    cli, programs = importlib.import_module(f"{program}.cli"), []
    monkeypatch.setattr(cli, "run_cli", lambda application, _: programs.append(application))
    cli.main()
    typer.main.get_command(programs[0]).commands[arguments[0]].make_context("", arguments[1:])


def create_example_files():
    """Create the files that the manual's examples assume."""
    rng = np.random.default_rng(0)
    signal = embed_in_noise([900 * make_damped_sine(500e3, 60e3, 15e-6)] * 5, 10_000, rng, 9)
    time_s = np.arange(len(signal)) / 500e3
    signal_and_reference = np.c_[signal, 9000 * np.sin(100 * np.pi * time_s)]
    np.savetxt("recording.txt", signal)
    for name in ("scope.csv", "recording.csv"):
        channels = signal_and_reference if name == "scope.csv" else signal
        header = "Time (s),Channel A,Channel B" if name == "scope.csv" else "Time (s),Channel A"
        np.savetxt(name, np.c_[time_s, channels], "%.6f", ",", header=header, comments="")
    np.save("samples.npy", signal_and_reference)
    signal_and_reference.astype("i2").tofile("samples.bin")
    np.savetxt("list.txt", rng.normal([0.1, 50], [0.01, 9], (200, 2)))
    Path("aging.pdw").write_bytes(make_bundle())
    Path("own.pdw").write_bytes(make_bundle("own", "source"))
    Path("others").mkdir()
    Path("others/index.csv").write_text(
        "file,specimen,source,supply_hz\n../recording.csv,S,slot,50"
    )
    start_s = datetime(2026, 11, 2, tzinfo=UTC).timestamp()
    with open_store(get_default_url()) as store:
        for seq in range(1, 40, 3):
            reading = fleet.make_reading_message("box-17", seq, start_s + 3600 * seq)
            ingest_messages(store, [reading, fleet.make_pattern_message("box-17", seq)])
    get_default_config_path().parent.mkdir(parents=True)
    get_default_config_path().write_text("[meter]\nwindow_s = 0.5\n")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(extract_commands(p))], ids=lambda page: page.name
)
def test_manual_commands_succeed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_example_files()
    with ExitStack() as cleanup:
        broker = cleanup.enter_context(LocalBroker(tmp_path))
        services = {name: cleanup.enter_context(ExitStack()) for name in ("run", "fleet")}
        lines = list(extract_commands(page))
        if page.name in ("alarms.md", "sources.md"):
            lines.insert(0, "edge run --simulate --broker mqtt://127.0.0.1:1883")
        if page.name == "sources.md":
            lines.insert(1, "host deploy aging.pdw --broker mqtt://127.0.0.1:1883")
        for line in lines:
            line = line.replace("mqtt://127.0.0.1:1883", broker.url)
            program, *arguments = shlex.split(line.removeprefix("sudo "))
            if ONLY_PARSED.search(line):
                parse_arguments(program, arguments, monkeypatch)
            elif arguments[0] in services:
                services[arguments[0]].close()
                # The default port may be in use, and no test has a scope.
                extra = {"fleet": ["--port=0"], "run": ["--simulate"]}[arguments[0]]
                process = services[arguments[0]].enter_context(
                    start_program(program, *arguments, *extra)
                )
                assert process.stdout.readline(), process.stderr.read()
                if "--record" in arguments:
                    wait_until(Path("capture/pulses.csv.json").exists)
            else:
                password_input = "correct horse\n"
                result = subprocess.run(
                    build_command(program, *arguments),
                    input=password_input,
                    capture_output=True,
                    text=True,
                )
                assert result.returncode == 0, f"{line}: {result.stdout}{result.stderr}"
        if page.name == "README.md":
            assert read_host_config().broker.url == broker.url
            aging = JsonSubscriber(broker, build_topic("+", "reading")).wait_for_message()["aging"]
            assert f"now scores with {aging['model']}" in result.stdout
            assert ("starter" in aging["model"], aging["score"] is None) == (False, False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
