"""A real FastMCP server. Without a port argument it serves stdio.

With a port: all protocol versions at /both/mcp, only handshake-based ones at /legacy/mcp, and
HTTP+SSE at /old/sse.
"""

import asyncio
import sys
from typing import Annotated

import uvicorn
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from pydantic import Field
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

server = FastMCP("real")
cancelled_names = []


@server.tool
async def echo(
    value: dict, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})] = ""
) -> dict:
    return value


@server.tool(name="version")
async def get_protocol_version(ctx: Context) -> str:
    return ctx.request_context.protocol_version


@server.tool(name="fail")
async def raise_tool_error() -> str:
    raise ToolError("No such gene")


@server.tool(name="blob")
async def build_string(size: int) -> str:
    return "x" * size


@server.tool(name="wait")
async def wait_until_cancelled(name: str, ctx: Context) -> None:
    await ctx.warning("waiting")
    await ctx.report_progress(1, 2)
    try:
        await asyncio.sleep(600)
    finally:
        cancelled_names.append(name)


@server.tool
async def was_cancelled(name: str) -> bool:
    return name in cancelled_names


@server.resource("gene://{symbol}", name="gene")
def describe_gene(symbol: str) -> str:
    return f"About {symbol}"


@server.prompt(name="summarise")
def build_summary_prompt(topic: str) -> str:
    return f"Summarise {topic}"


def serve_http(port):
    http_app = server.http_app()

    async def reject_stateless(scope, receive, send):
        is_stateless = b"mcp-method" in dict(scope["headers"])
        await (Response(status_code=400) if is_stateless else http_app)(scope, receive, send)

    apps = {
        "/both": http_app,
        "/legacy": reject_stateless,
        "/old": server.http_app(transport="sse"),
    }
    app = Starlette(
        routes=[Mount(path, app) for path, app in apps.items()], lifespan=http_app.lifespan
    )
    uvicorn.run(app, port=port, log_level="warning", timeout_graceful_shutdown=0)


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else server.run(show_banner=False)
