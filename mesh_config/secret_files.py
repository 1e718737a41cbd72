"""The mode 0600 files that store the secrets extracted from configs.

Files are immutable. A new value gets a new name, so the config that refers to it also changes:
upstreams that use the old value restart, and a rejected write is rolled back by deleting files.
"""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property

from mesh_core.errors import MeshError, UnavailableError
from mesh_core.runtime.data_directory import write_private_file
from mesh_core.secrets.references import get_secret_path


class SecretNameAllocator:
    """Allocates file names without writing. The suffix is random, so it cannot leak the value."""

    def __init__(self, new_secrets: dict[str, str]) -> None:
        self._new_secrets = new_secrets

    @cached_property
    def _names(self) -> dict[tuple[str, str], str]:
        """The file name for each stem and value."""
        values = dict(self._new_secrets)
        for path in sorted(get_secret_path("_").parent.glob("*_*")):
            with contextlib.suppress(OSError, UnicodeError):
                values[path.name] = path.read_bytes().decode()
        return {(name.rpartition("_")[0], value): name for name, value in values.items()}

    def allocate_name(self, stem: str, value: str) -> str:
        if (stem, value) not in self._names:
            name = self._names[stem, value] = f"{stem}_{secrets.token_hex(4)}"
            self._new_secrets[name] = value
        return self._names[stem, value]


@contextlib.contextmanager
def write_secret_files(values: Mapping[str, str]) -> Iterator[None]:
    """Writes the files, and deletes them if the `with` block raises `MeshError`."""
    paths = {get_secret_path(name): value for name, value in values.items()}
    paths = {path: value for path, value in paths.items() if not path.exists()}
    try:
        for path, value in paths.items():
            try:
                write_private_file(path, value)
            except OSError as error:
                cause = f"Secrets cannot be saved in {path.parent}: {error.strerror}."
                hint = "Make it writable, or set TOOLUNIVERSE_HOME to a writable directory."
                raise UnavailableError(f"{cause} {hint}") from None
        yield
    except MeshError:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()
        raise
