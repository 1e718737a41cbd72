"""Resolves a config's URLs and commands so that they do not depend on where the mesh runs."""

import os
import re
import shlex
from pathlib import Path

from mesh_core.errors import ConfigError
from mesh_core.secrets.references import has_reference, resolve_secrets

_ORIGIN = re.compile(r"(?:[A-Za-z]+://)?[^/?#]*")
_FILE_NAME = re.compile(r"\.\.?([/\\].*)?|[\w./\\-]+\.[A-Za-z]\w*")
_PROJECT_FILES = ("pyproject.toml", "package.json")


def resolve_origin(url: str, notes: list[str]) -> str:
    """Resolves references in the scheme and host now, since a credential is bound to its origin."""
    url = url.strip()
    origin = _ORIGIN.match(url)
    if not origin or not has_reference(origin[0]):
        return url
    url = resolve_secrets(origin[0]).strip() + url[origin.end() :]
    notes.append(f"{origin[0]} was resolved at load time. If it changes, reapply the file.")
    return url


def split_command(line: str) -> list[str]:
    """Splits a command string into arguments, without running a shell."""
    if os.path.isfile(line):  # noqa: PTH113  (Path.is_file raises for a long line)
        return [line]
    try:
        # A backslash is part of a Windows path, not an escape.
        return shlex.split(line.replace("\\", "\\\\") if "'" not in line else line)
    except ValueError:
        raise ConfigError("`command` has an unclosed quote. Specify it as a list.") from None


def make_absolute(path: str, directory: Path) -> str:
    """Resolves `path` against `directory`. An absolute path of any platform is unchanged."""
    if not path or has_reference(path) or re.match(r"[/\\]|[A-Za-z]:[/\\]", path):
        return path
    return os.path.normpath(directory / os.path.expanduser(path))  # noqa: PTH111  (never raises)


def depends_on_directory(arguments: list[str], directory: Path) -> bool:
    """Returns whether a command's arguments or environment values may depend on `directory`.

    A command that does not, such as `npx some-server`, can run on any machine.
    """
    values = [argument.rpartition("=")[2] for argument in arguments]
    values = [value for value in values if value and not Path(value).is_absolute()]
    names = [*_PROJECT_FILES, *values, *(f"{value}.py" for value in values)]
    has_file_name = any(map(_FILE_NAME.fullmatch, values))
    return has_file_name or any(os.path.lexists(directory / name) for name in names)


def resolve_program_path(command: list[str], cwd: str) -> list[str]:
    """Makes a program's relative path absolute: Windows does not resolve it against `cwd`."""
    if command and re.search(r"[/\\]", command[0]) and not has_reference(cwd):
        return [make_absolute(command[0], Path(cwd)), *command[1:]]
    return command
