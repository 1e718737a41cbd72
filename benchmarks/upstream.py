"""A minimal MCP server, so that measurements show the gateway's overhead.

    python -m benchmarks.upstream [--port N] [--era legacy] [--tools FILE] [--faults]

Without a port it serves on stdio. Subclass `Upstream` and override `call` for other behaviour.
"""

import argparse
import asyncio
import random
import sys
import uuid
from pathlib import Path

from aiohttp import web
from msgspec.json import decode, encode

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

STATELESS_VERSION, HANDSHAKE_VERSION = "2026-07-28", "2025-11-25"
_SERVER_INFO = {"name": "bench", "version": "1"}
_CAPABILITIES = {"tools": {}}
_NO_CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}


def build_definition(name, description, properties, idempotent=False):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    hints = {"annotations": {"idempotentHint": True}} if idempotent else {}
    return {"name": name, "description": description, "inputSchema": schema} | hints


def build_text_result(text):
    return {"content": [{"type": "text", "text": text}], "isError": False}


def build_blob(size):
    """Returns exactly `size` characters of JSON lines, which need escaping as real results do."""
    line = '{"gene_id": "BRCA1", "score": 0.9134, "note": "binds damaged DNA and repairs it"}\n'
    return (line * (size // len(line) + 1))[:size]


TOOLS = [
    build_definition("echo", "Returns `text`.", {"text": {"type": "string"}}, idempotent=True),
    build_definition("echo_once", "Returns `text`. Not idempotent.", {"text": {"type": "string"}}),
    build_definition(
        "blob", "Returns `size` bytes.", {"size": {"type": "integer"}}, idempotent=True
    ),
]


class Upstream:
    """Supports both protocol versions if `protocol` is "modern", else only the handshake one."""

    def __init__(self, protocol="modern", tools=TOOLS):
        self.protocol, self.tools = protocol, tools
        self.call_count = 0

    async def call(self, name, arguments):
        """Returns the tool's result. May raise an aiohttp HTTP error."""
        return build_text_result(
            build_blob(arguments["size"]) if name == "blob" else arguments["text"]
        )

    def get_stats(self):
        return {"calls": self.call_count}

    def build_routes(self):
        return [
            web.post("/mcp", self._handle_post),
            web.delete("/mcp", self._handle_delete),
            web.get("/stats", self._handle_stats),
            web.get("/rest/{tool}", self._handle_rest),
        ]

    def serve(self, port):
        app = web.Application(client_max_size=1 << 26)
        app.add_routes(self.build_routes())
        options = {"access_log": None, "print": None, "shutdown_timeout": 0.1, "backlog": 2048}
        web.run_app(app, host="127.0.0.1", port=port, loop=new_event_loop(), **options)

    async def serve_stdio(self):
        for line in sys.stdin.buffer:
            if response := await self._build_response(decode(line)):
                sys.stdout.buffer.write(response + b"\n")
                sys.stdout.buffer.flush()

    async def _handle_post(self, request):
        message = decode(await request.read())
        if not (response := await self._build_response(message)):
            return web.Response(status=202)
        is_initialize = message["method"] == "initialize"
        headers = {"Mcp-Session-Id": uuid.uuid4().hex} if is_initialize else None
        return web.Response(body=response, content_type="application/json", headers=headers)

    async def _handle_delete(self, _request):
        return web.Response()

    async def _handle_stats(self, _request):
        return web.json_response(self.get_stats())

    async def _handle_rest(self, request):
        query = request.query
        text = (
            build_blob(int(query["size"]))
            if request.match_info["tool"] == "blob"
            else query["text"]
        )
        return web.Response(body=encode({"text": text}), content_type="application/json")

    async def _build_response(self, message):
        if "id" not in message:
            return None
        params = message.get("params") or {}
        result = await self._dispatch_method(message["method"], params)
        if result is None:
            error = {"code": -32601, "message": "Method not found"}
            return encode({"jsonrpc": "2.0", "id": message["id"], "error": error})
        if "io.modelcontextprotocol/protocolVersion" in params.get("_meta", ()):
            result["resultType"] = "complete"
        return encode({"jsonrpc": "2.0", "id": message["id"], "result": result})

    async def _dispatch_method(self, method, params):
        match method:
            case "tools/call":
                self.call_count += 1
                return await self.call(params["name"], params.get("arguments", {}))
            case "tools/list":
                return {"tools": self.tools} | _NO_CACHE_FIELDS
            case "initialize":
                version = min(params["protocolVersion"], HANDSHAKE_VERSION)
                return {
                    "protocolVersion": version,
                    "capabilities": _CAPABILITIES,
                    "serverInfo": _SERVER_INFO,
                }
            case "server/discover" if self.protocol == "modern":
                meta = {"_meta": {"io.modelcontextprotocol/serverInfo": _SERVER_INFO}}
                result = {"supportedVersions": [STATELESS_VERSION], "capabilities": _CAPABILITIES}
                return result | meta | _NO_CACHE_FIELDS
            case "ping":
                return {}
        return None


class FaultyUpstream(Upstream):
    """Injects a fault into 10% of calls, chosen from five fault types."""

    _random = random.Random(0)

    async def call(self, name, arguments):
        match self._random.randrange(50):
            case 0:
                raise web.HTTPServiceUnavailable
            case 1:
                raise web.HTTPInternalServerError
            case 2:
                return build_text_result("Injected tool error.") | {"isError": True}
            case 3:
                await asyncio.sleep(0.02)
            case 4:
                raise asyncio.CancelledError  # aiohttp then closes the connection
        return await super().call(name, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int)
    parser.add_argument("--era", dest="protocol", choices=["modern", "legacy"], default="modern")
    parser.add_argument("--tools", type=Path, help="Extra tool definitions, all run as `echo`.")
    parser.add_argument("--faults", action="store_true")
    options = parser.parse_args()
    tools = TOOLS + (decode(options.tools.read_bytes()) if options.tools else [])
    upstream = (FaultyUpstream if options.faults else Upstream)(options.protocol, tools)
    if options.port:
        upstream.serve(options.port)
    else:
        asyncio.run(upstream.serve_stdio())


if __name__ == "__main__":
    main()
