"""Run all checks, as far as the configuration allows."""

from edge.doctor import system
from edge.doctor.broker import check_broker
from edge.doctor.configuration import CHECK_NAME, ConfigInspection
from edge.doctor.outputs import check_outputs
from edge.doctor.results import skip_check
from edge.formats.doctor import CheckResult
from edge.health.scope_probe import probe_scope


def run_checks(inspection: ConfigInspection) -> list[CheckResult]:
    """Return the result of each check. None relies on a default in place of an invalid setting."""
    config, results = inspection.config, [inspection.result]
    if inspection.has_directory:
        results += [system.check_history(config), system.check_disk(config)]
    else:
        results += [skip_check(name, CHECK_NAME) for name in ("history", "disk")]
    # The lock in the directory shows whether a running appliance holds the scope.
    can_probe = inspection.has_directory and inspection.is_usable("scope")
    results += probe_scope(config) if can_probe else [skip_check("scope", CHECK_NAME)]
    # The under-voltage flag covers two seconds, so it is read directly after the scope's load.
    results += [system.check_board_power(), system.check_clock_set(), system.check_clock_sync()]
    if inspection.has_directory:
        results += check_outputs(config)
    can_connect = inspection.is_usable("broker", "device")
    return results + (check_broker(config) if can_connect else [skip_check("broker", CHECK_NAME)])
