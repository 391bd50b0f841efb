"""Checks that a PRPD pattern is within the training domain of an aging model."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from edge.diagnosis.aging.quantile_map import MagnitudeHistogram
from edge.formats.aging_bundle import AgingManifest, Domain, MeasurementSetup
from edge.formats.bundle import BaseManifest
from edge.formats.pattern import Pattern
from edge.formats.reasons import Reason, ReasonCode

_PHASE_LOCK_FRACTION = 0.5
"""Below this fraction of the lower bound of `phase_lock`, a pattern has no phase lock at all."""


class DomainFeature(NamedTuple):
    """A scalar feature of a pattern, whose bounds define the training domain."""

    label: str
    format_value: Callable[[float], str]
    min_margin: float
    """The domain extends at least this far beyond the training patterns. For rate and magnitude
    the margin is 6 dB, by which two mountings of one sensor may differ."""


def _format_exp(log_value: float, template: str = "{:g}") -> str:
    """Format exp(`log_value`) with three significant digits."""
    return template.format(float(f"{np.exp(min(log_value, 99)):.3g}"))


DOMAIN_FEATURES = {
    "log_rate": DomainFeature("pulse rate", partial(_format_exp, template="{:g} /s"), np.log(2)),
    "log_magnitude": DomainFeature("typical magnitude", _format_exp, np.log(2)),
    "log_spread": DomainFeature("magnitude spread", partial(_format_exp, template="×{:g}"), 0.15),
    "shift_deg": DomainFeature("cluster phase shift", "{:.0f}°".format, 25),
    "phase_lock": DomainFeature("phase concentration", "{:.2f}".format, 0.12),
    "imbalance": DomainFeature("half-cycle imbalance", "{:.0%}".format, 0.25),
    "clipped": DomainFeature("fraction of clipped pulses", "{:.0%}".format, 0.2),
}
"""The features by their serialized names in a manifest."""


def compute_domain_features(
    pulses: MagnitudeHistogram, setup: MeasurementSetup
) -> dict[str, float]:
    """Return the value of each of `DOMAIN_FEATURES`, in the same order, for non-empty `pulses`."""
    pulse_count = pulses.pulse_count
    row_weights = pulses.counts.sum(axis=1) / pulse_count
    log_magnitude = row_weights @ pulses.log_magnitude
    shift_rad = pulses.compute_shift_rad(setup.centre_deg)
    phase_counts = pulses.counts.sum(axis=0)
    phase_rad = np.linspace(0, 2 * np.pi, len(phase_counts), endpoint=False)
    half_cycle_sign = np.sign(np.cos(phase_rad - np.radians(setup.centre_deg) - shift_rad))
    return {
        "log_rate": float(np.log(pulse_count / pulses.live_s)),
        "log_magnitude": float(log_magnitude),
        "log_spread": float(np.sqrt(row_weights @ (pulses.log_magnitude - log_magnitude) ** 2)),
        "shift_deg": float(np.degrees(shift_rad)),
        "phase_lock": abs(pulses.phase_moment),
        "imbalance": float(abs(phase_counts @ half_cycle_sign) / pulse_count),
        "clipped": float(pulses.counts[-1].sum()) / pulse_count,
    }


def find_equipment_mismatch(
    manifest: BaseManifest, insulation: str | None, sensor_type: str | None
) -> str | None:
    """Return a message if `insulation` or `sensor_type` differs from the manifest's, else None.

    A value of None matches any other value. The comparison ignores case and outer whitespace.
    """
    sensor_mismatch = _describe_mismatch("sensor type", manifest.sensor_type, sensor_type)
    return _describe_mismatch("insulation", manifest.insulation, insulation) or sensor_mismatch


def _describe_mismatch(label: str, expected: str | None, actual: str | None) -> str | None:
    if expected and actual and expected.strip().casefold() != actual.strip().casefold():
        return f"the model was trained with the {label} {expected!r}, not {actual!r}"
    return None


def find_setup_mismatch(
    manifest: AgingManifest, pattern: Pattern, insulation: str | None, sensor_type: str | None
) -> Reason | None:
    """Return why the model does not apply to the measurement setup of `pattern`, or None."""
    create_reason = partial(Reason, ReasonCode.SETUP_MISMATCH)
    if manifest.origin == "simulated" and pattern.origin != "simulated":
        return create_reason(
            "the model has seen only simulated specimens, and this input is measured: "
            "train a model on a measured campaign"
        )
    setup = manifest.measurement_setup
    unit_mismatch = _describe_mismatch("unit", setup.unit, pattern.unit)
    if message := find_equipment_mismatch(manifest, insulation, sensor_type) or unit_mismatch:
        return create_reason(message)
    if manifest.domain.supply_hz:
        low_hz, high_hz = manifest.domain.supply_hz
        outside = f"outside the training domain ({low_hz:.4g} to {high_hz:.4g} Hz)"
        if pattern.supply_hz is None:
            return create_reason(f"the supply frequency is unknown, so it may be {outside}")
        if not low_hz <= pattern.supply_hz <= high_hz:
            return create_reason(
                f"the supply frequency, {pattern.supply_hz:.4g} Hz, is {outside}",
                "the supply frequency is outside the training domain",
            )
    if (pattern.threshold or 0) > setup.max_threshold:
        return create_reason(
            f"the detection threshold, {pattern.threshold:.3g}, hides pulses above the model's "
            f"noise threshold of {setup.floor:.3g}, which would read as younger insulation",
            "the detection threshold hides pulses that the model counts",
        )
    if pattern.full_scale <= setup.floor:
        return create_reason(
            f"the pattern full scale, {pattern.full_scale:.3g}, does not exceed the model's noise "
            f"threshold of {setup.floor:.3g}",
            "the pattern full scale does not exceed the model's noise threshold",
        )
    return None


def format_feature(name: str, value: float, setup: MeasurementSetup) -> str:
    """Format the `value` of the domain feature `name`, with its unit."""
    if name == "log_rate" and setup.reference_hz:
        return _format_exp(value - np.log(setup.reference_hz), "{:g} per cycle")
    return DOMAIN_FEATURES[name].format_value(value)


def find_domain_violation(
    domain: Domain, features: dict[str, float], setup: MeasurementSetup
) -> Reason | None:
    """Return a reason for the first of `features` that is outside `domain`, or None."""
    min_phase_lock, _ = domain.feature_bounds["phase_lock"]
    if features["phase_lock"] < min_phase_lock * _PHASE_LOCK_FRACTION:
        message = "no phase lock: the pulses do not cluster at any phase of the supply"
        return Reason(ReasonCode.NO_PHASE, message)
    for name, (low, high) in domain.feature_bounds.items():
        if not low <= (value := features[name]) <= high:
            label = DOMAIN_FEATURES[name].label
            relation, bound = ("below", low) if value < low else ("above", high)
            summary = f"the pattern is outside the training domain: the {label}"
            value_text, bound_text = (format_feature(name, v, setup) for v in (value, bound))
            message = f"{summary}, {value_text}, is {relation} {bound_text}"
            return Reason(ReasonCode.OUTSIDE_DOMAIN, message, summary)
    return None
