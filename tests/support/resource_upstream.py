"""A mock upstream whose resources, prompts and completions report which upstream served them."""

from tests.support.upstream import MockUpstream, Result, current_request


def build_upstream(label, *, uris=(), templates=(), prompts=(), instructions=None, **options):
    """Its tool `respond` returns its arguments as the result. `label` can be changed later."""
    upstream = MockUpstream(**options)
    upstream.label = label
    upstream.resources = [{"uri": uri, "name": label} for uri in uris]
    upstream.templates = [{"uriTemplate": text, "name": label} for text in templates]
    upstream.prompts = [{"name": name, "description": label} for name in prompts]

    @upstream.add_tool
    async def respond(**result):
        return Result(result)

    async def read_resource(params):
        return {"contents": [{"uri": params["uri"], "text": f"{upstream.label} {params['uri']}"}]}

    async def get_prompt(params):
        link = {"type": "resource_link", "uri": "job://prompt", "name": params["name"]}
        return {"description": label, "messages": [{"role": "user", "content": link}]}

    async def complete_argument(params):
        return {
            "completion": {"values": [label, params["ref"].get("uri") or params["ref"]["name"]]}
        }

    async def discover_server(_):
        capabilities = {"tools": {}, "resources": {}, "prompts": {}}
        versions = {"supportedVersions": ["2026-07-28"]}
        return versions | {"capabilities": capabilities, "instructions": instructions}

    upstream.handlers |= {
        "resources/read": read_resource,
        "prompts/get": get_prompt,
        "completion/complete": complete_argument,
    }
    if instructions:
        upstream.handlers["server/discover"] = discover_server
    return upstream


def add_tool(upstream, name, **ui):
    """The tool returns the upstream's label and its own name. `ui` is its `_meta.ui`."""

    async def identify_tool():
        return [upstream.label, current_request().name]

    upstream.add_tool(identify_tool, name=name, **({"_meta": {"ui": ui}} if ui else {}))
    return upstream


async def read_text(client, uri):
    [contents] = (await client.request("resources/read", uri=uri)).result["contents"]
    assert contents["uri"] == uri
    return contents["text"]


async def list_uris(client):
    """Returns the resource URIs keyed by upstream label. Each upstream must list one resource."""
    return {
        r["name"]: r["uri"] for r in (await client.request("resources/list")).result["resources"]
    }


async def fetch_instructions(client):
    if client.protocol == "modern":
        result = (await client.request("server/discover")).result
        assert result["cacheScope"] == "private"
    else:
        info = {"name": "raw", "version": "1"}
        params = {"protocolVersion": client.version, "capabilities": {}, "clientInfo": info}
        result = (await client.request("initialize", **params)).result
    return result.get("instructions", "")
