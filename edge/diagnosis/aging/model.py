"""The aging score of a PRPD pattern: 0 at the first discharge, and 1 at breakdown."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.aging import count_image, domain, quantile_map
from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.quantile_map import MagnitudeHistogram, build_magnitude_histogram
from edge.diagnosis.aging.tracking import Z_90, Track, update_track
from edge.errors import InputError
from edge.formats.aging_bundle import (
    AgingBundle,
    Calibration,
    CountImageInput,
    MeasurementSetup,
    QuantileMapInput,
)
from edge.formats.pattern import Pattern
from edge.formats.reading import Aging
from edge.formats.reasons import Reason, ReasonCode

_KNOWN_ANSWER_TOLERANCE = 0.015
"""The allowed error in a known score. Another processor may round an input to the adjacent int8."""


class AgingModel:
    """The aging model of a bundle, with domain checks, prediction intervals and tracking.

    Raises
    ------
    InputError
        If the bundle's network cannot be loaded, violates its input contract, or does not
        reproduce its known answers.
    """

    def __init__(self, bundle: AgingBundle) -> None:
        self.manifest = bundle.manifest
        self.name = bundle.manifest.name
        self._setup = bundle.manifest.measurement_setup
        self._network = Int8Network(bundle.network)
        self._check_contract()
        self._check_known_answers(bundle)

    def assess_pattern(
        self,
        pattern: Pattern,
        *,
        insulation: str | None = None,
        sensor_type: str | None = None,
        track: Track | None = None,
        time_s: float | None = None,
    ) -> tuple[Aging, Track | None]:
        """Score the next PRPD pattern of a channel, or withhold the score with a reason.

        Parameters
        ----------
        pattern : Pattern
            The pattern to score.
        insulation, sensor_type : str, optional
            The channel's equipment. The score is withheld if either differs from the model's.
        track : Track, optional
            The track that the previous call for this channel returned. A track of another model
            is replaced by a new one.
        time_s : float, optional
            The pattern's time in seconds on any monotonic clock. It affects only remaining life.

        Returns
        -------
        aging : Aging
            The score with its interval, or the reason why it is withheld.
        track : Track or None
            The state for the next call. It is unchanged if the score is withheld.
        """
        manifest, setup, calibration = self.manifest, self._setup, self.manifest.calibration
        if reason := domain.find_setup_mismatch(manifest, pattern, insulation, sensor_type):
            return Aging.from_reason(reason, self.name), track
        if not pattern.live_s:
            message = "the live time is unknown, so the pulse rate cannot be computed"
            return Aging.from_reason(Reason(ReasonCode.NO_LIVE_TIME, message), self.name), track
        pattern = normalize_frequency(pattern, setup)
        pulses = build_magnitude_histogram(pattern, setup.floor)
        if pulses.pulse_count < manifest.domain.min_pulses:
            message = (
                f"too few pulses: {int(pulses.pulse_count)} reach the model's noise threshold of "
                f"{setup.floor:.3g}, and it requires {manifest.domain.min_pulses}"
            )
            reason = Reason(ReasonCode.TOO_FEW_PULSES, message, summary="too few pulses")
            return Aging.from_reason(reason, self.name), track
        features = domain.compute_domain_features(pulses, setup)
        if reason := domain.find_domain_violation(manifest.domain, features, setup):
            return Aging.from_reason(reason, self.name), track

        score, network_input = score_pattern(self._network, manifest.input, setup, pattern, pulses)
        if track is None or track.model != self.name:
            track = Track(model=self.name)
        initial_state_index = compute_initial_state_index(calibration, network_input)
        tracked, track = update_track(track, score, calibration, initial_state_index, time_s)
        half_width = compute_half_width(calibration, pulses.pulse_count, features)
        remaining_s = None
        if time_s is not None:
            remaining_s = track.trend.estimate_remaining_life_s(tracked, half_width)
        aging = Aging(
            score=round(score, 4),
            low=round(max(score - half_width, 0.0), 4),
            high=round(min(score + half_width, 1.0), 4),
            tracked=round(tracked, 4),
            remaining_low_s=round(remaining_s[0], 1) if remaining_s else None,
            remaining_high_s=round(remaining_s[1], 1) if remaining_s else None,
            model=self.name,
        )
        return aging, track

    def _check_contract(self) -> None:
        contract, initial_state = self.manifest.input, self.manifest.calibration.initial_state
        vectors = [initial_state.weights] if initial_state else []
        shape = count_image.SHAPE
        if isinstance(contract, QuantileMapInput):
            shape = quantile_map.SHAPE
            vectors += [contract.mean, contract.scale]
        if (
            self._network.input_shape != shape
            or self._network.output_size != 1
            or any(len(vector) != math.prod(shape) for vector in vectors)
            or self.manifest.domain.feature_bounds.keys() != domain.DOMAIN_FEATURES.keys()
        ):
            raise InputError(
                f"model {self.name} violates its input contract ({contract.kind}, shape {shape}). "
                "Train it again with this release."
            )

    def _check_known_answers(self, bundle: AgingBundle) -> None:
        manifest, known_counts = bundle.manifest, bundle.known_answer_patterns
        for answer, counts in zip(manifest.known_answers, known_counts, strict=True):
            fields = answer.model_dump(exclude={"score"})
            fields["supply_hz"] = answer.supply_hz
            pattern = Pattern(counts, unit=None, origin=manifest.origin, **fields)
            score = math.nan
            if build_magnitude_histogram(pattern, self._setup.floor).pulse_count:
                score, _ = score_pattern(self._network, manifest.input, self._setup, pattern)
            if not abs(score - answer.score) <= _KNOWN_ANSWER_TOLERANCE:
                raise InputError(
                    f"model {self.name} scores {score:.3f} where its known answer is "
                    f"{answer.score:.3f}. Train it again with this release."
                )


def normalize_frequency(pattern: Pattern, setup: MeasurementSetup) -> Pattern:
    """Return `pattern` with the live time that its supply cycles take at `setup.reference_hz`.

    Rates that are computed from the result are per cycle. The function is idempotent, and returns
    `pattern` itself if either frequency or the live time is unknown.
    """
    if not (setup.reference_hz and pattern.supply_hz and pattern.live_s):
        return pattern
    live_s = pattern.live_s * (pattern.supply_hz / setup.reference_hz)
    return replace(pattern, live_s=live_s, supply_hz=setup.reference_hz)


def score_pattern(
    network: Int8Network,
    contract: QuantileMapInput | CountImageInput,
    setup: MeasurementSetup,
    pattern: Pattern,
    pulses: MagnitudeHistogram | None = None,
) -> tuple[float, NDArray[np.float32]]:
    """Preprocess a PRPD pattern and run the network on it, without domain checks.

    Training and the appliance both score patterns through this function.

    Parameters
    ----------
    network : Int8Network
        The trained network.
    contract : QuantileMapInput or CountImageInput
        The input that `network` expects.
    setup : MeasurementSetup
        The measurement setup of the training campaign.
    pattern : Pattern
        A pattern with a positive `live_s`, and with pulses above `setup.floor`.
    pulses : MagnitudeHistogram, optional
        The histogram at `setup.floor` of the result of `normalize_frequency`, if it is available.

    Returns
    -------
    score : float
        The aging score, in [0, 1].
    network_input : ndarray of shape `network.input_shape`
        The input before quantization.
    """
    pattern = normalize_frequency(pattern, setup)
    if isinstance(contract, CountImageInput):
        network_input = count_image.build_count_image(pattern, setup)
    else:
        pulses = pulses or build_magnitude_histogram(pattern, setup.floor)
        network_input = standardize_maps(quantile_map.build_quantile_map(pulses, setup), contract)
    return network.predict_score(network_input), network_input


def standardize_maps(maps: NDArray[np.float32], contract: QuantileMapInput) -> NDArray[np.float32]:
    """Return (`maps` − mean) / scale for quantile maps of shape (..., 2, 8, 10)."""
    mean = np.array(contract.mean, np.float32).reshape(quantile_map.SHAPE)
    scale = np.array(contract.scale, np.float32).reshape(quantile_map.SHAPE)
    return np.asarray((maps - mean) / scale)


def compute_initial_state_index(
    calibration: Calibration, network_input: NDArray[np.float32]
) -> float | None:
    """Return a linear estimate of age relative to a new specimen, or None if it is not fitted."""
    state = calibration.initial_state
    return float(network_input.ravel() @ state.weights + state.offset) if state else None


def compute_half_width(
    calibration: Calibration, pulse_count: float, features: dict[str, float]
) -> float:
    """Return the half-width of the 90 % prediction interval, in units of the score.

    The interval widens if `pulse_count` is below the training median, or if one of the domain
    `features` is outside its training range.
    """
    leverage = sum(
        (max(bounds.low - value, value - bounds.high, 0) / bounds.length_scale) ** 2
        for name, value in features.items()
        if (bounds := calibration.feature_ranges.get(name))
    )
    inverse_count_excess = max(1 / pulse_count - 1 / calibration.median_pulse_count, 0)
    counting_std = math.sqrt(calibration.counting_noise**2 * inverse_count_excess)
    return math.hypot(calibration.half_width * math.sqrt(1 + leverage), Z_90 * counting_std)
