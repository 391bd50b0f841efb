"""The one path from a measurement to a reading, for files, arrays and the appliance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from edge.diagnosis.sensitivity import explain_poor_sensitivity
from edge.diagnosis.sources.classification import SourceEstimate, classify_sources
from edge.diagnosis.sources.model import SourceModel
from edge.formats.coincidence import PHASE_TO_PHASE
from edge.formats.reading import Aging, Condition, Reading, Source
from edge.formats.reasons import Reason, ReasonCode
from edge.measurement.measurement import Measurement

if TYPE_CHECKING:
    from edge.diagnosis.aging.model import AgingModel
    from edge.diagnosis.aging.tracking import Track

_NO_AGING_MODEL = Reason(
    ReasonCode.NO_MODEL,
    "no model was given, and the starter model has seen only simulated specimens",
)
_DRIVE = Reason(
    ReasonCode.SETUP_MISMATCH,
    "the motor is on a drive, and the model knows only sinusoidal supplies",
)


class ModelRunner[Model](Protocol):
    """Runs inference on a model, and may replace a model that fails."""

    model: Model

    def run_inference[Result](self, infer: Callable[[Model], Result], /) -> Result: ...


@dataclass
class FixedModel[Model]:
    """A `ModelRunner` that never replaces its model."""

    model: Model

    def run_inference[Result](self, infer: Callable[[Model], Result], /) -> Result:
        return infer(self.model)


@dataclass(frozen=True)
class Diagnosis:
    """The result for one window of one channel, with the models that produced it."""

    reading: Reading
    """It has no device, stream or time yet. The appliance adds those."""
    estimates: list[SourceEstimate]
    track: Track | None
    """The aging state to pass in with the channel's next window."""
    source_model: SourceModel
    aging_model: AgingModel | None


def diagnose_measurement(
    measurement: Measurement,
    source_runner: ModelRunner[SourceModel],
    aging_runner: ModelRunner[AgingModel] | None = None,
    *,
    track: Track | None = None,
    time_s: float | None = None,
    insulation: str | None = None,
    sensor_type: str | None = None,
) -> Diagnosis:
    """Classify a window's sources, score its aging, and build its reading.

    Without `aging_runner` the score is withheld. The keyword arguments are those of
    `AgingModel.assess_pattern`.
    """
    source_model, estimates = source_runner.run_inference(
        lambda model: (model, _estimate_sources(measurement, model))
    )
    if aging_runner is None:
        aging_model, aging = None, Aging.from_reason(_NO_AGING_MODEL)
    elif measurement.inverter:
        aging_model = aging_runner.model
        aging = Aging.from_reason(_DRIVE, aging_model.name)
    elif (pattern := measurement.pattern) is None:
        aging_model = aging_runner.model
        aging = Aging.from_reason(measurement.withheld["pattern"], aging_model.name)
    else:
        equipment = {"insulation": insulation, "sensor_type": sensor_type}
        aging_model, (aging, track) = aging_runner.run_inference(
            lambda model: (
                model,
                model.assess_pattern(pattern, track=track, time_s=time_s, **equipment),
            )
        )
    reading = _build_reading(measurement, aging, estimates, source_model.name)
    return Diagnosis(reading, estimates, track, source_model, aging_model)


def _estimate_sources(measurement: Measurement, model: SourceModel) -> list[SourceEstimate]:
    """Add phase-to-phase discharge, which only the sensors' comparison shows, to the model's."""
    if measurement.inverter:
        return []
    if (pairs := measurement.phase_to_phase) is None or measurement.pattern is None:
        return classify_sources(measurement, model)
    summary = measurement.summary
    summary = summary.model_copy(update={"count": summary.count - pairs.count})
    estimates = classify_sources(replace(measurement, summary=summary), model)
    estimates.append(SourceEstimate(PHASE_TO_PHASE, pairs.probability, pairs.count, [pairs.sample]))
    return sorted(estimates, key=lambda estimate: -estimate.count)


def _build_reading(
    measurement: Measurement, aging: Aging, estimates: list[SourceEstimate], source_model: str
) -> Reading:
    pulse_count = sum(estimate.count for estimate in estimates)
    sources = [
        Source(
            label=estimate.label,
            probability=round(estimate.probability, 3),
            share=round(estimate.count / pulse_count, 4),
            alternatives=list(estimate.alternatives),
        )
        for estimate in estimates
    ]
    withheld = {path: reason.message for path, reason in measurement.withheld.items()}
    if measurement.inverter:
        withheld["sources"] = _DRIVE.message
    elif measurement.pattern is None:
        withheld["sources"] = withheld["pattern"]
    # Only the alarm evaluator can report `ok`, because that takes a baseline.
    fault = withheld.get("pulses.rate_hz") or withheld.get(
        "inverter.sensitivity" if measurement.inverter else "pattern"
    )
    reading = Reading(
        device=None,
        stream=None,
        seq=0,
        time=None,
        asset=None,
        channel=measurement.channel,
        setup=None,
        condition=Condition(
            state="unknown", reason=fault or "there is no baseline to compare with"
        ),
        window_s=measurement.window_s,
        live_s=measurement.live_s,
        supply_hz=measurement.supply_hz,
        reference_mv=measurement.reference_mv,
        voltage_v=measurement.voltage_v,
        unit=measurement.unit,
        origin=measurement.origin,
        quality=list(measurement.quality),
        pulses=measurement.summary,
        aging=aging,
        sources=sources,
        source_model=source_model,
        withheld=withheld,
        start_s=measurement.start_s,
        conductor=measurement.conductor,
        coincidence=measurement.coincidence,
        inverter=measurement.inverter,
    )
    if not withheld.get("pulses.threshold") and (reason := explain_poor_sensitivity(reading)):
        return reading.model_copy(update={"condition": Condition(state="unknown", reason=reason)})
    return reading
