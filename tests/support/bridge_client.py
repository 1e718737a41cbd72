"""An in-process bridge on a real socket, and an MCP client that exposes the raw HTTP messages."""

import asyncio
import contextlib
import itertools
import json
from dataclasses import dataclass

import aiohttp

from mcp_bridge.bridge import Bridge, BridgeOptions
from mesh_core.auth.api_keys import ApiKey, hash_token
from mesh_core.auth.authenticator import Authenticator
from mesh_core.encoding import jsonio
from mesh_core.interfaces.registry import ChangeSet, Kind, Record
from mesh_core.model.principal import Role
from mesh_core.runtime.http_server import HttpServer
from tests.support.invoker_client import InvokerHarness
from tests.support.upstream_script import HANDSHAKE_VERSION, STATELESS_VERSION
from tests.support.waiting import wait_until_async

PROTOCOLS = ["legacy", "modern"]
DEFAULT_HEADERS = {
    "Accept": "application/json, text/event-stream",
    "Content-Type": "application/json",
}
_request_ids = itertools.count(1)


@dataclass
class RawResponse:
    status: int
    headers: object
    body: bytes

    @property
    def messages(self):
        if "event-stream" not in self.headers.get("Content-Type", ""):
            if self.body.startswith(b"["):
                return json.loads(self.body)
            return [json.loads(self.body)] if self.body.startswith(b"{") else []
        lines = self.body.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]

    @property
    def result(self):
        assert "result" in self.messages[-1], self.body
        return self.messages[-1]["result"]

    @property
    def error(self):
        return self.messages[-1]["error"]

    @property
    def value(self):
        return json.loads(self.result["content"][0]["text"])


class Stream:
    """Reads the messages of an open SSE response."""

    def __init__(self, response):
        self.response = response

    async def read_message(self):
        """Returns the next message, or None at the end of the stream."""
        async with asyncio.timeout(30):
            while line := await self.response.content.readline():
                if line.startswith(b"data:"):
                    return json.loads(line[5:])
        return None

    async def read_until(self, method):
        while (message := await self.read_message())["method"] != method:
            pass
        return message


class RawClient:
    def __init__(self, http, url, protocol="modern", token=None):
        """`protocol` is "modern" (stateless), "legacy" (handshake-based) or a protocol version."""
        self.version = {"modern": STATELESS_VERSION, "legacy": HANDSHAKE_VERSION}.get(
            protocol, protocol
        )
        self.http, self.url, self.protocol = (
            http,
            url,
            "modern" if self.version == STATELESS_VERSION else "legacy",
        )
        self.headers = dict(DEFAULT_HEADERS)
        # Earlier versions have no such header.
        if self.version >= "2025-06-18":
            self.headers["MCP-Protocol-Version"] = self.version
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    async def open(self):
        if self.protocol == "legacy":
            info = {"name": "raw", "version": "1"}
            response = await self.request(
                "initialize", protocolVersion=self.version, capabilities={}, clientInfo=info
            )
            self.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        return self

    def build_request(self, method, params, request_id=None):
        """Returns the JSON-RPC message and its HTTP headers."""
        headers = dict(self.headers)
        if self.protocol == "modern":
            envelope = {
                "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
                "io.modelcontextprotocol/clientCapabilities": {},
            }
            params = params | {"_meta": envelope | params.get("_meta", {})}
            headers["Mcp-Method"] = method
            if name := params.get("name") or params.get("uri"):
                headers["Mcp-Name"] = name
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        if not method.startswith("notifications/"):
            message["id"] = request_id or next(_request_ids)
        return message, headers

    async def send(self, body, headers, method="POST"):
        data = jsonio.encode(body) if isinstance(body, dict | list) else body
        async with self.http.request(method, self.url, data=data, headers=headers) as response:
            return RawResponse(response.status, response.headers, await response.read())

    async def request(self, method, /, request_id=None, headers=None, **params):
        message, default_headers = self.build_request(method, params, request_id)
        return await self.send(message, default_headers | (headers or {}))

    async def call(self, name, arguments=None, **options):
        return await self.request("tools/call", name=name, arguments=arguments or {}, **options)

    async def list_tools(self):
        return {tool["name"]: tool for tool in (await self.request("tools/list")).result["tools"]}

    async def open_stream(self, method, /, **params):
        message, headers = self.build_request(method, params)
        return Stream(await self.http.post(self.url, json=message, headers=headers))

    async def listen(self, *uris):
        """Opens a stream of all change notifications, as this protocol version requires."""
        if self.protocol == "legacy":
            for uri in uris:
                assert (await self.request("resources/subscribe", uri=uri)).result == {}
            return Stream(await self.http.get(self.url, headers=self.headers))
        subscriptions = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        subscriptions["resourceSubscriptions"] = list(uris)
        stream = await self.open_stream("subscriptions/listen", notifications=subscriptions)
        await stream.read_until("notifications/subscriptions/acknowledged")
        return stream


def wait_until_listed(url, tool, token=None):
    async def poll_tool_list():
        async with aiohttp.ClientSession() as http:

            async def is_listed():
                response = await RawClient(http, url, token=token).request("tools/list")
                return tool.encode() in response.body

            await wait_until_async(is_listed, timeout=90)

    asyncio.run(poll_tool_list())


@dataclass
class RunningBridge:
    bridge: Bridge
    server: HttpServer
    http: aiohttp.ClientSession

    @property
    def origin(self):
        return f"http://127.0.0.1:{self.server.port}"

    @property
    def url(self):
        return f"{self.origin}/mcp"

    async def open_client(self, protocol="modern", token=None, path=""):
        return await RawClient(self.http, self.url + path, protocol, token).open()


class BridgedMesh(InvokerHarness, contextlib.AsyncExitStack):
    """An invoker and an `Authenticator`, with any number of bridges in front of them."""

    def __init__(self):
        InvokerHarness.__init__(self)
        contextlib.AsyncExitStack.__init__(self)
        self.authenticator = Authenticator()
        self.authenticator.apply(ChangeSet(1, reset=True))
        self.push_async_callback(self.service.close)

    def create_key(self, name, role=Role.CALLER, **fields):
        """Creates or updates an API key, and returns its token."""
        token = f"token-of-{name}"
        spec = jsonio.encode(ApiKey(name, role, hash_token(token), **fields))
        self.authenticator.apply(ChangeSet(2, puts=[Record(Kind.KEY, name, spec)]))
        return token

    async def start_bridge(self, invoker=None, **options):
        bridge = Bridge(invoker or self.service, self.authenticator, BridgeOptions(**options))
        await self.enter_async_context(bridge.run())
        server = HttpServer(bridge.app, "127.0.0.1", 0)
        await server.start()
        self.push_async_callback(server.stop, 0)
        return RunningBridge(
            bridge, server, await self.enter_async_context(aiohttp.ClientSession())
        )

    async def start_upstream(self, upstream, name="up", **fields):
        await self.enter_async_context(upstream)
        await self.add_upstream(upstream.url, name, **fields)
        return upstream

    def load_functions(self, directory, source):
        """Exposes the `remote_tool` functions that `source` defines."""
        from tooluniverse.authoring.tool_discovery import load_python_files

        path = directory / "served.py"
        path.write_text(f"from tooluniverse import remote_tool\n{source}")
        self.service.update_overlay(local=load_python_files([path]))
