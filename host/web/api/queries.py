"""The query parameters of the JSON API."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from edge.formats.alarm import Severity
from edge.formats.message_base import FrozenModel
from edge.formats.messages import DEVICE_NAME_PATTERN, DeviceName
from host.web.api.resources import State

MAX_PAGE_SIZE = 500
"""An asset with three channels takes about 8 kB, so this bounds a response to about 4 MB."""
_DEFAULT_PAGE_SIZE = 100
_MAX_TEXT_LENGTH = 4000
"""Fits a cursor that has the longest asset name."""
_MIN_TIME, _MAX_TIME = datetime(1970, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
"""The collector accepts only times in this range."""


def _parse_time(text: str) -> datetime:
    """Parse ISO 8601 only. Pydantic would accept a number too, and guess its unit."""
    time = None
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
    if time is None or time.tzinfo is None:
        raise ValueError("must be a time with a zone, such as 2027-01-31T14:00Z. Encode + as %2B")
    if not _MIN_TIME <= time <= _MAX_TIME:
        raise ValueError(f"must be in the years {_MIN_TIME.year} to {_MAX_TIME.year}")
    return time


Time = Annotated[datetime, BeforeValidator(_parse_time)]
DEVICE_SCHEMA = {"type": "string", "pattern": f"^{DEVICE_NAME_PATTERN.pattern}$"}
Text = Annotated[str, Field(max_length=_MAX_TEXT_LENGTH)]


class Query(FrozenModel):
    """The parameters of a request. An unknown one is refused, since it would filter nothing."""

    model_config = ConfigDict(extra="forbid", validate_by_name=False)


class _PageQuery(Query):
    limit: int = Field(default=_DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    """The maximum number of items."""
    after: Text | None = None
    """The position to continue from. It is opaque, and comes with the URL in `next`."""


class _IntervalQuery(Query):
    start: Time | None = Field(default=None, alias="from")
    """The start of the interval, with a time zone, such as 2027-01-31T14:00:00Z."""
    end: Time | None = Field(default=None, alias="to")
    """The end of the interval, which is excluded."""

    @model_validator(mode="after")
    def _require_ordered_times(self) -> Self:
        if self.start and self.end and self.end - self.start < timedelta(seconds=1):
            raise ValueError("`to` must be at least one second after `from`")
        return self


class AssetQuery(Query):
    asset: Text | None = None
    """Selects a motor that the appliance has left. The default is its current one."""


class AssetListQuery(_PageQuery):
    state: State | None = None
    """Selects the assets in this state. `silent` includes those that were last at `act`."""


class TrendQuery(AssetQuery, _IntervalQuery):
    channel: Text | None = None
    """It is required if the asset has several channels."""


class AlarmListQuery(_PageQuery):
    device: Annotated[DeviceName, WithJsonSchema(DEVICE_SCHEMA)] | None = None
    """Selects the alarms of one appliance."""
    severity: Severity | None = None
    """Selects the alarms of this severity."""


class AlarmHistoryQuery(AlarmListQuery, _IntervalQuery):
    pass
