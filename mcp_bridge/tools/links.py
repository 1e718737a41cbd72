"""Records resource links on the invoker that serves a caller's reads, after a call on any invoker.

This requires a service key. With a caller's API key, `InvokerClient.forward` instead tries each
invoker, which finds a link but cannot distinguish equal links from two upstreams.
"""

import asyncio
import contextlib
from typing import Any

import msgspec
from msgspec.structs import replace

from mcp_bridge.tools.results import decode_fields, decode_items
from mesh_core.encoding import jsonio
from mesh_core.interfaces.invoker import Invoker
from mesh_core.model.call import Call
from mesh_core.model.outcome import McpResult, Outcome
from mesh_core.model.principal import Principal
from mesh_core.model.resource_links import RECORD_LINKS_METHOD, may_contain_link

_TIMEOUT_SECONDS = 2.0


class _Block(msgspec.Struct):
    type: str
    uri: str


class LinkRecordingInvoker:
    """A proxy for a cluster's invokers. It qualifies a link that two upstreams have returned."""

    def __init__(self, invoker: Invoker) -> None:
        self._invoker = invoker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._invoker, name)

    async def invoke(self, call: Call) -> Outcome:
        outcome = await self._invoker.invoke(call)
        return await record_links(self._invoker, outcome, call.tool, call.principal)


async def record_links(invoker: Invoker, outcome: Outcome, tool: str, caller: Principal) -> Outcome:
    """Returns `outcome` with the URIs by which `caller` can read its links."""
    if isinstance(result := outcome.result, McpResult) and may_contain_link(result.json):
        # The tool has run, so a failure here must not lose its result.
        with contextlib.suppress(TimeoutError, msgspec.DecodeError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return replace(outcome, result=await _rewrite_links(invoker, result, tool, caller))
    return outcome


async def _rewrite_links(
    invoker: Invoker, result: McpResult, tool: str, caller: Principal
) -> McpResult:
    fields = decode_fields(result.json)
    blocks = decode_items(fields.get("content", b"[]"))
    uris = list(map(_get_link_uri, blocks))
    params = {"name": tool, "uris": list(filter(None, uris))}
    response = await invoker.forward(RECORD_LINKS_METHOD, params, caller)
    if not isinstance(response.result, McpResult):
        return result
    if not (renamed_uris := msgspec.json.decode(response.result.json)["renamed"]):
        return result
    fields["content"] = [
        decode_fields(block) | {"uri": renamed_uris[uri]} if uri in renamed_uris else block
        for block, uri in zip(blocks, uris, strict=True)
    ]
    return McpResult(jsonio.encode(fields))


def _get_link_uri(block: msgspec.Raw) -> str:
    try:
        link = msgspec.json.decode(block, type=_Block)
    except msgspec.DecodeError:
        return ""
    return link.uri if link.type == "resource_link" else ""
