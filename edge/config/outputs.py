"""The `[modbus]` and `[relays]` tables. They are local: no remote change can set them."""

from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, IPvAnyAddress, IPvAnyNetwork, model_validator

from edge.config.validation import SettingsPath, SettingsTable

WordOrder = Literal["ABCD", "CDAB"]
GpioLine = Annotated[str, Field(pattern=r"^[ -~]{1,31}$")] | Annotated[int, Field(ge=0, le=65_535)]
"""The name of a GPIO line, or its offset on the chip."""


def _require_text(value: object) -> object:
    # `ipaddress` would read a unit ID or a port, written here by mistake, as an address.
    if isinstance(value, int):
        raise ValueError('must be an IP address in quotes, such as "192.0.2.10"')
    return value


class ModbusSettings(SettingsTable):
    """The Modbus TCP server."""

    allow: tuple[Annotated[IPvAnyNetwork, BeforeValidator(_require_text)], ...]
    """The addresses and networks of the clients. Modbus has no login, so it has no default."""
    address: Annotated[IPvAnyAddress, BeforeValidator(_require_text)] | None = None
    port: int = Field(default=502, ge=1, le=65_535)
    word_order: WordOrder = "ABCD"

    @property
    def listen_address(self) -> IPv4Address | IPv6Address:
        """`address`, or else loopback if `allow` has only that, or else every interface."""
        is_local = all(network.is_loopback for network in self.allow)
        if self.allow[0].version == 4:
            return self.address or IPv4Address("127.0.0.1" if is_local else "0.0.0.0")
        return self.address or IPv6Address("::1" if is_local else "::")

    @model_validator(mode="after")
    def _validate_allow_list(self) -> Self:
        if not self.allow:
            raise ValueError("allow must list at least one client")
        if any(network.version != self.listen_address.version for network in self.allow):
            raise ValueError("address and allow must be either all IPv4 or all IPv6")
        return self


class RelaySettings(SettingsTable):
    """The GPIO line of each relay."""

    health: GpioLine
    """It is required, because only this relay shows that the others can be trusted."""
    watch: GpioLine | None = None
    act: GpioLine | None = None
    pulse: GpioLine | None = None
    """It toggles while `health` is energized, to retrigger an external timer."""
    chip: SettingsPath | None = None
    """The GPIO character device. By default, it is the one that has all the named lines."""
    active_low: bool = False
    follow_simulation: bool = False
    """Whether simulated readings may energize a relay. A contact cannot mark them as simulated."""

    @property
    def lines(self) -> dict[str, str | int]:
        """The configured lines, by the name of their relay."""
        return self.model_dump(include={"health", "watch", "act", "pulse"}, exclude_none=True)

    @model_validator(mode="after")
    def _validate_lines(self) -> Self:
        lines = list(self.lines.values())
        if len(set(lines)) < len(lines):
            raise ValueError(f"each relay needs its own line, got {lines}")
        if self.chip is None and any(str(line).isdecimal() for line in lines):
            raise ValueError('a line offset needs chip. Set it, or use a name such as "GPIO17"')
        return self
