"""The soak test's clients: MCP in both protocol versions, and gRPC. Each can cancel a call."""

import asyncio
import itertools
import json
import time
from typing import Any, NamedTuple, Protocol

import aiohttp

from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import to_plain_value
from mesh_core.rpc.invoker_client import InvokerClient
from tests.support.bridge_client import RawClient

_CALLS_PER_SESSION = 50


class CallRequest(NamedTuple):
    tool: str
    arguments: dict[str, str]
    timeout: float
    idempotency_key: str = ""
    with_progress: bool = False


class CallResult(NamedTuple):
    # `ok`, or the failure's `Reason` value.
    reason: str
    value: Any = None


class Caller(Protocol):
    async def call(self, request: CallRequest) -> CallResult: ...

    async def close(self) -> None: ...


class GrpcCaller:
    def __init__(self, address: str, token: str) -> None:
        self._client = InvokerClient(address, token)

    async def call(self, request: CallRequest) -> CallResult:
        call = Call(request.tool, request.arguments, LOCAL, idempotency_key=request.idempotency_key)
        call.deadline = time.monotonic() + request.timeout
        call.listener = (lambda _: None) if request.with_progress else None
        outcome = await self._client.invoke(call)
        if isinstance(outcome, Failure):
            return CallResult(outcome.reason.value, outcome.message)
        return CallResult("ok", to_plain_value(outcome.result))

    async def close(self) -> None:
        await self._client.close()


class McpCaller:
    def __init__(self, url: str, token: str, protocol: str) -> None:
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._options = (self._http, url, protocol, token)
        self._ids = itertools.count(1)
        self._client: Any = None
        # Calls in flight, by client.
        self._in_flight_counts: dict[Any, int] = {}

    async def call(self, request: CallRequest) -> CallResult:
        number = next(self._ids)
        if self._client is None or number % _CALLS_PER_SESSION == 0:
            self._client = await asyncio.shield(RawClient(*self._options).open())
            self._in_flight_counts[self._client] = 0
        client = self._client
        self._in_flight_counts[client] += 1
        try:
            return await self._send(client, f"call-{number}", request)
        finally:
            self._in_flight_counts[client] -= 1
            await self._close_idle_sessions()

    async def _send(self, client: Any, request_id: str, request: CallRequest) -> CallResult:
        meta: dict[str, object] = {"toolmesh/timeout": request.timeout}
        if request.idempotency_key:
            meta["toolmesh/idempotencyKey"] = request.idempotency_key
        if request.with_progress:
            meta["progressToken"] = request_id
        try:
            response = await client.call(
                request.tool, request.arguments, request_id=request_id, _meta=meta
            )
        except asyncio.CancelledError:
            # In the 2026 protocol, closing the connection cancels the call.
            if client.protocol == "legacy":
                await client.request("notifications/cancelled", requestId=request_id)
            raise
        message = response.messages[-1]
        if "error" in message and message["error"]["code"] == -32602:
            return CallResult("unknown_tool", message["error"]["message"])
        text = response.result["content"][0]["text"]
        if response.result.get("isError"):
            # A tool's own error is passed through unchanged, without `toolmesh/error`.
            error = response.result.get("_meta", {}).get("toolmesh/error")
            return CallResult(error["details"]["reason"] if error else "tool_error", text)
        return CallResult("ok", json.loads(text))

    async def _close_idle_sessions(self) -> None:
        idle_clients = [
            candidate
            for candidate, calls in self._in_flight_counts.items()
            if not calls and candidate is not self._client
        ]
        for client in idle_clients:
            del self._in_flight_counts[client]
        for client in idle_clients:
            if client.protocol == "legacy":
                await client.send(None, client.headers, "DELETE")

    async def close(self) -> None:
        await self._http.close()
