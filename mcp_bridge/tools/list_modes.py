"""The tools that an endpoint exposes: all of them, or the five meta-tools of compact mode."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundLadderRejection, validate_mcp_param_headers
from mcp_types import INVALID_PARAMS
from starlette.datastructures import Headers

from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.calls import invoke_tool, resolve_tool_name
from mcp_bridge.tools.definitions import ToolDefinition
from mcp_bridge.tools.list_cache import ToolListCache
from mcp_bridge.tools.results import Fields, build_tool_result, wrap_structured_content
from mcp_bridge.tools.rpc_errors import is_protocol_error, translate_rpc_error
from mesh_core import meta_tools
from mesh_core.encoding import jsonio
from mesh_core.errors import MeshError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model import mcp_apps
from mesh_core.model.call import Call
from mesh_core.model.outcome import (
    Failure,
    JsonResult,
    Outcome,
    Pending,
    Reason,
    Success,
    get_failure_reason,
)
from mesh_core.model.principal import Principal
from mesh_core.model.tool import ToolConfig


class ToolListMode(ABC):
    instructions = ""
    # True if the list does not depend on the invoker's version.
    is_static = False
    # True if a tool's list result is nested under `result`.
    wraps_lists = False

    def __init__(self, invoker: Invoker, list_cache: ToolListCache) -> None:
        self._invoker = invoker
        self._list_cache = list_cache

    @abstractmethod
    async def get_definitions(self, principal: Principal) -> Iterable[ToolDefinition]:
        """Raises `MeshError`."""

    @abstractmethod
    async def run_call(self, call: Call, context: RequestContext) -> Fields | Pending:
        """Raises `MCPError` if the response is a JSON-RPC error."""

    async def _invoke_tool(self, call: Call, context: RequestContext) -> Outcome:
        outcome = await invoke_tool(self._invoker, call, context)
        if isinstance(outcome, Failure) and is_protocol_error(outcome, context):
            raise translate_rpc_error(outcome, "tools/call", context)
        return outcome


class AllTools(ToolListMode):
    async def get_definitions(self, principal: Principal) -> Iterable[ToolDefinition]:
        return (await self._list_cache.get_tool_list(principal)).tools.values()

    async def run_call(self, call: Call, context: RequestContext) -> Fields | Pending:
        if (tool := await self._list_cache.find_tool(call)) is None:
            call.tool = await resolve_tool_name(self._invoker, call)
            tool = await self._list_cache.find_tool(call)
        if context.is_stateless and tool and _find_header_mismatch(tool, call, context):
            # The cached definition may be stale, so check the current one before rejecting.
            tool = (await self._list_cache.get_tool_list(call.principal)).tools.get(tool.name)
            if mismatch := _find_header_mismatch(tool, call, context):
                raise MCPError(mismatch.code, mismatch.message)
        outcome = await self._invoke_tool(call, context)
        if isinstance(outcome, Failure) and outcome.reason is Reason.UNKNOWN_TOOL:
            raise MCPError(INVALID_PARAMS, outcome.text, outcome.to_dict()["error_details"])
        if isinstance(outcome, Pending):
            return outcome
        fields = build_tool_result(outcome, explain=call.explain)
        if not context.is_stateless:
            wrap_structured_content(fields, force=tool is not None and tool.wraps_output)
        return fields


class CompactTools(ToolListMode):
    instructions = (
        "These five tools give access to all others. Search with find_tools, read a tool's schema"
        " with get_tool_info, then run it with execute_tool."
    )
    is_static = True
    wraps_lists = True

    @cached_property
    def _definitions(self) -> list[ToolDefinition]:
        return [ToolDefinition(config, portable=False) for config in meta_tools.get_configs()]

    async def get_definitions(self, principal: Principal) -> Iterable[ToolDefinition]:
        return self._definitions

    async def run_call(self, call: Call, context: RequestContext) -> Fields | Pending:
        if (name := call.tool) not in meta_tools.META_TOOLS:
            hint = "In compact mode, run a tool with execute_tool."
            raise MCPError(INVALID_PARAMS, f"Unknown tool {name[:200]!r}. {hint}")
        try:
            if query := meta_tools.dispatch_call(call):
                value = await self._run_query(query, call.principal)
                outcome: Outcome = Success(JsonResult(jsonio.encode(value)))
            else:
                outcome = await self._invoke_tool(call, context)
        except MeshError as error:
            outcome = Failure(get_failure_reason(error), str(error))
        if isinstance(outcome, Pending):
            return outcome
        fields = build_tool_result(outcome, explain=call.explain, wrap_lists=name == "execute_tool")
        if not context.is_stateless:
            wrap_structured_content(fields, force=False)
        return fields

    async def _run_query(self, query: meta_tools.Query, principal: Principal) -> object:
        if isinstance(query, meta_tools.FindTools):
            return query.run(await self._find_tools(query, principal))
        tools = (await self._list_cache.get_tool_list(principal)).tools.values()
        configs = (tool.config for tool in tools)
        # Scanning a large catalog on the event loop would block other callers.
        return await asyncio.to_thread(lambda: query.run(_filter_model_tools(configs)))

    async def _find_tools(self, query: meta_tools.FindTools, caller: Principal) -> list[ToolConfig]:
        text, categories, limit = query.query, query.categories, query.limit
        while True:
            matches = await self._invoker.search(text, caller, limit=limit, categories=categories)
            visible_tools = _filter_model_tools(matches.tools)
            if len(visible_tools) >= query.limit or len(matches.tools) < limit:
                return visible_tools[: query.limit]
            limit *= 2


def _filter_model_tools(configs: Iterable[ToolConfig]) -> list[ToolConfig]:
    """Omits app-only tools, which a client cannot filter out of a meta-tool's result."""
    return [config for config in configs if mcp_apps.is_visible_to("model", config)]


def _find_header_mismatch(
    tool: ToolDefinition | None, call: Call, context: RequestContext
) -> InboundLadderRejection | None:
    if tool is None or tool.header_schema is None or context.headers is None:
        return None
    arguments, headers = meta_tools.decode_arguments(call), Headers(raw=context.headers)
    return validate_mcp_param_headers(tool.header_schema, arguments, headers)
