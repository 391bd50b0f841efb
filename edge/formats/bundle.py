"""The ZIP container and the manifest fields that all model bundles share.

A bundle contains only data. Nothing in it is unpickled or executed.
"""

import io
import json
import zlib
from collections.abc import Sequence
from typing import Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from pydantic import AwareDatetime, Field, JsonValue, ValidationError

from edge.errors import InputError
from edge.formats.message_base import FiniteModel
from edge.formats.reading import Origin

FORMAT_VERSION = 2
"""The newest format. In format 1, a source bundle has no TensorFlow Lite model."""
NETWORK_MEMBER = "network.tflite"
MAX_BUNDLE_BYTES = 32 * 2**20
"""The limit, both compressed and uncompressed. The paper's search yields networks up to 17 MB."""
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,79}$"

Task = Literal["aging", "source"]

_MANIFEST_MEMBER = "manifest.json"


class CorruptBundleError(InputError):
    """A bundle cannot be parsed, or its members contradict its manifest."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Copy it again, or create a new one with `host train`.")


class BaseManifest(FiniteModel):
    """The manifest fields that are common to all tasks."""

    format: Literal[1, 2] = 1
    name: str = Field(pattern=NAME_PATTERN)
    task: Task
    origin: Origin
    """The origin of the training data."""
    created: AwareDatetime
    insulation: str | None
    sensor_type: str | None
    metrics: dict[str, JsonValue]


def pack_bundle(manifest: BaseManifest, members: dict[str, bytes]) -> bytes:
    """Return a reproducible ZIP archive of `manifest` and `members`, which is keyed by name."""
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        manifest_json = manifest.model_dump_json(indent=1).encode()
        for name, content in ({_MANIFEST_MEMBER: manifest_json} | members).items():
            # The default ZipInfo timestamp is constant, so equal bundles have equal bytes.
            archive.writestr(ZipInfo(name), content, ZIP_DEFLATED)
    return buffer.getvalue()


def unpack_bundle[Manifest: BaseManifest](
    data: bytes, manifest_type: type[Manifest], member_names: Sequence[str] = ()
) -> tuple[Manifest, list[bytes]]:
    """Return the validated manifest and the contents of `member_names`, in that order.

    Raises
    ------
    InputError
        If the archive is oversized or corrupt, or has an unsupported format version.
    """
    manifest_json, *members = _read_members(data, [_MANIFEST_MEMBER, *member_names])
    try:
        return manifest_type.model_validate_json(manifest_json, by_name=False), members
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["loc"] == ("format",):
            raise InputError(
                f"the bundle has format {json.dumps(detail['input'])[:20]}, but this release "
                f"supports up to format {FORMAT_VERSION}. Update pdwatch."
            ) from error
        field = ".".join(map(str, detail["loc"]))
        raise CorruptBundleError(f"the manifest is invalid ({field}: {detail['msg']})") from error


def _read_members(data: bytes, names: list[str]) -> list[bytes]:
    size_error = InputError(
        f"the bundle exceeds the limit of {MAX_BUNDLE_BYTES // 2**20} MiB. Train a smaller network."
    )
    if len(data) > MAX_BUNDLE_BYTES:
        raise size_error
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            members = [archive.getinfo(name) for name in names]
            # zipfile bounds the output of each read for Deflate, but not for other methods.
            if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
                raise BadZipFile
            if sum(member.file_size for member in members) <= MAX_BUNDLE_BYTES:
                return [archive.open(member).read(member.file_size + 1) for member in members]
    except (BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError) as error:
        raise CorruptBundleError("the file is not a model bundle, or it is corrupt") from error
    raise size_error
