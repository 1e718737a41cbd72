"""The fastmcp server: handshakes, discovery, subscriptions, and the fast path's fallback.

fastmcp's components would rebuild each definition and result from its own models, and drop unknown
fields. So middleware handles the mesh's methods one layer lower, without conversion.
"""

import asyncio
from dataclasses import replace
from typing import Any

import mcp_types as types
import msgspec
from fastmcp import FastMCP
from mcp import Method
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.streamable_http import REQUEST_CANCELLED
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ServerEvent, event_to_notification

from mcp_bridge.protocol.change_notifier import ChangeNotifier, Publish, check_subscriptions
from mcp_bridge.protocol.dispatcher import METHODS, RequestDispatcher, validate_request
from mcp_bridge.protocol.request_handler import Request, handle_request
from mcp_bridge.protocol.sessions import SessionStore
from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.tasks import TASK_METHODS, TASKS_EXTENSION
from mesh_core import __version__
from mesh_core.encoding import jsonio

Context = ServerRequestContext[Any, Any]

# The ASGI scope key of a request's `RequestContext`.
CONTEXT_SCOPE_KEY = "toolmesh.context"


class McpServer(FastMCP[Any]):
    def __init__(
        self, dispatcher: RequestDispatcher, notifier: ChangeNotifier, sessions: SessionStore
    ) -> None:
        super().__init__(dispatcher.name, version=__version__)
        self.dispatcher = dispatcher
        self.notifier = notifier
        self.sessions = sessions
        self._stdio_notification_task: asyncio.Task[None] | None = None
        # `_mcp_server` is private, but fastmcp has no public accessor for the low-level server.
        self._mcp_server.middleware.insert(0, self._intercept_request)
        self._mcp_server.middleware.append(self._describe_server)
        add_handler = self._mcp_server.add_request_handler
        add_handler("logging/setLevel", types.SetLevelRequestParams, self._set_log_level)
        add_handler("resources/subscribe", types.SubscribeRequestParams, self._subscribe)
        add_handler("resources/unsubscribe", types.UnsubscribeRequestParams, self._unsubscribe)
        add_handler("subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen)
        # Registering a handler advertises the capability.
        add_handler("completion/complete", types.CompleteRequestParams, self._dispatch_request)
        if dispatcher.tasks:
            self._mcp_server.extensions[TASKS_EXTENSION] = {}
            for name in TASK_METHODS:
                # For the check of `Mcp-Name`. `_intercept_request` precedes the handler.
                method = Method(name, types.RequestParams, types.Result, name_param="taskId")
                self._mcp_server.add_method(method, self._dispatch_request)  # type: ignore[arg-type]

    def _warm_request_imports(self) -> None:
        """Skips loading fastmcp's state store, several MiB that only its own components use."""

    async def serve_streams(self, context: RequestContext, streams: tuple[Any, Any]) -> None:
        """Serves the single stdio client, on the MCP library's read and write `streams`."""
        self._stdio_context = context
        try:
            options = self._mcp_server.create_initialization_options()
            await self._mcp_server.run(*streams, options)
        finally:
            if self._stdio_notification_task:
                self._stdio_notification_task.cancel()

    def _get_context(self, ctx: Context) -> RequestContext:
        return self._stdio_context if ctx.request is None else ctx.request.scope[CONTEXT_SCOPE_KEY]

    async def _intercept_request(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if ctx.method in METHODS and ctx.request_id is not None:
            validate_request(ctx.method, ctx.protocol_version, ctx.params)
            return await self._dispatch_request(ctx)
        is_stdio_ready = ctx.method == "notifications/initialized" and ctx.request is None
        if is_stdio_ready and not self._stdio_notification_task:
            self._stdio_notification_task = self._start_stdio_notifier(ctx)
        return await call_next(ctx)

    async def _describe_server(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """The innermost middleware, where a result is still a dict."""
        result = await call_next(ctx)
        if ctx.method in ("initialize", "server/discover") and isinstance(result, dict):
            if ctx.method == "initialize":
                # Only a stateless client can use this extension.
                result["capabilities"].get("extensions", {}).pop(TASKS_EXTENSION, None)
            principal = self._get_context(ctx).principal
            text = await self.dispatcher.instructions.fetch_text(principal)
            return result | {"instructions": text} if text else result
        return result

    async def _dispatch_request(self, ctx: Context, _: object = None) -> HandlerResult:
        params = dict(ctx.params or {})
        if ctx.method == "tools/call":
            params["arguments"] = jsonio.encode(params.get("arguments") or {})
        # fastmcp receives a cancellation on stdio, but not on HTTP, where it is stateless.
        request = Request(None if ctx.request is None else ctx.request_id, ctx.method, params)
        context = self._get_context(ctx)
        context.version = context.session.version or ctx.protocol_version
        buffers, _ = await handle_request(self.dispatcher, request, replace(context))
        if not buffers:
            # A handler must respond. The MCP library also uses this error for a cancellation.
            raise MCPError(REQUEST_CANCELLED, "Request cancelled")
        response: dict[str, dict[str, Any]] = msgspec.json.decode(b"".join(buffers))
        if "error" in response:
            raise MCPError(**response["error"])
        return response["result"]

    async def _set_log_level(self, ctx: Context, params: types.SetLevelRequestParams) -> None:
        session = self._get_context(ctx).session
        session.log_level = params.level
        self.sessions.save(session)

    async def _subscribe(self, ctx: Context, params: types.SubscribeRequestParams) -> None:
        context = self._get_context(ctx)
        await self.dispatcher.read_resource(params.uri, context.principal)
        check_subscriptions(context.session.subscriptions | {params.uri})
        context.session.subscriptions.add(params.uri)
        self.sessions.save(context.session)

    async def _unsubscribe(self, ctx: Context, params: types.UnsubscribeRequestParams) -> None:
        self._get_context(ctx).session.subscriptions.discard(params.uri)

    async def _listen(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        uris = set(params.notifications.resource_subscriptions or ())
        check_subscriptions(uris)
        # One bus per stream, since the events that a caller may receive depend on its API key.
        bus = InMemorySubscriptionBus()
        handler = ListenHandler(bus)
        publish_task = self._start_notifier(ctx, bus.publish, uris)
        publish_task.add_done_callback(lambda _: handler.close())
        try:
            return await handler(ctx, params)
        finally:
            publish_task.cancel()

    def _start_stdio_notifier(self, ctx: Context) -> asyncio.Task[None]:
        async def publish_event(event: ServerEvent) -> None:
            await ctx.session.send_notification(event_to_notification(event, {}))

        return self._start_notifier(ctx, publish_event, self._stdio_context.session.subscriptions)

    def _start_notifier(self, ctx: Context, publish: Publish, uris: set[str]) -> asyncio.Task[None]:
        get_principal, version = self._get_context(ctx).get_principal, self.notifier.version
        coroutine = self.notifier.publish_changes(publish, get_principal, uris, version)
        return asyncio.create_task(coroutine)
