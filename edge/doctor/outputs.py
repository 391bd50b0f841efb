"""Checks of the configured outputs. They open no port, and move no relay."""

from contextlib import suppress
from pathlib import Path

from edge.config.appliance import Config
from edge.doctor.results import describe_failure
from edge.errors import InputError
from edge.formats.doctor import CheckResult
from edge.outputs.service import require_output_extra
from edge.storage.lock import is_locked
from edge.storage.output_problems import OUTPUT_NAMES, load_output_problems


def check_outputs(config: Config) -> list[CheckResult]:
    """Return the results for the outputs that `config` has."""
    results = [_check_output(config, name) for name in OUTPUT_NAMES if getattr(config, name)]
    return [*results, check_gpio_release()] if config.relays else results


def _check_output(config: Config, name: str) -> CheckResult:
    try:
        require_output_extra(name)
        if not is_locked(config.directory):
            detail = "The appliance is not running."
            return CheckResult(name, "not_evaluable", detail, "Start it, and check again.")
        if problem := load_output_problems(config.directory).get(name):
            raise InputError(problem[:1].upper() + problem[1:])
    except (InputError, OSError) as error:
        return describe_failure(name, error, "See the service's log.")
    return CheckResult(name, "passed", "The running appliance reports no problem.")


def check_gpio_release(root: Path = Path("/")) -> CheckResult:
    """Check that a line becomes an input when its holder dies. `root` contains `sys`."""
    name, values = "gpio_release", []
    for path in root.glob("sys/module/pinctrl_*/parameters/persist_gpio_outputs"):
        with suppress(OSError):
            values.append((path.parents[1].name, path.read_text().strip()))
    # A Pi 5 has both drivers, and its header is on the RP1.
    value = max(values, key=lambda item: item[0] == "pinctrl_rp1", default=("", None))[1]
    if value is None:
        detail = "The kernel does not report what a line does when its holder dies."
        remedy = "Run `sudo systemctl kill --signal KILL pdwatch`, and check that the relays drop."
        return CheckResult(name, "not_evaluable", detail, remedy)
    if value != "N":
        detail = "The kernel keeps a line driven after its holder dies."
        remedy = "Add dtparam=strict_gpiod to /boot/firmware/config.txt, and reboot."
        return CheckResult(name, "failed", detail, remedy)
    return CheckResult(name, "passed", "The kernel releases a line when its holder dies.")
