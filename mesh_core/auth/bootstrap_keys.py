"""API key generation, and the admin and service bootstrap keys."""

import secrets
from pathlib import Path
from typing import NamedTuple

from mesh_core.errors import ConfigError
from mesh_core.model.principal import Role
from mesh_core.runtime.data_directory import get_data_directory
from mesh_core.settings import Setting


def generate_token() -> str:
    """Returns a random API key. The `tu_` prefix identifies it to secret scanners."""
    return f"tu_{secrets.token_urlsafe(32)}"


class BootstrapKey(NamedTuple):
    """An API key read from an environment variable, or else a file in the data directory."""

    role: Role
    env_var: Setting

    @property
    def path(self) -> Path:
        return get_data_directory() / f"{self.role}.key"

    def read_env_var(self) -> str:
        return self.env_var.read()

    def read_file(self) -> str:
        try:
            return self.path.read_text(encoding="utf-8", errors="replace").strip()
        except FileNotFoundError, NotADirectoryError:
            return ""
        except OSError as error:
            hint = f"Make the file readable, or set {self.env_var}."
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}. {hint}") from None

    def read_token(self) -> str:
        return self.read_env_var() or self.read_file()


ADMIN_KEY = BootstrapKey(Role.ADMIN, Setting.ADMIN_KEY)
SERVICE_KEY = BootstrapKey(Role.SERVICE, Setting.MESH_KEY)


def read_service_token() -> str:
    """Returns the configured service API key, or an empty string."""
    return SERVICE_KEY.read_token()
