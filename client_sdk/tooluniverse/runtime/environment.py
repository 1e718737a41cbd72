"""Reads the SDK's settings from environment variables."""

import logging
import math
from pathlib import Path

lazy from dotenv import load_dotenv

from mesh_core.errors import ConfigError
from mesh_core.runtime.data_directory import get_data_directory
from mesh_core.settings import Setting


class CacheSettings:
    def __init__(self) -> None:
        self.is_enabled = Setting.CACHE_ENABLED.read_boolean(default=True)
        directory = Path(Setting.CACHE_DIR.read() or get_data_directory())
        # Not cache.sqlite, which ToolUniverse 1.5.7 uses with a different format.
        path = Path(Setting.CACHE_PATH.read() or directory / "cache.db").expanduser()
        # None disables persistence.
        self.path = path.absolute() if Setting.CACHE_PERSIST.read_boolean(default=True) else None
        max_entries = Setting.CACHE_MEMORY_SIZE.read_number()
        self.max_entries = None if max_entries is None else math.ceil(max_entries)
        # None means no expiry.
        self.ttl = Setting.CACHE_DEFAULT_TTL.read_number()


def read_dotenv(workspace: Path | None) -> None:
    """Sets unset environment variables from `.env` in `workspace`, then in the data directory."""
    for directory in (workspace, get_data_directory()):
        if directory and (directory / ".env").is_file():
            load_dotenv(directory / ".env")


def set_log_level(level: str | int | None) -> None:
    level = level or Setting.LOG_LEVEL.read() or None
    if not level and Setting.QUIET.read_boolean(default=False):
        level = "ERROR"
    if isinstance(level, str):
        level = level.upper()
        if level not in logging.getLevelNamesMapping():
            raise ConfigError(f"{level!r} is not a log level. Use DEBUG, INFO, WARNING or ERROR.")
    if level:
        for package in ("tooluniverse", "mesh_config", "invoker_service"):
            logging.getLogger(package).setLevel(level)
