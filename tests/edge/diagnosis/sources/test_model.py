"""Loading source bundles: the int8 network, and the conversion of format 1."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from edge.diagnosis.sources.model import SourceModel, load_starter_source_model
from edge.errors import InputError
from edge.formats.bundle_loader import (
    get_starter_bundle_path,
    load_bundle,
    load_starter_aging_bundle,
    parse_bundle,
)
from harness.source_trials import FORMAT_1_PATH
from tests.support.source_patterns import TEXTBOOK_PATTERNS, concatenate_lobes

STARTER_PATH = get_starter_bundle_path("source")


def replace_manifest(bundle, **fields):
    return replace(bundle, manifest=bundle.manifest.model_copy(update=fields))


def test_starter_bundle_is_under_400_kb_and_round_trips():
    bundle = load_bundle(STARTER_PATH)
    assert max(len(bundle.network), STARTER_PATH.stat().st_size) <= 400_000
    assert parse_bundle(bundle.to_bytes()) == bundle


def test_source_model_rejects_altered_network_or_manifest():
    bundle = load_bundle(STARTER_PATH)
    for altered, message in (
        (replace(bundle, network=b"corrupt"), "LiteRT cannot run"),
        (replace(bundle, network=load_starter_aging_bundle().network), "input contract"),
        (replace_manifest(bundle, kernels=bundle.manifest.kernels[1:]), "input contract"),
        (replace_manifest(bundle, min_log_densities=[99] * 7), "known answer"),
    ):
        with pytest.raises(InputError, match=message):
            SourceModel(altered)


def test_model_is_thread_safe():
    rng, classifier = np.random.default_rng(0), load_starter_source_model().classifier
    lobes = [concatenate_lobes(draw(rng)) for draw in TEXTBOOK_PATTERNS.values()]
    patterns = [(phase_deg % 360, magnitude) for phase_deg, magnitude in lobes]
    expected = [classifier.predict_pulses(*points) for points in patterns]
    with ThreadPoolExecutor(4) as executor:
        actual = list(
            executor.map(lambda points: classifier.predict_pulses(*points), patterns * 10)
        )
    np.testing.assert_array_equal(actual, expected * 10)


def test_format_1_keeps_its_predictions_without_tensorflow():
    program = f"""
import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
from edge.models.validation import load_model
model = load_model(open({str(FORMAT_1_PATH)!r}, "rb").read())
for answer in model.manifest.known_answers:
    actual = model.classifier.predict_pulses(answer.phase_deg, answer.magnitude)
    print(abs(actual - answer.probabilities).max())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert list(map(float, output.split())) == pytest.approx([0, 0], abs=1e-5)


def test_format_1_rejects_altered_weights_or_shapes():
    bundle = load_bundle(FORMAT_1_PATH)
    assert parse_bundle(bundle.to_bytes()).to_bytes() == bundle.to_bytes()
    for altered in (-bundle.arrays[0], bundle.arrays[0] * np.nan):
        with pytest.raises(InputError, match="known answer"):
            SourceModel(replace(bundle, arrays=[altered, *bundle.arrays[1:]]))
    with pytest.raises(InputError, match="do not match"):
        parse_bundle(replace(bundle, arrays=bundle.arrays[1:]).to_bytes())
    with pytest.raises(InputError, match="input contract"):
        SourceModel(replace_manifest(bundle, kernel_counts=[1]))
