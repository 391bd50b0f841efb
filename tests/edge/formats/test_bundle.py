import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.errors import InputError
from edge.formats.bundle import MAX_BUNDLE_BYTES
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle, parse_bundle

STARTER_BYTES = get_starter_bundle_path().read_bytes()


def read_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replace_member(member_name, content):
    """Return the starter bundle with one member replaced, or removed if `content` is None."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (read_members(STARTER_BYTES) | {member_name: content}).items():
            if data is not None:
                archive.writestr(name, data)
    return buffer.getvalue()


def replace_manifest_fields(**overrides):
    manifest = parse_bundle(STARTER_BYTES).manifest.model_dump(mode="json")
    return replace_member("manifest.json", json.dumps(manifest | overrides))


def test_bundle_round_trip_preserves_contents():
    bundle = parse_bundle(STARTER_BYTES)
    restored = parse_bundle(bundle.to_bytes())
    assert (restored.manifest, restored.network) == (bundle.manifest, bundle.network)
    assert (restored.known_answer_patterns == bundle.known_answer_patterns).all()


@pytest.mark.parametrize("task", ["aging", "source"])
def test_bundle_serializes_to_the_stored_members(task):
    data = get_starter_bundle_path(task).read_bytes()
    assert read_members(parse_bundle(data).to_bytes()) == read_members(data)


def test_starter_bundle_is_simulated_and_named_in_its_model_card():
    manifest = parse_bundle(STARTER_BYTES).manifest
    assert (manifest.task, manifest.origin) == ("aging", "simulated")
    assert manifest.name in get_starter_bundle_path().with_suffix(".card.md").read_text()


@pytest.mark.parametrize(
    ("make_data", "expected_message"),
    [
        (lambda: b"", "not a model bundle"),
        (lambda: STARTER_BYTES[:-100], "corrupt"),
        (lambda: replace_member("network.tflite", None), "corrupt"),
        (lambda: replace_member("manifest.json", b"{"), "manifest is invalid"),
        (lambda: replace_member("known-patterns.u32", b"1234"), "known answers"),
        (lambda: replace_manifest_fields(format=3, task="other"), "format 3.*Update"),
        (lambda: replace_manifest_fields(name="../up"), "name"),
        (lambda: replace_manifest_fields(known_answers=[]), "known_answers"),
        (lambda: bytes(MAX_BUNDLE_BYTES + 1), "exceeds the limit"),
        (lambda: replace_member("network.tflite", bytes(MAX_BUNDLE_BYTES)), "exceeds the limit"),
    ],
)
def test_parse_bundle_rejects_invalid_data(make_data, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_bundle(make_data())


@given(st.integers(0, len(STARTER_BYTES) - 1) | st.integers(-250, 60), st.integers(1, 255))
def test_parse_bundle_rejects_or_ignores_a_corrupt_byte(index, xor_mask):
    data = bytearray(STARTER_BYTES)
    data[index] ^= xor_mask
    try:
        bundle = parse_bundle(bytes(data))
    except InputError:
        return
    assert bundle.to_bytes() == parse_bundle(STARTER_BYTES).to_bytes()


def test_load_bundle_names_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"missing\.pdw: No such file"):
        load_bundle(tmp_path / "missing.pdw")
