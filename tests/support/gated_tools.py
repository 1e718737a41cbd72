"""Tools for a mock upstream subprocess, whose elicitation a test triggers by creating a file."""

import asyncio
import json
from pathlib import Path

from tests.support.upstream import Result, build_error_result, current_request

_SCHEMA = {"type": "object", "properties": {"value": {"type": "string"}}}


def add_gated_tools(upstream, directory):
    """The tools append their events to `directory`/events.jsonl. See `read_events`."""

    def record_event(name, event):
        with Path(directory, "events.jsonl").open("a") as journal:
            journal.write(json.dumps([name, event]) + "\n")

    async def wait_for_gate(name):
        record_event(name, "started")
        while not Path(directory, name).exists():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                # MCP lets a server ignore a cancellation.
                record_event(name, "cancellation ignored")

    @upstream.add_tool
    async def block(name: str):
        """Returns once the file `name` exists."""
        await wait_for_gate(name)
        return name

    @upstream.add_tool
    async def elicit_twice(name: str):
        """Sends one elicitation, and without awaiting it another once the file `name` exists."""
        request, params = current_request(), {"message": name, "requestedSchema": _SCHEMA}
        first_response = asyncio.create_task(request.request_client("elicitation/create", **params))
        await wait_for_gate(name)
        await request.request_client("elicitation/create", **params)
        record_event(name, "second response")
        return await first_response

    @upstream.add_tool(name="elicit_briefly")
    @upstream.add_tool
    async def elicit(name: str):
        """Sends an elicitation with the message `name`, once the file `name` exists."""
        request, params = current_request(), {"message": name, "requestedSchema": _SCHEMA}
        if responses := request.params.get("inputResponses"):
            response = {"result": responses["form"]}
        else:
            await wait_for_gate(name)
            record_event(name, "requested")
            if upstream.protocol == "modern":
                requests = {"form": {"method": "elicitation/create", "params": params}}
                return Result({"resultType": "input_required", "inputRequests": requests})
            try:
                response = await request.request_client("elicitation/create", **params)
            except asyncio.CancelledError:
                record_event(name, "aborted")
                raise
        if response.get("result", {}).get("action") != "accept":
            record_event(name, "aborted")
            return build_error_result(json.dumps(response))
        record_event(name, "accepted")
        return response["result"]["content"]["value"]
