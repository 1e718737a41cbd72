"""A service's log and its audit trail, both on stderr."""

import atexit
import logging
import os
from datetime import UTC, datetime
from typing import Literal

from mesh_core.encoding.jsonio import encode
from mesh_core.errors import ConfigError
from mesh_core.settings import set_variables
from mesh_core.telemetry import tracing
from mesh_core.telemetry.line_writer import LineWriter

# `arguments` adds each call's arguments to its audit line.
AuditMode = Literal["off", "on", "arguments"]

_SERVICE_LOGGERS = ("registry_service", "invoker_service", "mcp_bridge")
_MESH_LOGGERS = (*_SERVICE_LOGGERS, "mesh_core", "mesh_config", "tooluniverse")
_STDERR = 2

audit_mode: AuditMode = "off"
_writer: LineWriter | None = None


def configure_logging(level: str = "info", *, json: bool = False, audit: AuditMode = "on") -> None:
    """Configures logging for a mesh process. An application that embeds the SDK does not."""
    global _writer, audit_mode
    level_number = logging.getLevelNamesMapping().get(level.upper())
    if level_number is None:
        raise ConfigError(f"{level!r} is not a log level. Use debug, info, warning or error.")
    if _writer is None:
        _writer = LineWriter(_STDERR)
        atexit.register(_writer.close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_writer.restart)
    audit_mode = audit

    # Below `warning`, libraries log URLs, headers and bodies, so `level` applies only to the mesh.
    library_level = max(level_number, logging.WARNING)
    handlers = [_Handler(_writer, json)]
    logging.basicConfig(level=library_level, format="%(message)s", handlers=handlers, force=True)
    for name in _MESH_LOGGERS:
        logging.getLogger(name).setLevel(level_number)
    logging.captureWarnings(True)
    _reset_fastmcp_logger()


def _reset_fastmcp_logger() -> None:
    """Removes the Rich handler that FastMCP adds on import, or prevents it if not yet imported."""
    set_variables({"FASTMCP_LOG_ENABLED": "false"})
    logger = logging.getLogger("fastmcp")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


def log_audit_event(event: str, **fields: object) -> None:
    """Writes an audit entry for `event`. `fields` should include `principal` and `outcome`."""
    if audit_mode == "off":
        return
    if trace_id := tracing.get_trace_id():
        fields["trace_id"] = trace_id
    write_audit_entry({"time": datetime.now(UTC), "audit": event, **fields})


def write_audit_entry(entry: object) -> None:
    """Writes a complete `entry`. The call path builds its own entry, which is faster."""
    if _writer:
        _writer.write(_encode_json_line(entry))


def _encode_json_line(entry: object) -> bytes:
    try:
        return encode(entry) + b"\n"
    except TypeError, ValueError, RecursionError:
        # A lone surrogate or an unserializable argument must not cause the line to be lost.
        return encode({"time": datetime.now(UTC), "unencodable": ascii(entry)}) + b"\n"


class _Handler(logging.Handler):
    def __init__(self, writer: LineWriter, json: bool) -> None:
        super().__init__()
        self._writer = writer
        self._format_line = self._format_json if json else self._format_text

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._writer.write(self._format_line(record))
        except Exception:  # noqa: BLE001 - the logging module's contract for a handler
            self.handleError(record)

    def _format_json(self, record: logging.LogRecord) -> bytes:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self.format(record),
        }
        if trace_id := tracing.get_trace_id():
            entry["trace_id"] = trace_id
        return _encode_json_line(entry)

    def _format_text(self, record: logging.LogRecord) -> bytes:
        raw_lines = self.format(record).split("\n")
        # Escape untrusted text, so that it cannot forge a line or inject terminal escapes.
        lines = (line if line.isprintable() else repr(line)[1:-1] for line in raw_lines)
        timestamp = datetime.fromtimestamp(record.created).strftime("%H:%M:%S")
        return (f"{timestamp} {record.levelname:<7} " + "\n    ".join(lines) + "\n").encode()
