"""Handles the MCP requests that the mesh implements, independently of the transport."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, SERVER_INFO_META_KEY
from mcp_types.methods import validate_client_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from mcp_bridge.options import BridgeOptions
from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.calls import build_call
from mcp_bridge.tools.downgrade import downgrade_result
from mcp_bridge.tools.input_requests import (
    CONTINUATION_PARAMS,
    build_input_required_result,
    read_caller_input,
    relay_input_requests,
)
from mcp_bridge.tools.instructions import Instructions
from mcp_bridge.tools.list_modes import ToolListMode
from mcp_bridge.tools.results import Fields, decode_fields, set_envelope_fields
from mcp_bridge.tools.rpc_errors import build_rpc_error, translate_rpc_error
from mcp_bridge.tools.tasks import (
    TASK_METHODS,
    TaskHandler,
    build_task_created_result,
    declares_tasks,
)
from mesh_core import __version__
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, MeshError
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.input_requests import InputRequired
from mesh_core.model.outcome import Failure, McpResult, Pending, Success
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskCreated, TaskMode

METHODS = {
    "tools/call",
    "tools/list",
    "prompts/list",
    "prompts/get",
    "completion/complete",
    "resources/list",
    "resources/templates/list",
    "resources/read",
    *TASK_METHODS,
}

# With `tools/call`, the methods whose handler can request input.
_INPUT_METHODS = ("prompts/get", "resources/read")
_UNFORWARDED_PARAMS = CONTINUATION_PARAMS | {"_meta"}


class RequestDispatcher:
    def __init__(self, options: BridgeOptions, invoker: Invoker, list_mode: ToolListMode) -> None:
        self.name = options.name
        self.invoker = invoker
        self.list_mode = list_mode
        self.instructions = Instructions(invoker, list_mode.instructions)
        self._server_info = {"name": options.name, "version": __version__}
        self.tasks: TaskHandler | None = None
        if options.tasks:
            self.tasks = TaskHandler(invoker, self._server_info, wraps_lists=list_mode.wraps_lists)

    async def dispatch(self, method: str, params: JsonObject, context: RequestContext) -> Fields:
        """`params` must be valid, with `arguments` as encoded JSON. Raises `MCPError`."""
        try:
            if method == "tools/call":
                result = await self._call_tool(params, context)
            elif method == "tools/list":
                result = await self._list_tools(params, context)
            elif method not in TASK_METHODS:
                result = await self._forward_request(method, params, context)
            elif self.tasks and context.is_stateless:
                result = await self.tasks.handle(method, params, context)
            else:
                raise MCPError(METHOD_NOT_FOUND, "Method not found", method)
        except MeshError as error:
            code = INVALID_PARAMS if isinstance(error, ConfigError) else INTERNAL_ERROR
            raise MCPError(code, str(error)) from None
        if isinstance(result, Pending):
            return self._build_pending_result(result)
        downgrade_result(result, method, context.version)
        server_info = self._server_info if context.is_stateless else None
        return set_envelope_fields(result, method, server_info)

    async def read_resource(self, uri: str, principal: Principal) -> Fields:
        """Reads a resource on the bridge's own behalf, with no input. Raises `MCPError`."""
        outcome = await self.invoker.forward("resources/read", {"uri": uri}, principal)
        if isinstance(outcome, Failure):
            raise build_rpc_error(outcome)
        return _decode_result(outcome)

    async def _call_tool(self, params: JsonObject, context: RequestContext) -> Fields | Pending:
        call = build_call(params["name"], params["arguments"], params.get("_meta") or {}, context)
        call.input = read_caller_input(params, context)
        if self.tasks and context.is_stateless and declares_tasks(params):
            call.task_mode = TaskMode.IF_SLOW
        return await self.list_mode.run_call(call, context)

    async def _forward_request(
        self, method: str, params: JsonObject, context: RequestContext
    ) -> Fields | Pending:
        upstream_params = {k: v for k, v in params.items() if k not in _UNFORWARDED_PARAMS}
        send = partial(self.invoker.forward, method, upstream_params, context.principal)
        outcome = await send(
            read_caller_input(params, context) if method in _INPUT_METHODS else None
        )
        if isinstance(outcome, InputRequired) and not context.is_stateless:
            outcome = await relay_input_requests(self.invoker, outcome, send, context)
        if isinstance(outcome, Failure):
            raise translate_rpc_error(outcome, method, context)
        return outcome if isinstance(outcome, Pending) else _decode_result(outcome)

    def _build_pending_result(self, outcome: Pending) -> Fields:
        if isinstance(outcome, TaskCreated):
            fields = build_task_created_result(outcome.task)
        else:
            assert isinstance(outcome, InputRequired)
            fields = build_input_required_result(outcome)
        return fields | {"_meta": {SERVER_INFO_META_KEY: self._server_info}}

    async def _list_tools(self, params: JsonObject, context: RequestContext) -> Fields:
        # No pagination: many clients read only one page, and a change between pages skips tools.
        if params.get("cursor"):
            raise MCPError(INVALID_PARAMS, "Invalid cursor: tools/list is not paginated.")
        tools = await self.list_mode.get_definitions(context.principal)
        if context.is_stateless:
            return {"tools": [tool.stateless_json for tool in tools]}
        return {"tools": [tool.handshake_json for tool in tools]}


def validate_request(method: str, version: str, params: Mapping[str, Any] | None) -> None:
    """Validates a request for one of `METHODS`. Raises `ValueError`."""
    if method not in TASK_METHODS:
        validate_client_request(method, version, params)
    elif version not in HANDSHAKE_PROTOCOL_VERSIONS:
        # This method's only param is `_meta`. `TaskHandler` validates the others.
        validate_client_request("server/discover", version, params)


def _decode_result(outcome: Success) -> Fields:
    assert isinstance(outcome.result, McpResult)
    return decode_fields(outcome.result.json)
