"""Two real FastMCP servers with the same tools, which request input from their client.

`handshake` sends requests in mid-call, and `stateless` returns `InputRequiredResult`. The first
argument is the journal file, to which the tools append their side effects. The second is a port, to
serve both at /NAME/mcp, or the name of the one to serve on stdio. /handshake/mcp rejects the
stateless protocol, and /dual/mcp is the same server without that restriction.
"""

import json
import sys
import warnings
from pathlib import Path

import uvicorn
from fastmcp import Context, FastMCP
from fastmcp.utilities.lifespan import combine_lifespans
from mcp.shared.exceptions import MCPDeprecationWarning
from mcp.types import (
    CreateMessageRequest,
    CreateMessageRequestParams,
    ElicitRequest,
    ElicitRequestFormParams,
    InputRequiredResult,
    ListRootsRequest,
    SamplingMessage,
    TextContent,
)
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

SURVEY_FIELDS = ["species", "tissue", "assay"]


def record_event(name, event):
    with Path(sys.argv[1]).open("a") as journal:
        journal.write(json.dumps([name, event]) + "\n")


def build_sampling_messages(name):
    return [SamplingMessage(role="user", content=TextContent(type="text", text=name))]


def create_handshake_server():
    server = FastMCP("handshake")

    @server.tool
    async def delete_sample(name: str, ctx: Context) -> str:
        record_event(name, "started")
        try:
            response = await ctx.elicit(f"Delete {name}?", response_type=str)
        except BaseException:
            record_event(name, "aborted")
            raise
        if response.action != "accept":
            return response.action
        record_event(name, "deleted")
        return f"Deleted {name}: {response.data}"

    @server.tool
    async def run_survey(name: str, ctx: Context) -> str:
        record_event(name, "started")
        values = [
            (await ctx.elicit(f"{field} of {name}?", response_type=str)).data
            for field in SURVEY_FIELDS
        ]
        record_event(name, "saved")
        return " | ".join(values)

    @server.tool
    async def sample_model(name: str, ctx: Context) -> str:
        result = await ctx.session.create_message(
            build_sampling_messages(name), max_tokens=10, related_request_id=ctx.request_id
        )
        return result.content.text

    @server.tool
    async def list_roots(name: str, ctx: Context) -> str:
        return " ".join(str(root.uri) for root in (await ctx.session.list_roots()).roots)

    return server


def build_form_result(key, message, state=None):
    schema = {"type": "object", "properties": {"value": {"type": "string"}}, "required": ["value"]}
    params = ElicitRequestFormParams(message=message, requested_schema=schema)
    return InputRequiredResult(
        input_requests={key: ElicitRequest(params=params)}, request_state=state
    )


def create_stateless_server():
    server = FastMCP("stateless")

    @server.tool
    async def delete_sample(name: str, ctx: Context) -> str | InputRequiredResult:
        if ctx.input_responses is None:
            record_event(name, "started")
            return build_form_result("confirmation", f"Delete {name}?")
        response = ctx.input_responses["confirmation"]
        if response.action != "accept":
            return response.action
        record_event(name, "deleted")
        return f"Deleted {name}: {response.content['value']}"

    @server.tool
    async def run_survey(name: str, ctx: Context) -> str | InputRequiredResult:
        values = json.loads(ctx.request_state or "[]")
        if ctx.input_responses is None:
            record_event(name, "started")
        else:
            values.append(ctx.input_responses[SURVEY_FIELDS[len(values)]].content["value"])
        if len(values) < len(SURVEY_FIELDS):
            field = SURVEY_FIELDS[len(values)]
            return build_form_result(field, f"{field} of {name}?", json.dumps(values))
        record_event(name, "saved")
        return " | ".join(values)

    @server.tool
    async def sample_model(name: str, ctx: Context) -> str | InputRequiredResult:
        if ctx.input_responses:
            return ctx.input_responses["sample"].content.text
        params = CreateMessageRequestParams(messages=build_sampling_messages(name), max_tokens=10)
        return InputRequiredResult(input_requests={"sample": CreateMessageRequest(params=params)})

    @server.tool
    async def list_roots(name: str, ctx: Context) -> str | InputRequiredResult:
        if ctx.input_responses:
            return " ".join(str(root.uri) for root in ctx.input_responses["roots"].roots)
        return InputRequiredResult(input_requests={"roots": ListRootsRequest()})

    return server


def serve_http(port):
    handshake_app = create_handshake_server().http_app()
    stateless_app = create_stateless_server().http_app()

    async def reject_stateless(scope, receive, send):
        is_stateless = b"mcp-method" in dict(scope["headers"])
        await (Response(status_code=400) if is_stateless else handshake_app)(scope, receive, send)

    app = Starlette(
        routes=[
            Mount("/handshake", reject_stateless),
            Mount("/dual", handshake_app),
            Mount("/stateless", stateless_app),
        ],
        lifespan=combine_lifespans(handshake_app.lifespan, stateless_app.lifespan),
    )
    uvicorn.run(app, port=port, log_level="warning", timeout_graceful_shutdown=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore", MCPDeprecationWarning)
    if sys.argv[2].isdigit():
        serve_http(int(sys.argv[2]))
    else:
        factories = {"handshake": create_handshake_server, "stateless": create_stateless_server}
        factories[sys.argv[2]]().run(show_banner=False)
