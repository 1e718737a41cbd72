"""Raw MCP clients for both protocol versions, and a load generator that verifies responses."""

import asyncio
import itertools
import os
import statistics
import time
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE

import aiohttp
from msgspec.json import decode, encode

from benchmarks.upstream import HANDSHAKE_VERSION, STATELESS_VERSION

PROTOCOLS = ("legacy", "modern")
_STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
}


class CallFailedError(Exception):
    """The server reported a failure. An incorrect result raises `AssertionError` instead."""


class _Client:
    """Base class of the MCP clients. Supports concurrent calls."""

    def __init__(self, protocol):
        self._is_stateless = protocol == "modern"
        self._ids = itertools.count()

    async def _initialize(self):
        client_params = {"capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        result = await self.request(
            "initialize", {"protocolVersion": HANDSHAKE_VERSION} | client_params
        )
        notification = encode({"jsonrpc": "2.0", "method": "notifications/initialized"})
        await self._complete_handshake(result["protocolVersion"], notification)

    async def request(self, method, params):
        if self._is_stateless:
            params = params | {"_meta": params.get("_meta", {}) | _STATELESS_META}
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        response = await self._send_request(request)
        assert response["id"] == request["id"], (
            f"request {request['id']} got response {response['id']}"
        )
        if "error" in response:
            raise CallFailedError(response["error"])
        return response["result"]

    async def call(self, tool, arguments, meta=None):
        """Returns the full result, which may have `isError`."""
        params = {"name": tool, "arguments": arguments} | ({"_meta": meta} if meta else {})
        return await self.request("tools/call", params)

    async def call_for_text(self, tool, arguments, meta=None):
        result = await self.call(tool, arguments, meta)
        if result.get("isError"):
            raise CallFailedError(result["content"])
        return result["content"][0]["text"]

    async def echo(self, tool, number, meta=None, allow_envelope=False):
        """`allow_envelope` accepts text that is wrapped in ToolUniverse 1.5.7's envelope."""
        request_text = f"<call {number}>"
        text = await self.call_for_text(tool, {"text": request_text}, meta)
        assert request_text in text if allow_envelope else text == request_text, (
            f"sent {request_text}, got {text[:300]}"
        )

    async def list_tools(self):
        page = await self.request("tools/list", {})
        tools = page["tools"]
        while cursor := page.get("nextCursor"):
            page = await self.request("tools/list", {"cursor": cursor})
            tools += page["tools"]
        return tools


class McpClient(_Client):
    """`async with McpClient(url) as client`."""

    def __init__(self, url, protocol="legacy", key=""):
        super().__init__(protocol)
        self._url = url
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        } | ({"Authorization": f"Bearer {key}"} if key else {})

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
        )
        try:
            if not self._is_stateless:
                await self._initialize()
        except BaseException:
            await self._http.close()
            raise
        return self

    async def __aexit__(self, *_):
        await self._http.close()

    async def _complete_handshake(self, version, notification):
        self._headers["MCP-Protocol-Version"] = version
        async with self._http.post(self._url, data=notification, headers=self._headers) as response:
            response.raise_for_status()

    async def _send_request(self, request):
        headers, method = self._headers, request["method"]
        if self._is_stateless:
            headers = headers | {"MCP-Protocol-Version": STATELESS_VERSION, "Mcp-Method": method}
            if "name" in request["params"]:
                headers["Mcp-Name"] = request["params"]["name"]
        async with self._http.post(self._url, data=encode(request), headers=headers) as response:
            body = await response.read()
        if response.status != 200:
            raise CallFailedError(f"HTTP {response.status}: {body[:300]!r}")
        if method == "initialize" and (session := response.headers.get("Mcp-Session-Id")):
            self._headers["Mcp-Session-Id"] = session
        if response.headers["Content-Type"].startswith("text/event-stream"):
            body = body[body.rindex(b"\ndata:") + 6 :] if b"\ndata:" in body else body[5:]
        return decode(body)


class StdioClient(_Client):
    """An async context manager that starts the server on entry and stops it on exit."""

    def __init__(self, command, env, protocol="legacy"):
        super().__init__(protocol)
        self._command, self._env = list(map(str, command)), env
        self._pending_futures = {}

    async def __aenter__(self):
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL, "limit": 1 << 27}
        self._server = await asyncio.create_subprocess_exec(
            *self._command, env=os.environ | self._env, cwd=self._env["HOME"], **pipes
        )
        self._reader_task = asyncio.create_task(self._read_responses())
        if not self._is_stateless:
            await self._initialize()
        return self

    async def __aexit__(self, *_):
        self._server.stdin.close()
        await self._reader_task
        await self._server.wait()

    async def _complete_handshake(self, _version, notification):
        self._server.stdin.write(notification + b"\n")

    async def _send_request(self, request):
        future = self._pending_futures[request["id"]] = asyncio.Future()
        self._server.stdin.write(encode(request) + b"\n")
        return await future

    async def _read_responses(self):
        async for line in self._server.stdout:
            if "method" not in (message := decode(line)):
                self._pending_futures.pop(message["id"]).set_result(message)
        for future in self._pending_futures.values():
            future.set_exception(CallFailedError("The server process exited."))


@dataclass
class LoadResult:
    latencies: list[float]  # seconds, of the calls that succeeded
    failures: list[CallFailedError]
    seconds: float

    @property
    def per_second(self):
        return len(self.latencies) / self.seconds

    @property
    def median(self):
        return statistics.median(self.latencies)

    def percentile(self, percent):
        return statistics.quantiles(self.latencies, n=100, method="inclusive")[percent - 1]


_call_numbers = itertools.count()


async def generate_load(call, callers, seconds=60.0, calls=1_000_000, allow_failures=False):
    """Runs `callers` loops of `await call(number)` until `seconds` or `calls` is reached."""
    latencies, failures, call_indexes = [], [], iter(range(calls))
    start = time.perf_counter()

    async def run_caller():
        for _ in call_indexes:
            if (call_start := time.perf_counter()) - start > seconds:
                return
            try:
                await call(next(_call_numbers))
            except CallFailedError as failure:
                if not allow_failures:
                    raise
                failures.append(failure.with_traceback(None))
            else:
                latencies.append(time.perf_counter() - call_start)

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(run_caller())
    return LoadResult(latencies, failures, time.perf_counter() - start)
