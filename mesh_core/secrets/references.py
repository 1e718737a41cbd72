"""Secret references, which are resolved only in the process that makes the call.

`env:NAME` is an environment variable. `secret:NAME` is a file in the data directory's `secrets/`.
Inside a longer string, write `${env:NAME}` or `${secret:NAME}`.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mesh_core.errors import ConfigError
from mesh_core.runtime.data_directory import get_data_directory
from mesh_core.settings import Setting, read_variable

_NAME = r"(env|secret):([A-Za-z_][A-Za-z0-9_]*)"
_REFERENCE = re.compile(rf"\A{_NAME}\Z|\$\{{{_NAME}\}}")

# The mesh's own secrets. No config may reference them: an imported file could name any URL.
_API_KEY_VARS = (Setting.ADMIN_KEY, Setting.MESH_KEY, Setting.SERVICE_KEY, Setting.PLATFORM_KEY)
_RESERVED_ENV_VARS = frozenset({*_API_KEY_VARS, Setting.DATABASE, "TOOLUNIVERSE_REDIS"})


class MissingSecretError(ConfigError):
    """A secret reference cannot be resolved."""


def get_secret_path(name: str) -> Path:
    return get_data_directory() / "secrets" / name


def has_reference(text: str) -> bool:
    return _REFERENCE.search(text) is not None


def find_references(text: str) -> list[str]:
    """Returns the references in `text` verbatim, so that each can be resolved separately."""
    return [match[0] for match in _REFERENCE.finditer(text)]


def iter_secret_values(texts: Iterable[str]) -> Iterator[str]:
    """Yields the value of each resolvable reference in `texts`."""
    for text in texts:
        for reference in find_references(text):
            with contextlib.suppress(MissingSecretError):
                yield resolve_secrets(reference)


def resolve_secrets(text: str) -> str:
    """Replaces each reference with its value. Raises `MissingSecretError`."""
    return _REFERENCE.sub(_resolve_match, text)


def read_env_var(name: str) -> str:
    """Returns the environment variable `name`, or "". Raises `MissingSecretError` if reserved."""
    # Environment variable names are case-insensitive on Windows.
    if name.upper() in _RESERVED_ENV_VARS:
        message = f"{name} is the mesh's own secret, so no config may use it."
        raise MissingSecretError(f"{message} Use another environment variable.")
    return read_variable(name)


def _resolve_match(match: re.Match[str]) -> str:
    scheme, name = (group for group in match.groups() if group)
    if scheme == "env":
        if value := read_env_var(name):
            return value
        raise MissingSecretError(f"The environment variable {name} is not set.")
    try:
        return get_secret_path(name).read_bytes().decode()
    except OSError as error:
        message = f"The secret {name} cannot be read from {get_secret_path(name).parent}"
        raise MissingSecretError(f"{message}: {error.strerror}.") from None
