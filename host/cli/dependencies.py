"""Check for optional dependencies, which the base install for appliances omits."""

from importlib.util import find_spec

from edge.errors import InputError

_MODULES_BY_EXTRA = {
    "fleet": "flask",
    "notify": "apprise",
    "opcua": "asyncua",
    "training": "tensorflow",
    "research": "distributed",
}
"""For each extra, a module that only it installs."""


def require_extra(command: str, extra: str) -> None:
    """Raise `InputError` with the install command, unless `extra` is installed."""
    if find_spec(module := _MODULES_BY_EXTRA[extra]) is None:
        raise InputError(
            f"`{command}` needs {module}. In pdwatch's source directory, run "
            f"pip install '.[{extra}]', or pip install '.[host]' for every extra."
        )
