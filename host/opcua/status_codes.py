"""The OPC UA status code for each reason of a signal's quality."""

from functools import cache

from asyncua import ua

from edge.formats.signals import Quality, QualityReason

_CODES = ua.StatusCodes
_CODES_BY_REASON = {
    QualityReason.NO_READING: _CODES.BadWaitingForInitialData,
    QualityReason.OFFLINE: _CODES.BadNoCommunication,
    QualityReason.STALE: _CODES.BadNoCommunication,
    QualityReason.DEVICE_FAILURE: _CODES.BadDeviceFailure,
    QualityReason.SENSOR_FAILURE: _CODES.BadSensorFailure,
    QualityReason.MOTOR_STOPPED: _CODES.BadOutOfService,
    QualityReason.TOO_FEW_PULSES: _CODES.BadNoData,
    QualityReason.NOT_APPLICABLE: _CODES.BadNotSupported,
    QualityReason.NOT_EVALUATED: _CODES.UncertainLastUsableValue,
}
_DEFAULT_CODES = {
    Quality.GOOD: _CODES.Good,
    Quality.UNCERTAIN: _CODES.UncertainSensorNotAccurate,
    Quality.BAD: _CODES.BadDataUnavailable,
}


@cache
def get_status_code(reason: QualityReason) -> ua.StatusCode:
    """Return a status code whose severity is the quality of `reason`."""
    return ua.StatusCode(_CODES_BY_REASON.get(reason, _DEFAULT_CODES[reason.quality]))
