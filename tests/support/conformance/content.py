"""The conformance suite's tools, resources and prompts that need no input from the client."""

import asyncio
import itertools
import json
import re

from tests.support.upstream import Result, RpcError, build_error_result, current_request

IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
SCHEMA_2020_12 = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {}, "email": {}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
HEADER_PARAM_SCHEMA = {
    "type": "object",
    "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Some text."},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Watched."},
}
PROMPTS = {
    "test_simple_prompt": [],
    "test_prompt_with_arguments": ["arg1", "arg2"],
    "test_prompt_with_embedded_resource": ["resourceUri"],
    "test_prompt_with_image": [],
}


def build_text_block(text):
    return {"type": "text", "text": text}


def build_resource_block(uri):
    return {
        "type": "resource",
        "resource": {"uri": uri, "mimeType": "text/plain", "text": "Inside."},
    }


def add_content_fixtures(upstream):
    _add_static_tools(upstream)
    _add_dynamic_tools(upstream)
    upstream.resources += [{"uri": uri, "name": uri, "description": uri} for uri in RESOURCES]
    upstream.templates.append({"uriTemplate": "test://template/{id}/data", "name": "data"})
    upstream.prompts += [
        {
            "name": name,
            "description": name,
            "arguments": [{"name": argument} for argument in arguments],
        }
        for name, arguments in PROMPTS.items()
    ]
    upstream.handlers |= {
        "resources/read": _read_resource,
        "prompts/get": _get_prompt,
        "completion/complete": _complete_argument,
    }


def _add_static_tools(upstream):
    def add_static_tool(name, *blocks, result=None, **definition):
        async def return_result(**_):
            return result or Result({"content": list(blocks)})

        upstream.add_tool(return_result, name=name, **definition)

    add_static_tool("test_simple_text", build_text_block("Plain."))
    add_static_tool("test_image_content", IMAGE)
    add_static_tool(
        "test_audio_content", {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
    )
    add_static_tool("test_embedded_resource", build_resource_block("test://embedded"))
    add_static_tool(
        "test_multiple_content_types",
        build_text_block("Three kinds."),
        IMAGE,
        build_resource_block("test://mixed"),
    )
    add_static_tool("test_error_handling", result=build_error_result("It failed on purpose."))
    add_static_tool(
        "json_schema_2020_12_tool", build_text_block("Valid."), inputSchema=SCHEMA_2020_12
    )
    add_static_tool(
        "test_mirrored_header", build_text_block("Mirrored."), inputSchema=HEADER_PARAM_SCHEMA
    )


def _add_dynamic_tools(upstream):
    counter = itertools.count()

    @upstream.add_tool
    async def test_tool_with_progress():
        for progress in (0, 50, 100):
            await current_request().report_progress(progress, total=100)
            await asyncio.sleep(0.05)
        return "Done."

    @upstream.add_tool(name="test_logging_tool")
    @upstream.add_tool
    async def test_tool_with_logging():
        for step in ("started", "working", "finished"):
            await current_request().log(step)
        return "Done."

    @upstream.add_tool
    async def test_trigger_tool_change():
        upstream.add_tool(test_tool_with_progress, name=f"test_added_{next(counter)}")
        await upstream.notify_list_changed("tools")
        return "Changed."

    @upstream.add_tool
    async def test_trigger_prompt_change():
        upstream.prompts.append({"name": f"test_added_{next(counter)}", "description": "Added."})
        await upstream.notify_list_changed("prompts")
        return "Changed."


async def _read_resource(params):
    uri = params["uri"]
    if match := re.fullmatch(r"test://template/(\w+)/data", uri):
        content = {"mimeType": "application/json", "text": json.dumps({"id": match[1]})}
    elif not (content := RESOURCES.get(uri)):
        raise RpcError(-32602, f"Unknown resource: {uri}")
    return {"contents": [{"uri": uri, **content}]}


async def _get_prompt(params):
    arguments = params.get("arguments", {})
    blocks = [build_text_block(f"Given {arguments}.")]
    if "resourceUri" in arguments:
        blocks.append(build_resource_block(arguments["resourceUri"]))
    if params["name"].endswith("image"):
        blocks.append(IMAGE)
    return {"messages": [{"role": "user", "content": block} for block in blocks]}


async def _complete_argument(params):
    return {"completion": {"values": [params["argument"]["value"] + "is"]}}
