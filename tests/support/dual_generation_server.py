"""A real FastMCP server with both protocol generations and both styles of input request.

Without arguments it serves stdio. With a port it serves /sessions/mcp, and /sessionless/mcp, which
issues no session ids. A tool appends a line to the file `path` each time that it starts.
"""

import os
import sys
from pathlib import Path

import uvicorn
from fastmcp import Context, FastMCP
from fastmcp.utilities.lifespan import combine_lifespans
from mcp.types import ElicitRequest, InputRequiredResult
from starlette.applications import Starlette
from starlette.routing import Mount

server = FastMCP("dual")
FORM = {"message": "Continue?", "requestedSchema": {"type": "object", "properties": {}}}


def record_start(path):
    with Path(path).open("a") as journal:
        journal.write("started\n")


async def elicit(path: str, ctx: Context) -> str:
    record_start(path)
    return (await ctx.elicit("Continue?", str)).action


async def require_input(path: str, ctx: Context) -> str | InputRequiredResult:
    if ctx.input_responses:
        return ctx.input_responses["question"].action
    record_start(path)
    request = ElicitRequest.model_validate({"params": FORM})
    return InputRequiredResult(input_requests={"question": request})


for function in (elicit, require_input):
    server.tool(function)
    name = f"{function.__name__}_repeatable"
    server.tool(function, name=name, annotations={"idempotentHint": True})


@server.tool
def describe_session(ctx: Context) -> dict:
    return {"pid": os.getpid(), "version": ctx.request_context.protocol_version}


def serve_http(port):
    apps = {"/sessions": server.http_app(), "/sessionless": server.http_app(stateless_http=True)}
    app = Starlette(
        routes=[Mount(path, each) for path, each in apps.items()],
        lifespan=combine_lifespans(*(each.lifespan for each in apps.values())),
    )
    uvicorn.run(app, port=port, log_level="warning", timeout_graceful_shutdown=0)


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else server.run(show_banner=False)
