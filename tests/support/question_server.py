"""A real FastMCP server whose tools ask for input, for the SDK's and the CLI's tests.

With a port it serves the stateless protocol at /both/mcp, and handshake-based ones at /legacy/mcp.
"""

import asyncio
import sys
from collections import defaultdict
from dataclasses import dataclass

from fastmcp import Context, FastMCP
from mcp_types import ElicitRequest, InputRequiredResult

from tests.support import fastmcp_upstream

server = FastMCP("eliciting")
events_by_name = defaultdict(list)
gates = defaultdict(asyncio.Event)


@dataclass
class Person:
    name: str
    age: int = 30


@server.tool
async def ask_person(ctx: Context, name: str = "", hangs: bool = False) -> dict:
    """Needs a handshake-based protocol version."""
    try:
        result = await ctx.elicit(f"Who is {name}?", Person)
        if hangs:
            await asyncio.Event().wait()
    except BaseException:
        events_by_name[name].append("interrupted")
        raise
    events_by_name[name].append(result.action)
    return {"action": result.action, "person": getattr(result, "data", None)}


@server.tool
async def ask(params: dict, ctx: Context, round_count: int = 1) -> dict | InputRequiredResult:
    """Sends `params` in each round, and returns the last response. Needs the stateless protocol."""
    round_index = int(ctx.request_state or 0)
    if round_index == round_count:
        return ctx.input_responses["question"].model_dump(exclude_none=True)
    request = ElicitRequest.model_validate({"params": params})
    return InputRequiredResult(
        input_requests={"question": request}, request_state=str(round_index + 1)
    )


@server.tool(annotations={"idempotentHint": True})
async def wait_for_gate(name: str, ctx: Context) -> list[str]:
    events_by_name[name].append("started")
    await ctx.report_progress(1, 2, f"Waiting for {name}")
    try:
        await gates[name].wait()
    except asyncio.CancelledError:
        events_by_name[name].append("interrupted")
        raise
    return [name]


@server.tool
async def open_gate(name: str) -> None:
    gates[name].set()


@server.tool
async def get_events(name: str) -> dict:
    return {"events": events_by_name[name]}


@server.tool
async def get_capabilities(ctx: Context) -> dict:
    return ctx.session.client_capabilities.model_dump(exclude_none=True)


@server.tool
async def fail() -> None:
    raise fastmcp_upstream.ToolError("No such gene")


if __name__ == "__main__":
    fastmcp_upstream.server = server
    fastmcp_upstream.serve_http(int(sys.argv[1]))
