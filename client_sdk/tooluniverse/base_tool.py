"""`BaseTool`: a tool class's config, and the methods that it may override."""

import hashlib
from typing import Any

from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.outcome import Failure
from mesh_core.model.tool_errors import ToolError, ToolValidationError
from mesh_core.settings import read_variable
from tooluniverse.fingerprint import compute_fingerprint
lazy from invoker_service import ArgumentValidator, to_tool_error


class BaseTool:
    """An optional base class: any class with `run(self, arguments)` is a tool."""

    def __init__(self, tool_config: JsonObject | None = None) -> None:
        # Secret references in `settings` are already resolved.
        self.tool_config: JsonObject = tool_config or {}
        self.config = self.tool_config

    def run(self, arguments: JsonObject) -> Any:
        """Runs the tool. May be async, and may take `stream_callback`, `use_cache`, `validate`."""
        raise NotImplementedError

    def validate_input(self, **kwargs: Any) -> Any:
        """Runs after schema validation. Raise `ValueError` to reject the call."""

    def validate_parameters(self, arguments: JsonObject) -> ToolError | None:
        """Returns a `ToolError` to reject the call. The schema is validated even if overridden."""
        schema = self.tool_config.get("parameter") or {}
        failure = ArgumentValidator(_get_tool_name(self), schema)(arguments)
        if not isinstance(failure, Failure):
            return None
        return ToolValidationError(failure.message, False, [*failure.next_steps], failure.details)

    def handle_error(self, exception: Exception) -> ToolError:
        """Converts an exception raised by `run` to a `ToolError`."""
        return to_tool_error(_get_tool_name(self), exception)

    def credential(self, name: str, fallback: str | None = None) -> str | None:
        """Returns the environment variable `name`, whose value is then redacted from errors."""
        self._credentials_read = {*getattr(self, "_credentials_read", ()), name}
        return read_variable(name) or fallback

    def supports_caching(self) -> bool:
        return bool(self.tool_config.get("cacheable", True))

    def supports_streaming(self) -> bool:
        return bool(self.tool_config.get("supports_streaming", False))

    def get_cache_key(self, arguments: JsonObject) -> str:
        """Returns the cache key. Calls with equal cache keys share a cached result."""
        return hashlib.sha256(jsonio.encode_sorted([_get_tool_name(self), arguments])).hexdigest()

    def get_cache_ttl(self, result: Any = None) -> float | None:
        """Returns the TTL of `result` in seconds, or None for the default."""
        return self.tool_config.get("cache_ttl")

    def get_cache_version(self) -> str:
        """Returns the cache version. Changing it invalidates the cached results."""
        return compute_fingerprint([type(self)])

    def get_required_parameters(self) -> list[str]:
        return list((self.tool_config.get("parameter") or {}).get("required") or ())

    def get_tool_info(self) -> JsonObject:
        return {
            "name": _get_tool_name(self),
            "description": self.tool_config.get("description", ""),
            "tool_type": type(self).__name__,
            "parameter_schema": self.tool_config.get("parameter") or {},
            "required_parameters": self.get_required_parameters(),
            "supports_caching": self.supports_caching(),
            "supports_streaming": self.supports_streaming(),
        }


def _get_tool_name(tool: BaseTool) -> str:
    return str(tool.tool_config.get("name") or type(tool).__name__)
