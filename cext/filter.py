"""Fitting of the radio filter, a linear predictor of the noise, and the decision to use it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext._pulses import FILTER_ORDER, FORECAST_SAMPLES

BLOCK_SAMPLES = 512
SCREENING_BLOCKS = 8
"""The number of blocks in the fast test that precedes a fit."""
ENABLE_SNR_GAIN = 2.0
"""The filter is enabled if it raises the signal-to-noise ratio of test pulses by this factor."""
DISABLE_SNR_GAIN = 1.5
"""The filter is disabled below this factor. The hysteresis keeps it from toggling."""
MAX_EXCESS_POWER_RATIO = 1.5
"""A block whose whitened power exceeds the lower quartile by this factor may contain a pulse."""
TEST_PULSE_HZ = (4e6, 8e6, 12e6)
TEST_PULSE_WIDTH_S = 40e-9
MIN_TEST_RATE_HZ = 40e6
"""A slower recording has a slower sensor, so test pulses keep the samples of this rate."""
QUANTIZATION_VARIANCE = 1 / 12
MAX_FRACTION_BITS = 14
"""The kernel's taps are int16, and the leading one is 1."""
MAX_TAP = 2**15 - 1
MAX_TAP_MAGNITUDE_SUM = 2**16 - 1
"""Up to this sum, the kernel's int32 accumulator cannot overflow for any int16 samples."""

_TAPER = np.hanning(BLOCK_SAMPLES) / np.linalg.norm(np.hanning(BLOCK_SAMPLES))
_LAGS = np.abs(np.subtract.outer(np.arange(FILTER_ORDER), np.arange(FILTER_ORDER)))


class RadioFilter(NamedTuple):
    """A fitted linear predictor, in the form that the kernel applies."""

    forecast: NDArray[np.float32]
    """Shape (FILTER_ORDER, FORECAST_SAMPLES): the weight of each past sample, oldest first, in
    each future sample."""
    error: NDArray[np.float32]
    """Shape (FORECAST_SAMPLES,): the forecast error of each future sample, in σ of the residual."""
    gain: float
    """The smallest ratio of residual peak to pulse peak among the test pulses."""


def fit_filter(
    codes: NDArray[np.integer],
    baseline: float,
    sigma: float,
    is_enabled: bool,
    *,
    sample_rate_hz: float,
    force: bool,
) -> RadioFilter | None:
    """Fit a linear predictor to the noise of one frame.

    Parameters
    ----------
    codes : ndarray of int8 or int16, shape (n,)
        The frame, of at least BLOCK_SAMPLES samples. It may contain pulses.
    baseline, sigma : float
        The mean and the standard deviation of the noise, in codes.
    is_enabled : bool
        Whether a filter is in use now, which selects the threshold of the hysteresis.
    sample_rate_hz : float
        The sample rate of `codes`.
    force : bool
        Whether to return a filter even if it does not improve the signal-to-noise ratio.

    Returns
    -------
    RadioFilter or None
        None if the improvement is too small, or the weights are too large for fixed point.
    """
    blocks = codes[: len(codes) // BLOCK_SAMPLES * BLOCK_SAMPLES].reshape(-1, BLOCK_SAMPLES)
    if not force:
        # The geometric mean of a spectrum is the minimum error power of any predictor. Single
        # periodograms underestimate it, so this test errs towards running the fit.
        subset = _compute_spectra(blocks[:: max(len(blocks) // SCREENING_BLOCKS, 1)], baseline)
        if np.exp(np.log(subset).mean(axis=1).min() / 2) > sigma / DISABLE_SNR_GAIN:
            return None
    spectra = _select_pulse_free_spectra(_compute_spectra(blocks, baseline))
    correlation = np.fft.irfft(spectra.mean(axis=0))[: FILTER_ORDER + 1]
    weights = np.linalg.solve(correlation[_LAGS], correlation[1:])
    residual_sigma = float(np.sqrt(correlation[0] - weights @ correlation[1:]))
    gains = _compute_test_pulse_gains(np.r_[1, -weights], sample_rate_hz)
    snr_gain = np.median(gains) * sigma / residual_sigma
    if not force and snr_gain < (DISABLE_SNR_GAIN if is_enabled else ENABLE_SNR_GAIN):
        return None
    if (taps := quantize_weights(weights, correlation[_LAGS])) is None:
        return None
    forecast = _build_forecast(taps[::-1])
    error = np.sqrt(np.cumsum(np.r_[1, forecast[-1, :-1]] ** 2))
    return RadioFilter(forecast.astype(np.float32), error.astype(np.float32), round(min(gains), 3))


def quantize_weights(
    weights: NDArray[np.float64], covariance: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    """Round `weights` to the most fraction bits with which the kernel cannot overflow.

    The weights that remain compensate for each rounding error, given the `covariance` of the
    samples (Babai's nearest plane algorithm). Otherwise the errors would let strong carriers leak.
    Return None if even one fraction bit is too many.
    """
    factor = np.linalg.cholesky(covariance, upper=True)
    factor /= factor.diagonal()[:, None]
    for fraction_bits in range(MAX_FRACTION_BITS, 0, -1):
        scale = 2**fraction_bits
        exact, taps = weights * scale, weights * scale
        for index in reversed(range(len(taps))):
            taps[index] = round(exact[index] - factor[index] @ (taps - exact))
        if abs(taps).max() <= MAX_TAP and scale + abs(taps).sum() <= MAX_TAP_MAGNITUDE_SUM:
            return np.asarray(taps / scale)
    return None


def _round_weights(weights: NDArray[np.floating]) -> NDArray[np.float64]:
    """Round so that differences between the FFT and BLAS of processors do not affect pulses."""
    return np.ascontiguousarray(np.round(weights * 2**14) / 2**14, np.float64)


def _build_forecast(taps: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = np.eye(FILTER_ORDER + FORECAST_SAMPLES, FILTER_ORDER)
    for step in range(FORECAST_SAMPLES):
        rows[FILTER_ORDER + step] = taps @ rows[step : step + FILTER_ORDER]
    return _round_weights(rows[FILTER_ORDER:].T)


def _compute_spectra(blocks: NDArray[np.integer], baseline: float) -> NDArray[np.float64]:
    spectra = np.fft.rfft((blocks - baseline) * _TAPER, 2 * BLOCK_SAMPLES)
    return np.asarray(spectra.real**2 + spectra.imag**2 + QUANTIZATION_VARIANCE)


def _select_pulse_free_spectra(spectra: NDArray[np.float64]) -> NDArray[np.float64]:
    """Select by whitened power: a pulse below the interference shows at the other frequencies."""
    excess = (spectra / np.exp(np.log(spectra).mean(axis=0))).mean(axis=1)
    return np.asarray(spectra[excess <= MAX_EXCESS_POWER_RATIO * np.quantile(excess, 0.25)])


def _compute_test_pulse_gains(response: NDArray[np.float64], sample_rate_hz: float) -> list[float]:
    rate_hz = max(sample_rate_hz, MIN_TEST_RATE_HZ)
    half_length = round(5 * TEST_PULSE_WIDTH_S * rate_hz)
    time_s = np.arange(-half_length, half_length + 1) / rate_hz
    envelope = np.exp(-0.5 * (time_s / TEST_PULSE_WIDTH_S) ** 2)
    pulses = (envelope * np.cos(2 * np.pi * center_hz * time_s) for center_hz in TEST_PULSE_HZ)
    return [float(np.abs(np.convolve(pulse, response)).max()) for pulse in pulses]
