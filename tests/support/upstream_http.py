"""Serves a `ScriptedServer` over Streamable HTTP at /mcp, and over HTTP+SSE at /sse."""

import asyncio
import contextlib
import json
import uuid

from aiohttp import web

from tests.support.upstream_script import STATELESS_VERSION, Drop, Request, Status, encode_json


class HttpTransport:
    def __init__(self, upstream):
        self._upstream = upstream
        self._tasks = set()
        self._streams = {}
        self._server = web.Server(
            self._handle_request,
            handler_cancellation=True,
            access_log=None,
            request_factory=self._create_request,
        )

    def _create_request(self, *args):
        return web.BaseRequest(*args, asyncio.get_running_loop(), client_max_size=2**28)

    async def start(self):
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, "127.0.0.1", self._upstream.port, ssl=self._upstream.ssl, backlog=1024
        )

    async def stop(self):
        """Simulates a crash by aborting every connection."""
        self._listener.close()
        await asyncio.sleep(0)
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        for task in self._tasks:
            task.cancel()
        await self._server.shutdown(0.1)

    async def _handle_request(self, request):
        self._upstream.connections.add(request.transport.get_extra_info("peername"))
        intercept = self._upstream.intercept
        if intercept and (response := await intercept(request)) is not None:
            return response
        match request.method, request.path:
            case "GET", "/stats":
                return web.json_response(self._upstream.get_stats())
            case "GET", "/sse":
                return await self._handle_sse_stream(request)
            case "POST", "/messages":
                return await self._handle_sse_post(request)
            case "POST", "/mcp":
                return await self._handle_post(request)
            case "GET" | "DELETE", "/mcp":
                return await self._handle_session_request(request)
            case "POST", "/mcp/":
                return web.Response(status=307, headers={"Location": "/mcp"})
        return web.Response(status=404)

    async def _handle_post(self, request):
        upstream, message = self._upstream, json.loads(await request.read())
        headers, state = dict(upstream.response_headers), upstream.state
        if upstream.protocol == "modern":
            if request.headers.get("MCP-Protocol-Version") != STATELESS_VERSION:
                return _build_error_response(400, -32022, {"supported": [STATELESS_VERSION]})
            if request.headers.get("Mcp-Method") != message.get("method"):
                return _build_error_response(400, -32020)
            # Request ids are per client here, so each request gets its own state to avoid
            # collisions.
            state = {"shared": state}
        elif not upstream.issues_session_ids:
            state = {"shared": state}
        elif message.get("method") == "initialize":
            session = headers["Mcp-Session-Id"] = uuid.uuid4().hex
            state = upstream.sessions[session] = {}
        elif "Mcp-Session-Id" not in request.headers:
            return _build_error_response(400, -32600)
        elif (state := upstream.sessions.get(request.headers["Mcp-Session-Id"])) is None:
            return _build_error_response(upstream.expired_status, -32600)
        return await self._dispatch_message(request, message, state, headers)

    async def _dispatch_message(self, request, message, state, headers):
        stream = _EventStream(request, headers)
        # A handshake-based server continues after a disconnect; only a notification cancels it.
        task = self._spawn_task(
            self._upstream.receive(message, state, stream.send, request.headers)
        )
        try:
            response_body = await (
                asyncio.shield(task) if self._upstream.protocol == "legacy" else task
            )
        except Status as status:
            return await _build_status_response(request, status)
        except Drop as drop:
            if drop.is_mid_response:
                await stream.write(b'data: {"jsonrpc":"2.0","res')
            request.transport.close()
            return stream.response
        if response_body is None:
            return web.Response(status=202)
        if self._upstream.sse or stream.response.prepared:
            await stream.send(response_body)
            return stream.response
        return web.Response(body=response_body, content_type="application/json", headers=headers)

    async def _handle_session_request(self, request):
        upstream, session = self._upstream, request.headers.get("Mcp-Session-Id")
        upstream.requests.append(Request(request.method, {}, request.headers))
        if upstream.protocol == "modern" or not upstream.issues_session_ids:
            return web.Response(status=405)
        if session not in upstream.sessions:
            return _build_error_response(upstream.expired_status, -32600)
        if request.method == "DELETE":
            del upstream.sessions[session]
            return web.Response()
        stream = _EventStream(request)
        await stream.write(b": open\r\n\r\n")
        await upstream.listen(stream.send)
        return stream.response

    async def _handle_sse_stream(self, request):
        session, stream = uuid.uuid4().hex, _EventStream(request)
        self._streams[session] = stream, {}
        try:
            endpoint = f"{self._upstream.messages_url}?s={session}"
            await stream.write(f"event: endpoint\ndata: {endpoint}\n\n".encode())
            await self._upstream.listen(stream.send)
        finally:
            del self._streams[session]

    async def _handle_sse_post(self, request):
        if request.query.get("s") not in self._streams:
            return web.Response(status=404)
        stream, state = self._streams[request.query["s"]]
        message = json.loads(await request.read())

        async def handle_message():
            try:
                if data := await self._upstream.receive(
                    message, state, stream.send, request.headers
                ):
                    await stream.send(data)
            except Drop, Status:
                stream.request.transport.close()

        self._spawn_task(handle_message())
        return web.Response(status=202)

    def _spawn_task(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class _EventStream:
    def __init__(self, request, headers=None):
        self.request = request
        self.response = web.StreamResponse(headers=headers)
        self.response.content_type = "text/event-stream"

    async def write(self, data):
        with contextlib.suppress(ConnectionError):
            await self.response.prepare(self.request)
            await self.response.write(data)

    async def send(self, message):
        data = message if isinstance(message, bytes) else encode_json(message)
        await self.write(b"event: message\r\ndata: %b\r\n\r\n" % data)


async def _build_status_response(request, status):
    if isinstance(status.body, bytes):
        return web.Response(status=status.code, headers=status.headers, body=status.body)
    response = web.StreamResponse(status=status.code, headers=status.headers)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for chunk in status.body:
            await response.write(chunk)
            await asyncio.sleep(0)
    return response


def _build_error_response(status, code, data=None):
    error = {"code": code, "message": "Refused", "data": data}
    return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=status)
