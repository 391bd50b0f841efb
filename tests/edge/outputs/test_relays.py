"""The relays' lines, driven by the real gpiod on a stand-in chip that never resets a line."""

import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from edge.config.appliance import Config, get_default_config_path
from edge.config.outputs import RelaySettings
from edge.doctor.outputs import check_gpio_release
from edge.errors import InputError
from edge.outputs import relays
from edge.outputs.relays import RelayDriver
from edge.outputs.service import run_outputs
from harness.mosquitto import wait_until
from harness.programs import run_program, start_program
from tests.support.settings import edit_config

LINES = {"health": "GPIO0", "watch": "GPIO1", "act": 2}


def write_default_config(chip):
    get_default_config_path().parent.mkdir(parents=True)
    edit_config(get_default_config_path(), {"relays": LINES | {"chip": str(chip)}})


@pytest.mark.parametrize(
    ("active_low", "expected"), [(False, ["000", "101", "000"]), (True, ["111", "010", "111"])]
)
def test_lines_start_and_end_released(chip, active_low, expected):
    with closing(RelayDriver(RelaySettings(chip=chip, active_low=active_low, **LINES))) as driver:
        levels = [chip.read_text()]
        driver.energize_relays(["health", "act"])
        levels.append(chip.read_text())
    assert [*levels, chip.read_text()] == expected


def test_pulse_toggles_only_with_health(chip):
    with closing(RelayDriver(RelaySettings(chip=chip, health=0, pulse=1))) as driver:
        levels = []
        for names in [["health"]] * 3 + [[]] * 2:
            driver.energize_relays(names)
            levels.append(chip.read_text())
    assert levels == ["11-", "10-", "11-", "00-", "00-"]


def test_hung_parent_releases_the_relays(chip, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(relays, "LOOP_TIMEOUT_S", 0.1)
        driver = RelayDriver(RelaySettings(chip=chip, **LINES))
    with closing(driver):
        driver.energize_relays(list(LINES))
        wait_until(lambda: chip.read_text() == "000")


def test_killed_parent_releases_the_relays(chip):
    write_default_config(chip)
    with start_program("edge", "relays", "test", "--seconds", 600) as process:
        wait_until(lambda: chip.read_text() == "111")
        process.kill()
        wait_until(lambda: chip.read_text() == "000")


@pytest.mark.parametrize("action", ["kill", pytest.param("suspend", marks=pytest.mark.soak)])
def test_failed_driver_is_replaced(chip, action):
    with run_outputs(Config(relays=RelaySettings(chip=chip, **LINES))):
        wait_until(lambda: chip.read_text() == "000")
        children = psutil.Process().children()
        (driver,) = [child for child in children if "relay_driver" in " ".join(child.cmdline())]
        getattr(driver, action)()
        chip.write_text("111")
        wait_until(lambda: chip.read_text() == "000" and not driver.is_running())


def test_commands_signal_each_state_and_release_lines_that_were_left_driven(chip):
    write_default_config(chip)
    result = run_program("edge", "relays", "test", "--seconds", 0.01)
    assert (result.returncode, chip.read_text()) == (0, "000")
    assert [line.count("energized") for line in result.stdout.splitlines()] == [3, 2, 1, 2, 0]
    chip.write_text("111")
    assert run_program("edge", "relays", "off").returncode == 0
    assert chip.read_text() == "000"


def test_unusable_line_is_named(chip):
    with closing(RelayDriver(RelaySettings(chip=chip, health=0))):
        for settings, expected in [
            ({"health": "GPIO0"}, "line 'GPIO0' is in use by pdwatch"),
            ({"health": "GPIO9"}, "has no line 'GPIO9'"),
            ({"health": 1, "chip": chip.with_name("absent")}, "absent: No such file"),
        ]:
            with pytest.raises(InputError, match=expected):
                RelayDriver(RelaySettings(**{"chip": chip} | settings))


def test_chip_is_found_by_its_line_names(chip):
    chip.with_name("gpiochip1").write_text("-")
    chip.with_name("gpiochip4").symlink_to(chip)
    script = f"""from edge.outputs.relay_driver import *
print(find_chip(["GPIO0", "GPIO2"], directory := Path({str(chip.parent)!r})))
find_chip(["GPIO0"], directory)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == f"{chip}\n"
    assert "2 GPIO chips have the lines ['GPIO0']" in result.stderr


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "not_evaluable"),
        ({"bcm2835": "Y"}, "failed"),
        ({"bcm2835": "N"}, "passed"),
        ({"bcm2835": "N", "rp1": "Y"}, "failed"),
    ],
)
def test_doctor_checks_whether_lines_persist(tmp_path, values, expected):
    for driver, value in values.items():
        (directory := tmp_path / f"sys/module/pinctrl_{driver}/parameters").mkdir(parents=True)
        (directory / "persist_gpio_outputs").write_text(f"{value}\n")
    assert check_gpio_release(tmp_path).state == expected
