import pytest

from harness import stand_in
from harness.gpio_chip import build_gpio_library
from harness.mosquitto import broker
from tests.support.scope_harness import scope

__all__ = ["broker", "scope"]


@pytest.fixture(scope="session")
def driver_directory(tmp_path_factory):
    stand_in.build_libraries(directory := tmp_path_factory.mktemp("drivers"), ["ps5000a"])
    return directory


@pytest.fixture(scope="session")
def gpio_library(tmp_path_factory):
    return build_gpio_library(tmp_path_factory.mktemp("library"))


@pytest.fixture
def chip(gpio_library, tmp_path, monkeypatch):
    """The file of a stand-in GPIO chip with three lines, for the processes that a test starts."""
    monkeypatch.setenv("LD_PRELOAD", str(gpio_library), prepend=":")
    path = tmp_path / "gpiochip0"
    path.write_text("---")
    return path
