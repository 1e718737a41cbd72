"""Stores upstreams, tool configs and API keys, and streams their changes."""

lazy from registry_service.audit import append_to_local_log
lazy from registry_service.bootstrap import ensure_keys
lazy from registry_service.default_path import get_default_path
lazy from registry_service.service import RegistryService
lazy from registry_service.store import Writer
