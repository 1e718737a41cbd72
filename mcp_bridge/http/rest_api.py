"""Tools over plain HTTP: `GET /mcp/tools`, and `POST /mcp/tools/NAME` with JSON arguments."""

import json

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mcp_bridge.http.asgi import get_credentials, run_while_connected
from mcp_bridge.http.json_api import build_response
from mcp_bridge.http.status_codes import get_outcome_status
from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.calls import build_call, invoke_tool
from mcp_bridge.tools.list_cache import ToolListCache
from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator
from mesh_core.encoding import jsonio
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.outcome import Failure, JsonResult, Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.result_values import get_warnings, to_plain_error, to_plain_value


class RestTools:
    def __init__(self, invoker: Invoker, list_cache: ToolListCache, auth: Authenticator) -> None:
        self._invoker = invoker
        self._list_cache = list_cache
        self._authenticator = auth
        self.routes = [
            Route("/mcp/tools", self._list_tools),
            Route("/mcp/tools/{name:path}", self._call_tool, methods=["POST"]),
        ]

    async def _list_tools(self, request: Request) -> Response:
        tools = (await self._list_cache.get_tool_list(await self._authenticate(request))).tools
        return build_response({"tools": [tool.stateless_json for tool in tools.values()]})

    async def _call_tool(self, request: Request) -> Response:
        context = RequestContext(await self._authenticate(request), request.scope["headers"])
        arguments = await request.body()
        call = build_call(request.path_params["name"], arguments.strip() or b"{}", {}, context)
        call.idempotency_key = request.headers.get("idempotency-key", "")
        # Only a disconnect cancels a plain HTTP request.
        call.is_disconnected = lambda: True
        outcome = await run_while_connected(request.receive, invoke_tool(self._invoker, call))
        status, headers = get_outcome_status(outcome)
        if warnings := get_warnings(outcome):
            # The body is only the tool's value. A header must be ASCII, which `json` ensures.
            headers["Toolmesh-Warnings"] = json.dumps(warnings)
        return build_response(_encode_outcome(outcome), status, headers)

    async def _authenticate(self, request: Request) -> Principal:
        credentials = get_credentials(request.scope, dict(request.scope["headers"]))
        return await self._authenticator.authenticate(credentials, CALLER_ROLES)


def _encode_outcome(outcome: Outcome) -> bytes:
    if isinstance(outcome, Failure):
        return jsonio.encode(to_plain_error(outcome))
    result = outcome.result
    return result.json if isinstance(result, JsonResult) else jsonio.encode(to_plain_value(result))
