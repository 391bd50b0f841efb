"""The appliance's configuration, and the default locations of pdwatch's files."""

import logging
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_config_path, user_data_path
from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from edge.config.broker import BrokerSettings, override_broker_url
from edge.config.managed import ManagedSettings
from edge.config.meter import MeterSettings
from edge.config.outputs import ModbusSettings, RelaySettings
from edge.config.overrides import SettingsState
from edge.config.scope import ScopeSettings
from edge.config.validation import (
    SettingsPath,
    SettingsTable,
    read_settings,
    resolve_settings_path,
    validate_settings,
)
from edge.errors import StorageError
from edge.formats.messages import DeviceName

log = logging.getLogger(__name__)


def get_default_config_path() -> Path:
    """Return the configuration file that is used without `--config`."""
    return user_config_path("pdwatch") / "edge.toml"


def get_host_directory() -> Path:
    """Return the directory in which the `host` program stores this user's keys and settings."""
    return user_config_path("pdwatch") / "host"


def get_local_trust_key_path() -> Path:
    """Return the path of this user's public signing key."""
    return get_host_directory() / "signing.pub"


def _get_default_device_name() -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])
    return name.lstrip("-_")[:63] or "edge"


def _validate_trust_key(key: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key):
        raise ValueError("must be the 64 hexadecimal digits in the host's signing.pub")
    return key


class HistorySettings(SettingsTable):
    """The `[history]` table."""

    folder: SettingsPath | None = None
    max_mb: float = Field(default=4000, ge=1, le=1e9)


class SimulationSettings(SettingsTable):
    """The `[simulation]` table, which only `--simulate` uses."""

    source: Literal["specimen", "inverter"] = "specimen"
    lifetime_s: float = Field(default=600, ge=1, le=1e9)
    seed: int = Field(default=0, ge=0)
    carrier_hz: int = Field(default=4000, ge=250, le=16_000)
    front_end: Literal["hfct", "high_pass", "envelope"] = "high_pass"
    discharge_probability: float = Field(default=0.0, ge=0, le=1)


class Config(ManagedSettings):
    """The contents of `edge.toml`. docs/appliance.md describes each setting."""

    version: Literal[1] = 1
    device: DeviceName = Field(default_factory=_get_default_device_name)
    settings_order: int = Field(default=0, ge=0)
    """The `order` of the last remote change that `ConfigEditor` has written into the file."""
    trust_keys: list[Annotated[str, AfterValidator(_validate_trust_key)]] | None = None
    broker: BrokerSettings | None = None
    history: HistorySettings = HistorySettings()
    modbus: ModbusSettings | None = None
    relays: RelaySettings | None = None
    simulation: SimulationSettings = SimulationSettings()

    @field_validator("scope")
    @classmethod
    def _resolve_driver_dir(cls, scope: ScopeSettings, info: ValidationInfo) -> ScopeSettings:
        if scope.driver_dir is None:
            return scope
        driver_dir = resolve_settings_path(scope.driver_dir, info)
        return scope.model_copy(update={"driver_dir": driver_dir})

    @property
    def directory(self) -> Path:
        """The directory of the history and the deployed models."""
        return self.history.folder or user_data_path("pdwatch") / "appliances" / self.device

    def load_trusted_keys(self) -> list[str]:
        """Return `trust_keys`, or else this user's host key, which may be created at any time."""
        if self.trust_keys is not None:
            return self.trust_keys
        try:
            return get_local_trust_key_path().read_text(errors="replace").split()
        except OSError:
            return []


def load_config(
    path: Path | None, *, window_s: float | None = None, broker_url: str | None = None
) -> Config:
    """Return the effective configuration: the file, then remote values, then the options.

    Parameters
    ----------
    path
        The TOML file. If None, the default file is read if it exists.
    window_s, broker_url
        Overrides of `meter.window_s` and `broker.url`.
    """
    config = read_local_config(path)
    overrides = load_settings_state(config).overrides.reconcile(config, config.settings_order)
    return apply_options(overrides.apply_to(config), window_s=window_s, broker_url=broker_url)


def read_local_config(path: Path | None) -> Config:
    """Return the content of the TOML file alone. If `path` is None, that is the default file."""
    if path is None and not get_default_config_path().exists():
        return Config()
    config = read_settings(Config, path or get_default_config_path())
    if message := config.describe_unreachable_limit():
        log.warning("%s.", message)
    return config


def load_settings_state(config: Config) -> SettingsState:
    """Return the appliance's remote settings, or none, with a warning, if they are unreadable."""
    try:
        return SettingsState.load(config.directory)
    except StorageError as error:
        log.warning("%s.", error)
        return SettingsState()


def apply_options(config: Config, *, window_s: float | None, broker_url: str | None) -> Config:
    """Return `config` with the values of `--window` and `--broker`."""
    if window_s is not None:
        values = config.meter.model_dump(exclude_unset=True) | {"window_s": window_s}
        meter = validate_settings(MeterSettings, values, "--window")
        config = config.model_copy(update={"meter": meter})
    if broker_url is not None:
        broker = override_broker_url(config.broker, broker_url)
        config = config.model_copy(update={"broker": broker})
    return config
