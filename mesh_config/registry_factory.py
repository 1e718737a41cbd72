"""Opens the data directory's registry, which admin commands write and the embedded SDK reads."""

import logging

from mesh_core.settings import Setting
lazy from mesh_config.apply import build_records
lazy from mesh_config.connections_json import get_connections_path, read_connections
lazy from mesh_config.secret_files import write_secret_files
lazy from registry_service import RegistryService, Writer, get_default_path

log = logging.getLogger(__name__)


def get_registry_address() -> str:
    """Returns the address of a running registry, or an empty string for the local one."""
    return Setting.REGISTRY.read() or Setting.MESH.read()


def has_local_registry() -> bool:
    """Returns whether a registry or connections file exists. Much cheaper than opening it."""
    return get_default_path().exists() or get_connections_path().exists()


def open_local_registry() -> RegistryService:
    """Opens the registry. A new one imports the connections that ToolUniverse 1.5.7 saved."""
    registry = RegistryService()
    connections_path = get_connections_path()
    if connections_path.exists() and not get_default_path().exists():
        # Read first: if the file is rejected, no database is created and the next run retries.
        bundle = read_connections(connections_path)
        records = build_records(bundle, remote=False)
        with write_secret_files(bundle.secrets):
            registry.bind_writer(Writer.STARTUP).apply_sync(records)
        for note in bundle.notes:
            log.warning("%s", note)
    return registry
