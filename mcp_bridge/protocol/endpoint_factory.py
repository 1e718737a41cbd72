"""Builds the MCP endpoints. Importing this module imports fastmcp."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from mcp_bridge.http.app import COMPACT_PATH, MCP_PATH
from mcp_bridge.options import BridgeOptions
from mcp_bridge.protocol.change_notifier import ChangeNotifier
from mcp_bridge.protocol.dispatcher import RequestDispatcher
from mcp_bridge.protocol.http_endpoint import HttpEndpoint
from mcp_bridge.protocol.mcp_server import McpServer
from mcp_bridge.protocol.sessions import SessionStore
from mcp_bridge.protocol.stdio_endpoint import StdioEndpoint
from mcp_bridge.tools.list_cache import ToolListCache
from mcp_bridge.tools.list_modes import AllTools, CompactTools
from mesh_core.auth.authenticator import Authenticator
from mesh_core.interfaces.invoker import Invoker
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.principal import Principal


@dataclass(frozen=True, slots=True)
class EndpointFactory:
    invoker: Invoker
    list_cache: ToolListCache
    sessions: SessionStore
    options: BridgeOptions

    async def serve_stdio(self, principal: Principal, *, compact: bool) -> None:
        server = self._create_server(compact)
        await StdioEndpoint(server, principal, use_fast_path=self.options.fast_path).serve()

    @contextlib.asynccontextmanager
    async def open_endpoints(self, auth: Authenticator) -> AsyncIterator[dict[str, HttpEndpoint]]:
        """Yields the endpoints by path."""
        endpoints, use_fast_path = {}, self.options.fast_path
        async with contextlib.AsyncExitStack() as exit_stack:
            for path, compact in ((MCP_PATH, self.options.compact), (COMPACT_PATH, True)):
                server = self._create_server(compact)
                app = server.http_app(
                    "/",
                    json_response=False,
                    stateless_http=True,
                    host_origin_protection=False,  # `HostValidator` checks both headers
                    max_request_body_size=MAX_MESSAGE_BYTES,
                )
                await exit_stack.enter_async_context(app.lifespan(app))
                endpoints[path] = HttpEndpoint(auth, server, app, use_fast_path=use_fast_path)
            yield endpoints

    def _create_server(self, compact: bool) -> McpServer:
        list_mode = (CompactTools if compact else AllTools)(self.invoker, self.list_cache)
        dispatcher = RequestDispatcher(self.options, self.invoker, list_mode)
        notifier = ChangeNotifier(self.list_cache, dispatcher, self.options.resource_poll_interval)
        return McpServer(dispatcher, notifier, self.sessions)
