"""The soak's MCP and REST servers: `python -m benchmarks.soak.servers NAME KIND [PORT]`."""

import asyncio
import sys

from aiohttp import web

from benchmarks.soak.faults import FaultInjector, FaultKind, build_payload
from tests.support import upstream as mock

_STATUSES = (500, 502, 503, 504)
_RETRY_AFTER = {"Retry-After": "0.2"}


async def _serve_mcp(injector: FaultInjector, kind: str, port: int) -> None:
    protocol = "modern" if kind == "modern" else "legacy"
    server = mock.MockUpstream(port=port, protocol=protocol, sse=kind == "legacy")
    # On a shared stream, each of these faults terminates the session and all of its calls.
    has_shared_stream = kind in ("sse", "stdio")

    async def run_tool(call_id: str) -> object:
        server.requests.clear()
        server.cancelled.clear()
        fault = injector.choose_fault(call_id)
        breaks_stream = fault in (FaultKind.STATUS, FaultKind.DROP, FaultKind.GARBAGE)
        if has_shared_stream and breaks_stream and injector.random.random() > 0.05:
            raise mock.RpcError(-32603)
        match fault:
            case FaultKind.SLOW:
                await mock.current_request().report_progress(1, total=2)
                await asyncio.sleep(injector.choose_delay())
            case FaultKind.HANG:
                await mock.hang()
            case FaultKind.ERROR:
                return mock.build_error_result("Injected tool error.")
            case FaultKind.THROTTLE if has_shared_stream:
                return mock.build_error_result("Too many calls.")
            case FaultKind.THROTTLE:
                raise mock.Status(429, _RETRY_AFTER)
            case FaultKind.STATUS:
                raise mock.Status(injector.random.choice(_STATUSES))
            case FaultKind.DROP:
                raise mock.Drop(is_mid_response=injector.random.random() < 0.5)
            case FaultKind.GARBAGE:
                return mock.Result(b'{"content":[{"type":"te')
        return {"payload": build_payload(call_id)}

    for name in ("read", "write", "lookup"):
        server.add_tool(run_tool, name=name, idempotent=name != "write")
    if kind == "stdio":
        await server.serve_stdio()
    else:
        async with server:
            await mock.hang()


def _serve_rest(injector: FaultInjector, port: int) -> None:
    async def handle_request(request: web.Request) -> web.StreamResponse:
        call_id = request.match_info["call_id"]
        match injector.choose_fault(call_id):
            case FaultKind.SLOW:
                await asyncio.sleep(injector.choose_delay())
            case FaultKind.HANG:
                await mock.hang()
            case FaultKind.ERROR:
                return web.Response(status=404)
            case FaultKind.THROTTLE:
                return web.Response(status=429, headers=_RETRY_AFTER)
            case FaultKind.STATUS:
                return web.Response(status=injector.random.choice(_STATUSES))
            case FaultKind.DROP if request.transport:
                request.transport.abort()
            case FaultKind.GARBAGE if request.transport:
                request.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"payload"')
                request.transport.close()
        return web.json_response({"payload": build_payload(call_id)})

    app = web.Application()
    app.router.add_route("*", "/{call_id}", handle_request)
    web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, shutdown_timeout=0.1)


def main(name: str, kind: str, port: str = "0") -> None:
    if kind == "rest":
        _serve_rest(FaultInjector(name), int(port))
    else:
        asyncio.run(_serve_mcp(FaultInjector(name), kind, int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
