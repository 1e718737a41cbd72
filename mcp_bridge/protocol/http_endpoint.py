"""An MCP endpoint on HTTP. It manages sessions, and routes requests to the fast path or fastmcp.

fastmcp runs in stateless mode, so that any replica can serve any request.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ServerEvent, event_to_notification
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as AsgiMessage

from mcp_bridge.http.asgi import Headers, get_credentials, read_json_body, run_while_connected
from mcp_bridge.protocol import fast_path
from mcp_bridge.protocol.batch import Batch, MemberResponseWriter, parse_batch
from mcp_bridge.protocol.client_responses import deliver_response, parse_response
from mcp_bridge.protocol.http_headers import get_protocol_version, uses_handshake
from mcp_bridge.protocol.jsonrpc import encode_rpc_error
from mcp_bridge.protocol.keep_alive import KeepAlive
from mcp_bridge.protocol.mcp_server import CONTEXT_SCOPE_KEY, McpServer
from mcp_bridge.protocol.notification_queue import NotificationQueue
from mcp_bridge.protocol.request_handler import cancel_request, handle_request
from mcp_bridge.protocol.response_writer import ResponseWriter
from mcp_bridge.protocol.sessions import has_list_version
from mcp_bridge.request_context import RequestContext, Session
from mesh_core.auth.authenticator import CALLER_ROLES, Authenticator, Credentials
from mesh_core.errors import MeshError, NotFoundError
from mesh_core.model.principal import Principal
from mesh_core.runtime.http_server import is_draining

_SESSION_HEADER = b"mcp-session-id"


class _Connection(NamedTuple):
    """The ASGI side of a request, or of one member of a batch."""

    scope: Scope
    headers: Headers
    receive: Receive
    writer: ResponseWriter | MemberResponseWriter


class HttpEndpoint:
    def __init__(
        self, authenticator: Authenticator, server: McpServer, app: ASGIApp, *, use_fast_path: bool
    ) -> None:
        """`app` is the ASGI app of `server`."""
        self._authenticator = authenticator
        self._dispatcher, self._notifier = server.dispatcher, server.notifier
        self._sessions = server.sessions
        self._fastmcp = app
        self._use_fast_path = use_fast_path
        self._keep_alive = KeepAlive()

    async def serve(self, scope: Scope, receive: Receive, send: Send, headers: Headers) -> None:
        """Raises `MeshError` to reject the request."""
        credentials = get_credentials(scope, headers)
        principal = await self._authenticator.authenticate(credentials, CALLER_ROLES)
        session = self._get_session(headers, principal)
        method = scope["method"]
        body = await read_json_body(receive) if method == "POST" else b""
        version = get_protocol_version(scope, headers, session)
        get_principal = partial(self._get_current_principal, scope, credentials)
        writer = ResponseWriter(send)
        context = RequestContext(principal, scope["headers"], session, version, get_principal)
        context.write_message = writer.send_event
        context.wait_for_disconnect = partial(_wait_for_disconnect, receive)
        connection = _Connection(scope, headers, receive, writer)
        self._keep_alive.add_writer(writer)
        try:
            if method == "POST":
                message = fast_path.parse_message(body)
                if message or not await self._serve_if_batch(body, context, connection, writer):
                    await self._serve_message(body, message, context, connection)
            elif session.id and method == "GET":
                await self._stream_notifications(context, receive, writer)
            elif session.id and method == "DELETE":
                self._sessions.terminate(session)
                await _send_status(writer, 204)
            else:
                await self._call_fastmcp(context, scope, receive, writer.forward)
        finally:
            self._keep_alive.remove_writer(writer)

    async def _serve_message(
        self,
        body: bytes,
        message: fast_path.Message | None,
        context: RequestContext,
        connection: _Connection,
    ) -> None:
        scope, headers, receive, writer = connection
        request = message and self._use_fast_path and fast_path.parse_request(message, context)
        if request:
            response = handle_request(self._dispatcher, request, context)
            if context.is_stateless:
                # A stateless client cancels a request by closing the connection.
                await writer.end(*await run_while_connected(receive, response))
            else:
                await writer.end(*await response)
            return
        if not message and not context.is_stateless and (client_response := parse_response(body)):
            is_delivered = await deliver_response(
                self._dispatcher.invoker, client_response, context
            )
            await _send_status(writer, 202 if is_delivered else 503)
            return
        send: Send = writer.forward
        # fastmcp can neither cancel a request nor issue a session id in stateless mode.
        if message and (cancelled_id := message.cancelled_id) is not None:
            cancel_request(context.session, cancelled_id)
        elif message and message.method == "initialize" and uses_handshake(headers):
            versions = self._notifier.version, message.negotiated_version
            flags = message.capability_flags
            send = _add_session_id(
                send, self._sessions.issue_id(context.principal, *versions, flags)
            )
        await self._call_fastmcp(context, scope, _replay_body(body, receive), send)

    async def _serve_if_batch(
        self, body: bytes, context: RequestContext, connection: _Connection, writer: ResponseWriter
    ) -> bool:
        """Returns False, without a response, if `body` is not a batch."""
        try:
            if not (context.version and (batch := parse_batch(body, context.version))):
                return False
        except MCPError as error:
            await writer.end([encode_rpc_error(None, error.code, error.message)], 400)
            return True
        members = [MemberResponseWriter(writer) for _ in batch.messages]
        async with asyncio.TaskGroup() as group:
            for member_body, member in zip(batch.messages, members, strict=True):
                # In the versions that have batches, a disconnect does not cancel a request.
                member_connection = connection._replace(writer=member, receive=asyncio.Future)
                message = fast_path.parse_message(member_body)
                group.create_task(
                    self._serve_message(member_body, message, replace(context), member_connection)
                )
        batch.responses += [member.response for member in members if member.response]
        await _send_batch_responses(batch, writer)
        return True

    async def _call_fastmcp(
        self, context: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        inner_scope = {**scope, "path": "/", "root_path": "", CONTEXT_SCOPE_KEY: context}
        try:
            await self._fastmcp(inner_scope, receive, send)
        finally:
            # fastmcp stores the request in a context variable, which a timer can keep alive.
            del inner_scope[CONTEXT_SCOPE_KEY]

    def _get_session(self, headers: Headers, principal: Principal) -> Session:
        """A request without a session id gets a temporary session, and cannot cancel or listen."""
        if (session_id := headers.get(_SESSION_HEADER)) is None or not uses_handshake(headers):
            return Session()
        if session := self._sessions.find(session_id.decode("latin-1"), principal):
            return session
        raise NotFoundError("Session not found. Send `initialize` without Mcp-Session-Id.")

    def _get_current_principal(self, scope: Scope, credentials: Credentials) -> Principal | None:
        if is_draining(scope):
            return None
        try:
            return self._authenticator.reauthenticate(credentials, CALLER_ROLES)
        except MeshError:
            return None

    async def _stream_notifications(
        self, context: RequestContext, receive: Receive, writer: ResponseWriter
    ) -> None:
        session = context.session
        stream_number = session.stream_count = session.stream_count + 1
        notifications = NotificationQueue(writer.send_event)

        def get_principal() -> Principal | None:
            is_current = session.stream_count == stream_number and not session.is_terminated
            return context.get_principal() if is_current else None

        async def publish_event(event: ServerEvent) -> None:
            message = event_to_notification(event, {}).model_dump(by_alias=True, exclude_none=True)
            notifications.notify(message["method"], message.get("params", {}))

        # An empty version reports a change that occurred while no stream was open.
        version = self._notifier.version
        since_version = version if has_list_version(session, version) else ""
        await writer.send_ping()
        try:
            coroutine = self._notifier.publish_changes(
                publish_event, get_principal, session.subscriptions, since_version
            )
            await run_while_connected(receive, coroutine)
        finally:
            notifications.discard()
        await writer.end()


async def _send_batch_responses(batch: Batch, writer: ResponseWriter) -> None:
    if writer.is_streaming or (batch.request_ids and not batch.responses):
        # The TypeScript SDK's client does not parse an array inside an event.
        for response in batch.responses:
            await writer.send_event(*response)
        await writer.end()
    elif batch.responses:
        await writer.end(batch.encode_responses())
    else:
        await _send_status(writer, 202)


def _add_session_id(send: Send, session_id: str) -> Send:
    async def send_with_id(event: AsgiMessage) -> None:
        if event["type"] == "http.response.start" and event["status"] == 200:
            event["headers"] = [*event["headers"], (_SESSION_HEADER, session_id.encode())]
        await send(event)

    return send_with_id


async def _send_status(writer: ResponseWriter | MemberResponseWriter, status: int) -> None:
    await writer.forward({"type": "http.response.start", "status": status})
    await writer.forward({"type": "http.response.body"})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _replay_body(body: bytes, receive: Receive) -> Receive:
    events: list[AsgiMessage] = [{"type": "http.request", "body": body}]

    async def receive_buffered() -> AsgiMessage:
        return events.pop() if events else await receive()

    return receive_buffered
