"""An available tool: its spec, the upstream that runs it, and the policy that applies to it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from invoker_service.backends.base import LocalTool
from invoker_service.catalog.upstream import Upstream
from invoker_service.schemas.arguments import ArgumentValidator
from invoker_service.stage import Stage
from mesh_core.encoding import jsonio
from mesh_core.model.policy import Policy, apply_default
from mesh_core.model.tool import MCP_TOOL_TYPE, ToolConfig, ToolSpec, strip_connection_settings
from mesh_core.settings import read_variable

_REPEATABLE_METHODS = ("GET", "HEAD", "PUT", "DELETE")


@dataclass(eq=False)
class Tool:
    """Replaced as a whole when its config changes, so derived values can be cached."""

    spec: ToolSpec
    upstream: Upstream
    # The tool-level policy, and the upstream-level policy that it overrides.
    own_policy: Policy
    inherited_policy: Policy
    stateful: bool = False
    # Tools that fail together share a breaker.
    breaker_group: str = ""
    local: LocalTool | None = None
    is_published: bool = False
    # False for the target of an upstream's resource, prompt or completion requests.
    is_tool_call: bool = True
    # Built on the first call.
    chain: Stage | None = None

    def __post_init__(self) -> None:
        if apply_default(self.own_policy.await_tasks, self.inherited_policy.await_tasks) is False:
            self.spec = replace(self.spec, awaits_tasks=False)

    @cached_property
    def policy(self) -> Policy:
        return self.own_policy.merge_over(self.inherited_policy)

    @cached_property
    def repeatable(self) -> bool:
        if self.policy.repeatable is not None:
            return self.policy.repeatable
        config = self.spec.config
        if self.own_policy.retries or self.has_hint("idempotentHint"):
            return True
        if self.upstream.spec.kind == "rest" and config["type"] == "BaseRESTTool":
            method = (config["fields"] or {}).get("method") or "GET"
            return str(method).upper() in _REPEATABLE_METHODS
        return self.has_hint("readOnlyHint") and bool(self.policy.trust_read_only)

    @property
    def blocking(self) -> bool:
        return self.local is not None and self.local.blocking

    @cached_property
    def argument_validator(self) -> ArgumentValidator:
        return ArgumentValidator(self.spec.name, self.spec.schema, self._get_default_operation())

    def has_hint(self, name: str) -> bool:
        hints = self.spec.config.get("mcp_annotations")
        return isinstance(hints, dict) and hints.get(name) is True

    def _get_default_operation(self) -> object:
        """The default of the `operation` argument. None for MCP tools: the server applies it."""
        operation_schema = (self.spec.schema.get("properties") or {}).get("operation")
        if not isinstance(operation_schema, dict) or self.spec.config.get("type") == MCP_TOOL_TYPE:
            return None
        fields = self.spec.config.get("fields")
        fixed_operation = fields.get("operation") if isinstance(fields, dict) else None
        return fixed_operation or operation_schema.get("default")

    def get_missing_api_keys(self) -> list[str]:
        required_names = self.spec.config.get("required_api_keys") or ()
        return [name for name in required_names if not read_variable(name)]

    @cached_property
    def full_config(self) -> ToolConfig:
        config, category = self.spec.config, self.spec.category
        return config if config.get("category") == category else config | {"category": category}

    @cached_property
    def public_config(self) -> ToolConfig:
        """The same object in every tool list, so that a bridge can detect changes by identity."""
        return strip_connection_settings(self.full_config)

    @cached_property
    def digest(self) -> bytes:
        # A Python tool's config may contain objects that are not JSON-serializable.
        encoded = repr(self.full_config).encode() if self.local else jsonio.encode(self.full_config)
        return hashlib.sha256(encoded).digest()
