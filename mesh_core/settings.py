"""The only module that accesses the environment. Command-line flags declare their own variables."""

import math
import os
from collections.abc import Iterable, Mapping
from enum import StrEnum

from mesh_core.errors import ConfigError

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("false", "0", "no", "off"), False)


class Setting(StrEnum):
    """An environment variable that configures the mesh. A blank value counts as unset."""

    ADMIN_KEY = "TOOLUNIVERSE_ADMIN_KEY"
    API_TOKEN = "TOOLUNIVERSE_API_TOKEN"
    CACHE_DEFAULT_TTL = "TOOLUNIVERSE_CACHE_DEFAULT_TTL"
    CACHE_DIR = "TOOLUNIVERSE_CACHE_DIR"
    CACHE_ENABLED = "TOOLUNIVERSE_CACHE_ENABLED"
    CACHE_MEMORY_SIZE = "TOOLUNIVERSE_CACHE_MEMORY_SIZE"
    CACHE_PATH = "TOOLUNIVERSE_CACHE_PATH"
    CACHE_PERSIST = "TOOLUNIVERSE_CACHE_PERSIST"
    CACHE_SINGLEFLIGHT = "TOOLUNIVERSE_CACHE_SINGLEFLIGHT"
    COERCE_TYPES = "TOOLUNIVERSE_COERCE_TYPES"
    CONNECTIONS_FILE = "TOOLUNIVERSE_CONNECTIONS_FILE"
    DATABASE = "TOOLUNIVERSE_DATABASE"
    HOME = "TOOLUNIVERSE_HOME"
    LOG_LEVEL = "TOOLUNIVERSE_LOG_LEVEL"
    MAX_SUBPROCESSES = "TOOLUNIVERSE_MAX_SUBPROCESSES"
    MESH = "TOOLUNIVERSE_MESH"
    MESH_KEY = "TOOLUNIVERSE_MESH_KEY"
    PLATFORM_KEY = "TU_API_KEY"
    PLATFORM_URL = "TU_BASE_URL"
    QUIET = "TOOLUNIVERSE_QUIET"
    REGISTRY = "TOOLUNIVERSE_REGISTRY"
    SERVICE_KEY = "TOOLUNIVERSE_SERVICE_KEY"
    SERVICE_URL = "TOOLUNIVERSE_SERVICE_URL"
    TLS = "TOOLUNIVERSE_TLS"
    TLS_CA = "TOOLUNIVERSE_TLS_CA"
    TLS_CERT = "TOOLUNIVERSE_TLS_CERT"
    TLS_KEY = "TOOLUNIVERSE_TLS_KEY"
    TLS_SERVER_NAME = "TOOLUNIVERSE_TLS_SERVER_NAME"

    def read(self, default: str = "") -> str:
        return read_variable(self).strip() or default

    def read_boolean(self, *, default: bool) -> bool:
        if (value := parse_boolean(self.read(str(default)))) is None:
            raise ConfigError(f"{self} is {self.read()[:40]!r}. Set it to true or false.")
        return value

    def read_number(self) -> float | None:
        """Returns None if the variable is unset. Raises `ConfigError` unless it is positive."""
        if not (text := self.read()):
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise ConfigError(f"{self} is {text[:40]!r}. Set it to a number above 0.")
        return number


def parse_boolean(text: str) -> bool | None:
    """Returns None if `text` is not one of true, 1, yes, on or their opposites, in any case."""
    return _BOOLEANS.get(text.lower())


def read_variable(name: str) -> str:
    """Returns a variable that a config or another program defines, or an empty string."""
    return os.environ.get(name, "")


def read_variables(names: Iterable[str]) -> dict[str, str]:
    """Returns those of the variables `names` that are set, including empty ones."""
    return {name: os.environ[name] for name in names if name in os.environ}


def set_variables(values: Mapping[str, str], *, overwrite: bool = True) -> None:
    """Sets variables for libraries and subprocesses that take no other configuration."""
    os.environ.update({k: v for k, v in values.items() if overwrite or k not in os.environ})
