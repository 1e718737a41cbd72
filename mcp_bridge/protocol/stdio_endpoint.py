"""The MCP endpoint on stdio, which routes each line to the fast path or to fastmcp."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, cast

from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp_types import CONNECTION_CLOSED, INVALID_REQUEST, PROTOCOL_VERSION_META_KEY, LoggingLevel
from mcp_types.version import LATEST_PROTOCOL_VERSION

from mcp_bridge.protocol import fast_path, stdio
from mcp_bridge.protocol.batch import BatchCollector, parse_batch
from mcp_bridge.protocol.client_responses import ClientResponse, deliver_response, parse_response
from mcp_bridge.protocol.jsonrpc import encode_rpc_error
from mcp_bridge.protocol.mcp_server import McpServer
from mcp_bridge.protocol.request_handler import Request, cancel_request, handle_request
from mcp_bridge.request_context import RequestContext
from mcp_bridge.tools.capabilities import decode_capabilities
from mesh_core.encoding import jsonio
from mesh_core.errors import TooLargeError
from mesh_core.model.principal import Principal
from mesh_core.runtime.asyncio_tasks import cancel_tasks, spawn_task

# Timeouts for calls to finish after stdin closes, and to flush a response after a signal.
_DRAIN_TIMEOUT_SECONDS, _FLUSH_TIMEOUT_SECONDS = 0.1, 5.0
_ABORTED_MESSAGE = "The server stopped during this request. If it called a tool, it may have run."


class StdioEndpoint:
    def __init__(self, server: McpServer, principal: Principal, *, use_fast_path: bool) -> None:
        self._server = server
        self._use_fast_path = use_fast_path
        # `McpServer` sets the version, which enables the fast path, at its first request.
        self._context = RequestContext(principal, get_principal=lambda: principal)
        self._input, output = stdio.claim_stdio()
        self._output = stdio.MessageWriter(output)
        self._context.write_message = self._output.send
        self._collector = BatchCollector(self._output)
        # Parsed from the `initialize` request, since the next line can precede fastmcp's response.
        self._negotiated_version = LATEST_PROTOCOL_VERSION
        # The fast path's in-flight requests, by task.
        self._requests: dict[asyncio.Task[None], Request] = {}
        self._delivery_tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Serves until stdin closes. Raises `OSError` when the reader of stdout closes the pipe."""
        write_task = asyncio.create_task(self._output.run())
        server_task = asyncio.create_task(self._run_fastmcp())
        try:
            done, _ = await asyncio.wait([write_task, server_task], return_when="FIRST_COMPLETED")
            done.pop().result()
        finally:
            self._abort_requests()
            await cancel_tasks([server_task, *self._requests, *self._delivery_tasks])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if write_task.done() else _FLUSH_TIMEOUT_SECONDS):
                    await self._output.flush()
            await cancel_tasks([write_task])

    async def _run_fastmcp(self) -> None:
        files = cast(tuple[Any, Any], (self._route_messages(), self._collector))
        async with stdio_server(*files) as streams:
            await self._server.serve_streams(self._context, streams)
        await self._output.flush()

    async def _read_messages(self) -> AsyncIterator[bytes]:
        """Yields each line, or each member of a line that is a batch."""
        async for line in stdio.read_lines(self._input):
            try:
                jsonio.check_limits(line)
                if batch := parse_batch(line, self._negotiated_version):
                    self._collector.add_batch(batch)
            except TooLargeError as cause:
                message = f"The request is {cause}."
                self._output.put([encode_rpc_error(None, INVALID_REQUEST, message)])
            except MCPError as error:
                self._output.put([encode_rpc_error(None, error.code, error.message)])
            else:
                for member in batch.messages if batch else (line,):
                    yield member

    async def _route_messages(self) -> AsyncIterator[str]:
        """Yields the lines that fastmcp must handle."""
        async for line in self._read_messages():
            message = fast_path.parse_message(line)
            if not message and (response := parse_response(line)):
                spawn_task(self._deliver_response(response), self._delivery_tasks)
            elif not (message and self._consume_message(message)):
                yield line.decode(errors="replace")
        if self._requests:
            await asyncio.wait(self._requests, timeout=_DRAIN_TIMEOUT_SECONDS)
        self._abort_requests()

    def _consume_message(self, message: fast_path.Message) -> bool:
        """Applies `message` to the fast path. Returns False if fastmcp must also receive it."""
        if self._use_fast_path and (request := self._parse_request(message)):
            # An eager start registers the request before the next line can cancel it.
            loop = asyncio.get_running_loop()
            task = asyncio.Task(self._serve_request(request), loop=loop, eager_start=True)
            self._requests[task] = request
            task.add_done_callback(self._requests.pop)
            return True
        if (cancelled_id := message.cancelled_id) is not None:
            if cancel_request(self._context.session, cancelled_id):
                return True
            self._collector.cancel_request(cancelled_id)
        elif message.method == "initialize":
            self._negotiated_version = message.negotiated_version
            self._context.session.caller_input = decode_capabilities(message.capability_flags)
        elif message.method == "logging/setLevel":
            # The next call may start before fastmcp handles this, and must use the new level.
            session = self._context.session
            session.log_level = message.get_param("level", LoggingLevel) or session.log_level
        return False

    def _parse_request(self, message: fast_path.Message) -> Request | None:
        """Requires the protocol version that fastmcp selected when the connection opened."""
        if not (request := fast_path.parse_request(message, self._context)):
            return None
        has_version_meta = PROTOCOL_VERSION_META_KEY in (request.params.get("_meta") or ())
        return request if has_version_meta == self._context.is_stateless else None

    async def _serve_request(self, request: Request) -> None:
        dispatcher, context = self._server.dispatcher, replace(self._context)
        response, _ = await handle_request(dispatcher, request, context)
        self._collector.put_response(request.id, response)

    async def _deliver_response(self, response: ClientResponse) -> None:
        await deliver_response(self._server.dispatcher.invoker, response, self._context)

    def _abort_requests(self) -> None:
        self._context.session.is_disconnected = True
        for task, request in self._requests.items():
            if not task.cancelling() and task.cancel():
                error = encode_rpc_error(request.id, CONNECTION_CLOSED, _ABORTED_MESSAGE)
                self._collector.put_response(request.id, [error])
