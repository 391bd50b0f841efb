"""`python -m host.demo` as a subprocess."""

import json
import os
import re
import signal
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from harness.mosquitto import wait_until
from harness.programs import start_program


def wait_for_live_motors(output, demo):
    """Return the items of `/api/devices` once every motor has replayed its history."""
    url = re.search(r"http://\S+", output)[0]
    while "box-05" not in (line := demo.stdout.readline()):
        assert line, demo.stderr.read()

    def fetch_live_motors():
        motors = json.load(build_opener(ProxyHandler({})).open(f"{url}api/devices"))
        return all(motor["reading"]["seq"] > 180 for motor in motors) and motors

    return sorted(wait_until(fetch_live_motors), key=lambda motor: motor["device"])


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["Ctrl-C", "SIGINT alone", "SIGTERM"],
)
def test_demo_serves_simulated_fleet_and_cleans_up_on_signal(tmp_path, send_signal, signal_number):
    # A normal user's PATH, without Mosquitto.
    environment = os.environ | {"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path)}
    with start_program(
        "host.demo", "--no-browser", start_new_session=True, env=environment
    ) as demo:
        output = ""
        while "Ctrl-C" not in output:
            output += (line := demo.stdout.readline())
            assert line, demo.stderr.read()
        if signal_number == signal.SIGTERM:
            healthy, aging, corona, dead, inverter_fed = wait_for_live_motors(output, demo)
            assert aging["state"] == inverter_fed["state"] == "act"
            assert inverter_fed["reading"]["inverter"]["probability"] > 0.1
            assert aging["reading"]["aging"]["tracked"] > 0.7
            labels = {source["label"] for source in corona["reading"]["sources"]}
            assert {"air_corona", "interference"} <= labels
            assert (dead["reading"]["faults"], healthy["state"]) == (["sensor_dead"], "ok")
        children = psutil.Process(demo.pid).children(recursive=True)
        send_signal(demo.pid, signal_number)
        _, errors = demo.communicate(timeout=30)
    assert (demo.returncode, errors) == (0, "")
    assert "SIMULATED" in output
    assert [child.is_running() for child in children] == [False]
    assert list(tmp_path.iterdir()) == []
