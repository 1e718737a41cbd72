"""The local registry's path. Cheap to import, so that callers can check whether it exists."""

from pathlib import Path

from mesh_core.runtime.data_directory import get_data_directory


def get_default_path() -> Path:
    return get_data_directory() / "registry.db"
