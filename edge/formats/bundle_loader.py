"""Load a bundle of either task."""

from importlib import resources
from pathlib import Path

from edge.errors import InputError
from edge.formats.aging_bundle import AgingBundle, parse_aging_bundle
from edge.formats.bundle import MAX_BUNDLE_BYTES, BaseManifest, Task, unpack_bundle
from edge.formats.pnn_bundle import parse_pnn_bundle
from edge.formats.source_bundle import BaseSourceManifest, SourceBundle, parse_source_bundle


def parse_bundle(data: bytes) -> AgingBundle | SourceBundle:
    """Parse the bytes of a bundle of either task, or raise `InputError`."""
    if unpack_bundle(data, BaseManifest)[0].task == "aging":
        return parse_aging_bundle(data)
    is_pnn = unpack_bundle(data, BaseSourceManifest)[0].input == "pnn_features"
    return parse_pnn_bundle(data) if is_pnn else parse_source_bundle(data)


def load_bundle(path: Path | str) -> AgingBundle | SourceBundle:
    """Read and parse the bundle file at `path`, or raise an `InputError` that names it."""
    try:
        with Path(path).open("rb") as file:
            return parse_bundle(file.read(MAX_BUNDLE_BYTES + 1))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Use a bundle from `host train`.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def get_starter_bundle_path(task: Task = "aging") -> Path:
    """Return the path of the starter bundle that ships with pdwatch for `task`."""
    return Path(str(resources.files("pdwatch_models") / f"{task}-starter.pdw"))


def load_starter_aging_bundle() -> AgingBundle:
    """Load the aging bundle that ships with pdwatch."""
    return parse_aging_bundle(get_starter_bundle_path().read_bytes())
